//! Carries out what admins, alerts and jobs ask for.

use super::{
    judging::{self, Tally},
    replies::Wait,
};
use crate::{
    config::Config,
    core::{
        job::{Job, Jobs},
        life::{last_look, listings::Listings, runs::Runs},
        limits::{claims, plan, watch_mode},
        messages::{Need, Outbox},
    },
    model::{Action, Activity, Alert, Answer, CgroupId, Event, Identity, Order, Permit, Rule, Verdict},
};

pub enum Outcome {
    Answer(Answer),
    Wait(Wait),
    /// The answer is the view of the job that ends with this cgroup, once that has been read.
    LastLook(CgroupId),
}

/// An error is the refusal that the caller gets.
pub fn carry_out(
    order: Order,
    jobs: &mut Jobs,
    runs: &mut Runs,
    tally: &mut Tally,
    listings: &Listings,
    config: &Config,
    out: &mut Outbox,
) -> Result<Outcome, String> {
    if let Order::Evict { job, .. } | Order::Pardon { job, .. } | Order::Checks { job } = &order
        && let Some(run) = runs.find(job)
    {
        if let Order::Checks { .. } = order {
            return Ok(Outcome::Answer(Answer::Checks(run.checks.clone())));
        }
        run.orders.push(order);
        return Ok(Outcome::Answer(Answer::Done("passed on to its `slotguard run`".into())));
    }
    match order {
        Order::Evict { job, by, reason, action, at_once, is_remote } => {
            let job = running(jobs, &job)?;
            let mut verdict = Verdict { rule: Rule::ADMIN, action, reason: format!("admin: {reason}") };
            if is_remote && job.eviction.wanted.is_none() {
                tally.pass_the_breaker(&mut job.assessment, &mut verdict, config, out);
                if !verdict.action.evicts() {
                    out.must_publish = true;
                    out.need(job.key, Need::Review);
                    return Err(
                        "the node's breaker is open (breaker.evictions_per_hour), so only root on the node can evict"
                            .into(),
                    );
                }
            }
            job.assessment.note_admins_order(at_once);
            let takes_its_gang = judging::impose(job, verdict, &by, tally, config, out);
            let judgement = &job.assessment.judgement;
            let eviction = watch_mode::restrict(judgement.mode, plan::evictions(config, judgement)).eviction;
            let eviction = eviction.ok_or("the job cannot be evicted")?;
            let manner = if eviction.at_once { "frozen, and ended at once" } else { "ended gracefully" };
            let outcome = once_in_force(job, format!("it will be {manner} ({})", eviction.verdict.action.name()));
            if takes_its_gang {
                judging::evict_gang_of(job.key, jobs, tally, config, out);
            }
            Ok(outcome)
        }
        Order::Pardon { job, by } => Ok(pardon(running(jobs, &job)?, &by, listings, out)),
        Order::Checks { job } => Ok(Outcome::Answer(Answer::Checks(judging::checks(running(jobs, &job)?, config)))),
        Order::Timeline { job } => Ok(Outcome::Answer(Answer::Timeline(running(jobs, &job)?.profile.timeline()))),
        Order::Alert(alert) => answer_alert(&alert, jobs, tally, config, out),
        Order::Wrap { .. } if !watch_mode::changes_jobs(config.mode) => {
            Ok(Outcome::Answer(Answer::Done("watch mode".into())))
        }
        Order::Wrap { cgroup, hints } => {
            let cgroup = jobs.cgroup_around(&cgroup).ok_or("the caller is in no job's cgroup")?;
            Ok(Outcome::Wait(Wait::Start { cgroup, hints }))
        }
        Order::Permit { cgroup, permit } => take_claim(&cgroup, permit, jobs, config, out).map(Outcome::Answer),
        Order::LastLook { cgroup } => {
            last_look::ask_for(cgroup, jobs, out);
            Ok(Outcome::LastLook(cgroup))
        }
        Order::Report { job, checks } => {
            let orders = runs.report(*job, checks, out.now.uptime);
            // A job that has come or gone changes which CPUs are free.
            out.must_arrange |= orders.is_none();
            out.must_publish |= orders.is_none();
            Ok(Outcome::Answer(Answer::Orders(orders.unwrap_or_default())))
        }
    }
}

fn running<'a>(jobs: &'a mut Jobs, run: &Identity) -> Result<&'a mut Job, &'static str> {
    let key = jobs.of_run(run).filter(|job| !job.has_ended()).map(|job| job.key);
    key.and_then(|key| jobs.get_mut(key)).ok_or("the job has ended, or has no cgroup that slotguard can guard")
}

fn once_in_force(job: &Job, text: String) -> Outcome {
    Outcome::Wait(Wait::Writes { job: job.key, answer: Answer::Done(text) })
}

fn pardon(job: &mut Job, by: &str, listings: &Listings, out: &mut Outbox) -> Outcome {
    let detail = match job.eviction.wanted.is_some() && listings.activity(job) == Activity::Retiring {
        true => "no rule applies to it any more, but its scheduler has begun its retirement and may not take that back",
        false => "no rule applies to it any more",
    };
    job.assessment.pardon();
    out.note(job.key, Event::Pardon, by, detail.into());
    out.need(job.key, Need::Review);
    out.has_news = true;
    once_in_force(job, detail.into())
}

