//! What the installation costs a node of real Slurm jobs that come and go, by the method of `node.rs`.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use slotguard_tests::{
    agent::Agent,
    shell::{attempt, sh},
    slurm::Cluster,
};

use crate::node::{ROUND, SETTLED_AFTER, WINDOW, is_running, seconds_of};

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

/// Each part's percentage of a CPU.
fn window(cluster: &Cluster, jobs: usize) -> [f64; 5] {
    let pids = PARTS.map(|(_, pattern)| String::from_utf8(attempt(&format!("pgrep {pattern}")).stdout).unwrap());
    let seconds = || pids.each_ref().map(|pids| pids.lines().map(seconds_of).sum::<f64>());
    let (before, start) = (seconds(), Instant::now());
    for _ in 0..WINDOW.as_secs() / ROUND.as_secs() {
        sh("pkill -ou ada -x workload");
        sleep(ROUND / 4);
        submit(cluster);
        sleep(ROUND * 3 / 4);
        assert!(is_running(jobs), "no job has taken the place of the one that ended");
    }
    let (after, elapsed) = (seconds(), start.elapsed().as_secs_f64());
    std::array::from_fn(|part| 100.0 * (after[part] - before[part]) / elapsed)
}

pub fn with_jobs(jobs: usize) {
    let cluster = Cluster::with_room_for(jobs);
    (0..jobs).for_each(|_| submit(&cluster));
    while !is_running(jobs) {
        sleep(Duration::from_secs(10));
    }
    sleep(SETTLED_AFTER / 2);
    let bare = window(&cluster, jobs);

    let agent = Agent::start("htcondor.enabled = false");
    sleep(SETTLED_AFTER + Duration::from_secs(jobs as u64 / 4));
    let guarded = window(&cluster, jobs);
    assert_eq!(
        agent.jobs().iter().filter(|job| job["state"] == "running" && job["disk"]["bytes"].is_u64()).count(),
        jobs
    );
    let stored = sh("sacct -anPX -S now-1day -o SystemComment | grep -c slotguard1");

    let added: [f64; 5] = std::array::from_fn(|part| guarded[part] - bare[part]);
    println!("\n{jobs} jobs, % of a CPU{}", PARTS.map(|(name, _)| format!("{name:>11}")).concat());
    println!("{:20}{}", "without slotguard", bare.map(|share| format!("{share:11.2}")).concat());
    println!("{:20}{}", "added", added.map(|share| format!("{share:11.2}")).concat());
    println!("added on the node: {:.2}%; the figures of {stored} jobs were stored", added[0] + added[1]);
    // The guest ends here, and cancelling the jobs would only take time.
    std::mem::forget((cluster, agent));
}
