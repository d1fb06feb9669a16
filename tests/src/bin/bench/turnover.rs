//! Measures the daemons of a node whose jobs come and go, whichever scheduler runs them.

use std::{
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

use slotguard_tests::shell::{attempt, sh};

/// The startd's own interval between updates, so that each window has one.
const WINDOW: Duration = Duration::from_secs(300);
/// For the relay to spend the updates that it starts with.
pub const SETTLED_AFTER: Duration = Duration::from_secs(60);
/// In each, one job ends and another starts.
pub const ROUND: Duration = Duration::from_secs(60);
const ALL_START_WITHIN: Duration = Duration::from_mins(60);

/// A name, and the arguments by which `pgrep` finds its processes.
type Part = (&'static str, &'static str);

/// With the children that it has waited for.
fn seconds_of(pid: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let fields = status.rsplit(") ").next().unwrap().split(' ');
    let ticks: f64 = fields.skip(13).take(2).map(|field| field.parse::<f64>().unwrap()).sum();
    super::cpu_time(pid.parse().unwrap()).as_secs_f64() + ticks / rustix::param::clock_ticks_per_second() as f64
}

fn running() -> usize {
    sh("pgrep -cu ada -x workload || :").parse().unwrap()
}

pub fn is_running(jobs: usize) -> bool {
    running() == jobs
}

pub fn wait_until_running(jobs: usize) {
    let start = Instant::now();
    while !is_running(jobs) {
        assert!(start.elapsed() < ALL_START_WITHIN, "only {} of {jobs} jobs have started", running());
        sleep(Duration::from_secs(10));
    }
    println!("{jobs} jobs are running");
}

/// Each part's percentage of a CPU over one window. `turn_over` replaces one job, and takes a round for that.
pub fn shares<const N: usize>(parts: [Part; N], turn_over: impl Fn()) -> [f64; N] {
    let pids = parts.map(|(_, pattern)| String::from_utf8(attempt(&format!("pgrep {pattern}")).stdout).unwrap());
    let seconds = || pids.each_ref().map(|pids| pids.lines().map(seconds_of).sum::<f64>());
    let (before, start, rounds) = (seconds(), Instant::now(), WINDOW.as_secs() / ROUND.as_secs());
    (0..rounds).for_each(|_| turn_over());
    let (after, elapsed) = (seconds(), start.elapsed().as_secs_f64());
    println!("{rounds} starts in {elapsed:.0} s");
    std::array::from_fn(|part| 100.0 * (after[part] - before[part]) / elapsed)
}

/// Gives what slotguard has added to each part's share.
pub fn print_added<const N: usize>(jobs: usize, parts: [Part; N], bare: [f64; N], guarded: [f64; N]) -> [f64; N] {
    let added = std::array::from_fn(|part| guarded[part] - bare[part]);
    println!("\n{jobs} jobs, % of a CPU{}", parts.map(|(name, _)| format!("{name:>11}")).concat());
    for (row, shares) in [("without slotguard", bare), ("added", added)] {
        println!("{row:20}{}", shares.map(|share| format!("{share:11.2}")).concat());
    }
    added
}
