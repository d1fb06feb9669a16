//! What the whole installation costs a node of real HTCondor jobs that come and go.

use std::{
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

use slotguard_tests::{
    agent::{Agent, CONFIG},
    pool::Pool,
    shell::{attempt, sh},
};

/// The startd's own interval between updates, so that each window has one.
pub const WINDOW: Duration = Duration::from_secs(300);
/// For the relay to spend the updates that it starts with.
pub const SETTLED_AFTER: Duration = Duration::from_secs(60);
/// In each, one job ends and another starts.
pub const ROUND: Duration = Duration::from_secs(60);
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

/// With the children that it has waited for.
pub fn seconds_of(pid: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let fields = status.rsplit(") ").next().unwrap().split(' ');
    let ticks: f64 = fields.skip(13).take(2).map(|field| field.parse::<f64>().unwrap()).sum();
    super::cpu_time(pid.parse().unwrap()).as_secs_f64() + ticks / rustix::param::clock_ticks_per_second() as f64
}

fn submit(pool: &Pool, jobs: usize) {
    pool.submit("changing", &format!("request_memory = 64\nrequest_disk = 10M\nqueue {jobs}"), "exec workload resize");
}

pub fn is_running(jobs: usize) -> bool {
    sh("pgrep -cu ada -x workload || :") == jobs.to_string()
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

/// Each part's percentage of a CPU.
fn window(pool: &Pool, jobs: usize) -> [f64; 4] {
    let pids = PARTS.map(|(_, pattern)| String::from_utf8(attempt(&format!("pgrep {pattern}")).stdout).unwrap());
    let seconds = || pids.each_ref().map(|pids| pids.lines().map(seconds_of).sum::<f64>());
    let (before, start) = (seconds(), Instant::now());
    (0..WINDOW.as_secs() / ROUND.as_secs()).for_each(|_| turn_over(pool, jobs));
    let (after, elapsed) = (seconds(), start.elapsed().as_secs_f64());
    println!("{} starts in {elapsed:.0} s", WINDOW.as_secs() / ROUND.as_secs());
    std::array::from_fn(|part| 100.0 * (after[part] - before[part]) / elapsed)
}

pub fn with_jobs(jobs: usize) {
    let site = format!("{SITE}\nNUM_CPUS = {jobs}");
    let pool = Pool::without_slotguard_on(&site);
    submit(&pool, jobs);
    while !is_running(jobs) {
        sleep(Duration::from_secs(10));
    }
    sleep(SETTLED_AFTER / 2);
    let bare = window(&pool, jobs);

    let agent = Agent::start("");
    sh(&format!("slotguard condor config --config {CONFIG} > /etc/condor/config.d/99-slotguard.conf; condor_reconfig"));
    sleep(SETTLED_AFTER + Duration::from_secs(jobs as u64 / 4));
    let guarded = window(&pool, jobs);
    let usages = sh("condor_status -direct \"$(head -1 /var/log/condor/.startd_address)\" -af SlotguardDiskUsage");
    assert_eq!(usages.lines().filter(|usage| usage.parse::<u64>().is_ok()).count(), jobs, "{usages}");

    let added: [f64; 4] = std::array::from_fn(|part| guarded[part] - bare[part]);
    println!("\n{jobs} jobs, % of a CPU{}", PARTS.map(|(name, _)| format!("{name:>11}")).concat());
    println!("{:20}{}", "without slotguard", bare.map(|share| format!("{share:11.2}")).concat());
    println!("{:20}{}", "added", added.map(|share| format!("{share:11.2}")).concat());
    println!("added on the node: {:.2}%", added[..3].iter().sum::<f64>());
    let metrics = agent.metrics();
    let series = metrics.lines().filter(|line| !line.starts_with('#')).count();
    println!("a scrape: {series} series in {} bytes", metrics.len());
    // The guest ends here, and removing the jobs one by one would take as long as starting them.
    std::mem::forget((pool, agent));
}
