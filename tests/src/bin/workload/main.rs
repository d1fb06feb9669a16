//! Programs that the guest tests run as jobs.

mod cost;
mod files;
mod io;
mod jobs;
mod runaways;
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
    /// Changes files at random, in scratch and beside it, as many times as each line of input says.
    Churn { inside: PathBuf, outside: PathBuf, seed: u64 },
    /// Makes empty files, a thousand to a directory.
    Files {
        directory: PathBuf,
        count: u64,
        #[arg(default_value = "0")]
        name_len: usize,
    },
    /// Changes a hundred of those files each second.
    KeepChanging { directory: PathBuf, count: u64 },
    /// Makes a chain of directories with a file at the bottom.
    Dig { depth: usize, bytes: usize },
    /// Ends its main thread, while another writes this much to a deleted file and waits.
    Headless { mebibytes: usize },
    /// Touches memory, then computes.
    Spin { mebibytes: usize, seconds: u64 },
    /// Runs jobs one after another, each in a cgroup of its own, and each writing one byte. Starts only in the guest.
    ShortJobs { parent: PathBuf, first: u32, count: u32 },
    /// Leaves idle jobs behind, each in a cgroup of its own. Starts only in the guest.
    IdleJobs { parent: PathBuf, first: u32, count: u32 },
    /// Computes in this many threads, without end.
    Threads { count: usize },
    /// Two threads that each wait for the other's lock.
    Deadlock,
    /// Waits for a datagram that nobody sends.
    Listen,
    /// Retries a failing system call without a pause.
    Retry,
    /// Keeps trying to start more threads than it may. Starts only in the guest.
    Greed,
    /// Locks its memory, then waits.
    Pin,
    /// Prints the CPU nanoseconds that one such call takes.
    Cost { call: cost::Call },
    /// Runs a shell script, and prints the CPU nanoseconds that it took.
    Timed { script: String },
}

fn main() -> anyhow::Result<()> {
    match Workload::parse() {
        Workload::Bomb { style } => tasks::bomb(style),
        Workload::Tasks { processes, threads } => tasks::hold(processes, threads),
        Workload::Tree { widths } => tasks::tree(&widths),
        Workload::Refusals { count } => tasks::refusals(count),
        Workload::EveryCall { directory } => io::every_call(&directory),
        Workload::Churn { inside, outside, seed } => files::churn(inside, outside, seed),
        Workload::Files { directory, count, name_len } => files::make_empty(&directory, count, name_len),
        Workload::KeepChanging { directory, count } => files::keep_changing(&directory, count),
        Workload::Dig { depth, bytes } => files::dig(depth, bytes),
        Workload::Headless { mebibytes } => files::headless(mebibytes),
        Workload::Spin { mebibytes, seconds } => tasks::spin(mebibytes, seconds),
        Workload::ShortJobs { parent, first, count } => jobs::start(&parent, first..first + count, false),
        Workload::IdleJobs { parent, first, count } => jobs::start(&parent, first..first + count, true),
        Workload::Threads { count } => runaways::threads(count),
        Workload::Deadlock => runaways::deadlock(),
        Workload::Listen => runaways::listen(),
        Workload::Retry => runaways::retry(),
        Workload::Greed => runaways::greed(),
        Workload::Pin => runaways::pin(),
        Workload::Cost { call } => cost::of_call(call),
        Workload::Timed { script } => cost::of_script(&script),
    }
}
