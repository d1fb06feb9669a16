//! Each job's verdicts: from the rules, an admin, an alert or its gang.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::{
    breaker::{Breaker, Hangs},
    effect::{Effect, Level},
    job::Job,
    outbox::{Note, OURSELVES, Outbox},
    record::{Judgement, NodeRecord},
};
use crate::{
    config::Config,
    model::{Action, ActionCount, Check, Event, JobKey, Limits, Mode, Observation, Rule, Verdict, Waits},
    policy::{self, Case, History, Throttle, hung},
};

const HOUR: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Verdicts {
    jobs: BTreeMap<JobKey, Box<Assessment>>,
    breaker: Breaker,
    hangs: Hangs,
    counts: Vec<ActionCount>,
}

/// What is known and held against one job.
#[derive(Default)]
pub struct Assessment {
    judgement: Judgement,
    limits: Option<Limits>,
    history: History,
    census: Option<Waits>,
    census_asked_at: Option<Duration>,
    pub needs_sockets: bool,
    /// So that a verdict that comes and goes is journalled and counted once.
    announced: BTreeSet<(Rule, Action)>,
}

impl Assessment {
    pub fn judgement(&self) -> &Judgement {
        &self.judgement
    }

    pub fn limits(&self) -> Option<&Limits> {
        self.limits.as_ref()
    }

    pub fn has(&self, rule: &Rule) -> bool {
        self.judgement.verdicts.iter().any(|verdict| verdict.rule == *rule)
    }

    pub fn hardest(&self) -> Option<&Verdict> {
        self.judgement.verdicts.iter().rev().max_by_key(|verdict| verdict.action)
    }

    /// It is being evicted, or would be in enforce mode.
    pub fn is_condemned(&self) -> bool {
        self.hardest().is_some_and(|verdict| verdict.action.evicts())
    }

    /// Pilots and pardoned jobs are ended only by an admin.
    pub fn may_be_evicted(&self) -> bool {
        self.limits().is_some_and(|limits| limits.hardest.evicts())
    }

    pub fn is_swarming(&self) -> bool {
        self.history.fork_bomb.is_swarming()
    }

    /// In CPUs, while `io_storm` throttles it.
    pub fn storm_cap(&self) -> Option<f64> {
        self.history.io_storm.cap().filter(|_| self.judgement.throttles(Throttle::Operations))
    }

    pub fn needed_memory(&self, job: &Job, config: &Config) -> Option<u64> {
        self.history.thrashing.needed_bytes(&config.for_job(&job.spec.identity).rules.thrashing, &job.sample)
    }

    pub fn checks(&self, job: &Job, config: &Config) -> Vec<Check> {
        let rules = config.for_job(&job.spec.identity).rules;
        let case = self.limits().map(|limits| Case::of(&job.sample, limits));
        case.map(|case| policy::checks(&self.history, rules, &case)).unwrap_or_default()
    }
}

fn is_first_of(announced: &BTreeSet<(Rule, Action)>, rule: &Rule) -> bool {
    announced.iter().all(|(announced, _)| announced != rule)
}

impl Verdicts {
    pub fn recover(&mut self, node: &NodeRecord) {
        (self.breaker, self.hangs, self.counts) = (node.breaker.clone(), node.hangs.clone(), node.actions.clone());
    }

    /// Without the moves.
    pub fn node_record(&self) -> NodeRecord {
        NodeRecord { breaker: self.breaker.clone(), hangs: self.hangs.clone(), actions: self.counts.clone(), moves: 0 }
    }

    pub fn counts(&self) -> &[ActionCount] {
        &self.counts
    }

    pub fn is_breaker_open(&self, now: Duration) -> bool {
        self.breaker.is_open(now.as_secs())
    }

    pub fn close_the_node(&self, config: &Config, now: Duration) -> bool {
        self.hangs.close_the_node(&config.closing, now.as_secs())
    }

    pub fn add(&mut self, key: JobKey, judgement: Judgement) {
        let announced = judgement.verdicts.iter().map(|verdict| (verdict.rule.clone(), verdict.action)).collect();
        self.jobs.insert(key, Assessment { judgement, announced, ..Assessment::default() }.into());
    }

    pub fn remove(&mut self, key: JobKey) {
        self.jobs.remove(&key);
    }

    pub fn of(&self, key: JobKey) -> &Assessment {
        &self.jobs[&key]
    }

