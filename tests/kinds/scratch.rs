//! Scratch as sites have it.

use rustix::process::Signal;
use slotguard_tests::{
    agent::Agent,
    pool::Pool,
    shell::{attempt, sh, succeeds, wait_until},
};

use crate::{
    ENFORCE, MIB,
    shell_job::{ShellJob, number},
};

#[test]
fn from_25_the_users_folder_of_nested_scratch_counts() {
    let (agent, pool) = (Agent::start(ENFORCE), Pool::start("STARTER_NESTED_SCRATCH = true"));
    let job = ShellJob::submit(&pool, "nested", "request_disk = 30M");
    assert_eq!(job.cost(&agent, "head -c 10M /dev/zero > ../user/data")[3], 10);
    assert_eq!(job.cost(&agent, "mv ../user/data data")[3], 0);
    job.start("head -c 50M /dev/zero > ../user/data");
    job.assert_held_for("disk_limit: ");
}

#[test]
fn what_is_mounted_under_scratch_counts_once() {
    let (agent, pool) = (Agent::start(ENFORCE), Pool::start("MOUNT_UNDER_SCRATCH = \"/tmp,/var/tmp,/mnt\""));
    let job = ShellJob::submit(&pool, "mounted", "request_disk = 100M");
    let [_, _, written, disk] =
        job.cost(&agent, "for place in /tmp /var/tmp /mnt; do head -c 3M /dev/zero > $place/own; done");
    assert_eq!((written, disk, succeeds("test -e /mnt/own")), (9 * MIB, 9, false));
    assert_eq!(job.cost(&agent, "exec 7> /tmp/open; rm /tmp/open; head -c 5M /dev/zero >&7")[3], 5);
    job.finish(&agent);
}

/// On a loop device. The pool stops first when it is dropped.
struct VolumeGroup(String);

impl Drop for VolumeGroup {
    fn drop(&mut self) {
        Pool::stop();
        attempt(&format!("vgremove -f jobs; losetup -d {}; rm /srv/group.img", self.0));
    }
}

#[test]
fn a_logical_volume_is_measured_and_is_removed_even_while_the_agent_is_stopped() {
    let group = VolumeGroup(sh("truncate -s 1G /srv/group.img; losetup -f --show /srv/group.img"));
    sh(&format!("vgcreate jobs {}", group.0));
    let agent = Agent::start(ENFORCE);
    let pool = Pool::start(
        "STARTD_ENFORCE_DISK_LIMITS = true\nLVM_VOLUME_GROUP_NAME = jobs\nLVM_USE_THIN_PROVISIONING = false",
    );
    let job = ShellJob::submit(&pool, "own", "request_disk = 100M");
    let view = job.assert_guarded(&agent, 200);
    assert!(view["disk"]["method"] == "volume" && number(&view, "/disk/bytes") < 10 * MIB, "{view}");
    assert_eq!(job.cost(&agent, "exec 7> /tmp/open; rm /tmp/open; head -c 5M /dev/zero >&7")[3], 5);
    // The free space under EXECUTE says nothing of the volume group.
    assert_eq!(agent.metric("node_scratch_bytes", &["free"]), None);
    assert_eq!(sh(&format!("ls -l /proc/{}/fd | grep -c 'dir_[0-9]*/scratch' || true", agent.pid())), "0");

    agent.signal(Signal::STOP);
    job.start("exit 0");
    pool.wait_until_completed(&job.id);
    wait_until("the volume to go", || sh("lvs --noheadings jobs").is_empty());
    agent.signal(Signal::CONT);
    assert_eq!(number(&agent.wait_for_end(&job.id), "/disk/peak_bytes") / MIB, 13);
}

#[test]
fn each_slots_own_execute_folder_is_followed_and_their_free_space_adds_up() {
    sh(
        "mkdir -p /srv/second; mountpoint -q /srv/second || mount -t tmpfs -o size=300M,mode=755,uid=condor tmpfs /srv/second",
    );
    let agent = Agent::start(ENFORCE);
    let pool = Pool::start(
        "SLOT_TYPE_1 = cpus=2\nNUM_SLOTS_TYPE_1 = 2\nSLOT_TYPE_1_PARTITIONABLE = true\nSLOT2_EXECUTE = /srv/second",
    );
    let jobs = [1, 2].map(|slot| {
        ShellJob::submit(&pool, &format!("on{slot}"), &format!("requirements = SlotID == {slot}\nrequest_disk = 20M"))
    });
    for job in &jobs {
        job.assert_guarded(&agent, 200);
    }
    assert!(jobs[1].output("pwd").starts_with("/srv/second/"));
    let first: u64 = sh("df -B1 --output=used,avail /var/lib/condor/execute | tail -1")
        .split_whitespace()
        .map(|bytes| bytes.parse::<u64>().unwrap())
        .sum();
    assert_eq!(agent.metric("node_scratch_bytes", &["size"]), Some((first + 300 * MIB) as f64));
    jobs[1].start("head -c 60M /dev/zero > more");
    jobs[1].assert_held_for("disk_limit: ");
}
