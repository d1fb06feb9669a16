//! When a change is worth an update of the collector, which is a *push*.
//!
//! A startd sends every slot's ad once in each `UPDATE_INTERVAL`. The relay earns somewhat fewer ads than that, saves some
//! up, and spends them on what matters most. A change that it cannot pay for arrives with the startd's own next update.

use std::{
    collections::BTreeMap,
    num::NonZeroU32,
    time::{Duration, Instant},
};

use crate::model::{Action, DiskUsage, JobView, Rule};

const PUSH_EVERY: Duration = Duration::from_secs(3);
/// Of the ads that the startd sends by itself. The rest leaves room for pushes that cannot wait.
const SHARE_EARNED: f64 = 0.8;
/// The ads that a relay starts with, and that even a small node can save up.
const SAVINGS: f64 = 60.0;
/// The pushes of every slot that a node can save up, where the site has set a rate.
const PUSHES_SAVED_AT_A_SET_RATE: f64 = 12.0;
/// A real change in disk usage is one by this share, and by this many bytes.
const REAL_SHARE: f64 = 0.2;
const REAL_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy)]
pub struct Terms {
    /// The startd's `UPDATE_INTERVAL`.
    pub update_interval: Duration,
    /// A rate that the site has set in place of the default.
    pub ads_per_minute: Option<NonZeroU32>,
    /// The startd can send some slots without the others.
    pub sends_single_slots: bool,
}

/// From the least to the most pressing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    Reading,
    Disk,
    /// A verdict that only reports has come, or any verdict has gone.
    Report,
    Verdict,
    /// Matchmaking depends on it.
    Urgent,
}

#[derive(Debug, PartialEq)]
pub struct Push {
    pub cause: Cause,
    /// `None` is every slot.
    pub slots: Option<Vec<String>>,
}

/// What the collector has of one job, as far as pushes go.
#[derive(Default)]
struct Slot {
    run: (Option<String>, Option<u64>),
    verdict: Option<(Rule, Action)>,
    disk_bytes: u64,
    /// As it was when the collector was last updated.
    sent_disk_bytes: u64,
    /// The most pressing change since then, and the time of the latest.
    waiting: Option<(Cause, Instant)>,
}

impl Slot {
    fn note(&mut self, cause: Cause, now: Instant) {
        self.waiting = Some((self.cause().map_or(cause, |earlier| earlier.max(cause)), now));
    }

    fn cause(&self) -> Option<Cause> {
        self.waiting.map(|(cause, _)| cause)
    }

    fn note_disk(&mut self, bytes: Option<u64>, now: Instant) {
        self.disk_bytes = bytes.unwrap_or(self.disk_bytes);
        let least = REAL_BYTES.max((self.sent_disk_bytes as f64 * REAL_SHARE) as u64);
        if self.waiting.is_none() && self.disk_change() >= least {
            self.note(Cause::Disk, now);
        }
    }

    fn disk_change(&self) -> u64 {
        self.disk_bytes.abs_diff(self.sent_disk_bytes)
    }

    fn note_sent(&mut self) {
        self.sent_disk_bytes = self.disk_bytes;
        self.waiting = None;
    }
}

pub struct Pacer {
    terms: Terms,
    slots: BTreeMap<String, Slot>,
    /// The most pressing change that concerns every slot.
    of_the_node: Option<Cause>,
    /// Some job could fail by a push, so the relay makes only those that matchmaking depends on.
    is_quiet: bool,
    /// In ads. It is negative while pushes that could not wait are paid off.
    balance: f64,
    counted_at: Instant,
    next_push: Instant,
}

impl Pacer {
    pub fn new(terms: Terms, now: Instant) -> Self {
        let balance = if terms.ads_per_minute.is_some() { f64::INFINITY } else { SAVINGS };
        Self {
            terms,
            slots: BTreeMap::new(),
            of_the_node: None,
            is_quiet: false,
            balance,
            counted_at: now,
            next_push: now,
        }
    }