    fn of_mut(&mut self, key: JobKey) -> &mut Assessment {
        self.jobs.get_mut(&key).expect("each job has an assessment")
    }

    /// What watch mode would have done yesterday is no reason to do it now. False if the mode is the same.
    pub fn switch_mode(&mut self, key: JobKey, mode: Mode) -> bool {
        let Assessment { judgement, announced, .. } = self.of_mut(key);
        let has_changed = std::mem::replace(&mut judgement.mode, mode) != mode;
        if has_changed {
            let by_admin = judgement.by_admin;
            judgement.verdicts.retain(|verdict| verdict.rule == Rule::ADMIN && by_admin);
            announced.retain(|(rule, _)| *rule == Rule::ADMIN && by_admin);
            (judgement.throttled_tasks, judgement.payload_bombs_at) = (None, Vec::new());
        }
        has_changed
    }

    pub fn set_limits(&mut self, key: JobKey, limits: Limits) {
        self.of_mut(key).limits = Some(limits);
    }

    pub fn take_census(&mut self, key: JobKey, waits: Waits) {
        self.jobs.entry(key).and_modify(|assessment| assessment.census = Some(waits));
    }

    /// Adds the census to what was seen, and gives that back.
    pub fn observe(&mut self, job: &Job, mut seen: Observation, config: &Config, out: &mut Outbox) -> Arc<Observation> {
        let Assessment { limits: Some(limits), history, census, census_asked_at, needs_sockets, .. } =
            self.of_mut(job.key)
        else {
            return seen.into();
        };
        let (rules, now) = (config.for_job(&job.spec.identity).rules, out.now.uptime);
        match history.census_interval(rules, &Case::of(&job.sample, limits)) {
            None => *census = None,
            Some(interval) if census_asked_at.is_none_or(|then| (now - then).as_secs_f64() >= interval) => {
                *census_asked_at = Some(now);
                out.push(Effect::TakeCensus { job: job.key, cgroups: job.cgroups() });
            }
            Some(_) => {}
        }
        seen.waits = *census;
        let seen = Arc::new(seen);
        history.observe(&seen, rules, limits);
        *needs_sockets = history.needs_sockets(rules, &Case::of(&job.sample, limits));
        seen
    }

    /// True if the job has a new verdict that takes its gang along.
    pub fn judge(
        &mut self,
        job: &Job,
        must_make_room: bool,
        busiest_mount: Option<&str>,
        config: &Config,
        out: &mut Outbox,
    ) -> bool {
        let (assessment, rules) = (self.of(job.key), config.for_job(&job.spec.identity).rules);
        let Some(limits) = assessment.limits() else { return false };
        let recent = assessment.judgement.payload_bombs_at.iter().filter(|&&at| out.now.uptime < at + HOUR).count();
        let payload_bombs = Some(recent).filter(|&bombs| bombs >= config.pilots.bombs_per_hour.get() as usize);
        let case = Case { sample: &job.sample, limits, must_make_room, payload_bombs, busiest_mount };
        let mut current = policy::judge(&assessment.history, rules, &case);
        if !assessment.is_condemned() {
            for verdict in current.iter_mut().filter(|verdict| policy::traits(&verdict.rule).obeys_breaker) {
                self.pass_the_breaker(job.key, verdict, config, out);
            }
        }
        let Assessment { history, announced, .. } = self.of_mut(job.key);
        let is_stuck_on_a_mount = history.hung.on_slow_mount && history.hung.stuck_on(&rules.hung).is_some();
        if is_stuck_on_a_mount && is_first_of(announced, &hung::RULE) {
            announced.insert((hung::RULE, Action::Off));
            self.hangs.note_hang(out.now.uptime.as_secs());
        }
        let judgement = &mut self.of_mut(job.key).judgement;
        let verdicts = policy::carry_over(&judgement.verdicts, current);
        let limits_tasks = |verdict: &Verdict| {
            verdict.action == Action::Throttle && policy::traits(&verdict.rule).throttle == Throttle::Tasks
        };
        let at_the_verdict = job.sample.shape.and_then(|shape| shape.bomb).map(|bomb| bomb.tasks.into());
        let tasks = judgement.throttled_tasks.or(at_the_verdict).or(job.sample.forks.live);
        judgement.throttled_tasks = tasks.filter(|_| verdicts.iter().any(limits_tasks));
        std::mem::replace(&mut judgement.verdicts, verdicts) != judgement.verdicts
            && self.announce(job, OURSELVES, config, out)
    }

