//! The container universe, and Apptainer started by the job itself.

use slotguard_tests::{
    agent::Agent,
    pool::Pool,
    shell::{sh, succeeds},
};

use crate::{
    ENFORCE, MIB,
    shell_job::{ShellJob, image_folder, script},
};

/// Debian leaves out the image with which the startd would find that it can run a SIF.
const SITE: &str = "SINGULARITY = /usr/bin/apptainer\nHasSIF = true\nSTARTD_ATTRS = $(STARTD_ATTRS) HasSIF";

fn in_a_container(image: &str) -> String {
    format!("container_image = {image}\ntransfer_container = false\nrequest_disk = 200M")
}

#[test]
fn a_job_in_a_folder_is_guarded() {
    sh(&format!("apptainer build --force --sandbox /srv/sandbox {}", image_folder()));
    let (agent, pool) = (Agent::start(ENFORCE), Pool::start(SITE));
    let job = ShellJob::submit(&pool, "folder", &in_a_container("/srv/sandbox/"));
    job.assert_guarded(&agent, 200);
    assert_eq!(job.cost(&agent, "/bin/cat /library > /tmp/copy"), [1, 4 * MIB, 4 * MIB, 4]);
    job.assert_held_as_a_bomb();
}

#[test]
fn what_squashfuse_reads_of_a_sif_is_not_counted_again() {
    sh(&format!("apptainer build --force /srv/image.sif {}", image_folder()));
    let (agent, pool) = (Agent::start(ENFORCE), Pool::start(SITE));
    let job = ShellJob::submit(&pool, "sif", &in_a_container("/srv/image.sif"));
    job.assert_guarded(&agent, 200);
    assert!(succeeds("pgrep -u ada squashfuse"));
    assert_eq!(job.cost(&agent, "/bin/cat /library > /dev/null"), [1, 4 * MIB, 0, 0]);
    job.finish(&agent);

    let bomb = ShellJob::submit(&pool, "bomb", &in_a_container("/srv/image.sif"));
    bomb.assert_held_as_a_bomb();
}

#[test]
fn an_overlay_in_scratch_counts_each_byte_once_and_fills_the_jobs_disk() {
    let (agent, pool) = (Agent::start(ENFORCE), Pool::start(SITE));
    let binds = "--bind /usr:/usr,/usr/lib:/lib,/usr/lib64:/lib64";
    let start = format!(
        "mkdir layer; exec apptainer exec --overlay layer {binds} --bind $PWD {} /bin/sh -c '{}'",
        image_folder(),
        script("layered")
    );
    let job = ShellJob::of(&pool, "layered", pool.submit("layered", "request_disk = 40M", &start));
    job.assert_guarded(&agent, 200);
    assert!(job.output("grep ' / ' /proc/mounts").contains("upperdir="));
    assert_eq!(job.cost(&agent, "/bin/cat /library > /one"), [1, 4 * MIB, 4 * MIB, 4]);
    assert_eq!(job.cost(&agent, "/bin/cat /library >> /one"), [1, 4 * MIB, 4 * MIB, 4]);
    // GNU cp uses copy_file_range, and reads its libraries too.
    let [_, read, written, disk] = job.cost(&agent, "/usr/bin/cp /one /two");
    assert_eq!([read / MIB, written, disk], [8, 8 * MIB, 8]);
    job.start("head -c 50000000 /dev/zero >> /two");
    job.assert_held_for("disk_limit: ");
}
