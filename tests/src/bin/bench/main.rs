//! `make bench`. On the guest's instruction clock, a nanosecond is one instruction.

mod ads;
mod agent;
mod bomb;
mod collector;
mod fallbacks;
mod lending;
mod mounts;
mod node;
mod overhead;
mod pool;
mod slurm;
mod turnover;

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use clap::Parser;

#[derive(Parser)]
struct Arguments {
    cases: Vec<Case>,
    /// tests/guest/peer.stp, compiled for this kernel.
    #[arg(long)]
    systemtap: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Case {
    Calls,
    Fallbacks,
    Jobs,
    Tree,
    Agent,
    Active,
    Disk,
    Start,
    Lending,
    Pool,
    Bomb,
    Mounts,
    Storm,
    Ads,
    Node48,
    Node256,
    Slurm48,
    Collector,
}

fn main() {
    let arguments = Arguments::parse();
    let peers = overhead::peers(arguments.systemtap.as_deref());
    for case in arguments.cases {
        match case {
            Case::Calls => overhead::calls(&peers),
            Case::Fallbacks => fallbacks::calls(),
            Case::Jobs => overhead::jobs(&peers),
            Case::Tree => overhead::tree(),
            Case::Agent => agent::with_idle_jobs(),
            Case::Active => agent::with_active_jobs(),
            Case::Disk => agent::with_many_files(),
            Case::Start => agent::start(),
            Case::Bomb => bomb::harm_to_a_neighbour(),
            Case::Mounts => mounts::calls(),
            Case::Storm => mounts::storm(),
            Case::Ads => ads::a_million(),
            Case::Node48 => node::with_jobs(48),
            Case::Node256 => node::with_jobs(256),
            Case::Slurm48 => slurm::with_jobs(48),
            Case::Collector => collector::feed(),
            Case::Lending => lending::gain_and_loss(),
            Case::Pool => [pool::delays, pool::hard_cases].iter().for_each(|case| case()),
        }
    }
}

/// Of all its threads, past and present.
fn cpu_time(pid: u32) -> Duration {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: both calls only fill in what they are given.
    let failed =
        unsafe { libc::clock_getcpuclockid(pid as i32, &raw mut clock) | libc::clock_gettime(clock, &raw mut time) };
    assert_eq!(failed, 0, "process {pid} has gone");
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn seconds_until(mut holds: impl FnMut() -> bool) -> f64 {
    let start = Instant::now();
    while !holds() && start.elapsed().as_secs() < 60 {
        sleep(Duration::from_millis(20));
    }
    start.elapsed().as_secs_f64()
}
