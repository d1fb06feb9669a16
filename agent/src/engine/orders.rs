//! Carries out what admins, alerts and jobs ask of the engine.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use tokio::sync::{mpsc, oneshot};
use tracing::info;

use super::{Engine, job::Job};
use crate::{
    model::{Action, Alert, Answer, Event, Hints, Identity, Mode, Order, Rule, Verdict},
    scheduler::Standing,
};

type Reply = oneshot::Sender<Result<Answer>>;
pub(super) type Letter = (Order, Reply);

/// Where other threads hand in orders.
#[derive(Clone)]
pub struct Desk(mpsc::Sender<Letter>);

impl Desk {
    pub(super) fn open() -> (Self, mpsc::Receiver<Letter>) {
        let (sender, letters) = mpsc::channel(64);
        (Self(sender), letters)
    }

    pub async fn ask(&self, order: Order) -> Result<Answer> {
        let (reply, answer) = oneshot::channel();
        self.0.send((order, reply)).await.ok().context("the agent is stopping")?;
        answer.await.context("the job has ended")?
    }
}

/// A wrapper that waits for its job's walls.
pub(super) struct Wrapping {
    job: u64,
    reply: Reply,
}

impl Engine {
    /// Whether a pass is needed. What a job can ask again and again needs none.
    pub(super) fn obey(&mut self, (order, reply): Letter) -> bool {
        let is_a_command = matches!(order, Order::Evict { .. } | Order::Pardon { .. } | Order::Alert(_));
        let answer = match order {
            Order::Wrap { cgroup, hints } => return self.wrap(&cgroup, hints, reply),
            Order::Claim { cgroup, pid, name } => self.claim(&cgroup, pid, &name).map(Answer::Claim),
            Order::Alert(alert) => self.answer_alert(&alert).map(Answer::Done),
            Order::Report { job, checks } => {
                let orders = self.visitors.report(*job, checks);
                if orders.is_none() {
                    self.floor.has_changed = true;
                    self.publish(Instant::now());
                }
                Ok(Answer::Orders(orders.unwrap_or_default()))
            }
            Order::Evict { ref job, .. } | Order::Pardon { ref job, .. } | Order::Checks { ref job } => {
                self.direct(&job.clone(), order)
            }
        };
        // So that the caller's next `status` shows it.
        if is_a_command && answer.is_ok() {
            self.publish(Instant::now());
        }
        let _ = reply.send(answer);
        is_a_command
    }

    fn direct(&mut self, identity: &Identity, order: Order) -> Result<Answer> {
        if let Some(visitor) = self.visitors.find(identity) {
            if let Order::Checks { .. } = order {
                return Ok(Answer::Checks(visitor.checks.clone()));
            }
            visitor.orders.push(order);
            return Ok(Answer::Done("passed on to its `slotguard run`".into()));
        }
        let is_it = |job: &Job| job.known_since.is_some() && job.spec.identity.is_same_run(identity);
        let id = self.jobs.values().find(|job| is_it(job)).map(|job| job.id);
        let carry_out = |engine: &mut Self, job: &mut Job| match order {
            Order::Evict { by, reason, action, at_once, .. } => {
                Answer::Done(engine.evict(job, &by, &reason, action, at_once))
            }
            Order::Pardon { by, .. } => Answer::Done(engine.pardon(job, &by)),
            _ => Answer::Checks(job.checks()),
        };
        id.and_then(|id| self.with_job(id, carry_out))
            .context("the job has ended, or has no cgroup that slotguard can guard")
    }

    fn evict(&mut self, job: &mut Job, by: &str, reason: &str, action: Action, at_once: bool) -> String {
        (job.record.by_admin, job.record.at_once) = (true, job.record.at_once || at_once);
        // An admin's every word goes into the journal.
        job.announced.retain(|(rule, _)| *rule != Rule::Admin);
        self.impose(job, Verdict { rule: Rule::Admin, action, reason: format!("admin: {reason}") }, by);
        let action = job.eviction().map_or(action, |verdict| verdict.action).name();
        let manner = if job.is_evicted_at_once() { "frozen, and ended at once" } else { "ended gracefully" };
        format!("it will be {manner} ({action})")
    }

