//! `make bench`. On the guest's instruction clock, a nanosecond is one instruction.

mod agent;
mod overhead;
mod placement;

use std::time::Duration;

use clap::Parser;

#[derive(Parser)]
struct Arguments {
    cases: Vec<Case>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Case {
    Calls,
    Jobs,
    Agent,
    Disk,
    Lending,
    Pool,
}

fn main() {
    for case in Arguments::parse().cases {
        match case {
            Case::Calls => overhead::calls(),
            Case::Jobs => overhead::jobs(),
            Case::Agent => agent::with_many_jobs(),
            Case::Disk => agent::with_many_files(),
            Case::Lending => placement::lending(),
            Case::Pool => placement::pool(),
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
