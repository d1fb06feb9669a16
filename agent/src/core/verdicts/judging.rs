//! Gives a job its verdicts: from the rules, an admin, an alert or its gang.

use std::{sync::Arc, time::Duration};

use super::{
    breaker::{Breaker, Hangs},
    mounts,
};
use crate::{
    config::{Config, OnEviction},
    core::{
        job::{Assessment, Job, Jobs},
        limits::cgroups::Cgroups,
        messages::{Effect, Level, Need, Note, OURSELVES, Outbox},
        record::NodeRecord,
    },
    model::{Action, ActionCount, Check, Event, JobKey, Mode, Observation, Rule, Verdict},
    policy::{self, Case, Throttle, hung},
};

/// What the node as a whole keeps of its jobs' verdicts.
#[derive(Default)]
pub struct Tally {
    breaker: Breaker,
    pub hangs: Hangs,
    pub counts: Vec<ActionCount>,
}

impl Tally {
    pub fn recover(&mut self, node: &NodeRecord) {
        *self = Self { breaker: node.breaker.clone(), hangs: node.hangs.clone(), counts: node.actions.clone() };
    }

    /// The node's state to save, with placement's count of `moves`.
    pub fn record(&self, moves: u64) -> NodeRecord {
        NodeRecord { breaker: self.breaker.clone(), hangs: self.hangs.clone(), actions: self.counts.clone(), moves }
    }

    pub fn is_breaker_open(&self, now: Duration) -> bool {
        self.breaker.is_open(now.as_secs())
    }

    /// Turns an eviction into a report if the breaker is open, or opens with it.
    pub fn pass_the_breaker(&mut self, job: &mut Assessment, verdict: &mut Verdict, config: &Config, out: &mut Outbox) {
        let now = out.now.uptime.as_secs();
        let (was_open, was_spared) = (self.breaker.is_open(now), job.judgement.spared);
        if !verdict.action.evicts() || self.breaker.admit(&config.breaker, was_spared, now) {
            return;
        }
        if !was_spared && !was_open {
            let text =
                "the breaker is open: too many jobs made no progress within an hour, so such jobs are only reported";
            out.log(Level::Warning, None, None, text.into());
        }
        job.judgement.spared = true;
        verdict.action = Action::Report;
        verdict.reason += " The node's breaker is open, so the job is left to run.";
    }

    fn count(&mut self, Verdict { rule, action, .. }: &Verdict, mode: Mode) {
        match self.counts.iter_mut().find(|kind| (&kind.rule, kind.action, kind.mode) == (rule, *action, mode)) {
            Some(kind) => kind.count += 1,
            None => self.counts.push(ActionCount { rule: rule.clone(), action: *action, mode, count: 1 }),
        }
    }
}

/// Each rule's reading of the job against its threshold.
pub fn checks(job: &Job, config: &Config) -> Vec<Check> {
    let rules = config.for_job(&job.spec.identity).rules;
    let case = job.assessment.limits.as_ref().map(|limits| Case::of(&job.sample, limits));
    case.map(|case| policy::checks(&job.assessment.history, rules, &case)).unwrap_or_default()
}

/// Has the job judged afresh if its verdicts were given in the other mode.
pub fn switch_mode(job: &mut Job, mode: Mode, cgroups: &mut Cgroups, out: &mut Outbox) {
    if !job.has_ended() && job.assessment.judgement.mode != mode {
        job.assessment.switch_mode(mode);
        job.members.iter().for_each(|member| cgroups.open_gate(member.id()));
        out.has_news = true;
    }
}

/// Shows an observation to the rules, and asks for the next census if they want one. Returns the observation as the rules
/// saw it, with the last census.
pub fn observe(job: &mut Job, mut seen: Observation, config: &Config, out: &mut Outbox) -> Arc<Observation> {
    let Assessment { limits: Some(limits), history, census, census_asked_at, needs_sockets, .. } = &mut job.assessment
    else {
        return seen.into();
    };
    let (rules, now) = (config.for_job(&job.spec.identity).rules, out.now.uptime);
    let case = Case::of(&job.sample, limits);
    match history.census_interval(rules, &case) {
        None => *census = None,
        Some(interval) if census_asked_at.is_none_or(|then| (now - then).as_secs_f64() >= interval) => {
            *census_asked_at = Some(now);
            let cgroups = job.members.iter().map(|member| member.id()).collect();
            out.push(Effect::TakeCensus { job: job.key, cgroups });
        }
        Some(_) => {}
    }
    seen.waits = *census;
    let seen = Arc::new(seen);
    history.observe(&seen, rules, limits);
    *needs_sockets = history.needs_sockets(rules, &case);
    seen
}