    pub fn note_jobs(&mut self, jobs: &[JobView], now: Instant) {
        self.is_quiet = jobs.iter().any(|job| job.busy_slot().is_some() && job.at_risk_from_updates);
        let mut earlier = std::mem::take(&mut self.slots);
        for (name, job) in jobs.iter().filter_map(|job| Some((job.busy_slot()?, job))) {
            let run = (job.identity.global_id.clone(), job.identity.started_at);
            let mut slot = earlier.remove(name).filter(|slot| slot.run == run).unwrap_or_else(|| {
                // A job's start and its end each make the startd send that slot's ad, at least.
                self.balance += 1.0;
                Slot { run, ..Slot::default() }
            });
            let verdict = job.verdict.as_ref().map(|verdict| (verdict.rule.clone(), verdict.action));
            if slot.verdict != verdict {
                let does_more = verdict.as_ref().is_some_and(|(_, action)| *action > Action::Report);
                slot.note(if does_more { Cause::Verdict } else { Cause::Report }, now);
                slot.verdict = verdict;
            }
            slot.note_disk(job.sample.disk.bytes, now);
            self.slots.insert(name.into(), slot);
        }
    }

    pub fn note_disks(&mut self, disks: &[DiskUsage], now: Instant) {
        for disk in disks {
            self.slots.get_mut(&disk.slot).into_iter().for_each(|slot| slot.note_disk(disk.bytes, now));
        }
    }

    pub fn note_for_every_slot(&mut self, cause: Cause) {
        self.of_the_node = self.of_the_node.max(Some(cause));
    }

    /// The partitionable slot has an ad too.
    fn ads_of_every_slot(&self) -> f64 {
        (self.slots.len() + 1) as f64
    }

    fn most_saved(&self) -> f64 {
        match self.terms.ads_per_minute {
            Some(_) => PUSHES_SAVED_AT_A_SET_RATE * self.ads_of_every_slot(),
            None => SAVINGS.max(2.0 * self.ads_of_every_slot()),
        }
    }

    /// The ads that may be spent on that cause now. Each cause leaves something for those that are more pressing.
    fn available_for(&self, cause: Cause) -> f64 {
        let kept = match cause {
            Cause::Urgent => f64::NEG_INFINITY,
            _ if self.is_quiet => f64::INFINITY,
            Cause::Reading if self.terms.ads_per_minute.is_some() => 0.0,
            Cause::Reading => (SAVINGS / 2.0).max(2.0 * self.ads_of_every_slot()),
            Cause::Disk => 0.0,
            Cause::Report => -self.most_saved(),
            Cause::Verdict => -2.0 * self.most_saved(),
        };
        self.balance - kept
    }

    /// Whether any new reading could be pushed at once.
    pub fn has_ads_to_spare(&self) -> bool {
        self.available_for(Cause::Reading) >= self.ads_of_every_slot()
    }

    fn earn(&mut self, now: Instant) {
        let Terms { update_interval, ads_per_minute, .. } = self.terms;
        let by_default = SHARE_EARNED * self.ads_of_every_slot() / update_interval.as_secs_f64().max(1.0);
        let each_second = ads_per_minute.map_or(by_default, |ads| f64::from(ads.get()) / 60.0);
        let elapsed = now - std::mem::replace(&mut self.counted_at, now);
        self.balance = (self.balance + each_second * elapsed.as_secs_f64()).min(self.most_saved());
        let is_sent_anyway = |slot: &&mut Slot| slot.waiting.is_some_and(|(_, since)| now > since + update_interval);
        self.slots.values_mut().filter(is_sent_anyway).for_each(Slot::note_sent);
    }

