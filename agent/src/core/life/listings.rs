//! What each of a scheduler's daemons has last said of its jobs. One daemon can fall silent while the others answer.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use crate::{
    core::job::Job,
    model::{Activity, Identity, Listed, Listing, Source},
};

/// A scheduler that has been silent for longer than this is not taken to be running a job.
pub const ANSWERS_LAST: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Listings {
    /// Each daemon's last answer, or `None` for a daemon that has not answered yet.
    answers: BTreeMap<Source, BTreeMap<String, Option<Answer>>>,
    /// The runs whose ends have lately gone into the journal, the oldest first.
    ended: VecDeque<(Duration, Identity)>,
}

/// One daemon's last listing.
pub struct Answer {
    pub asked: Duration,
    pub received: Duration,
    /// Sorted by [`Identity::run`].
    runs: Vec<ListedRun>,
    /// The [`Identity::slot_host`] of every job that the daemon has listed so far.
    slot_hosts: BTreeSet<String>,
}

pub struct ListedRun {
    pub listed: Listed,
    /// When the first listing with this run came.
    pub since: Duration,
    /// The run is new in this listing, or its activity or its gaps are.
    pub has_changed: bool,
    /// The listing before had the run too.
    is_settled: bool,
}

impl Listings {
    pub fn insert(&mut self, Listing { source, daemon, daemons, asked, received, running }: Listing) {
        let answers = self.answers.entry(source).or_default();
        *answers = daemons.into_iter().map(|name| answers.remove_entry(&name).unwrap_or((name, None))).collect();
        // The other daemons' changes were news when their own listings came.
        answers.values_mut().flatten().flat_map(|answer| &mut answer.runs).for_each(|run| run.has_changed = false);

        let answer = answers.entry(daemon).or_default();
        let earlier = answer.take();
        let compare = |listed: Listed| {
            let before = earlier.as_ref().and_then(|earlier| earlier.run(&listed.spec.identity));
            let is_the_same =
                |run: &ListedRun| run.listed.activity == listed.activity && run.listed.gaps == listed.gaps;
            ListedRun {
                since: before.map_or(received, |before| before.since),
                has_changed: !before.is_some_and(is_the_same),
                is_settled: before.is_some(),
                listed,
            }
        };
        let mut runs: Vec<_> = running.into_iter().map(compare).collect();
        runs.sort_by(|a, b| a.listed.spec.identity.run().cmp(&b.listed.spec.identity.run()));
        let mut slot_hosts = earlier.map(|earlier| earlier.slot_hosts).unwrap_or_default();
        slot_hosts.extend(runs.iter().filter_map(|run| run.listed.spec.identity.slot_host()).map(String::from));
        *answer = Some(Answer { asked, received, runs, slot_hosts });
    }

    pub fn note_end(&mut self, run: &Identity, now: Duration) {
        while self.ended.pop_front_if(|(at, _)| now > *at + ANSWERS_LAST).is_some() {}
        self.ended.push_back((now, run.clone()));
        // The last answer of a silent daemon must not bring the run back as a job that has no cgroup.
        for answer in self.answers.values_mut().flat_map(BTreeMap::values_mut).flatten() {
            if let Some(index) = answer.position(run) {
                answer.runs[index].is_settled = false;
            }
        }
    }

    pub fn has_ended(&self, run: &Identity) -> bool {
        self.ended.iter().any(|(_, ended)| ended.is_same_run(run))
    }

    /// The last answer of the job's own daemon. If that daemon is unknown, the job may be any daemon's, so this returns
    /// the oldest answer, and `None` while some daemon has given none.
    pub fn about(&self, job: &Job) -> Option<&Answer> {
        let answers = self.answers.get(&job.source())?.values().map(Option::as_ref);
        let is_its = |answer: &&Answer| match job.spec.identity.slot_host() {
            Some(host) => answer.slot_hosts.contains(host),
            None => answer.with_cgroup(&job.past.path).is_some(),
        };
        let own = answers.clone().flatten().filter(is_its).max_by_key(|answer| answer.asked);
        own.or_else(|| answers.min_by_key(|answer| answer.map(|answer| answer.asked))?)
    }

