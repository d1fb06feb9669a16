//! What the whole installation costs a node of real HTCondor jobs, and what it asks of the collector and of Prometheus.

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
const WINDOW: Duration = Duration::from_secs(300);
/// For the relay to spend the updates that it starts with.
const SETTLED_AFTER: Duration = Duration::from_secs(60);
/// HTCondor's own timers, in place of the tests' short ones.
const SITE: &str = "POLLING_INTERVAL = 5\nSTARTER_UPDATE_INTERVAL = 300\nSHADOW_QUEUE_UPDATE_INTERVAL = 900\n\
    NEGOTIATOR_CYCLE_DELAY = 20\nMEMORY = 65536\nSCHEDD_INTERVAL = 300\nNEGOTIATOR_INTERVAL = 60";
const PARTS: [(&str, &str); 4] = [
    ("agent", "-f '^slotguard agent'"),
    ("relay", "-f 'condor rela[y]'"),
    ("startd", "-x condor_startd"),
    ("collector", "-x condor_collecto"),
];

/// With the children that it has waited for.
fn seconds_of(pid: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let fields = status.rsplit(") ").next().unwrap().split(' ');
    let ticks: f64 = fields.skip(13).take(2).map(|field| field.parse::<f64>().unwrap()).sum();
    super::cpu_time(pid.parse().unwrap()).as_secs_f64() + ticks / rustix::param::clock_ticks_per_second() as f64
}

/// Each part's percentage of a CPU, and then the slot ads that reach the collector in a minute.
fn window() -> ([f64; 4], f64) {
    let ads =
        || -> f64 { sh("condor_status -af UpdatesTotal").lines().map(|count| count.parse::<f64>().unwrap()).sum() };
    let pids = PARTS.map(|(_, pattern)| String::from_utf8(attempt(&format!("pgrep {pattern}")).stdout).unwrap());
    let seconds = || pids.each_ref().map(|pids| pids.lines().map(seconds_of).sum::<f64>());
    let (ads_before, before, start) = (ads(), seconds(), Instant::now());
    sleep(WINDOW);
    let (after, elapsed) = (seconds(), start.elapsed().as_secs_f64());
    (std::array::from_fn(|part| 100.0 * (after[part] - before[part]) / elapsed), 60.0 * (ads() - ads_before) / elapsed)
}

pub fn with_jobs(jobs: usize) {
    let site = format!("{SITE}\nNUM_CPUS = {jobs}");
    let pool = Pool::without_slotguard_on(&site);
    pool.submit("changing", &format!("request_memory = 64\nrequest_disk = 10M\nqueue {jobs}"), "exec workload resize");
    while sh("pgrep -cu ada -x workload || :") != jobs.to_string() {
        sleep(Duration::from_secs(10));
    }
    sleep(SETTLED_AFTER / 2);
    let (bare, bare_ads) = window();

    let agent = Agent::start("");
    sh(&format!("slotguard condor config --config {CONFIG} > /etc/condor/config.d/99-slotguard.conf; condor_reconfig"));
    sleep(SETTLED_AFTER + Duration::from_secs(jobs as u64 / 4));
    let (guarded, ads) = window();
    let usages = sh("condor_status -direct \"$(head -1 /var/log/condor/.startd_address)\" -af SlotguardDiskUsage");
    assert_eq!(usages.lines().filter(|usage| usage.parse::<u64>().is_ok()).count(), jobs, "{usages}");

    let added: [f64; 4] = std::array::from_fn(|part| guarded[part] - bare[part]);
    println!("\n{jobs} jobs, % of a CPU{}", PARTS.map(|(name, _)| format!("{name:>11}")).concat());
    println!("{:20}{}", "without slotguard", bare.map(|share| format!("{share:11.2}")).concat());
    println!("{:20}{}", "added", added.map(|share| format!("{share:11.2}")).concat());
    println!("added on the node: {:.2}%", added[..3].iter().sum::<f64>());
    let ad_bytes = sh("condor_status -long | wc -c").parse::<usize>().unwrap() / (jobs + 1);
    println!("slot ads a minute: {bare_ads:.0} without, {ads:.0} with, of {ad_bytes} bytes each");
    let metrics = agent.metrics();
    let series = metrics.lines().filter(|line| !line.starts_with('#')).count();
    println!("a scrape: {series} series in {} bytes", metrics.len());
    // The guest ends here, and removing the jobs one by one would take as long as starting them.
    std::mem::forget((pool, agent));
}
