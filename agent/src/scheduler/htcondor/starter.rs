//! Finds a job's scratch directory through its starter, which works in it. Older startds do not name the starter.

use procfs::process::Process;

use crate::sensors::{Cgroup, Location};

/// The starter's child is the job's oldest process, unless process ids have wrapped.
const PROCESSES_TRIED: usize = 256;

pub fn scratch(job: &Cgroup, first_pid: Option<u32>) -> Option<Location> {
    let mut members = job.processes();
    members.sort_unstable();
    let first = first_pid.map(|pid| pid as i32).filter(|pid| members.contains(pid));
    let children = first.into_iter().chain(members.iter().copied().take(PROCESSES_TRIED));
    let mut parents = children.filter_map(|pid| Some(Process::new(pid).ok()?.status().ok()?.ppid));
    parents
        .find(|&pid| members.binary_search(&pid).is_err() && is_starter(pid) == Some(true))
        .map(Location::WorkingDirectoryOf)
}

fn is_starter(pid: i32) -> Option<bool> {
    let process = Process::new(pid).ok()?;
    let (status, directory) = (process.status().ok()?, process.cwd().ok()?);
    let in_scratch = [format!("dir_{pid}"), format!("dir_{pid}/scratch")].iter().any(|end| directory.ends_with(end));
    Some(status.name == "condor_starter" && status.ruid == 0 && in_scratch)
}