    fn pardon(&mut self, job: &mut Job, by: &str) -> String {
        let is_too_late = job.eviction().is_some() && job.standing == Standing::Retiring;
        let record = &mut job.record;
        record.verdicts.clear();
        (record.pardoned, record.by_admin, record.at_once) = (true, false, false);
        job.announced.clear();
        self.review(job);
        self.outbox.note_change();
        info!(job = job.name(), by, "job pardoned");
        let detail = match is_too_late {
            true => "no rule applies to it any more, but HTCondor has begun its retirement and may not take that back",
            false => "no rule applies to it any more",
        };
        self.note(job, Event::Pardon, by, detail.into());
        detail.into()
    }

    fn answer_alert(&mut self, alert: &Alert) -> Result<String> {
        let is_named = |identity: &Identity| {
            identity.id.as_ref() == Some(&alert.job_id)
                && identity.slot.as_ref() == Some(&alert.slot)
                && (alert.global_id.is_none() || alert.global_id == identity.global_id)
        };
        let job = self.jobs.values().find(|job| job.known_since.is_some() && is_named(&job.spec.identity));
        let job = job.context("no such job runs here")?;
        let started = job.spec.identity.started_at.or(job.record.first_seen);
        let is_this_run = match alert.job_started_at {
            Some(named) => Some(named) == job.spec.identity.started_at,
            None => started.is_some_and(|started| started < alert.fired_at),
        };
        ensure!(is_this_run, "it is about an earlier run of the job");
        ensure!(job.may_be_evicted(), "the job is a pilot, or pardoned");
        ensure!(!job.is_condemned(), "the job has an evicting verdict already");
        let action = if self.config.webhook.hold { Action::Hold } else { Action::Requeue };
        let (id, mut verdict) =
            (job.id, Verdict { rule: Rule::Admin, action, reason: format!("admin: the alert {} fired.", alert.name) });
        let taken = self.with_job(id, |engine, job| {
            engine.pass_the_breaker(job, &mut verdict);
            engine.impose(job, verdict.clone(), "alertmanager");
            verdict.action.name()
        });
        let outcome = if self.config.mode == Mode::Watch { Some("recorded only, in watch mode") } else { taken };
        Ok(outcome.context("the job has ended")?.into())
    }

    fn wrap(&mut self, cgroup: &str, hints: Hints, reply: Reply) -> bool {
        let job = self.job_around(cgroup).and_then(|id| self.jobs.get_mut(&id));
        let Some(job) = job.filter(|_| self.config.mode == Mode::Enforce) else {
            let _ = reply.send(match self.config.mode {
                Mode::Watch => Ok(Answer::Done("watch mode".into())),
                Mode::Enforce => Err(anyhow::anyhow!("the caller is in no job's cgroup")),
            });
            return false;
        };
        self.wrapping.push(Wrapping { job: job.id, reply });
        if job.seating.hints.replace(hints).is_some() {
            self.let_wrapped_jobs_start();
            return false;
        }
        (job.due, self.floor.has_changed) = (true, true);
        true
    }

    pub(super) fn let_wrapped_jobs_start(&mut self) {
        for Wrapping { job, reply } in std::mem::take(&mut self.wrapping) {
            match self.jobs.get(&job).filter(|_| !reply.is_closed()) {
                Some(ready) if ready.seating.barred.is_some() || (!self.is_placing() && ready.walls.is_some()) => {
                    self.enforcer.when_settled(move || drop(reply.send(Ok(Answer::Done("the walls stand".into())))));
                }
                Some(_) => self.wrapping.push(Wrapping { job, reply }),
                None => {}
            }
        }
    }
}
