//! Carries out what admins, alerts and jobs ask for.

use std::time::Duration;

use super::{
    effect::{Effect, Ticket},
    job::Job,
    outbox::Need,
    replies::{Reply, Wait},
    review,
    state::State,
    watch_mode,
};
use crate::model::{Action, Activity, Alert, Answer, Depth, Event, JobKey, Order, Permit, Rule, Verdict};

/// An admin's command returns when its writes are in force, or else after this long.
const WRITTEN_WITHIN: Duration = Duration::from_secs(2);
/// By then its caller has given up.
const WRAPPER_GONE_AFTER: Duration = Duration::from_secs(20);

pub fn obey(state: &mut State, ticket: Ticket, order: Order) {
    let now = state.out.now.uptime;
    let answer = match carry_out(state, order) {
        Ok(Outcome::Answer(answer)) => Ok(answer),
        Ok(Outcome::Wait(waits_for)) => {
            let patience = if matches!(waits_for, Wait::Writes { .. }) { WRITTEN_WITHIN } else { WRAPPER_GONE_AFTER };
            return state.replies.push(Reply { ticket, waits_for, deadline: now + patience });
        }
        Err(refusal) => Err(refusal),
    };
    state.out.push(Effect::Answer { ticket, answer });
}

enum Outcome {
    Answer(Answer),
    Wait(Wait),
}

fn carry_out(state: &mut State, order: Order) -> Result<Outcome, String> {
    let job = match order {
        Order::Wrap { .. } if !watch_mode::changes_jobs(state.config.mode) => {
            return Ok(Outcome::Answer(Answer::Done("watch mode".into())));
        }
        Order::Wrap { cgroup, hints } => {
            let cgroup = state.jobs.cgroup_around(&cgroup).ok_or("the caller is in no job's cgroup")?;
            return Ok(Outcome::Wait(Wait::Wrapper { cgroup, hints }));
        }
        Order::Permit { cgroup, permit } => return take_permit(state, &cgroup, permit).map(Outcome::Answer),
        Order::Alert(alert) => return answer_alert(state, &alert),
        Order::Report { job, checks } => {
            let orders = state.runs.report(*job, checks, state.out.now.uptime);
            if orders.is_none() {
                state.placements.note_change();
                state.publisher.publish_now();
            }
            return Ok(Outcome::Answer(Answer::Orders(orders.unwrap_or_default())));
        }
        Order::Evict { ref job, .. } | Order::Pardon { ref job, .. } | Order::Checks { ref job } => job,
    };
    if let Some(run) = state.runs.find(job) {
        if let Order::Checks { .. } = order {
            return Ok(Outcome::Answer(Answer::Checks(run.checks.clone())));
        }
        run.orders.push(order);
        return Ok(Outcome::Answer(Answer::Done("passed on to its `slotguard run`".into())));
    }
    let job = state.jobs.of_run(job).filter(|job| !job.has_ended());
    let key = job.ok_or("the job has ended, or has no cgroup that slotguard can guard")?.key;
    let text = match order {
        Order::Evict { by, reason, action, at_once, .. } => {
            state.verdicts.note_admins_order(key, at_once);
            impose(state, key, Verdict { rule: Rule::ADMIN, action, reason: format!("admin: {reason}") }, &by);
            let eviction = state.evictions.of(key).ok_or("the job cannot be evicted")?;
            let manner = if eviction.at_once { "frozen, and ended at once" } else { "ended gracefully" };
            format!("it will be {manner} ({})", eviction.verdict.action.name())
        }
        Order::Pardon { by, .. } => pardon(state, key, &by),
        _ => {
            return Ok(Outcome::Answer(Answer::Checks(state.verdicts.of(key).checks(&state.jobs[key], &state.config))));
        }
    };
    Ok(Outcome::Wait(Wait::Writes { job: key, answer: Answer::Done(text) }))
}

fn impose(state: &mut State, key: JobKey, verdict: Verdict, actor: &str) {
    if state.verdicts.impose(&state.jobs[key], verdict, actor, &state.config, &mut state.out) {
        review::evict_its_gang(state, key);
    }
    // At once, for the answer tells what comes of it.
    review::review(state, key, false);
    state.out.need(key, Need::Review);
}

fn pardon(state: &mut State, key: JobKey, by: &str) -> String {
    let activity = state.listings.activity(&state.jobs[key]);
    let detail = match state.evictions.of(key).is_some() && activity == Activity::Retiring {
        true => "no rule applies to it any more, but its scheduler has begun its retirement and may not take that back",
        false => "no rule applies to it any more",
    };
    state.verdicts.pardon(key);
    state.out.note(key, Event::Pardon, by, detail.into());
    state.out.need(key, Need::Review);
    state.out.has_news = true;
    detail.into()
}

