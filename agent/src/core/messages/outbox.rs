//! What the parts of the core ask for during one step.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    effect::{Effect, Level},
    input::Now,
    marks::Mark,
};
use crate::model::{CgroupId, Depth, Event, Identity, JobKey, Source, Verdict};

/// The actor in the journal, when it is no person or scheduler.
pub const OURSELVES: &str = "slotguard";

/// What a job needs before the step ends. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// The job's counts or failures have changed, so its view is stale.
    Show,
    /// The job's phase, verdicts or limits may have to change.
    Review,
    /// The job has a reading that the rules should see.
    Observe,
}

/// Work that cannot wait for the next tick.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Alarm {
    Read(CgroupId),
    /// Reads the cgroup to catch a peak of its memory.
    Measure(CgroupId),
    /// Gives up the wait for the last reading of the job's scratch.
    LastDisk(JobKey),
    Lend,
}

/// A journal entry, less the job's view, which is added when the step ends.
pub struct Note {
    pub job: JobKey,
    pub event: Event,
    pub actor: String,
    pub detail: String,
    /// The verdict that the entry is about, if that is not the job's hardest.
    pub verdict: Option<Verdict>,
}

#[derive(Default)]
pub struct Outbox {
    pub now: Now,
    pub effects: Vec<Effect>,
    pub needs: BTreeMap<JobKey, Need>,
    pub reads: BTreeMap<CgroupId, Depth>,
    /// The schedulers to ask for their jobs, and whether for their history too.
    pub asks: BTreeMap<Source, bool>,
    pub notes: Vec<Note>,
    /// Unlike all else here, the alarms outlast the step.
    pub alarms: BTreeSet<(Duration, Alarm)>,
    /// Something has changed that a scheduler should hear of at once.
    pub has_news: bool,
    /// The step is a tick, so the machine and the node are read after all else.
    pub is_tick: bool,
    /// The jobs' CPUs must be arranged again, after a fresh reading of the machine.
    pub must_arrange: bool,
    /// The next tick must look for cgroups that no event has told of.
    pub must_scan: bool,
    /// The step must end with a snapshot.
    pub must_publish: bool,
    #[cfg(test)]
    pub marks: BTreeSet<Mark>,
}

impl Outbox {
    pub fn push(&mut self, effect: Effect) {
        self.effects.push(effect);
    }

    pub fn need(&mut self, job: JobKey, need: Need) {
        let known = self.needs.entry(job).or_insert(need);
        *known = need.max(*known);
    }

    pub fn read(&mut self, cgroup: CgroupId, depth: Depth) {
        let known = self.reads.entry(cgroup).or_insert(depth);
        *known = depth.max(*known);
    }

    pub fn ask(&mut self, source: Source, with_history: bool) {
        *self.asks.entry(source).or_default() |= with_history;
    }

    /// Sets an alarm, in place of the same alarm at another time.
    pub fn after(&mut self, pause: Duration, alarm: Alarm) {
        self.alarms.retain(|(_, set)| *set != alarm);
        self.alarms.insert((self.now.uptime + pause, alarm));
    }

    /// Sets an alarm, unless the same alarm is set already.
    pub fn within(&mut self, pause: Duration, alarm: Alarm) {
        if self.alarms.iter().all(|(_, set)| *set != alarm) {
            self.after(pause, alarm);
        }
    }

    pub fn take_due_alarm(&mut self) -> Option<Alarm> {
        self.alarms.first().filter(|(time, _)| *time <= self.now.uptime)?;
        self.alarms.pop_first().map(|(_, alarm)| alarm)
    }

    /// Tells the simulator that this branch has been reached. Outside tests, this does nothing.
    pub fn mark(&mut self, _mark: Mark) {
        #[cfg(test)]
        self.marks.insert(_mark);
    }

    /// Moves the effects out, followed by one question for each scheduler and one reading for all cgroups.
    pub fn drain_into(&mut self, effects: &mut Vec<Effect>) {
        effects.append(&mut self.effects);
        let asks = std::mem::take(&mut self.asks);
        effects.extend(asks.into_iter().map(|(source, with_history)| Effect::Ask { source, with_history }));
        if !self.reads.is_empty() {
            effects.push(Effect::Read(std::mem::take(&mut self.reads).into_iter().collect()));
        }
    }

    pub fn note(&mut self, job: JobKey, event: Event, actor: &str, detail: String) {
        self.notes.push(Note { job, event, actor: actor.into(), detail, verdict: None });
    }

    pub fn log(&mut self, level: Level, job: Option<&Identity>, cgroup: Option<&str>, text: String) {
        self.push(Effect::Log { level, job: job.cloned().map(Box::new), cgroup: cgroup.map(String::from), text });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_alarm_replaces_only_itself() {
        let (mut out, at) = (Outbox::default(), Duration::from_secs);
        out.after(at(1), Alarm::Lend);
        out.after(at(2), Alarm::Read(CgroupId(1)));
        out.after(at(3), Alarm::Lend);
        out.within(at(9), Alarm::Lend);
        out.now.uptime = at(3);
        let due: Vec<_> = std::iter::from_fn(|| out.take_due_alarm()).collect();
        assert_eq!((due, out.alarms.len()), (vec![Alarm::Read(CgroupId(1)), Alarm::Lend], 0));
    }
}