/// Asks the rules for their verdicts. Returns true if the job has a new one that takes its gang along.
pub fn judge(job: &mut Job, tally: &mut Tally, config: &Config, out: &mut Outbox) -> bool {
    let (rules, now) = (config.for_job(&job.spec.identity).rules, out.now.uptime);
    let Some(limits) = &job.assessment.limits else { return false };
    let bombs = job.assessment.payload_bombs_in_the_last_hour(now);
    let case = Case {
        sample: &job.sample,
        limits,
        must_make_room: job.must_make_room,
        payload_bombs: (bombs >= config.pilots.bombs_per_hour.get() as usize).then_some(bombs),
        busiest_mount: mounts::busiest_of(job),
    };
    let mut current = policy::judge(&job.assessment.history, rules, &case);

    let assessment = &mut job.assessment;
    if !assessment.is_condemned() {
        for verdict in current.iter_mut().filter(|verdict| policy::traits(&verdict.rule).obeys_breaker) {
            tally.pass_the_breaker(assessment, verdict, config, out);
        }
    }
    // A job that is stuck on a slow mount gets no verdict, but counts once towards closing the node.
    let hang = &assessment.history.hung;
    if hang.on_slow_mount && hang.stuck_on(&rules.hung).is_some() && !assessment.has_announced(&hung::RULE) {
        assessment.announced.insert((hung::RULE, Action::Off));
        tally.hangs.note_hang(now.as_secs());
    }

    let judgement = &mut assessment.judgement;
    let verdicts = policy::carry_over(&judgement.verdicts, current);
    let limits_tasks = |verdict: &Verdict| {
        verdict.action == Action::Throttle && policy::traits(&verdict.rule).throttle == Throttle::Tasks
    };
    let at_the_verdict = job.sample.shape.and_then(|shape| shape.bomb).map(|bomb| bomb.tasks.into());
    let tasks = judgement.throttled_tasks.or(at_the_verdict).or(job.sample.forks.live);
    judgement.throttled_tasks = tasks.filter(|_| verdicts.iter().any(limits_tasks));
    if judgement.verdicts == verdicts {
        return false;
    }
    judgement.verdicts = verdicts;
    announce(job, OURSELVES, tally, config, out)
}

/// Gives the job a verdict that comes from no rule. Returns true if that takes its gang along.
pub fn impose(
    job: &mut Job,
    verdict: Verdict,
    actor: &str,
    tally: &mut Tally,
    config: &Config,
    out: &mut Outbox,
) -> bool {
    job.assessment.impose(verdict);
    out.need(job.key, Need::Review);
    announce(job, actor, tally, config, out)
}

/// Requeues the other jobs of an evicted job's gang, if the gang goes together.
pub fn evict_gang_of(key: JobKey, jobs: &mut Jobs, tally: &mut Tally, config: &Config, out: &mut Outbox) {
    let Some(job) = jobs.get(key) else { return };
    let Some(gang) = config.gang(&job.spec.identity).filter(|gang| gang.on_eviction == OnEviction::Evict) else {
        return;
    };
    let reason = format!("gang: job {} of the gang {} was evicted, and its jobs go together.", job.name(), gang.name);
    let is_a_mate =
        |mate: &&mut Job| mate.key != key && mate.is_known() && config.gang(&mate.spec.identity) == Some(gang);
    for mate in jobs.iter_mut().filter(is_a_mate).filter(|mate| mate.assessment.may_be_evicted()) {
        let verdict = Verdict { rule: Rule::GANG, action: Action::Requeue, reason: reason.clone() };
        impose(mate, verdict, OURSELVES, tally, config, out);
    }
}

/// Journals and counts the job's new verdicts. Returns true if one of them takes its gang along.
fn announce(job: &mut Job, actor: &str, tally: &mut Tally, config: &Config, out: &mut Outbox) -> bool {
    let assessment = &mut job.assessment;
    let mut takes_its_gang = false;
    for verdict in assessment.judgement.verdicts.clone() {
        let is_first_of_its_rule = !assessment.has_announced(&verdict.rule);
        if !assessment.announced.insert((verdict.rule.clone(), verdict.action)) {
            continue;
        }
        tally.count(&verdict, config.mode);
        let is_stuck = || assessment.history.hung.stuck_on(&config.for_job(&job.spec.identity).rules.hung).is_some();
        if verdict.rule == hung::RULE && is_first_of_its_rule && is_stuck() {
            tally.hangs.note_hang(out.now.uptime.as_secs());
        }
        takes_its_gang |= verdict.action.evicts() && verdict.rule != Rule::GANG;
        let (actor, detail) = (actor.into(), String::new());
        out.notes.push(Note { job: job.key, event: Event::Verdict, actor, detail, verdict: Some(verdict) });
    }
    out.has_news = true;
    takes_its_gang
}