    pub fn pass_the_breaker(&mut self, key: JobKey, verdict: &mut Verdict, config: &Config, out: &mut Outbox) {
        let now = out.now.uptime.as_secs();
        let (was_open, was_spared) = (self.breaker.is_open(now), self.of(key).judgement.spared);
        if !verdict.action.evicts() || self.breaker.admits(&config.breaker, was_spared, now) {
            return;
        }
        if !was_spared && !was_open {
            let text =
                "the breaker is open: too many jobs made no progress within an hour, so such jobs are only reported";
            out.log(Level::Warning, None, None, text.into());
        }
        self.of_mut(key).judgement.spared = true;
        verdict.action = Action::Report;
        verdict.reason += " The node's breaker is open, so the job is left to run.";
    }

    /// For a verdict that no rule gives. It never softens an earlier one. Gives what [`Self::judge`] does.
    pub fn impose(&mut self, job: &Job, verdict: Verdict, actor: &str, config: &Config, out: &mut Outbox) -> bool {
        let verdicts = &mut self.of_mut(job.key).judgement.verdicts;
        verdicts.retain(|old| old.rule != verdict.rule || old.action > verdict.action);
        if verdicts.iter().all(|old| old.rule != verdict.rule) {
            verdicts.push(verdict);
            verdicts.sort_by_key(|verdict| policy::RULES.iter().position(|rule| *rule == verdict.rule));
        }
        self.announce(job, actor, config, out)
    }

    /// Comes before a person's verdict is imposed.
    pub fn note_admins_order(&mut self, key: JobKey, at_once: bool) {
        let Assessment { judgement, announced, .. } = self.of_mut(key);
        (judgement.by_admin, judgement.at_once) = (true, judgement.at_once || at_once);
        // An admin's every word goes into the journal.
        announced.retain(|(rule, _)| *rule != Rule::ADMIN);
    }

    pub fn note_payload_bomb(&mut self, key: JobKey, now: Duration) {
        let judgement = &mut self.of_mut(key).judgement;
        judgement.payload_bombs += 1;
        judgement.payload_bombs_at.retain(|&at| now < at + HOUR);
        judgement.payload_bombs_at.push(now);
    }

    pub fn pardon(&mut self, key: JobKey) {
        let Assessment { judgement, announced, .. } = self.of_mut(key);
        *judgement = Judgement {
            mode: judgement.mode,
            spared: judgement.spared,
            pardoned: true,
            payload_bombs: judgement.payload_bombs,
            ..Judgement::default()
        };
        announced.clear();
    }

    pub fn note_end(&mut self, key: JobKey) {
        if self.of(key).hardest().is_none() && !self.of(key).history.hung.on_slow_mount {
            self.hangs.note_completion();
        }
    }

    fn announce(&mut self, job: &Job, actor: &str, config: &Config, out: &mut Outbox) -> bool {
        let Some(assessment) = self.jobs.get_mut(&job.key) else { return false };
        let mut takes_its_gang = false;
        for verdict in &assessment.judgement.verdicts {
            let (rule, action, mode) = (&verdict.rule, verdict.action, config.mode);
            let is_first_of_its_rule = is_first_of(&assessment.announced, rule);
            if !assessment.announced.insert((rule.clone(), action)) {
                continue;
            }
            match self.counts.iter_mut().find(|kind| (&kind.rule, kind.action, kind.mode) == (rule, action, mode)) {
                Some(kind) => kind.count += 1,
                None => self.counts.push(ActionCount { rule: rule.clone(), action, mode, count: 1 }),
            }
            let is_stuck =
                || assessment.history.hung.stuck_on(&config.for_job(&job.spec.identity).rules.hung).is_some();
            if *rule == hung::RULE && is_first_of_its_rule && is_stuck() {
                self.hangs.note_hang(out.now.uptime.as_secs());
            }
            let verdict = Some(verdict.clone());
            out.notes.push(Note {
                job: job.key,
                event: Event::Verdict,
                actor: actor.into(),
                detail: String::new(),
                verdict,
            });
            takes_its_gang |= action.evicts() && *rule != Rule::GANG;
        }
        out.has_news = true;
        takes_its_gang
    }
}
