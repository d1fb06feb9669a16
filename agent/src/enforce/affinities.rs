//! Before Linux 6.2, turning the cpuset controller on gives every task below it all the CPUs, whatever it had chosen.

use procfs::KernelVersion;
use rustix::{
    process::Pid,
    thread::{CpuSet, sched_getaffinity, sched_setaffinity},
};

/// Gives each thread back the affinity that `change` takes from it.
pub fn keep_across<T>(change: impl FnOnce() -> T) -> T {
    if KernelVersion::current().is_ok_and(|version| version >= KernelVersion::new(6, 2, 0)) {
        return change();
    }
    let processes = procfs::process::all_processes().into_iter().flatten().flatten();
    let threads = processes.flat_map(|process| process.tasks()).flatten().flatten();
    let of = |thread| sched_getaffinity(Some(thread)).ok();
    let before: Vec<(Pid, CpuSet)> =
        threads.filter_map(|thread| Pid::from_raw(thread.tid)).filter_map(|id| Some((id, of(id)?))).collect();
    let outcome = change();
    for (thread, chosen) in before {
        if of(thread).is_some_and(|now| now.count() > chosen.count()) {
            // The thread may have exited since.
            let _ = sched_setaffinity(Some(thread), &chosen);
        }
    }
    outcome
}
