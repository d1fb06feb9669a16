//! Judges a job, and accounts for each verdict.

use std::{io::Write, time::Instant};

use tracing::warn;

use super::{Engine, job::Job};
use crate::{
    config::OnEviction,
    model::{Action, ClaimState, Entry, Event, Pulse, Rule, Verdict},
    policy,
    scheduler::Standing,
    sensors::{census, clock},
};

pub const OURSELVES: &str = "slotguard";

impl Engine {
    /// Adds a full reading to the job's history.
    pub(super) fn observe(&mut self, job: &mut Job, now: Instant) {
        let (Some(limits), Some(cgroup), Some(_)) = (&job.limits, &job.cgroup, job.started) else { return };
        let (sample, rules, census) = (&job.meter.sample, &job.config.rules, &mut job.census);
        let interval = job.history.census_interval(sample.forks.live.unwrap_or(0), rules, limits);
        census.latest = census.call.collect().or(census.latest).filter(|_| interval.is_some());
        if interval.is_some_and(|interval| census.taken_at.is_none_or(|then| now - then >= interval)) {
            let cgroup = cgroup.clone();
            let alarms = self.probes.list_alarms();
            census.call.start(move || census::take(&cgroup, alarms));
            census.taken_at = Some(now);
        }
        let waits_for_claim = job.record.claims.iter().any(|claim| claim.state != ClaimState::Held);
        let is_paused = job.standing == Standing::Suspended || waits_for_claim;
        let memory_high = job.walls.as_ref().and_then(|walls| walls.memory_high);
        let is_placed = job.record.cpuset.is_some();
        let pulse = Pulse::of(sample, clock::uptime().as_secs_f64(), is_paused, is_placed, memory_high, census.latest);
        job.history.observe(&pulse, rules, limits);
        if let Some(trace) = &mut self.trace
            && let Err(error) = writeln!(trace, "{}", serde_json::to_string(&pulse).expect("a pulse is plain data"))
        {
            warn!("the trace stops here: {error}");
            self.trace = None;
        }
    }

    pub(super) fn decide(&mut self, job: &mut Job) {
        let usable = job.meter.sample.numa.cpus.as_ref().map_or(self.floor.cpus.len(), |cpus| cpus.len());
        let limits = policy::limits(&job.config, &job.spec, usable as u32, job.record.pardoned);
        self.set_gate(job, &limits);
        let limits = job.limits.insert(limits);
        // No verdict rests on a guess about who the job is.
        if job.known_since.is_none() {
            return;
        }
        job.meter.sample.disk.limit_bytes = limits.disk.map(|limit| limit.bytes);
        // What watch mode would have done yesterday is no reason to do it now.
        if std::mem::replace(&mut job.record.mode, self.config.mode) != self.config.mode {
            let by_admin = job.record.by_admin;
            job.record.verdicts.retain(|verdict| verdict.rule == Rule::Admin && by_admin);
            job.announced.retain(|(rule, _)| *rule == Rule::Admin && by_admin);
        }
        let mut current = job.case(self.crowded_out.contains(&job.id)).as_ref().map(policy::judge).unwrap_or_default();
        let is_condemned = job.is_condemned();
        for verdict in current.iter_mut().filter(|verdict| verdict.rule.is_about_progress() && !is_condemned) {
            self.pass_the_breaker(job, verdict);
        }
        let verdicts = policy::carry_over(&job.record.verdicts, current);
        if verdicts != job.record.verdicts {
            job.record.verdicts = verdicts;
            self.outbox.note_change();
            self.announce(job, OURSELVES);
        }
        let bomb = job.meter.sample.shape.and_then(|shape| shape.bomb);
        let throttled_tasks = job.record.throttled_tasks.or(bomb.map(|bomb| bomb.tasks.into()));
        job.record.throttled_tasks = throttled_tasks.filter(|_| job.is_throttled_for(Rule::ForkBomb));
    }

