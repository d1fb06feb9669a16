//! What the engine holds for one job.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use slotguard_common::Gate;

use super::place::Seating;
use crate::{
    config::Config,
    enforce::{Walls, records::Record},
    model::{Action, JobSpec, JobState, JobView, Limits, Mode, Rule, Source, Verdict, Waits},
    policy::{self, Case, History},
    scheduler::{Sighting, Standing},
    sensors::{Background, Cgroup, DiskMeter, Meter},
};

const SET_UP_WITHIN: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Job {
    pub id: u64,
    /// In the order found.
    pub number: usize,
    pub path: String,
    /// `None` if it was removed before the agent could open it.
    pub cgroup: Option<Arc<Cgroup>>,
    /// Index into the engine's schedulers.
    pub scheduler: usize,
    /// A guess until `known_since` is set.
    pub spec: JobSpec,
    /// With its override. Only the tables that an override can hold are read from it.
    pub config: Arc<Config>,
    pub standing: Standing,
    pub known_since: Option<Instant>,
    pub started: Option<Instant>,
    pub last_alive: Option<Instant>,
    pub empty_since: Option<Instant>,
    pub ended: Option<Instant>,
    /// Everything is read in this pass.
    pub due: bool,
    pub look_again: Option<Instant>,
    pub has_new_walls: bool,
    /// Its view in the last snapshot, for as long as nothing has touched it.
    pub published: Option<Arc<JobView>>,
    pub meter: Meter,
    pub disk: Option<DiskMeter>,
    pub history: Box<History>,
    pub census: Census,
    pub limits: Option<Limits>,
    pub record: Record,
    pub saved: Record,
    /// `None` until this agent has set them, as is `gate`.
    pub walls: Option<Walls>,
    pub gate: Option<Gate>,
    pub seating: Seating,
    pub is_overdue: bool,
    /// So that a verdict that comes and goes is logged and counted once.
    pub announced: BTreeSet<(Rule, Action)>,
}

#[derive(Default)]
pub struct Census {
    pub call: Background<Waits>,
    pub latest: Option<Waits>,
    pub taken_at: Option<Instant>,
}

impl Job {
    pub fn sighting(&self) -> Sighting<'_> {
        Sighting {
            path: &self.path,
            cgroup: self.cgroup.as_deref(),
            started: self.started,
            last_alive: self.ended.and(self.last_alive.or(self.started)),
            first_pid: self.meter.first_pid,
        }
    }

    /// It cannot wait for its turn.
    pub fn needs_watching(&self) -> bool {
        self.started.is_none() || self.empty_since.is_some() || self.eviction().is_some()
    }

    /// Whoever made its cgroup may be about to write a lower task limit, between our reading and our writing. They have
    /// done so by the time a process is in it.
    pub fn is_being_set_up(&self) -> bool {
        self.spec.identity.source == Source::Pattern
            && self.started.is_none()
            && self.known_since.is_none_or(|since| since.elapsed() < SET_UP_WITHIN)
    }

    /// An earlier agent knew it, and what that one decided stands until the scheduler confirms who it is.
    pub fn awaits_confirmation(&self) -> bool {
        self.known_since.is_none() && self.record.identity.is_some()
    }

    pub fn case(&self, crowded_out: bool) -> Option<Case<'_>> {
        let (sample, rules) = (&self.meter.sample, &self.config.rules);
        Some(Case { sample, history: &self.history, limits: self.limits.as_ref()?, rules, crowded_out })
    }

    pub fn checks(&self) -> Vec<crate::model::Check> {
        self.case(false).as_ref().map(policy::checks).unwrap_or_default()
    }

    /// The one that is being carried out, or else the hardest.
    pub fn verdict(&self) -> Option<&Verdict> {
        self.eviction().or_else(|| self.record.verdicts.iter().rev().max_by_key(|verdict| verdict.action))
    }

    /// It is being evicted, or would be in enforce mode.
    pub fn is_condemned(&self) -> bool {
        self.record.verdicts.iter().any(|verdict| verdict.action.evicts())
    }

    /// Pilots and pardoned jobs are ended only by an admin.
    pub fn may_be_evicted(&self) -> bool {
        self.limits.as_ref().is_some_and(|limits| limits.hardest.evicts())
    }

    fn evictions(&self) -> impl DoubleEndedIterator<Item = &Verdict> {
        let record = &self.record;
        let is_in_force =
            |verdict: &&Verdict| record.mode == Mode::Enforce || (verdict.rule == Rule::Admin && record.by_admin);
        record.verdicts.iter().filter(|verdict| verdict.action.evicts()).filter(is_in_force)
    }

    pub fn eviction(&self) -> Option<&Verdict> {
        self.evictions().rev().max_by_key(|verdict| verdict.action)
    }

    pub fn is_evicted_at_once(&self) -> bool {
        self.evictions().any(|verdict| verdict.rule.is_urgent() || self.record.at_once)
    }

    pub fn has_verdict(&self, rule: Rule) -> bool {
        self.record.verdicts.iter().any(|verdict| verdict.rule == rule)
    }

    pub fn is_throttled_for(&self, rule: Rule) -> bool {
        self.record.verdicts.iter().any(|verdict| (verdict.rule, verdict.action) == (rule, Action::Throttle))
    }

    /// For log lines.
    pub fn name(&self) -> &str {
        self.spec.identity.id.as_deref().unwrap_or(&self.path)
    }

    pub fn shared_view(&mut self) -> Arc<JobView> {
        let view = self.published.take().unwrap_or_else(|| self.view().into());
        self.published.insert(view).clone()
    }

    pub fn view(&self) -> JobView {
        let record = &self.record;
        JobView {
            identity: self.spec.identity.clone(),
            state: match (self.ended, record.frozen_at) {
                (Some(_), _) => JobState::Ended,
                (None, Some(_)) => JobState::Frozen,
                (None, None) => JobState::Running,
            },
            cgroup: Some(self.path.clone()),
            pilot: self.spec.pilot,
            adopted: !self.meter.from_birth,
            placed: record.cpuset.is_some(),
            own_cpus: record.cpuset.as_ref().map(|cpuset| cpuset.cpus.clone()),
            borrowed_cpus: self.seating.borrowed.clone(),
            gang: self.seating.gang.clone(),
            swarming: self.ended.is_none() && !self.has_verdict(Rule::ForkBomb) && self.history.is_swarming(),
            request: self.known_since.map(|_| self.spec.request.clone()).unwrap_or_default(),
            sample: self.meter.sample.clone(),
            verdict: self.verdict().cloned(),
            verdicts: record.verdicts.clone(),
            eviction: self.eviction().map(|verdict| verdict.action),
            eviction_at_once: self.is_evicted_at_once(),
            eviction_overdue: self.is_overdue,
            retiring: self.standing == Standing::Retiring,
            pardoned: record.pardoned,
            claims: record.claims.clone(),
        }
    }
}