fn answer_alert(
    alert: &Alert,
    jobs: &mut Jobs,
    tally: &mut Tally,
    config: &Config,
    out: &mut Outbox,
) -> Result<Outcome, String> {
    let is_named = |job: &&mut Job| {
        let identity = &job.spec.identity;
        identity.id.as_ref() == Some(&alert.job_id)
            && identity.slot.as_ref() == Some(&alert.slot)
            && (alert.global_id.is_none() || alert.global_id == identity.global_id)
    };
    let job = jobs.iter_mut().filter(|job| job.is_known()).rfind(is_named).ok_or("no such job runs here")?;
    let started_at = job.spec.identity.started_at;
    let is_this_run = match alert.job_started_at {
        Some(named) => Some(named) == started_at,
        None => started_at.or(job.past.first_seen).is_some_and(|started| started < alert.fired_at),
    };
    let refusals = [
        (!is_this_run, "it is about an earlier run of the job"),
        (!job.assessment.may_be_evicted(), "the job is a pilot, or pardoned"),
        (job.assessment.is_condemned(), "the job has an evicting verdict already"),
    ];
    if let Some((_, refusal)) = refusals.into_iter().find(|(holds, _)| *holds) {
        return Err(refusal.into());
    }
    let action = if config.webhook.hold { Action::Hold } else { Action::Requeue };
    let mut verdict = Verdict { rule: Rule::ADMIN, action, reason: format!("admin: the alert {} fired.", alert.name) };
    tally.pass_the_breaker(&mut job.assessment, &mut verdict, config, out);
    let mode = job.assessment.judgement.mode;
    let text = if watch_mode::changes_jobs(mode) { verdict.action.name() } else { "recorded only, in watch mode" };
    let outcome = once_in_force(job, text.into());
    if judging::impose(job, verdict, "alertmanager", tally, config, out) {
        judging::evict_gang_of(job.key, jobs, tally, config, out);
    }
    Ok(outcome)
}

fn take_claim(
    cgroup: &str,
    permit: Permit,
    jobs: &mut Jobs,
    config: &Config,
    out: &mut Outbox,
) -> Result<Answer, String> {
    let name = permit.name.to_lowercase();
    if !config.permits.allowed.iter().any(|allowed| allowed.0 == name) {
        return Err(format!(
            "the site does not list {name:?} in claims.allowed; check the name, or ask the admin to add it"
        ));
    }
    let job = jobs.cgroup_around(cgroup).and_then(|cgroup| jobs.owner_mut(cgroup));
    let job = job
        .filter(|job| job.abilities.has_pool_limits)
        .ok_or("the caller is in no job of a scheduler that has concurrency limits")?;
    claims::request(job, Permit { name, ..permit }, out).map(Answer::Permit)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    fn order(state: &mut State, order: Order) -> Result<Outcome, String> {
        let State { jobs, runs, tally, listings, config, out, .. } = state;
        carry_out(order, jobs, runs, tally, listings, config, out)
    }

    #[test]
    fn the_breaker_refuses_an_eviction_from_another_host_and_never_one_from_root_here() {
        let mut state = node_with("breaker.evictions_per_hour = 1", 20, [job(1), job(2), job(3)]);
        let is_taken = [(1, true), (2, true), (3, false)].map(|(number, is_remote)| {
            let (job, by, reason) = (spec(number).identity, "ada".into(), "why".into());
            let evict = Order::Evict { job, by, reason, action: Action::Hold, at_once: false, is_remote };
            (order(&mut state, evict).is_ok(), state.jobs.get(JobKey(number)).unwrap().assessment.is_condemned())
        });
        assert_eq!(is_taken, [(true, true), (false, false), (true, true)]);
    }

    #[test]
    fn a_claim_is_for_a_listed_limit_in_any_case_of_letters() {
        let mut state = node_with("claims.allowed = ['licence']", 20, [job(1)]);
        let taken = ["Licence", "other"].map(|name| {
            let permit = Permit { name: name.into(), state: PermitState::Waiting, pid: 7, since: 0 };
            order(&mut state, Order::Permit { cgroup: path(1), permit }).is_ok()
        });
        assert_eq!((taken, &*state.jobs.get(JobKey(1)).unwrap().permits[0].name), ([true, false], "licence"));
    }

    #[test]
    fn a_start_is_held_only_in_enforce_mode_and_an_ended_job_takes_no_order() {
        let mut state = node_with("", 20, [job(1), job_in(2, Phase::Over { since: at(19) })]);
        let wrap = Order::Wrap { cgroup: path(1), hints: Hints::default() };
        assert!(matches!(order(&mut state, wrap.clone()), Ok(Outcome::Wait(_))));
        state.config = Config::default().into();
        assert!(matches!(order(&mut state, wrap), Ok(Outcome::Answer(_))));
        assert_eq!(
            [1, 2].map(|number| order(&mut state, Order::Checks { job: spec(number).identity }).is_ok()),
            [true, false]
        );
    }

    #[test]
    fn a_pardon_warns_only_of_a_retirement_that_slotguard_has_caused() {
        let warns = |is_evicted: bool, activity| {
            let (mut job, mut listings, mut out) = (job(1), Listings::default(), outbox(20));
            job.eviction.wanted = is_evicted.then(gentle_eviction);
            listings.insert(listing(20, [Listed { activity, ..listed(1) }]));
            pardon(&mut job, "root", &listings, &mut out);
            out.notes[0].detail.contains("retirement")
        };
        assert_eq!(
            [warns(true, Activity::Retiring), warns(false, Activity::Retiring), warns(true, Activity::Running)],
            [true, false, false]
        );
    }

    #[test]
    fn only_a_run_that_comes_or_goes_changes_the_cpus_and_the_snapshot() {
        let mut node = node_with("", 20, []);
        let changes = [JobState::Running, JobState::Running, JobState::Ended].map(|state| {
            node.out = outbox(20);
            assert!(
                order(
                    &mut node,
                    Order::Report { job: JobView { state, ..JobView::default() }.into(), checks: Vec::new() }
                )
                .is_ok()
            );
            [node.out.must_arrange, node.out.must_publish]
        });
        assert_eq!(changes, [[true; 2], [false; 2], [true; 2]]);
    }
}
