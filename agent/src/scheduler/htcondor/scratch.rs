//! Finds a job's scratch directory through its starter, which works in it. Older startds do not name the starter.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use procfs::process::Process;

use super::docker::Containers;
use crate::sensors::{Cgroup, Location};

/// The starter's child is the job's oldest process, unless process ids have wrapped.
const PROCESSES_TRIED: usize = 256;
/// After a restart, a job can be known from its record before dockerd has answered.
const CONTAINER_FOUND_WITHIN: Duration = Duration::from_secs(60);

pub fn locate(job: &Cgroup, first_pid: Option<u32>, containers: &Containers) -> Vec<Location> {
    let mut members = job.processes();
    members.sort_unstable();
    let first = first_pid.map(|pid| pid as i32).filter(|pid| members.contains(pid));
    let children = first.into_iter().chain(members.iter().copied().take(PROCESSES_TRIED));
    let parents = children.filter_map(|pid| Some(Process::new(pid).ok()?.status().ok()?.ppid));
    let mut outside = parents.filter(|pid| members.binary_search(pid).is_err());
    outside.find_map(of_starter).or_else(|| of_container(job, containers)).unwrap_or_default()
}

fn of_container(job: &Cgroup, containers: &Containers) -> Option<Vec<Location>> {
    let deadline = Instant::now() + CONTAINER_FOUND_WITHIN;
    while containers.at(&job.path).is_none() && !containers.is_complete() && Instant::now() < deadline {
        sleep(Duration::from_millis(200));
    }
    let container = containers.at(&job.path)?;
    Some(of_starter(container.starter)?.into_iter().chain(container.writable_layer.map(Location::Path)).collect())
}

/// Whether the starter's scratch directory is one level below its own. `None` if the process is no starter.
pub fn is_nested(pid: i32) -> Option<bool> {
    let process = Process::new(pid).ok()?;
    process.status().ok().filter(|status| status.name == "condor_starter" && status.ruid == 0)?;
    let directory = process.cwd().ok()?;
    let is_nested = directory.ends_with(format!("dir_{pid}/scratch"));
    (is_nested || directory.ends_with(format!("dir_{pid}"))).then_some(is_nested)
}

/// `None` if it is no starter.
fn of_starter(pid: i32) -> Option<Vec<Location>> {
    // The job also owns `user`, beside `scratch`.
    let is_nested = is_nested(pid)?;
    let device = |path| rustix::fs::stat(format!("/proc/{pid}/cwd/{path}")).ok().map(|status| status.st_dev);
    let has_a_volume = device(".")? != device("..")?;
    let tree = if is_nested { Some("..") } else { Some(".").filter(|_| !has_a_volume) };
    let tree = tree.map(|path| Location::SeenBy { pid, path });
    Some(has_a_volume.then_some(Location::VolumeOf(pid)).into_iter().chain(tree).collect())
}