    pub(super) fn pass_the_breaker(&mut self, job: &mut Job, verdict: &mut Verdict) {
        let now = clock::uptime().as_secs();
        let was_open = self.node.breaker.is_open(now);
        if !verdict.action.evicts() || self.node.breaker.admits(&self.config.breaker, job.record.spared, now) {
            return;
        }
        if !std::mem::replace(&mut job.record.spared, true) && !was_open {
            warn!("the breaker is open: too many jobs made no progress within an hour, so such jobs are only reported");
        }
        verdict.action = Action::Report;
        verdict.reason += " The node's breaker is open, so the job is left to run.";
    }

    /// For a verdict that no rule gives. It never softens an earlier one.
    pub(super) fn impose(&mut self, job: &mut Job, verdict: Verdict, actor: &str) {
        let verdicts = &mut job.record.verdicts;
        verdicts.retain(|old| old.rule != verdict.rule || old.action > verdict.action);
        if verdicts.iter().all(|old| old.rule != verdict.rule) {
            verdicts.push(verdict);
            verdicts.sort_by_key(|verdict| verdict.rule);
        }
        self.outbox.note_change();
        self.announce(job, actor);
        self.act(job);
    }

    fn announce(&mut self, job: &mut Job, actor: &str) {
        for verdict in job.record.verdicts.clone() {
            let is_first_of_its_rule = job.announced.iter().all(|(rule, _)| *rule != verdict.rule);
            if !job.announced.insert((verdict.rule, verdict.action)) {
                continue;
            }
            let kind = (verdict.rule, verdict.action, self.config.mode);
            match self.node.actions.iter_mut().find(|(counted, _)| *counted == kind) {
                Some((_, count)) => *count += 1,
                None => self.node.actions.push((kind, 1)),
            }
            let identity = &job.spec.identity;
            let (rule, action, mode) = (verdict.rule.name(), verdict.action.name(), self.config.mode.name());
            warn!(
                job = job.name(),
                slot = identity.slot,
                owner = identity.owner,
                rule,
                action,
                mode,
                "{}",
                verdict.reason
            );
            if verdict.rule == Rule::Hung && is_first_of_its_rule && job.history.is_stuck(&job.config.rules) {
                self.node.hangs.note_hang(clock::uptime().as_secs());
            }
            let entry =
                Entry { verdict: Some(verdict.clone()), ..self.entry(job, Event::Verdict, actor, String::new()) };
            self.journal.write(entry);
            if verdict.action.evicts() && verdict.rule != Rule::Gang {
                self.evict_its_gang(job);
            }
        }
    }

    fn evict_its_gang(&mut self, job: &Job) {
        let config = self.config.clone();
        let Some(gang) = config.gang(&job.spec.identity).filter(|gang| gang.on_eviction == OnEviction::Evict) else {
            return;
        };
        let mates = self
            .jobs
            .values()
            .filter(|other| config.gang(&other.spec.identity) == Some(gang) && other.may_be_evicted());
        let reason =
            format!("gang: job {} of the gang {} was evicted, and its jobs go together.", job.name(), gang.name);
        for id in mates.map(|other| other.id).collect::<Vec<_>>() {
            self.with_job(id, |engine, other| {
                engine.impose(
                    other,
                    Verdict { rule: Rule::Gang, action: Action::Requeue, reason: reason.clone() },
                    OURSELVES,
                );
            });
        }
    }

    pub(super) fn entry(&self, job: &Job, event: Event, actor: &str, detail: String) -> Entry {
        Entry {
            time: clock::seconds_since_epoch(),
            event,
            mode: self.config.mode,
            actor: actor.into(),
            detail,
            verdict: job.verdict().cloned(),
            job: job.view(),
            checks: job.checks(),
        }
    }

    pub(super) fn note(&self, job: &Job, event: Event, actor: &str, detail: String) {
        self.journal.write(self.entry(job, event, actor, detail));
    }
}
