//! What each job has lately done on the watched mounts, and which of those are slow for all.

use std::{collections::BTreeMap, time::Duration};

use super::{effect::Level, job::Job, outbox::Outbox};
use crate::model::{JobKey, MountView, WatchedMount};

const WINDOW: Duration = Duration::from_millis(2900);
/// Of a job's time.
const WAITING: f64 = 0.5;
/// A storm and its one neighbour are not "most jobs".
const FEWEST_WAITING_JOBS: usize = 3;
/// A job that storms with this share of a mount's operations is the likely cause of the others' waits.
const NEARLY_ALL: f64 = 0.75;

#[derive(Default)]
pub struct Mounts {
    watched: BTreeMap<String, WatchedMount>,
    jobs: BTreeMap<JobKey, BTreeMap<String, Load>>,
    views: Vec<MountView>,
}

/// One job's on one mount.
#[derive(Clone, Copy, Default)]
struct Load {
    read_at: Duration,
    operations: u64,
    wait_seconds: f64,
    /// These are of the last window.
    rate: f64,
    waiting: f64,
    is_storm: bool,
}

impl Load {
    fn is_waiting(&self) -> bool {
        self.waiting >= WAITING
    }
}

/// `loads` are those of the jobs that use the mount.
fn is_slow(loads: &[&Load]) -> bool {
    let waiting_jobs = loads.iter().filter(|load| load.is_waiting()).count();
    let rate: f64 = loads.iter().map(|load| load.rate).sum();
    let has_a_cause = loads.iter().any(|load| load.is_storm && load.rate >= NEARLY_ALL * rate);
    waiting_jobs >= FEWEST_WAITING_JOBS && 2 * waiting_jobs > loads.len() && !has_a_cause
}

impl Mounts {
    pub fn set_watched(&mut self, watched: Vec<WatchedMount>) {
        self.watched = watched.into_iter().map(|watched| (watched.mount.clone(), watched)).collect();
    }

    /// `storm_rate` is the job's threshold for `io_storm`.
    pub fn take_reading(&mut self, job: &Job, storm_rate: f64, now: Duration) {
        for volume in job.sample.io.volumes.iter().flatten() {
            let Some((operations, wait_seconds)) = volume.operations.zip(volume.wait_seconds) else { continue };
            let first = Load { read_at: now, operations, wait_seconds, ..Load::default() };
            let load = self.jobs.entry(job.key).or_default().entry(volume.mount.clone()).or_insert(first);
            if now >= load.read_at + WINDOW {
                let seconds = (now - load.read_at).as_secs_f64();
                let rate = operations.saturating_sub(load.operations) as f64 / seconds;
                *load = Load {
                    rate,
                    waiting: (wait_seconds - load.wait_seconds) / seconds,
                    is_storm: rate >= storm_rate,
                    ..first
                };
            }
        }
    }

    pub fn remove(&mut self, key: JobKey) {
        self.jobs.remove(&key);
    }

    /// Once a tick.
    pub fn review(&mut self, out: &mut Outbox) {
        let mut by_mount = BTreeMap::<&str, Vec<&Load>>::new();
        for (mount, load) in self.jobs.values().flatten() {
            by_mount.entry(mount).or_default().extend((load.rate > 0.0 || load.waiting > 0.0).then_some(load));
        }
        let view = |(mount, loads): (&str, Vec<&Load>)| {
            let (waiting_jobs, slow) = (loads.iter().filter(|load| load.is_waiting()).count(), is_slow(&loads));
            Some(MountView { watched: self.watched.get(mount)?.clone(), jobs: loads.len(), waiting_jobs, slow })
        };
        let views: Vec<_> = by_mount.into_iter().filter_map(view).collect();
        for view in views.iter().filter(|view| view.slow && !self.is_slow(&view.watched.mount)) {
            out.log(Level::Warning, None, None, view.slowness());
        }
        self.views = views;
    }

    pub fn views(&self) -> &[MountView] {
        &self.views
    }

    fn is_slow(&self, mount: &str) -> bool {
        self.views.iter().any(|view| view.slow && view.watched.mount == mount)
    }

    fn of(&self, key: JobKey) -> impl Iterator<Item = (&String, &Load)> {
        self.jobs.get(&key).into_iter().flatten()
    }

    /// One that the job is waiting for.
    pub fn slow_for(&self, key: JobKey) -> Option<&String> {
        self.of(key).find(|(mount, load)| load.is_waiting() && self.is_slow(mount)).map(|(mount, _)| mount)
    }

    pub fn busiest_of(&self, key: JobKey) -> Option<&str> {
        let busiest = self.of(key).filter(|(_, load)| load.rate > 0.0).max_by(|a, b| a.1.rate.total_cmp(&b.1.rate));
        busiest.map(|(mount, _)| mount.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_is_slow_when_most_of_several_jobs_wait_and_no_one_storm_explains_it() {
        let load = |rate, waiting| Load { rate, waiting, is_storm: rate >= 1000.0, ..Load::default() };
        let (waiting, working, storm) = (&load(50.0, 0.9), &load(50.0, 0.1), &load(5000.0, 0.9));
        assert!(is_slow(&[waiting, waiting, waiting, working]) && is_slow(&[storm, storm, storm]));
        assert!(!is_slow(&[waiting, waiting]) && !is_slow(&[[waiting; 3], [working; 3]].concat()));
        assert!(!is_slow(&[storm, waiting, waiting, waiting]));
    }
}
