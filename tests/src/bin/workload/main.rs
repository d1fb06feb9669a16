//! Programs that the guest tests run as jobs.

mod io;
mod tasks;

use std::path::PathBuf;

use clap::Parser;

#[derive(Parser)]
enum Workload {
    /// Forks without end. Starts only in the guest.
    Bomb { style: tasks::Bomb },
    /// Makes processes, then threads, each lot alive at once.
    Tasks { processes: usize, threads: usize },
    /// A pool of pools: each level forks this many children, which all stay alive.
    Tree { widths: Vec<usize> },
    /// Forks until it has been refused this many times.
    Refusals { count: usize },
    /// Moves bytes through every call that can, and prints how many it read and wrote.
    EveryCall { directory: PathBuf },
    /// Touches memory, then computes.
    Spin { mebibytes: usize, seconds: u64 },
}

fn main() -> anyhow::Result<()> {
    match Workload::parse() {
        Workload::Bomb { style } => tasks::bomb(style),
        Workload::Tasks { processes, threads } => tasks::hold(processes, threads),
        Workload::Tree { widths } => tasks::tree(&widths),
        Workload::Refusals { count } => tasks::refusals(count),
        Workload::EveryCall { directory } => io::every_call(&directory),
        Workload::Spin { mebibytes, seconds } => tasks::spin(mebibytes, seconds),
    }
}
