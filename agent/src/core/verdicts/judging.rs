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
        limits::{cgroups::Cgroups, watch_mode},
        messages::{Effect, Level, Need, Note, OURSELVES, Outbox},
        record::{Judgement, NodeRecord},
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
        out.must_arrange = true;
    }
}

/// Shows an observation to the rules, and asks for the next census if they want one. Returns the observation as the rules
/// saw it, with the last census.
pub fn observe(job: &mut Job, mut seen: Observation, config: &Config, out: &mut Outbox) -> Arc<Observation> {
    let Assessment { limits: Some(limits), history, census, census_asked_at, .. } = &mut job.assessment else {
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
    // Even a hung job stirs as it is killed, so a job that is ending loses no verdict.
    if job.last_look.is_some_and(|look| look.is_recent(now)) {
        current.extend(judgement.verdicts.iter().cloned());
    }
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
    // What is only recorded of one job must not end another.
    let Judgement { mode, by_admin, .. } = job.assessment.judgement;
    let is_carried_out = watch_mode::changes_jobs(watch_mode::mode_of_verdict(mode, by_admin));
    let follows = |mate: &Job| is_carried_out || !watch_mode::changes_jobs(mate.assessment.judgement.mode);
    let is_a_mate = |mate: &&mut Job| {
        mate.key != key && mate.is_known() && config.gang(&mate.spec.identity) == Some(gang) && follows(mate)
    };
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
        let Judgement { mode, by_admin, .. } = assessment.judgement;
        tally.count(&verdict, mode);
        let mode = watch_mode::mode_of_verdict(mode, by_admin && verdict.rule == Rule::ADMIN);
        assessment.note_given(&verdict, mode, out.now.epoch_seconds);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::{fixtures::*, life::last_look};

    fn judged(number: u64, config: &Config) -> Job {
        job_with(number, |job| job.assessment.limits = Some(limits_for(config, &job.spec)))
    }

    /// Has the job stand still with these waits, and be judged, in each of the seconds. Returns those in which a census is asked for.
    fn stand_still(job: &mut Job, waits: Waits, on_slow_mount: bool, tally: &mut Tally, config: &Config) -> Vec<u64> {
        let zero = Some(0.0);
        let asks_for_a_census = |&second: &u64| {
            let mut out = outbox(second);
            let seen = Observation {
                at: second as f64,
                cpu: zero,
                read: zero,
                written: zero,
                socket_mark: zero,
                on_slow_mount,
                ..Observation::default()
            };
            job.assessment.census = Some(waits);
            observe(job, seen, config, &mut out);
            judge(job, tally, config, &mut out);
            take_effects(&mut out).contains(&"TakeCensus".into())
        };
        (100..=150).filter(asks_for_a_census).collect()
    }

    #[test]
    fn a_watched_jobs_verdict_ends_no_job_of_its_gang_that_is_in_enforce_mode() {
        for (mode, is_taken_along) in [(Mode::Watch, false), (Mode::Enforce, true)] {
            let keys = format!(
                "[[gangs]]\nname = 'g'\nslots = {:?}\non_eviction = 'evict'",
                [1, 2].map(|number| spec(number).identity.short_slot().unwrap().to_owned())
            );
            let mut jobs = [1, 2].map(|number| judged(number, &enforcing(&keys)));
            jobs[0].assessment.judgement.mode = mode;
            let State { jobs, tally, config, out, .. } = &mut node_with(&keys, 20, jobs);
            evict_gang_of(JobKey(1), jobs, tally, config, out);
            assert_eq!(jobs.get(JobKey(2)).unwrap().assessment.is_condemned(), is_taken_along);
        }
    }

    #[test]
    fn the_breaker_turns_evictions_into_reports_and_says_so_once() {
        let (config, mut tally, mut out) = (enforcing("breaker.evictions_per_hour = 1"), Tally::default(), outbox(20));
        let mut jobs = [(); 3].map(|()| Assessment::default());
        let outcomes =
            [(0, Action::Report), (0, Action::Hold), (1, Action::Hold), (1, Action::Hold), (2, Action::Hold)].map(
                |(job, action)| {
                    let mut verdict = verdict("hung", action);
                    tally.pass_the_breaker(&mut jobs[job], &mut verdict, &config, &mut out);
                    (verdict.action, take_effects(&mut out).len(), tally.is_breaker_open(at(20)))
                },
            );
        let spared = |logs| (Action::Report, logs, true);
        assert_eq!(outcomes, [(Action::Report, 0, false), (Action::Hold, 0, false), spared(1), spared(0), spared(0)]);

        let mut next_agents = Tally::default();
        next_agents.recover(&tally.record(0));
        assert!(next_agents.is_breaker_open(at(20)));
    }

    #[test]
    fn a_stuck_job_counts_once_towards_closing_the_node_with_or_without_a_verdict_and_a_sleeper_never() {
        let config = enforcing("rules.hung = { after = '40s', action = 'hold' }\nbreaker.evictions_per_hour = 1");
        let (deadlock, sleep) = (Waits { lock: 2, ..Waits::default() }, Waits { timer: 1, ..Waits::default() });
        for (waits, on_slow_mount, action, hangs) in [
            (deadlock, false, Some(Action::Hold), 1),
            (deadlock, true, None, 1),
            (sleep, false, Some(Action::Report), 0),
            (sleep, true, None, 0),
        ] {
            let (mut job, mut tally) = (judged(1, &config), Tally::default());
            assert_eq!(stand_still(&mut job, waits, on_slow_mount, &mut tally, &config)[..3], [111, 115, 119]);
            let closes_at = |hung_jobs| {
                tally.hangs.close_the_node(&enforcing(&format!("gate.hung_jobs = {hung_jobs}")).closing, 150)
            };
            assert_eq!(
                (
                    job.assessment.hardest().map(|verdict| verdict.action),
                    (1..=2).filter(|&jobs| closes_at(jobs)).count()
                ),
                (action, hangs)
            );
            assert!(!tally.is_breaker_open(at(150)), "one job passes the breaker once");
            assert_eq!(checks(&job, &config).len(), policy::RULES.len() - 2);
        }
    }

    #[test]
    fn a_job_that_stirs_loses_its_verdict_unless_it_is_ending() {
        let config = enforcing("rules.hung.after = '40s'");
        let keeps_its_verdict = |exited_at: Option<u64>| {
            let (mut job, mut tally, mut out) = (judged(1, &config), Tally::default(), outbox(160));
            stand_still(&mut job, Waits { timer: 1, ..Waits::default() }, false, &mut tally, &config);
            assert!(job.assessment.has(&hung::RULE));
            exited_at.inspect(|&second| last_look::begin(&mut job, CgroupId(1), None, &mut outbox(second)));
            observe(&mut job, Observation { at: 160.0, cpu: Some(1.0), ..Observation::default() }, &config, &mut out);
            judge(&mut job, &mut tally, &config, &mut out);
            job.assessment.has(&hung::RULE)
        };
        assert_eq!([None, Some(155), Some(156), Some(160)].map(keeps_its_verdict), [false, false, true, true]);
    }

    #[test]
    fn a_throttled_bomb_keeps_the_tasks_that_it_had_at_its_verdict() {
        for (action, kept) in [("throttle", Some(40)), ("report", None)] {
            let config = enforcing(&format!("rules.fork_bomb.action = '{action}'"));
            let mut job = judged(1, &config);
            for tasks in [40, 60] {
                job.sample.shape = Some(Shape {
                    bomb: Some(Bomb { limit: BombLimit::Memory, tasks, copies: 35 }),
                    ..Shape::default()
                });
                assert!(!judge(&mut job, &mut Tally::default(), &config, &mut outbox(20)));
                assert_eq!(job.assessment.judgement.throttled_tasks, kept);
            }
        }
    }

    #[test]
    fn a_gang_takes_along_only_its_own_known_jobs_that_may_be_evicted_and_they_take_no_more() {
        let config =
            enforcing("[[gangs]]\nname = 'four'\nslots = ['slot1', 'slot2', 'slot3', 'slot4']\non_eviction = 'evict'");
        let (mut jobs, mut tally, mut out) =
            ([1, 2, 3, 4, 5].map(|number| judged(number, &config)), Tally::default(), outbox(20));
        jobs[2].phase = Phase::Recovered { since: at(20) };
        jobs[3].assessment.limits.as_mut().unwrap().hardest = Action::Report;
        let mut takes_its_gang =
            |rule, action| impose(&mut job(9), verdict(rule, action), "root", &mut tally, &config, &mut out);
        assert_eq!(
            [
                takes_its_gang("admin", Action::Hold),
                takes_its_gang("admin", Action::Report),
                takes_its_gang("gang", Action::Requeue)
            ],
            [true, false, false]
        );

        let mut jobs = table(jobs);
        evict_gang_of(JobKey(1), &mut jobs, &mut tally, &config, &mut out);
        assert_eq!(
            jobs.iter().filter(|job| job.assessment.is_condemned()).map(|job| job.key.0).collect::<Vec<_>>(),
            [2]
        );
    }

    #[test]
    fn only_a_job_that_still_runs_is_judged_afresh_in_another_mode() {
        let keeps_its_verdict = |phase, mode| {
            let mut job = job_in(1, phase);
            job.assessment.impose(verdict("hung", Action::Hold));
            switch_mode(&mut job, mode, &mut Cgroups::default(), &mut outbox(20));
            job.assessment.is_condemned()
        };
        assert!(
            keeps_its_verdict(Phase::Running, Mode::Enforce)
                && keeps_its_verdict(Phase::Ended { at: at(19) }, Mode::Watch)
        );
        assert!(!keeps_its_verdict(Phase::Running, Mode::Watch));
    }
}
