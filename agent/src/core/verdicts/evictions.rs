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
