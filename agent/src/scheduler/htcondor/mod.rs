//! HTCondor's jobs. Identity and requests come from the startd, because a job can rewrite its own ad files.

mod ads;
mod cgroups;
pub mod checkup;
pub mod drop_in;
pub mod limits;
pub mod relay;
mod start_log;
mod startd;
mod starter;
pub mod tools;
pub mod wrapper;

use std::{
    path::PathBuf,
    pin::Pin,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use tokio::sync::{Notify, watch};

use self::startd::{Poller, Requests, View};
use super::{Eviction, Identification, Inquiry, Scheduler, Sighting, Standing};
use crate::{
    config,
    model::{Identity, JobSpec, Request},
    policy::claims::PoolCount,
    sensors::Watch,
};

/// A cgroup that the startd has not listed by then belongs to something else, such as a local universe job.
const LISTED_WITHIN: Duration = Duration::from_secs(10);

/// A startd that has been silent for longer is not taken to be retiring a job.
const ANSWERS_LAST: Duration = Duration::from_secs(120);

pub struct Htcondor {
    view: watch::Receiver<View>,
    requests: Arc<Requests>,
}

impl Htcondor {
    pub async fn start(config: &config::Htcondor, wake_engine: Arc<Notify>) -> Self {
        let (sender, view) = watch::channel(View::default());
        let requests = Arc::<Requests>::default();
        let mut poller = Poller { view: sender, requests: requests.clone(), wake_engine, address: String::new() };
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
        let pinned_by_scheduler = view.knobs.set_affinity();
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
        let mut candidates = answer
            .iter()
            .flat_map(|answer| answer.slots.values())
            .map(|slot| &slot.job)
            .chain(finished.map(|entry| &entry.job));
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
            pinned_by_scheduler,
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
        match job.slot.as_ref().and_then(|slot| answer.slots.get(slot)) {
            Some(slot) if !slot.job.identity.is_same_run(job) => Standing::Replaced,
            Some(slot) if slot.standing == Standing::Retiring && answer.received.elapsed() > ANSWERS_LAST => {
                Standing::Running
            }
            Some(slot) => slot.standing,
            None => Standing::Gone,
        }
    }

    fn roster(&self, wanted: &dyn Fn(&Identity) -> bool) -> Vec<JobSpec> {
        let view = self.view.borrow();
        let (Some(latest), Some(earlier)) = (&view.running, &view.earlier) else { return Vec::new() };
        let ran_before =
            |name, job: &Identity| earlier.slots.get(name).is_some_and(|slot| slot.job.identity.is_same_run(job));
        let slots = latest
            .slots
            .iter()
            .filter(|(name, slot)| wanted(&slot.job.identity) && ran_before(*name, &slot.job.identity));
        slots.map(|(_, slot)| slot.job.clone()).collect()
    }

    fn cause_of_end(&self, job: &Identity) -> Inquiry {
        let (log, job) = (PathBuf::from(self.view.borrow().knobs.get("STARTD_LOG")), job.clone());
        Box::new(move || Some(("htcondor", start_log::cause_of_end(&log, job.short_slot()?, job.id.as_ref()?)?)))
    }

    fn scratch_root(&self) -> Option<PathBuf> {
        Some(PathBuf::from(self.view.borrow().knobs.get("EXECUTE"))).filter(|directory| directory.is_absolute())
    }

    fn count(&self, limit: &str) -> Pin<Box<dyn Future<Output = Result<PoolCount>> + Send>> {
        let name = limit.to_owned();
        Box::pin(async move {
            let knob = format!("{}_LIMIT", name.to_uppercase());
            let limit = tools::output("condor_config_val", &["-negotiator", &knob]).await?;
            let limit = limit
                .trim()
                .parse()
                .ok()
                .with_context(|| format!("the negotiator's {knob} is {:.40?}, not a number", limit.trim()))?;
            ads::pool_count(&limits::holders("").await?, &name, limit)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{
        ads::{Finished, Slot},
        startd::Answer,
        *,
    };

    const PATH: &str = "/htcondor/condor_execute_slot1@node";

    fn job(id: &str) -> JobSpec {
        let identity = Identity { global_id: Some(id.into()), slot: Some("slot1@node".into()), ..Identity::default() };
        JobSpec { identity, ..JobSpec::default() }
    }

    /// A startd that was asked at second 20, answered at 21, and has job `old` in its history with process 7.
    fn scheduler(running: &[&str]) -> (Htcondor, impl Fn(u64) -> Instant + use<>) {
        let start = Instant::now();
        let at = move |second| start + Duration::from_secs(second);
        let slot = |id: &&str| ("slot1@node".into(), Slot { job: job(id), standing: Standing::Running });
        let answer = Answer { asked: at(20), received: at(21), slots: running.iter().map(slot).collect() };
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
