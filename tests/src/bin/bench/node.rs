//! What the whole installation costs a node of real HTCondor jobs that come and go.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use slotguard_tests::{
    agent::{Agent, CONFIG},
    pool::Pool,
    shell::sh,
};

use crate::turnover::{ROUND, SETTLED_AFTER, is_running, print_added, shares, wait_until_running};

/// The default timers and rate of updates, in place of the tests' quick ones.
const SITE: &str = "POLLING_INTERVAL = 5\nSTARTER_UPDATE_INTERVAL = 300\nSHADOW_QUEUE_UPDATE_INTERVAL = 900\n\
    NEGOTIATOR_CYCLE_DELAY = 20\nMEMORY = 65536\nSCHEDD_INTERVAL = 300\nNEGOTIATOR_INTERVAL = 60\n\
    SLOTGUARD_ADS_PER_MINUTE =";
const PARTS: [(&str, &str); 4] = [
    ("agent", "-f '^slotguard agent'"),
    ("relay", "-f 'condor rela[y]'"),
    ("startd", "-x condor_startd"),
    ("collector", "-x condor_collecto"),
];

fn submit(pool: &Pool, jobs: usize) {
    pool.submit("changing", &format!("request_memory = 64\nrequest_disk = 10M\nqueue {jobs}"), "exec workload resize");
}

/// The next job comes once the last one's slot has gone, which costs more than if it took the claim over.
fn turn_over(pool: &Pool, jobs: usize) {
    let start = Instant::now();
    sh("pkill -ou ada -x workload");
    sleep(ROUND / 4);
    submit(pool, 1);
    sleep(ROUND / 12);
    while !is_running(jobs) {
        assert!(start.elapsed() < ROUND * 3 / 2, "no job has taken the place of the one that ended");
        // The negotiator may have come by before the collector knew of the free CPU.
        sh("condor_reschedule");
        sleep(ROUND / 12);
    }
    sleep(ROUND.saturating_sub(start.elapsed()));
}

pub fn with_jobs(jobs: usize) {
    let site = format!("{SITE}\nNUM_CPUS = {jobs}");
    let pool = Pool::without_slotguard_on(&site);
    submit(&pool, jobs);
    wait_until_running(jobs);
    sleep(SETTLED_AFTER / 2);
    let bare = shares(PARTS, || turn_over(&pool, jobs));

    let agent = Agent::start("");
    sh(&format!("slotguard condor config --config {CONFIG} > /etc/condor/config.d/99-slotguard.conf; condor_reconfig"));
    sleep(SETTLED_AFTER + Duration::from_secs(jobs as u64 / 4));
    let guarded = shares(PARTS, || turn_over(&pool, jobs));
    let usages = sh("condor_status -direct \"$(head -1 /var/log/condor/.startd_address)\" -af SlotguardDiskUsage");
    assert_eq!(usages.lines().filter(|usage| usage.parse::<u64>().is_ok()).count(), jobs, "{usages}");

    let added = print_added(jobs, PARTS, bare, guarded);
    println!("added on the node: {:.2}%", added[..3].iter().sum::<f64>());
    let metrics = agent.metrics();
    let series = metrics.lines().filter(|line| !line.starts_with('#')).count();
    println!("a scrape: {series} series in {} bytes", metrics.len());
    // The guest ends here, and removing the jobs one by one would take as long as starting them.
    std::mem::forget((pool, agent));
}
