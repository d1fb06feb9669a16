//! What the engine holds for one job.

use std::{collections::BTreeSet, sync::Arc, time::Instant};

use crate::{
    enforce::{Walls, records::Record},
    model::{Action, JobSpec, JobState, JobView, Limits, Mode, Rule, Verdict},
    scheduler::Sighting,
    sensors::{Cgroup, DiskMeter, Meter},
};

pub struct Job {
    pub id: u64,
    pub path: String,
    /// `None` if it was removed before the agent could open it.
    pub cgroup: Option<Arc<Cgroup>>,
    /// Index into the engine's schedulers.
    pub scheduler: usize,
    /// A guess until `known_since` is set.
    pub spec: JobSpec,
    pub known_since: Option<Instant>,
    pub started: Option<Instant>,
    pub last_alive: Option<Instant>,
    pub ended: Option<Instant>,
    /// An event asked for a reading before the next tick.
    pub due: bool,
    pub meter: Meter,
    pub disk: Option<DiskMeter>,
    pub limits: Option<Limits>,
    pub record: Record,
    pub saved: Record,
    pub walls: Walls,
    /// Placement has had its one look at this job.
    pub considered_for_placement: bool,
    /// So that a verdict that comes and goes is logged and counted once.
    pub announced: BTreeSet<(Rule, Action)>,
}

impl Job {
    pub fn new(
        id: u64,
        path: String,
        cgroup: Option<Arc<Cgroup>>,
        scheduler: usize,
        meter: Meter,
        record: Record,
    ) -> Self {
        Self {
            id,
            path,
            cgroup,
            scheduler,
            spec: JobSpec::default(),
            known_since: None,
            started: None,
            last_alive: None,
            ended: None,
            due: true,
            meter,
            disk: None,
            limits: None,
            announced: record.verdicts.iter().map(|verdict| (verdict.rule, verdict.action)).collect(),
            saved: record.clone(),
            record,
            walls: Walls::default(),
            considered_for_placement: false,
        }
    }

    pub fn sighting(&self) -> Sighting<'_> {
        Sighting {
            path: &self.path,
            cgroup: self.cgroup.as_deref(),
            started: self.started,
            last_alive: self.ended.and(self.last_alive.or(self.started)),
            first_pid: self.meter.first_pid,
        }
    }

    /// The hardest of its verdicts.
    pub fn verdict(&self) -> Option<&Verdict> {
        self.record.verdicts.iter().rev().max_by_key(|verdict| verdict.action)
    }

    pub fn eviction(&self) -> Option<Action> {
        self.verdict().map(|verdict| verdict.action).filter(|action| action.evicts())
    }

    pub fn is_throttled_for(&self, rule: Rule) -> bool {
        self.record.verdicts.iter().any(|verdict| (verdict.rule, verdict.action) == (rule, Action::Throttle))
    }

    /// For log lines.
    pub fn name(&self) -> &str {
        self.spec.identity.id.as_deref().unwrap_or(&self.path)
    }

    pub fn view(&self, mode: Mode) -> JobView {
        JobView {
            identity: self.spec.identity.clone(),
            state: match (self.ended, self.walls.frozen) {
                (Some(_), _) => JobState::Ended,
                (None, true) => JobState::Frozen,
                (None, false) => JobState::Running,
            },
            cgroup: Some(self.path.clone()),
            pilot: self.spec.pilot,
            adopted: !self.meter.from_birth,
            placed: self.walls.cpuset.is_some(),
            request: self.known_since.map(|_| self.spec.request.clone()).unwrap_or_default(),
            sample: self.meter.sample.clone(),
            verdict: self.verdict().cloned(),
            eviction: self.eviction().filter(|_| mode == Mode::Enforce),
        }
    }
}
