//! What each batch system has last said of its jobs.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use super::job::Job;
use crate::model::{Activity, Identity, Listed, Listing, Source};

/// A scheduler that has been silent for longer is not taken to be running or retiring a job.
pub const ANSWERS_LAST: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Listings {
    latest: BTreeMap<Source, Latest>,
    /// The runs whose ends have lately gone into the journal, oldest first.
    ended: VecDeque<(Duration, Identity)>,
}

pub struct Latest {
    pub asked: Duration,
    pub received: Duration,
    by_slot: BTreeMap<Option<String>, Slot>,
}

struct Slot {
    job: Listed,
    /// The listing before had the same run.
    is_settled: bool,
    /// When the first listing with it came.
    since: Duration,
}

impl Listings {
    /// Gives the slots whose job has changed, or does something else, or has other gaps.
    pub fn insert(&mut self, Listing { source, asked, received, running }: Listing) -> BTreeSet<Option<String>> {
        let (earlier, mut changed) = (self.latest.get(&source), BTreeSet::new());
        let slot = |job: Listed| {
            let before = earlier.and_then(|earlier| earlier.find(&job.spec.identity));
            let is_the_same = before.is_some_and(|before| (before.activity, &before.gaps) == (job.activity, &job.gaps));
            changed.extend((!is_the_same).then(|| job.spec.identity.slot.clone()));
            let since = before.and(earlier).and_then(|earlier| earlier.since(&job)).unwrap_or(received);
            (job.spec.identity.slot.clone(), Slot { job, is_settled: before.is_some(), since })
        };
        let by_slot = running.into_iter().map(slot).collect();
        self.latest.insert(source, Latest { asked, received, by_slot });
        changed
    }

    pub fn note_end(&mut self, run: &Identity, now: Duration) {
        while self.ended.pop_front_if(|(at, _)| now > *at + ANSWERS_LAST).is_some() {}
        self.ended.extend(run.source.is_batch_system().then(|| (now, run.clone())));
    }

    pub fn has_ended(&self, run: &Identity) -> bool {
        self.ended.iter().any(|(_, ended)| ended.is_same_run(run))
    }

    pub fn of(&self, source: Source) -> Option<&Latest> {
        self.latest.get(&source)
    }

    pub fn activity(&self, job: &Job, now: Duration) -> Activity {
        let Some(latest) = self.of(job.source()) else { return Activity::Running };
        match latest.find(&job.spec.identity).map(|job| job.activity) {
            Some(Activity::Retiring) if now > latest.received + ANSWERS_LAST => Activity::Running,
            activity => activity.unwrap_or_default(),
        }
    }

    pub fn is_any_suspended_in(&self, path: &str) -> bool {
        self.latest
            .values()
            .filter_map(|latest| latest.with_cgroup(path))
            .any(|job| job.activity == Activity::Suspended)
    }

    /// The jobs that have run for a while, with or without a cgroup.
    pub fn settled(&self) -> impl Iterator<Item = &Listed> {
        let slots = self.latest.values().flat_map(|latest| latest.by_slot.values());
        slots.filter(|slot| slot.is_settled).map(|slot| &slot.job)
    }
}

impl Latest {
    pub fn find(&self, run: &Identity) -> Option<&Listed> {
        self.by_slot.get(&run.slot).map(|slot| &slot.job).filter(|job| job.spec.identity.is_same_run(run))
    }

    pub fn since(&self, job: &Listed) -> Option<Duration> {
        self.by_slot.get(&job.spec.identity.slot).map(|slot| slot.since)
    }

    pub fn with_cgroup(&self, path: &str) -> Option<&Listed> {
        self.by_slot.values().map(|slot| &slot.job).find(|job| job.has_cgroup(path))
    }
}
