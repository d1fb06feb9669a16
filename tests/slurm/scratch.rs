//! Where a job's scratch is, and when it has a limit.

use slotguard_tests::{shell::sh, slurm::Cluster};

use crate::{finish, start_agent, waiting};

#[test]
fn a_private_tmp_is_measured_through_every_step_and_tmp_is_no_limit() {
    let (cluster, agent) = (Cluster::get(), start_agent("mode = 'enforce'"));
    let step = format!("exec 3> /tmp/gone; rm /tmp/gone; head -c 30M /dev/zero >&3; {}", waiting());
    let id = cluster.submit("large", "--tmp=1M", &format!("head -c 110M /dev/zero > /tmp/data; srun bash -c '{step}'"));
    let job = agent.wait_for_job(&id, |job| job["disk"]["bytes"].as_u64().map(|bytes| bytes >> 20) == Some(140));
    assert!(
        job["disk"]["method"] == "events" && job["disk"]["limit_bytes"].is_null() && job["verdict"].is_null(),
        "{job}"
    );
    finish();
    assert_eq!(cluster.wait_for_end(&id), "COMPLETED|0:0");
}

#[test]
fn a_folder_that_the_job_makes_late_has_the_sites_limit() {
    let config = "mode = 'enforce'\nslurm = { scratch = '/var/tmp/work/{user}.{id}', disk = '10M' }";
    let (cluster, _agent) = (Cluster::get(), start_agent(config));
    sh("install -d -m 1777 /var/tmp/work");
    let own = "/var/tmp/work/ada.$SLURM_JOB_ID";
    let id =
        cluster.submit("late", "", &format!("sleep 8; mkdir {own}; head -c 120M /dev/zero > {own}/data; sleep 600"));
    cluster.wait_until_held(&id);
    let output = cluster.output(&id);
    assert!(output.contains("disk_limit: the job holds"), "{output}");
    sh("rm -r /var/tmp/work");
}