    /// The push to make now, which is then paid for.
    pub fn take_push(&mut self, now: Instant) -> Option<Push> {
        self.earn(now);
        if now < self.next_push {
            return None;
        }
        let of_single_slots = self.single_slots().filter(|_| self.of_the_node != Some(Cause::Urgent));
        let push = of_single_slots.or_else(|| self.every_slot())?;
        // Where slots go singly, the startd sends its own ad with them.
        let cost = push.slots.as_ref().map_or(self.ads_of_every_slot(), |slots| (slots.len() + 1) as f64);
        let deepest_debt =
            if push.cause == Cause::Urgent { self.balance.min(-self.most_saved()) } else { f64::NEG_INFINITY };
        self.balance = (self.balance - cost).max(deepest_debt);
        self.next_push = now + PUSH_EVERY;
        self.of_the_node.take_if(|_| push.slots.is_none());
        let is_sent = |name: &String| push.slots.as_ref().is_none_or(|slots| slots.contains(name));
        self.slots.iter_mut().filter(|(name, _)| is_sent(name)).for_each(|(_, slot)| slot.note_sent());
        Some(push)
    }

    fn every_slot(&self) -> Option<Push> {
        let cause = self.slots.values().filter_map(Slot::cause).chain(self.of_the_node).max()?;
        (self.available_for(cause) >= self.ads_of_every_slot()).then_some(Push { cause, slots: None })
    }

