//! Finds the watched mounts that are slow for all jobs, so that no job is blamed for waiting on one.

use std::{collections::BTreeMap, time::Duration};

use crate::{
    core::{
        job::{Job, Jobs, MountLoad},
        messages::{Level, Outbox},
    },
    model::{MountView, WatchedMount},
};

/// A storm and its one neighbour are not "most jobs".
const FEWEST_WAITING_JOBS: usize = 3;
/// A job that storms with this share of a mount's operations is the likely cause of the others' waits.
const NEARLY_ALL: f64 = 0.75;

/// Brings the job's loads up to date with its sample. `storm_rate` is the job's threshold for `io_storm`.
pub fn take_reading(job: &mut Job, storm_rate: f64, read_at: Duration) {
    for volume in job.sample.io.volumes.iter().flatten() {
        let Some((operations, wait_seconds)) = volume.operations.zip(volume.wait_seconds) else { continue };
        let latest = MountLoad { read_at, operations, wait_seconds, ..MountLoad::default() };
        job.mount_loads.entry(volume.mount.clone()).or_insert(latest).advance(latest, storm_rate);
    }
}

pub fn busiest_of(job: &Job) -> Option<&str> {
    let used = job.mount_loads.iter().filter(|(_, load)| load.rate > 0.0);
    used.max_by(|(_, a), (_, b)| a.rate.total_cmp(&b.rate)).map(|(mount, _)| mount.as_str())
}

#[derive(Default)]
pub struct Mounts {
    watched: BTreeMap<String, WatchedMount>,
    /// The mounts that running jobs have used.
    pub views: Vec<MountView>,
}

impl Mounts {
    pub fn set_watched(&mut self, watched: Vec<WatchedMount>) {
        self.watched = watched.into_iter().map(|watched| (watched.mount.clone(), watched)).collect();
    }

    /// Runs once a tick.
    pub fn review(&mut self, jobs: &Jobs, out: &mut Outbox) {
        let mut by_mount = BTreeMap::<&str, Vec<&MountLoad>>::new();
        for (mount, load) in jobs.iter().flat_map(|job| &job.mount_loads) {
            by_mount.entry(mount).or_default().extend(load.is_in_use().then_some(load));
        }
        let view = |(mount, loads): (&str, Vec<&MountLoad>)| {
            let watched = self.watched.get(mount)?.clone();
            let waiting_jobs = loads.iter().filter(|load| load.is_waiting()).count();
            Some(MountView { watched, jobs: loads.len(), waiting_jobs, slow: is_slow(&loads) })
        };
        let views: Vec<_> = by_mount.into_iter().filter_map(view).collect();
        for view in views.iter().filter(|view| view.slow && !self.is_slow(&view.watched.mount)) {
            out.log(Level::Warning, None, None, view.slowness());
        }
        self.views = views;
    }

    fn is_slow(&self, mount: &str) -> bool {
        self.views.iter().any(|view| view.slow && view.watched.mount == mount)
    }

    /// A slow mount for which the job is waiting.
    pub fn slow_for<'a>(&self, job: &'a Job) -> Option<&'a String> {
        job.mount_loads.iter().find(|(mount, load)| load.is_waiting() && self.is_slow(mount)).map(|(mount, _)| mount)
    }
}

/// `loads` are those of the jobs that use the mount.
fn is_slow(loads: &[&MountLoad]) -> bool {
    let waiting_jobs = loads.iter().filter(|load| load.is_waiting()).count();
    let rate: f64 = loads.iter().map(|load| load.rate).sum();
    let has_a_cause = loads.iter().any(|load| load.is_storm && load.rate >= NEARLY_ALL * rate);
    waiting_jobs >= FEWEST_WAITING_JOBS && 2 * waiting_jobs > loads.len() && !has_a_cause
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_is_slow_when_most_of_several_jobs_wait_and_no_one_storm_explains_it() {
        let load = |rate, waiting| MountLoad { rate, waiting, is_storm: rate >= 1000.0, ..MountLoad::default() };
        let (waiting, working, storm) = (&load(50.0, 0.9), &load(50.0, 0.1), &load(5000.0, 0.9));
        assert!(is_slow(&[waiting, waiting, waiting, working]) && is_slow(&[storm, storm, storm]));
        assert!(!is_slow(&[waiting, waiting]) && !is_slow(&[[waiting; 3], [working; 3]].concat()));
        assert!(!is_slow(&[storm, waiting, waiting, waiting]));
    }
}
