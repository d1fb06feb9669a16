//! Builds the snapshot that scrapes and the control socket answer from.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use super::Engine;
use crate::model::{JobState, JobView, Snapshot};

/// A job is listed without a name only if its scheduler is slower than this.
const NAMELESS_AFTER: Duration = Duration::from_secs(10);
const VISITOR_SILENT_FOR: Duration = Duration::from_secs(5);

/// The jobs of `slotguard run`, which guard themselves and report here to be listed.
#[derive(Clone, Default)]
pub struct Visitors(Arc<Mutex<BTreeMap<Option<String>, (Instant, JobView)>>>);

impl Visitors {
    pub fn report(&self, job: JobView) {
        self.0.lock().expect("no holder panics").insert(job.identity.global_id.clone(), (Instant::now(), job));
    }

    fn current(&self, now: Instant, keep_ended: Duration) -> Vec<JobView> {
        let mut visitors = self.0.lock().expect("no holder panics");
        visitors.retain(|_, (heard, job)| {
            now - *heard <= if job.state == JobState::Ended { keep_ended } else { VISITOR_SILENT_FOR }
        });
        visitors.values().map(|(_, job)| job.clone()).collect()
    }
}

impl Engine {
    pub(super) fn publish(&self, now: Instant) {
        let mode = self.config.mode;
        let running = self.jobs.values().filter(|job| {
            job.started.is_some_and(|started| job.known_since.is_some() || now - started > NAMELESS_AFTER)
        });
        let ended = self.ended.iter().rev().filter(|job| job.known_since.is_some());
        let mut jobs: Vec<JobView> = running.chain(ended).map(|job| job.view(mode)).collect();
        jobs.extend(self.visitors.current(now, self.config.scrape_interval));
        jobs.extend(self.unguarded());

        // A job that runs again on the same slot takes over the series of its earlier run.
        let mut seen = HashSet::new();
        jobs.retain(|job| {
            job.identity.id.is_none() || seen.insert((job.identity.id.clone(), job.identity.slot.clone()))
        });
        self.snapshots.send_replace(Arc::new(Snapshot {
            mode,
            jobs,
            probes: self.probes.statuses.clone(),
            events_lost: self.events_lost.clone(),
            actions: self.actions.clone(),
        }));
    }

    /// Jobs that a scheduler runs with no cgroup for us to guard.
    fn unguarded(&self) -> Vec<JobView> {
        if self.jobs.values().any(|job| job.known_since.is_none() && job.started.is_some()) {
            return Vec::new();
        }
        let guarded: HashSet<_> =
            self.jobs.values().chain(&self.ended).map(|job| &job.spec.identity.global_id).collect();
        let roster = self.schedulers.iter().flat_map(|scheduler| scheduler.roster());
        roster
            .filter(|job| !guarded.contains(&job.identity.global_id))
            .map(|job| JobView {
                identity: job.identity,
                request: job.request,
                state: JobState::Unguarded,
                ..JobView::default()
            })
            .collect()
    }
}
