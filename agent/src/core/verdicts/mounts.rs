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
    use crate::core::fixtures::*;

    #[test]
    fn a_mount_is_slow_when_most_of_several_jobs_wait_and_no_one_storm_explains_it() {
        let load = |rate, waiting| MountLoad { rate, waiting, is_storm: rate >= 1000.0, ..MountLoad::default() };
        let (waiting, working, storm) = (&load(50.0, 0.9), &load(50.0, 0.1), &load(5000.0, 0.9));
        assert!(is_slow(&[waiting, waiting, waiting, working]) && is_slow(&[storm, storm, storm]));
        assert!(!is_slow(&[waiting, waiting]) && !is_slow(&[[waiting; 3], [working; 3]].concat()));
        assert!(!is_slow(&[storm, waiting, waiting, waiting]));
    }

    fn using(number: u64, loads: &[(&str, f64, f64)]) -> Job {
        let load = |&(mount, rate, waiting): &(&str, _, _)| {
            (mount.into(), MountLoad { rate, waiting, ..MountLoad::default() })
        };
        job_with(number, |job| job.mount_loads = loads.iter().map(load).collect())
    }

    #[test]
    fn a_mount_excuses_only_a_job_that_waits_for_it_while_it_is_slow() {
        let (jobs, mut mounts) = (
            table([1, 2, 3].map(|number| using(number, &[("/fast", 9.0, 0.0), ("/slow", 1.0, 0.9)]))),
            Mounts::default(),
        );
        mounts.set_watched(
            ["/fast", "/slow"].map(|mount| WatchedMount { mount: mount.into(), ..WatchedMount::default() }).into(),
        );
        mounts.review(&jobs, &mut outbox(20));
        let is_excused = |load| mounts.slow_for(&using(4, &[load])).is_some();
        assert_eq!(
            [("/slow", 0.0, 0.9), ("/slow", 9.0, 0.1), ("/fast", 0.0, 0.9)].map(is_excused),
            [true, false, false]
        );
        assert_eq!(
            [busiest_of(jobs.get(JobKey(1)).unwrap()), busiest_of(&using(4, &[("/slow", 0.0, 0.9)]))],
            [Some("/fast"), None]
        );
    }

    #[test]
    fn the_first_totals_of_a_mount_are_no_rate() {
        let mut job = job(1);
        for (second, operations, wait_seconds) in [(100, 5000, 50.0), (104, 5400, 51.0)] {
            let volume =
                VolumeIo { operations: Some(operations), wait_seconds: Some(wait_seconds), ..VolumeIo::default() };
            job.sample.io.volumes = Some(vec![volume]);
            take_reading(&mut job, 1000.0, at(second));
        }
        assert_eq!(job.mount_loads.values().map(|load| (load.rate, load.waiting)).collect::<Vec<_>>(), [(100.0, 0.25)]);
    }

    #[test]
    fn a_storm_explains_the_waits_from_three_quarters_of_the_operations_on() {
        let waiting = |rate, is_storm| MountLoad { rate, waiting: 0.9, is_storm, ..MountLoad::default() };
        let beside =
            |rate, is_storm| is_slow(&[&waiting(rate, is_storm), &waiting(500.0, false), &waiting(500.0, false)]);
        assert_eq!([beside(3000.0, true), beside(2999.0, true), beside(3000.0, false)], [false, true, true]);
    }
}