fn answer_alert(state: &mut State, alert: &Alert) -> Result<Outcome, String> {
    let is_named = |job: &&Job| {
        let identity = &job.spec.identity;
        identity.id.as_ref() == Some(&alert.job_id)
            && identity.slot.as_ref() == Some(&alert.slot)
            && (alert.global_id.is_none() || alert.global_id == identity.global_id)
    };
    let job = state.jobs.iter().filter(|job| job.is_known()).rfind(is_named).ok_or("no such job runs here")?;
    let (key, started_at, assessment) = (job.key, job.spec.identity.started_at, state.verdicts.of(job.key));
    let is_this_run = match alert.job_started_at {
        Some(named) => Some(named) == started_at,
        None => started_at.or(job.past.first_seen).is_some_and(|started| started < alert.fired_at),
    };
    let refusals = [
        (!is_this_run, "it is about an earlier run of the job"),
        (!assessment.may_be_evicted(), "the job is a pilot, or pardoned"),
        (assessment.is_condemned(), "the job has an evicting verdict already"),
    ];
    if let Some((_, refusal)) = refusals.into_iter().find(|(holds, _)| *holds) {
        return Err(refusal.into());
    }
    let action = if state.config.webhook.hold { Action::Hold } else { Action::Requeue };
    let mut verdict = Verdict { rule: Rule::ADMIN, action, reason: format!("admin: the alert {} fired.", alert.name) };
    state.verdicts.pass_the_breaker(key, &mut verdict, &state.config, &mut state.out);
    let text = if watch_mode::changes_jobs(state.config.mode) {
        verdict.action.name()
    } else {
        "recorded only, in watch mode"
    };
    impose(state, key, verdict, "alertmanager");
    Ok(Outcome::Wait(Wait::Writes { job: key, answer: Answer::Done(text.into()) }))
}

fn take_permit(state: &mut State, cgroup: &str, permit: Permit) -> Result<Answer, String> {
    let name = permit.name.to_lowercase();
    if !state.config.permits.allowed.iter().any(|allowed| allowed.0 == name) {
        return Err(format!("the site does not list {name:?} in claims.allowed"));
    }
    let key = state.jobs.cgroup_around(cgroup).and_then(|cgroup| state.jobs.owner(cgroup));
    let key = key.filter(|&key| state.jobs[key].source().is_batch_system()).ok_or("the caller is in no batch job")?;
    state.permits.request(key, Permit { name, ..permit }, &mut state.out).map(Answer::Permit)
}

/// Lets placement know of each job whose start waits.
pub fn pass_on_hints(state: &mut State) {
    for reply in &state.replies {
        if let Wait::Wrapper { cgroup, hints } = reply.waits_for
            && let Some(key) = state.jobs.owner(cgroup)
            && state.placements.take_hints(key, hints)
        {
            state.out.read(cgroup, Depth::SetUp);
        }
    }
}

/// Sends the answers that need wait no longer.
pub fn reply(state: &mut State) {
    let is_settled = |job: &Job| job.members.iter().all(|member| state.cgroups.is_settled(member.id()));
    let may_start = |job: &Job| {
        let has_had_its_turn = !state.placements.is_on(&state.config) || state.placements.is_decided(job.key);
        has_had_its_turn && is_settled(job) && !job.is_recovered() && !job.is_in_doubt()
    };
    let mut answers = Vec::new();
    for Reply { ticket, waits_for, deadline } in &state.replies {
        let is_late = state.out.now.uptime >= *deadline;
        let answer = match waits_for {
            Wait::Writes { job, answer } if is_late || state.jobs.get(*job).is_none_or(is_settled) => {
                // So that the caller's next `status` shows it.
                state.publisher.publish_now();
                Ok(answer.clone())
            }
            Wait::Wrapper { cgroup, .. } => match state.jobs.owner(*cgroup).map(|key| &state.jobs[key]) {
                Some(job) if may_start(job) => Ok(Answer::Done("its limits are in force".into())),
                Some(_) if !is_late => continue,
                Some(_) => Err("its limits could not be set in time".into()),
                None => Err("the job has ended".into()),
            },
            Wait::Writes { .. } => continue,
        };
        answers.push((*ticket, answer));
    }
    state.replies.retain(|reply| answers.iter().all(|(ticket, _)| *ticket != reply.ticket));
    state.out.effects.extend(answers.into_iter().map(|(ticket, answer)| Effect::Answer { ticket, answer }));
}