    /// As many as can be paid for: the most pressing first, and then the largest changes.
    fn single_slots(&self) -> Option<Push> {
        let slots = self.slots.iter().filter(|_| self.terms.sends_single_slots);
        let mut waiting: Vec<_> =
            slots.filter_map(|(name, slot)| Some((slot.cause()?, slot.disk_change(), name))).collect();
        waiting.sort_by(|a, b| b.cmp(a));
        let paid_for =
            waiting.iter().zip(2..).take_while(|((cause, ..), cost)| self.available_for(*cause) >= f64::from(*cost));
        let slots: Vec<String> = paid_for.map(|((.., name), _)| (*name).clone()).collect();
        let cause = waiting.first().filter(|_| !slots.is_empty())?.0;
        Some(Push { cause, slots: Some(slots) })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::scheduler::htcondor::attributes::samples::{bomb, using};

    struct Node {
        pacer: Pacer,
        jobs: Vec<JobView>,
        now: Instant,
        ads: usize,
    }

    impl Node {
        fn new(jobs: usize, ads_per_minute: u32, sends_single_slots: bool) -> Self {
            let (update_interval, now) = (Duration::from_secs(300), Instant::now());
            let terms = Terms { update_interval, ads_per_minute: NonZeroU32::new(ads_per_minute), sends_single_slots };
            let job = |number| {
                let mut job = using(0);
                job.identity.slot = Some(format!("slot1_{number}"));
                job
            };
            Self { pacer: Pacer::new(terms, now), jobs: (0..jobs).map(job).collect(), now, ads: 0 }
        }

        /// Some reading has always moved.
        fn second(&mut self) -> Option<Push> {
            self.now += Duration::from_secs(1);
            self.pacer.note_jobs(&self.jobs, self.now);
            self.pacer.note_for_every_slot(Cause::Reading);
            let push = self.pacer.take_push(self.now)?;
            self.ads += 1 + push.slots.as_ref().map_or(self.jobs.len(), Vec::len);
            Some(push)
        }

        /// Every job's disk usage keeps doubling and halving.
        fn churn(&mut self, seconds: u64) {
            for second in 0..seconds {
                self.jobs.iter_mut().for_each(|job| job.sample.disk.bytes = Some((1 + second / 5 % 2) << 26));
                self.second();
            }
        }

        fn seconds_until_the_last_slot_is_sent(&mut self) -> Option<u64> {
            let name = self.jobs.last()?.identity.slot.clone()?;
            (1..=300).find(|_| self.second().is_some_and(|push| push.slots.is_none_or(|slots| slots.contains(&name))))
        }
    }

    #[test]
    fn a_full_node_spends_nothing_on_readings_and_so_has_ads_for_a_real_change() {
        for sends_single_slots in [false, true] {
            let mut node = Node::new(48, 0, sends_single_slots);
            node.jobs[47].sample.disk.bytes = Some((4 << 20) - 1);
            assert!((0..3600).all(|_| node.second().is_none()));
            node.jobs[47].sample.disk.bytes = Some(100 << 20);
            assert_eq!(node.seconds_until_the_last_slot_is_sent(), Some(1));
            node.jobs[47].sample.disk.bytes = Some(119 << 20);
            assert_eq!(node.seconds_until_the_last_slot_is_sent(), None);
            assert_eq!(node.ads, if sends_single_slots { 2 } else { 49 });
        }
    }

    #[test]
    fn a_verdict_and_the_nodes_health_go_at_once_however_much_has_been_spent_on_disks() {
        for (jobs, sends_single_slots) in [(2, false), (48, false), (48, true), (256, false)] {
            let mut node = Node::new(jobs, 0, sends_single_slots);
            node.churn(1000);
            node.jobs[jobs - 1].verdict = bomb(None).verdict;
            assert!(node.seconds_until_the_last_slot_is_sent().is_some_and(|seconds| seconds <= 3));
            for _ in 0..20 {
                node.pacer.note_for_every_slot(Cause::Urgent);
                let pushes: Vec<_> = (0..3).filter_map(|_| node.second()).collect();
                assert_eq!(pushes, [Push { cause: Cause::Urgent, slots: None }]);
            }
            node.jobs[0].verdict = bomb(None).verdict;
            assert!((0..3).any(|_| node.second().is_some_and(|push| push.cause == Cause::Verdict)));
        }
    }

    #[test]
    fn while_a_job_could_fail_by_a_push_only_what_matchmaking_needs_is_pushed() {
        for ads_per_minute in [0, 60] {
            let mut node = Node::new(3, ads_per_minute, false);
            node.jobs[0].at_risk_from_updates = true;
            node.jobs[1].verdict = bomb(None).verdict;
            node.churn(100);
            assert_eq!(node.ads, 0);
            node.pacer.note_for_every_slot(Cause::Urgent);
            assert_eq!(node.second(), Some(Push { cause: Cause::Urgent, slots: None }));
            node.jobs[2].verdict = bomb(None).verdict;
            assert!((0..10).all(|_| node.second().is_none()));
            node.jobs.remove(0);
            assert_eq!(node.second(), Some(Push { cause: Cause::Verdict, slots: None }));
        }
    }

    #[test]
    fn where_slots_go_singly_the_largest_change_does_not_queue_behind_the_rest() {
        let mut node = Node::new(48, 0, true);
        node.churn(1000);
        node.jobs[47].sample.disk.bytes = Some(1 << 30);
        assert!(node.seconds_until_the_last_slot_is_sent().is_some_and(|seconds| seconds <= 16));
    }

    #[test]
    fn a_rate_that_the_site_has_set_is_spent_on_any_reading() {
        for jobs in [3, 127] {
            let mut node = Node::new(jobs, 60, false);
            (0..3600).for_each(|_| _ = node.second());
            assert!((3600..=3600 + 12 * (jobs + 1)).contains(&node.ads), "{jobs} jobs: {}", node.ads);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 12, ..crate::seeded() })]

        #[test]
        fn whatever_its_jobs_do_a_node_sends_less_than_the_startd_does(jobs in 16..64usize, single: bool, seed: u64) {
            let (mut node, mut random, hours) = (Node::new(jobs, 0, single), fastrand::Rng::with_seed(seed), 6);
            for _ in 0..hours * 360 {
                let job = &mut node.jobs[random.usize(..jobs)];
                job.sample.disk.bytes = Some(random.u64(..1 << 32));
                job.verdict = bomb(None).verdict.filter(|_| random.bool());
                node.now += Duration::from_secs(9);
                node.second();
            }
            prop_assert!(node.ads <= hours * 12 * (jobs + 1), "{} ads", node.ads);
        }
    }
}
