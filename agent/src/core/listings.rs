//! What each of a batch system's daemons has last said of its jobs. One can fall silent while the others answer.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use super::job::Job;
use crate::model::{Activity, Identity, Listed, Listing, Source};

/// A scheduler that has been silent for longer is not taken to be running a job.
pub const ANSWERS_LAST: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Listings {
    /// By daemon. `None` for one that has not answered yet.
    latest: BTreeMap<Source, BTreeMap<String, Option<Latest>>>,
    /// The runs whose ends have lately gone into the journal, oldest first.
    ended: VecDeque<(Duration, Identity)>,
}

pub struct Latest {
    pub asked: Duration,
    pub received: Duration,
    by_slot: BTreeMap<Option<String>, Slot>,
    /// Of every slot that the daemon has listed so far.
    slot_hosts: BTreeSet<String>,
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
    pub fn insert(
        &mut self,
        Listing { source, daemon, daemons, asked, received, running }: Listing,
    ) -> BTreeSet<Option<String>> {
        let answers = self.latest.entry(source).or_default();
        *answers = daemons.into_iter().map(|name| answers.remove_entry(&name).unwrap_or((name, None))).collect();
        let latest = answers.entry(daemon).or_default();
        let (earlier, mut changed) = (latest.as_ref(), BTreeSet::new());
        let mut slot_hosts = earlier.map(|earlier| earlier.slot_hosts.clone()).unwrap_or_default();
        slot_hosts.extend(running.iter().filter_map(|job| job.spec.identity.slot_host()).map(String::from));
        let slot = |job: Listed| {
            let before = earlier.and_then(|earlier| earlier.find(&job.spec.identity));
            let is_the_same = before.is_some_and(|before| (before.activity, &before.gaps) == (job.activity, &job.gaps));
            changed.extend((!is_the_same).then(|| job.spec.identity.slot.clone()));
            let since = before.and(earlier).and_then(|earlier| earlier.since(&job)).unwrap_or(received);
            (job.spec.identity.slot.clone(), Slot { job, is_settled: before.is_some(), since })
        };
        let by_slot = running.into_iter().map(slot).collect();
        *latest = Some(Latest { asked, received, by_slot, slot_hosts });
        changed
    }

    pub fn note_end(&mut self, run: &Identity, now: Duration) {
        while self.ended.pop_front_if(|(at, _)| now > *at + ANSWERS_LAST).is_some() {}
        self.ended.extend(run.source.is_batch_system().then(|| (now, run.clone())));
        // The last word of a silent daemon must not bring the run back as one that has no cgroup.
        let slots = self.latest.values_mut().flat_map(BTreeMap::values_mut).flatten();
        for slot in slots.filter_map(|latest| latest.by_slot.get_mut(&run.slot)) {
            slot.is_settled &= !slot.job.spec.identity.is_same_run(run);
        }
    }

    pub fn has_ended(&self, run: &Identity) -> bool {
        self.ended.iter().any(|(_, ended)| ended.is_same_run(run))
    }

    /// The last answer of the job's own daemon. Where that is unknown, the job may be any daemon's, so this gives the
    /// oldest answer, and none while some daemon has given none.
    pub fn about(&self, job: &Job) -> Option<&Latest> {
        let answers = self.latest.get(&job.source())?.values().map(Option::as_ref);
        let is_its = |latest: &&Latest| match job.spec.identity.slot_host() {
            Some(host) => latest.slot_hosts.contains(host),
            None => latest.with_cgroup(&job.past.path).is_some(),
        };
        let own = answers.clone().flatten().filter(is_its).max_by_key(|latest| latest.asked);
        own.or_else(|| answers.min_by_key(|latest| latest.map(|latest| latest.asked))?)
    }

    /// As its daemon last said, however long ago.
    pub fn activity(&self, job: &Job) -> Activity {
        self.about(job).and_then(|latest| latest.find(&job.spec.identity)).map(|job| job.activity).unwrap_or_default()
    }

    fn all(&self) -> impl Iterator<Item = &Latest> {
        self.latest.values().flat_map(BTreeMap::values).flatten()
    }

    pub fn is_any_suspended_in(&self, path: &str) -> bool {
        self.all().filter_map(|latest| latest.with_cgroup(path)).any(|job| job.activity == Activity::Suspended)
    }

    /// The jobs that have run for a while, with or without a cgroup.
    pub fn settled(&self) -> impl Iterator<Item = &Listed> {
        self.all().flat_map(|latest| latest.by_slot.values()).filter(|slot| slot.is_settled).map(|slot| &slot.job)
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
