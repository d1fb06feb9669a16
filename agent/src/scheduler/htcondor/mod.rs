//! HTCondor's jobs. Identity and requests come from the startd, because a job can rewrite its own ad files.

mod ads;
mod cgroups;
pub mod drop_in;
pub mod limits;
pub mod relay;
mod startd;
mod starter;
pub mod tools;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::{Notify, watch};

use self::startd::{Poller, Requests, View};
use super::{Eviction, Identification, Scheduler, Sighting, Standing};
use crate::{
    config,
    model::{Identity, JobSpec, Request},
    sensors::Watch,
};

/// A cgroup that the startd has not listed by then belongs to something else, such as a local universe job.
const LISTED_WITHIN: Duration = Duration::from_secs(10);

pub struct Htcondor {
    view: watch::Receiver<View>,
    requests: Arc<Requests>,
}

impl Htcondor {
    pub async fn start(config: &config::Htcondor, wake_engine: Arc<Notify>) -> Self {
        let (sender, view) = watch::channel(View::default());
        let requests = Arc::<Requests>::default();
        let mut poller = Poller {
            view: sender,
            requests: requests.clone(),
            wake_engine,
            knobs: Default::default(),
            address: String::new(),
        };
        // The poller tries again, and reports a failure then.
        let _ = poller.read_settings().await;
        tokio::spawn(poller.run(config.poll_interval));
        Self { view, requests }
    }
}

impl Scheduler for Htcondor {
    fn watches(&self) -> Vec<Watch> {
        self.view.borrow().directories.iter().flat_map(|directory| cgroups::watches(directory)).collect()
    }

    fn owns(&self, path: &str) -> bool {
        self.watches().iter().any(|watch| path.starts_with(&watch.prefix) && path.matches('/').count() == watch.level)
    }

    fn identify(&self, sighting: &Sighting) -> Identification {
        let view = self.view.borrow();
        let pinned_by_scheduler = view.sets_affinity;
        let on_this_slot = |job: &&JobSpec| {
            job.identity.slot.as_ref().is_some_and(|slot| cgroups::belongs_to_slot(sighting.path, slot))
        };

        // An answer from outside the cgroup's lifetime may be about the slot's previous or next job.
        let answer = view.running.as_ref().filter(|answer| {
            sighting.started.is_some_and(|started| started <= answer.asked)
                && sighting.last_alive.is_none_or(|last_alive| answer.received <= last_alive)
        });
        let finished = view
            .finished
            .iter()
            .filter(|entry| sighting.last_alive.is_some() && Some(entry.first_pid) == sighting.first_pid);
        let mut candidates = answer.iter().flat_map(|answer| &answer.jobs).chain(finished.map(|entry| &entry.job));
        if let Some(job) = candidates.find(on_this_slot) {
            let scratch = sighting.cgroup.and_then(|cgroup| starter::scratch(cgroup, sighting.first_pid));
            return Identification::Known(JobSpec { pinned_by_scheduler, scratch, ..job.clone() });
        }
        match (sighting.started, sighting.last_alive) {
            (Some(started), None) if answer.is_some_and(|answer| answer.asked > started + LISTED_WITHIN) => {
                return Identification::NotAJob;
            }
            (Some(_), None) => self.requests.running_jobs(),
            (_, Some(_)) => self.requests.finished_jobs(),
            (None, None) => {}
        }
        // The starter sets the weight to 100 for each CPU.
        let cpus =
            sighting.cgroup.and_then(|cgroup| cgroup.number("cpu.weight")).map_or(1, |weight| (weight / 100).max(1));
        Identification::Pending(JobSpec {
            request: Request { cpus: Some(cpus as u32), ..Request::default() },
            ..JobSpec::default()
        })
    }

    fn eviction(&self) -> Eviction {
        Eviction::ByScheduler
    }

    fn standing(&self, job: &Identity, known_since: Instant) -> Standing {
        let view = self.view.borrow();
        let Some(answer) = view.running.as_ref().filter(|answer| answer.asked > known_since) else {
            return Standing::Running;
        };
        match answer.jobs.iter().find(|other| other.identity.slot == job.slot) {
            Some(other) if other.identity.is_same_run(job) => Standing::Running,
            Some(_) => Standing::Replaced,
            None => Standing::Gone,
        }
    }

    fn roster(&self) -> Vec<JobSpec> {
        let view = self.view.borrow();
        let (Some(latest), Some(earlier)) = (&view.running, &view.earlier) else { return Vec::new() };
        let ran_before = |job: &&JobSpec| earlier.jobs.iter().any(|other| other.identity.is_same_run(&job.identity));
        latest.jobs.iter().filter(ran_before).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::{ads::Finished, startd::Answer, *};

    const PATH: &str = "/htcondor/condor_execute_slot1@node";

    fn job(id: &str) -> JobSpec {
        let identity = Identity { global_id: Some(id.into()), slot: Some("slot1@node".into()), ..Identity::default() };
        JobSpec { identity, ..JobSpec::default() }
    }

    /// A startd that was asked at second 20, answered at 21, and has job `old` in its history with process 7.
    fn scheduler(running: &[&str]) -> (Htcondor, impl Fn(u64) -> Instant + use<>) {
        let start = Instant::now();
        let at = move |second| start + Duration::from_secs(second);
        let answer = Answer { asked: at(20), received: at(21), jobs: running.iter().map(|id| job(id)).collect() };
        let finished = vec![Finished { first_pid: 7, job: job("old") }];
        let view = watch::channel(View { running: Some(answer), finished, ..View::default() }).1;
        (Htcondor { view, requests: Arc::default() }, at)
    }

    fn identify(running: &[&str], started: u64, last_alive: Option<u64>, first_pid: u32) -> Identification {
        let (scheduler, at) = scheduler(running);
        let (started, last_alive) = (Some(at(started)), last_alive.map(at));
        scheduler.identify(&Sighting { path: PATH, cgroup: None, started, last_alive, first_pid: Some(first_pid) })
    }

    #[test]
    fn a_cgroup_never_takes_the_name_of_a_neighbour_in_time() {
        assert_eq!(identify(&["new"], 19, None, 8), Identification::Known(job("new")));
        assert!(matches!(identify(&["previous"], 22, None, 8), Identification::Pending(_)));
        assert!(matches!(identify(&["next"], 15, Some(20), 8), Identification::Pending(_)));
        assert_eq!(identify(&["next"], 15, Some(20), 7), Identification::Known(job("old")));
    }

    #[test]
    fn a_cgroup_that_the_startd_never_lists_is_let_go() {
        assert!(matches!(identify(&[], 19, None, 8), Identification::Pending(_)));
        assert_eq!(identify(&[], 5, None, 8), Identification::NotAJob);
    }

    #[test]
    fn standing_follows_the_slot() {
        let standing = |running, known_since| {
            let (scheduler, at) = scheduler(running);
            scheduler.standing(&job("a").identity, at(known_since))
        };
        assert_eq!(standing(&["a"], 10), Standing::Running);
        assert_eq!(standing(&["b"], 10), Standing::Replaced);
        assert_eq!(standing(&[], 10), Standing::Gone);
        assert_eq!(standing(&["b"], 30), Standing::Running);
    }
}