    /// The job as its daemon last listed it, however long ago.
    pub fn listed(&self, job: &Job) -> Option<&Listed> {
        Some(&self.about(job)?.run(&job.spec.identity)?.listed)
    }

    pub fn activity(&self, job: &Job) -> Activity {
        self.listed(job).map(|listed| listed.activity).unwrap_or_default()
    }

    fn all(&self) -> impl Iterator<Item = &Answer> {
        self.answers.values().flat_map(BTreeMap::values).flatten()
    }

    pub fn is_any_suspended_in(&self, path: &str) -> bool {
        self.all().filter_map(|answer| answer.with_cgroup(path)).any(|run| run.listed.activity == Activity::Suspended)
    }

    /// The jobs that have been in two listings in a row, with or without a cgroup.
    pub fn settled(&self) -> impl Iterator<Item = &Listed> {
        self.all().flat_map(|answer| &answer.runs).filter(|run| run.is_settled).map(|run| &run.listed)
    }
}

impl Answer {
    fn position(&self, run: &Identity) -> Option<usize> {
        self.runs.binary_search_by(|other| other.listed.spec.identity.run().cmp(&run.run())).ok()
    }

    pub fn run(&self, run: &Identity) -> Option<&ListedRun> {
        self.runs.get(self.position(run)?)
    }

    pub fn with_cgroup(&self, path: &str) -> Option<&ListedRun> {
        self.runs.iter().find(|run| run.listed.has_cgroup(path))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    fn from(daemon: &str, second: u64, running: Vec<Listed>) -> Listing {
        Listing { daemon: daemon.into(), daemons: ["node".into(), "other".into()].into(), ..listing(second, running) }
    }

    #[test]
    fn a_run_is_news_when_it_is_new_or_its_activity_or_gaps_are() {
        let suspended = Listed { activity: Activity::Suspended, ..listed(1) };
        let with_a_gap = Listed { gaps: vec![GapKind::Cgroup.because("", "")], ..suspended.clone() };
        let mut listings = Listings::default();
        let facts = [listed(1), listed(1), suspended, with_a_gap].map(|listed| {
            listings.insert(listing(20, [listed]));
            let has_changed = listings.about(&job(1)).unwrap().run(&spec(1).identity).unwrap().has_changed;
            (has_changed, listings.settled().count(), listings.is_any_suspended_in(&path(1)))
        });
        assert_eq!(facts, [(true, 0, false), (false, 1, false), (true, 1, true), (true, 1, true)]);
        assert_eq!([job(1), job(2)].map(|job| listings.activity(&job)), [Activity::Suspended, Activity::Running]);
    }

    #[test]
    fn a_job_has_its_own_daemons_answer_and_a_job_of_no_known_daemon_the_oldest() {
        let mut listings = Listings::default();
        let asked = |listings: &Listings| {
            [job(1), unnamed(1), unnamed(2)].map(|job| listings.about(&job).map(|answer| answer.asked.as_secs()))
        };
        listings.insert(from("node", 20, vec![listed(1)]));
        assert_eq!(asked(&listings), [Some(20), Some(20), None]);
        listings.insert(from("other", 15, vec![]));
        listings.insert(from("node", 30, vec![]));
        assert_eq!(asked(&listings), [Some(30), Some(15), Some(15)]);
    }

    #[test]
    fn an_end_is_remembered_for_as_long_as_an_answer_lasts() {
        let mut listings = Listings::default();
        let remembered = [(1, 20), (2, 140), (3, 141)].map(|(number, second)| {
            listings.note_end(&spec(number).identity, at(second));
            listings.has_ended(&spec(1).identity)
        });
        assert_eq!(remembered, [true, true, false]);
    }
}
