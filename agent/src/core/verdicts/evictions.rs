//! Follows a job's eviction until the job has gone.

use std::time::Duration;

use crate::{
    config,
    core::{
        job::Job,
        life::listings::{ANSWERS_LAST, Listings},
        messages::{Effect, Mark, OURSELVES, Outbox},
    },
    model::{Activity, Event, Setting},
};

/// The longest time between questions, until the scheduler has begun an eviction.
const ASKED_EVERY: Duration = Duration::from_secs(15);

/// Asks the job's scheduler to end it, and notes when that is overdue. Returns the signal that slotguard must send itself:
/// where the scheduler does not evict, or is overdue and the site has allowed a kill.
pub fn follow(job: &mut Job, listings: &Listings, config: &config::Eviction, out: &mut Outbox) -> Option<Setting> {
    let now = out.now.uptime;
    let is_ours = !job.abilities.evicts;
    let request = job.eviction.request.as_mut()?;
    if !is_ours && let Some(eviction) = request.take_due(now) {
        out.push(Effect::Evict { job: job.key, identity: job.spec.identity.clone(), eviction });
    }
    let (at_once, max_retirement) = (request.wanted().at_once, request.wanted().max_retirement);
    let elapsed = now.saturating_sub(job.eviction.since?);
    let is_retired = !is_ours && max_retirement.is_some_and(|most| elapsed >= most);
    out.has_news |= job.eviction.is_retired != is_retired;
    job.eviction.is_retired = is_retired;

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
