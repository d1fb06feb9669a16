//! Follows each eviction until its job has gone.

use std::{collections::BTreeMap, time::Duration};

use super::{
    effect::Effect,
    job::Job,
    listings::ANSWERS_LAST,
    outbox::{OURSELVES, Outbox},
    tracked::Tracked,
};
use crate::{
    config,
    model::{Activity, Event, Eviction, Failure, JobKey, Setting},
};

/// At the most, until the scheduler has begun an eviction.
const ASKED_EVERY: Duration = Duration::from_secs(15);

#[derive(Default)]
pub struct Evictions {
    jobs: BTreeMap<JobKey, Progress>,
    /// When an earlier agent began them.
    recovered: BTreeMap<JobKey, Duration>,
}

struct Progress {
    /// It is sent only to a batch system.
    request: Tracked<Eviction>,
    since: Duration,
    is_retired: bool,
    is_overdue: bool,
}

impl Evictions {
    pub fn recover(&mut self, key: JobKey, since: Option<Duration>) {
        self.recovered.extend(since.map(|since| (key, since)));
    }

    pub fn remove(&mut self, key: JobKey) {
        self.jobs.remove(&key);
        self.recovered.remove(&key);
    }

    pub fn of(&self, key: JobKey) -> Option<&Eviction> {
        self.jobs.get(&key).map(|progress| progress.request.wanted())
    }

    pub fn since(&self, key: JobKey) -> Option<Duration> {
        self.jobs.get(&key).map(|progress| progress.since).or(self.recovered.get(&key).copied())
    }

    /// It has had all the retirement that it gets.
    pub fn is_retired(&self, key: JobKey) -> bool {
        self.jobs.get(&key).is_some_and(|progress| progress.is_retired)
    }

    pub fn is_overdue(&self, key: JobKey) -> bool {
        self.jobs.get(&key).is_some_and(|progress| progress.is_overdue)
    }

    pub fn failure(&self, key: JobKey) -> Option<Failure> {
        Some(Failure { cause: self.jobs.get(&key)?.request.failure()?.into(), change: "eviction".into() })
    }

    /// Begins it, changes it or withdraws it.
    pub fn set(&mut self, key: JobKey, eviction: Option<Eviction>, now: Duration) {
        match (self.jobs.get_mut(&key), eviction) {
            (_, None) => self.remove(key),
            (Some(progress), Some(eviction)) => progress.request.want(eviction),
            (None, Some(eviction)) => {
                let since = self.recovered.remove(&key).unwrap_or(now);
                self.jobs.insert(
                    key,
                    Progress { request: Tracked::new(eviction), since, is_retired: false, is_overdue: false },
                );
            }
        }
    }

    /// Asks the job's scheduler to end it. `activity` is what the scheduler said when it was last `asked`.
    /// Gives the signal that slotguard must send itself, if any.
    pub fn follow(
        &mut self,
        job: &Job,
        activity: Activity,
        asked: Option<Duration>,
        config: &config::Eviction,
        out: &mut Outbox,
    ) -> Option<Setting> {
        let (progress, now) = (self.jobs.get_mut(&job.key)?, out.now.uptime);
        let (is_ours, at_once) = (!job.source().is_batch_system(), progress.request.wanted().at_once);
        if !is_ours && let Some(eviction) = progress.request.take_due(now) {
            out.push(Effect::Evict { job: job.key, identity: job.spec.identity.clone(), eviction });
        }
        let grace = if is_ours && !at_once { config.grace } else { Duration::ZERO };
        let elapsed = now.saturating_sub(progress.since);
        let is_retired = !is_ours && progress.request.wanted().max_retirement.is_some_and(|most| elapsed >= most);
        out.has_news |= std::mem::replace(&mut progress.is_retired, is_retired) != is_retired;
        let is_retiring = !at_once && activity == Activity::Retiring;
        let unheard_for = now.saturating_sub(asked.unwrap_or_default());
        // The scheduler's own polls can be further apart than the time that it has to begin.
        let asks_every = if is_retiring { ANSWERS_LAST } else { (config.overdue_after / 4).min(ASKED_EVERY) };
        if !is_ours && unheard_for >= asks_every {
            out.ask(job.source(), false);
        }
        let is_overdue = elapsed > grace + config.overdue_after && (!is_retiring || unheard_for > 2 * ANSWERS_LAST);
        // A silent scheduler is cause for an alert, but no evidence that a retirement is over.
        let is_killed = if is_ours { elapsed >= grace } else { is_overdue && !is_retiring && config.kill_when_overdue };
        if !std::mem::replace(&mut progress.is_overdue, is_overdue) && is_overdue {
            let outcome = if is_killed { "it is being killed" } else { "it stays as it is" };
            let detail = format!("the job is still here {} s after its eviction began; {outcome}", elapsed.as_secs());
            out.note(job.key, Event::Overdue, OURSELVES, detail);
        }
        if is_killed { Some(Setting::Kill) } else { is_ours.then_some(Setting::Terminate) }
    }

    pub fn finish(&mut self, key: JobKey, eviction: Eviction, result: Result<(), String>, now: Duration) {
        self.jobs.entry(key).and_modify(|progress| progress.request.finish(eviction, result, now));
    }
}
