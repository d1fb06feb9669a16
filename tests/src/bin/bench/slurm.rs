//! What the installation costs a node of real Slurm jobs that come and go.

use std::{thread::sleep, time::Duration};

use slotguard_tests::{agent::Agent, shell::sh, slurm::Cluster};

use crate::turnover::{ROUND, SETTLED_AFTER, is_running, print_added, shares, wait_until_running};

const PARTS: [(&str, &str); 5] = [
    ("agent", "-f '^slotguard agent'"),
    ("slurmd", "-x slurmd"),
    ("slurmctld", "-x slurmctld"),
    ("slurmdbd", "-x slurmdbd"),
    ("database", "-x mariadbd"),
];

fn submit(cluster: &Cluster) {
    cluster.submit("changing", "--mem=64M", "cd /tmp; exec workload resize");
}

fn turn_over(cluster: &Cluster, jobs: usize) {
    sh("pkill -ou ada -x workload");
    sleep(ROUND / 4);
    submit(cluster);
    sleep(ROUND * 3 / 4);
    assert!(is_running(jobs), "no job has taken the place of the one that ended");
}

pub fn with_jobs(jobs: usize) {
    let cluster = Cluster::with_room_for(jobs);
    (0..jobs).for_each(|_| submit(&cluster));
    wait_until_running(jobs);
    sleep(SETTLED_AFTER / 2);
    let bare = shares(PARTS, || turn_over(&cluster, jobs));

    let agent = Agent::start("htcondor.enabled = false");
    sleep(SETTLED_AFTER + Duration::from_secs(jobs as u64 / 4));
    let guarded = shares(PARTS, || turn_over(&cluster, jobs));
    assert_eq!(
        agent.jobs().iter().filter(|job| job["state"] == "running" && job["disk"]["bytes"].is_u64()).count(),
        jobs
    );
    let stored = sh("sacct -anPX -S now-1day -o SystemComment | grep -c slotguard1");

    let added = print_added(jobs, PARTS, bare, guarded);
    println!("added on the node: {:.2}%; the figures of {stored} jobs were stored", added[0] + added[1]);
    // The guest ends here, and cancelling the jobs would only take time.
    std::mem::forget((cluster, agent));
}
