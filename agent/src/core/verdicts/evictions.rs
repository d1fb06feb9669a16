//! Follows a job's eviction until the job has gone.

use std::time::Duration;

use crate::{
    config,
    core::{
        job::{Job, JobEviction},
        life::listings::{ANSWERS_LAST, Listings},
        messages::{Effect, Mark, OURSELVES, Outbox, Tracked},
    },
    model::{Activity, Event, Eviction, EvictionOrder, Setting},
};

/// The longest time between questions, until the scheduler has begun an eviction.
const ASKED_EVERY: Duration = Duration::from_secs(15);

/// Begins the job's eviction, changes it, or with `None` withdraws it. Every eviction reaches its scheduler this way.
pub fn set(job: &mut Job, eviction: Option<Eviction>, out: &mut Outbox) {
    let now = out.now.uptime;
    let Some(eviction) = eviction else {
        withdraw_order(job, out);
        job.eviction = JobEviction::default();
        return;
    };
    let since = *job.eviction.since.get_or_insert(now);
    if job.has_ended() {
        withdraw_order(job, out);
    } else if job.abilities.evicts {
        let order = EvictionOrder {
            job: job.spec.identity.clone(),
            verdict: eviction.verdict.clone(),
            at_once: eviction.at_once,
            is_retired: eviction.max_retirement.is_some_and(|most| now >= since + most),
        };
        let tracked = job.eviction.order.get_or_insert_with(|| Tracked::new(order.clone()).into());
        tracked.want(order);
        if let Some(order) = tracked.take_due(now) {
            out.push(Effect::Evict { job: job.key, order });
            out.has_news = true;
        }
    }
    job.eviction.wanted = Some(eviction);
}

pub fn withdraw_order(job: &mut Job, out: &mut Outbox) {
    if job.eviction.order.take().is_some() {
        out.push(Effect::WithdrawEviction(job.spec.identity.clone()));
        out.has_news = true;
    }
}

