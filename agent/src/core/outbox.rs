//! What the parts of the core ask for during one step.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    effect::{Effect, Level},
    input::Now,
};
use crate::model::{CgroupId, Depth, Event, Identity, JobKey, Source, Verdict};

/// The actor in the journal, when it is no person or scheduler.
pub const OURSELVES: &str = "slotguard";

/// What a job needs before the step ends. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// Its counts or its failures have changed.
    Show,
    Review,
    /// It has a reading that the rules should see.
    Observe,
}

/// For work that cannot wait for the next tick.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Alarm {
    Read(CgroupId),
    /// For a peak of its memory.
    Measure(CgroupId),
    Lend,
}

/// A journal entry, less the job's view, which is added when the step ends.
pub struct Note {
    pub job: JobKey,
    pub event: Event,
    pub actor: String,
    pub detail: String,
    /// In place of the job's hardest.
    pub verdict: Option<Verdict>,
}

#[derive(Default)]
pub struct Outbox {
    pub now: Now,
    pub effects: Vec<Effect>,
    pub needs: BTreeMap<JobKey, Need>,
    pub reads: BTreeMap<CgroupId, Depth>,
    /// Whether with history.
    pub asks: BTreeMap<Source, bool>,
    pub notes: Vec<Note>,
    /// They outlast the step.
    pub alarms: BTreeSet<(Duration, Alarm)>,
    /// Something has changed that a scheduler should hear of at once.
    pub has_news: bool,
    /// The machine and the node are read after all else.
    pub is_tick: bool,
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

    /// In place of the same alarm at another time.
    pub fn after(&mut self, pause: Duration, alarm: Alarm) {
        self.alarms.retain(|(_, set)| *set != alarm);
        self.alarms.insert((self.now.uptime + pause, alarm));
    }

    /// Unless the same alarm is set already.
    pub fn within(&mut self, pause: Duration, alarm: Alarm) {
        if self.alarms.iter().all(|(_, set)| *set != alarm) {
            self.after(pause, alarm);
        }
    }

    pub fn note(&mut self, job: JobKey, event: Event, actor: &str, detail: String) {
        self.notes.push(Note { job, event, actor: actor.into(), detail, verdict: None });
    }

    pub fn log(&mut self, level: Level, job: Option<&Identity>, cgroup: Option<&str>, text: String) {
        self.push(Effect::Log { level, job: job.cloned().map(Box::new), cgroup: cgroup.map(String::from), text });
    }
}