/// Notes when the job's eviction is overdue. Returns the signal that slotguard must send itself: where the scheduler does
/// not evict, or is overdue and the site has allowed a kill.
pub fn follow(job: &mut Job, listings: &Listings, config: &config::Eviction, out: &mut Outbox) -> Option<Setting> {
    let now = out.now.uptime;
    let is_ours = !job.abilities.evicts;
    let at_once = job.eviction.wanted.as_ref()?.at_once;
    let elapsed = now.saturating_sub(job.eviction.since?);

    let is_retiring = !at_once && listings.activity(job) == Activity::Retiring;
    let unheard_for = now.saturating_sub(listings.about(job).map(|answer| answer.asked).unwrap_or_default());
    // The scheduler's own polls can be further apart than the time that it has to begin.
    let asks_every = if is_retiring { ANSWERS_LAST } else { (config.overdue_after / 4).min(ASKED_EVERY) };
    if job.abilities.lists_jobs && unheard_for >= asks_every {
        out.ask(job.source(), false);
    }

    let grace = if is_ours && !at_once { config.grace } else { Duration::ZERO };
    let is_overdue = elapsed > grace + config.overdue_after && (!is_retiring || unheard_for > 2 * ANSWERS_LAST);
    // A silent scheduler is cause for an alert, but no evidence that a retirement is over.
    let is_killed = if is_ours { elapsed >= grace } else { is_overdue && !is_retiring && config.kill_when_overdue };
    if is_overdue && !job.eviction.is_overdue {
        out.mark(if is_killed && !is_ours { Mark::OverdueJobKilled } else { Mark::EvictionOverdue });
        let outcome = if is_killed { "it is being killed" } else { "it stays as it is" };
        let detail = format!("the job is still here {} s after its eviction began; {outcome}", elapsed.as_secs());
        out.note(job.key, Event::Overdue, OURSELVES, detail);
    }
    job.eviction.is_overdue = is_overdue;
    if is_killed { Some(Setting::Kill) } else { is_ours.then_some(Setting::Terminate) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    /// A job whose eviction began in second 100.
    fn evicted(abilities: Abilities, at_once: bool) -> Job {
        let eviction = Eviction { verdict: verdict("hung", Action::Hold), at_once, max_retirement: Some(at(20)) };
        job_with(1, |job| {
            job.abilities = abilities;
            set(job, Some(eviction), &mut outbox(100));
        })
    }

    struct Outcome {
        signal: Option<Setting>,
        asks: bool,
        notes: usize,
    }

    fn followed(job: &mut Job, keys: &str, activity: Activity, listed_at: u64, second: u64) -> Outcome {
        let (mut listings, mut out) = (Listings::default(), outbox(second));
        listings.insert(listing(listed_at, [Listed { activity, ..listed(1) }]));
        let signal = follow(job, &listings, &enforcing(keys).eviction, &mut out);
        Outcome { signal, asks: take_question(&mut out).is_some(), notes: out.notes.len() }
    }

    #[test]
    fn an_order_is_given_again_when_the_retirement_is_over_and_withdrawn_at_the_end() {
        let mut job = evicted(BATCH, false);
        let order = job.eviction.order.as_mut().unwrap();
        order.finish(order.wanted().clone(), Ok(()), at(100));
        let mut effects_at = |second, phase| {
            let (eviction, mut out) = (job.eviction.wanted.clone(), outbox(second));
            job.phase = phase;
            set(&mut job, eviction, &mut out);
            take_effects(&mut out).concat()
        };
        let effects = [
            effects_at(119, Phase::Running),
            effects_at(120, Phase::Running),
            effects_at(121, Phase::Over { since: at(121) }),
        ];
        assert_eq!(effects, ["", "Evict", "WithdrawEviction"]);
    }

    #[test]
    fn an_eviction_is_overdue_after_two_minutes_and_is_a_kill_only_where_the_site_allows() {
        for (keys, signal) in [("", None), ("eviction.kill_when_overdue = true", Some(Setting::Kill))] {
            let mut job = evicted(BATCH, false);
            let outcomes = [220, 221, 222].map(|second| {
                let Outcome { signal, notes, .. } = followed(&mut job, keys, Activity::Running, second, second);
                (job.eviction.is_overdue, notes, signal)
            });
            assert_eq!(outcomes, [(false, 0, None), (true, 1, signal.clone()), (true, 0, signal)]);
        }
    }

    #[test]
    fn a_retirement_is_overdue_only_after_a_long_silence_and_is_never_cut_short_by_a_kill() {
        let outcome = |at_once, listed_at| {
            let mut job = evicted(BATCH, at_once);
            let signal =
                followed(&mut job, "eviction.kill_when_overdue = true", Activity::Retiring, listed_at, 1000).signal;
            (job.eviction.is_overdue, signal)
        };
        assert_eq!(
            [outcome(false, 760), outcome(false, 759), outcome(true, 999)],
            [(false, None), (true, None), (true, Some(Setting::Kill))]
        );
    }

    #[test]
    fn the_scheduler_is_asked_often_until_it_has_begun_and_seldom_after() {
        let first_question = |abilities, keys, activity| {
            (0..200).find(|silence| followed(&mut evicted(abilities, false), keys, activity, 100, 100 + silence).asks)
        };
        assert_eq!(first_question(BATCH, "", Activity::Running), Some(15));
        assert_eq!(first_question(BATCH, "eviction.overdue_after = '20s'", Activity::Running), Some(5));
        assert_eq!(first_question(BATCH, "", Activity::Retiring), Some(120));
        assert_eq!(first_question(Abilities::default(), "", Activity::Running), None);
    }

    #[test]
    fn without_a_scheduler_a_job_is_killed_after_its_grace_and_is_overdue_two_minutes_later() {
        let outcome = |at_once, second| {
            let mut job = evicted(Abilities::default(), at_once);
            (followed(&mut job, "", Activity::Running, 0, second).signal.unwrap(), job.eviction.is_overdue)
        };
        let killed = |is_overdue| (Setting::Kill, is_overdue);
        assert_eq!(
            [109, 110, 230, 231].map(|second| outcome(false, second)),
            [(Setting::Terminate, false), killed(false), killed(false), killed(true)]
        );
        assert_eq!(outcome(true, 100), killed(false));
    }
}
