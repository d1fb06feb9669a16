//! Follows each pilot's payloads, and ends one that is a fork bomb without the others.
//!
//! The kernel closes the gate when the pilot is nearly full and has multiplying copies, and stops each payload with such
//! copies as it forks. That is only a suspicion. A payload is killed once the pilot's tasks and the forks that wait at the
//! gate together reach the pilot's limit. Otherwise the gate opens again, and closes next with half as much to spare.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use super::{
    cgroups::Cgroups,
    effect::Effect,
    job::Job,
    outbox::{Need, OURSELVES, Outbox},
};
use crate::model::{Bomb, BombLimit, CgroupId, Event, ForkGate, JobKey, Limits, Payload, PayloadGate, Shape};

const MOST_SHOWN: usize = 32;
const READ_EVERY: Duration = Duration::from_secs(5);
/// For a bomb's copies to reach the closed gate.
const EVIDENCE_TAKES: Duration = Duration::from_millis(500);
/// What is left of a killed payload by then cannot be killed, and does not fork.
const GONE_WITHIN: Duration = Duration::from_secs(10);
/// After a closure that no payload accounts for, the pilot is judged as a whole.
const WHOLE_FOR: Duration = Duration::from_secs(60);

/// At first the gate closes with one in this many of the pilot's tasks to spare, in which the other payloads can fork.
const FIRST_SPARED_SHARE: u32 = 4;
/// In a payload's bomb, however low the pilot's limit. The gate asks the same of a whole job.
const FEWEST_COPIES: u64 = 8;

#[derive(Default)]
pub struct Payloads(BTreeMap<JobKey, Pilot>);

#[derive(Default)]
struct Pilot {
    /// Busiest first.
    payloads: Vec<Payload>,
    read_at: Duration,
    asked_at: Option<Duration>,
    stage: Stage,
    /// How often the gate has closed in vain since the pilot was last far from its limit.
    acquittals: u32,
}

#[derive(Default)]
enum Stage {
    #[default]
    Open,
    Closed {
        since: Duration,
    },
    /// The gate stays closed until it is gone, or its remains would be held against the next payload that forks.
    Killing {
        payload: Box<Payload>,
        bomb: Bomb,
        since: Duration,
        is_journalled: bool,
    },
    /// In watch mode, for as long as copies multiply.
    Told,
    Whole {
        until: Duration,
    },
}

impl Payloads {
    pub fn remove(&mut self, key: JobKey) {
        self.0.remove(&key);
    }

    /// The busiest, and how many there are.
    pub fn of(&self, key: JobKey) -> (&[Payload], usize) {
        let all = self.0.get(&key).map_or(&[][..], |pilot| &pilot.payloads);
        (&all[..all.len().min(MOST_SHOWN)], all.len())
    }

    pub fn has_a_bomb(&self, key: JobKey) -> bool {
        self.0.get(&key).is_some_and(Pilot::has_a_bomb)
    }

    /// The job's gate with its terms for payloads.
    pub fn gate(&self, job: &Job, limits: &Limits, gate: ForkGate) -> ForkGate {
        let pilot = self.0.get(&job.key);
        let is_whole = pilot.is_some_and(|pilot| matches!(pilot.stage, Stage::Whole { .. }));
        match job.spec.pilot {
            true if limits.on_payload_bomb.evicts() && !is_whole => {
                let share = FIRST_SPARED_SHARE << pilot.map_or(0, |pilot| pilot.acquittals);
                let spared_share = if u64::from(share) > limits.tasks { 0 } else { share };
                ForkGate { payloads: PayloadGate::Stop, spared_share, ..gate }
            }
            true => ForkGate { payloads: PayloadGate::Count, ..gate },
            false => gate,
        }
    }

    pub fn take_reading(&mut self, key: JobKey, at: Duration, mut payloads: Vec<Payload>, out: &mut Outbox) {
        if let Some(pilot) = self.0.get_mut(&key) {
            payloads.sort_by_key(|payload| Reverse((payload.cpu_seconds.unwrap_or(0.0) * 1e3) as u64));
            (pilot.payloads, pilot.read_at) = (payloads, at);
            out.need(key, Need::Review);
        }
    }

    /// True if one more payload has gone into the journal as a bomb.
    pub fn follow(&mut self, job: &Job, gate: ForkGate, cgroups: &mut Cgroups, out: &mut Outbox) -> bool {
        if !job.spec.pilot {
            self.0.remove(&job.key).into_iter().for_each(|mut pilot| pilot.enter(Stage::Open, cgroups));
            return false;
        }
        let (pilot, now) = (self.0.entry(job.key).or_default(), out.now.uptime);
        let is_noted = pilot.advance(job, gate, cgroups, out);
        if pilot.asked_at.is_none_or(|then| now >= then + if pilot.has_a_bomb() { EVIDENCE_TAKES } else { READ_EVERY })
        {
            pilot.asked_at = Some(now);
            out.push(Effect::ReadPayloads { job: job.key, cgroups: job.cgroups(), first_pid: job.past.first_pid });
        }
        is_noted
    }
}

impl Pilot {
    fn has_a_bomb(&self) -> bool {
        matches!(self.stage, Stage::Closed { .. } | Stage::Killing { .. })
    }

    fn enter(&mut self, stage: Stage, cgroups: &mut Cgroups) {
        if let Stage::Killing { payload, .. } = std::mem::replace(&mut self.stage, stage) {
            cgroups.kill_payload(payload.holder, None);
        }
    }

    fn advance(&mut self, job: &Job, gate: ForkGate, cgroups: &mut Cgroups, out: &mut Outbox) -> bool {
        let (now, mut is_noted) = (out.now.uptime, false);
        let closure = job.members.iter().find_map(|member| {
            let shape = member.sample()?.shape?;
            Some((member.id(), shape.payload_bomb?, shape))
        });
        let limit = job.sample.forks.limit.map_or(gate.task_limit, |found| found.min(gate.task_limit));
        let whole = Stage::Whole { until: now + WHOLE_FOR };
        let next = match (&mut self.stage, closure) {
            (Stage::Whole { until }, _)
                if now < *until || job.sample.shape.is_some_and(|shape| shape.bomb.is_some()) =>
            {
                None
            }
            (Stage::Open, None) if self.acquittals > 0 && job.sample.forks.live <= Some(limit / 2) => {
                self.acquittals = 0;
                Some(Stage::Open)
            }
            (Stage::Open, None) => None,
            (Stage::Whole { .. }, _) | (_, None) => Some(Stage::Open),
            (Stage::Open, Some(_)) => Some(Stage::Closed { since: now }),
            (Stage::Closed { since }, _) if self.read_at < *since + EVIDENCE_TAKES => None,
            (Stage::Closed { .. }, Some((holder, closure, shape))) => {
                let bomb = evidence(limit, &self.payloads, holder, closure, shape);
                Some(match bomb.map(|bomb| (bomb, culprit(&self.payloads, holder, closure))) {
                    None => {
                        self.acquittals += u32::from(gate.spared_share != 0);
                        cgroups.open_gate(holder);
                        Stage::Open
                    }
                    Some((bomb, Some(payload))) if gate.payloads == PayloadGate::Stop => {
                        cgroups.kill_payload(holder, Some(payload.cgroup));
                        Stage::Killing { payload: payload.clone().into(), bomb, since: now, is_journalled: false }
                    }
                    Some((bomb, Some(payload))) => {
                        let words = in_words(payload, bomb, limit, "would be killed in enforce mode");
                        out.note(job.key, Event::Payload, OURSELVES, words);
                        is_noted = true;
                        Stage::Told
                    }
                    Some((_, None)) => whole,
                })
            }
            (Stage::Killing { payload, bomb, since, is_journalled }, Some((holder, ..))) => {
                let is_killed = cgroups.has_killed_payload(holder, payload.cgroup);
                if is_killed && !std::mem::replace(is_journalled, true) {
                    out.note(job.key, Event::Payload, OURSELVES, in_words(payload, *bomb, limit, "was killed"));
                    is_noted = true;
                }
                let is_gone = self.payloads.iter().all(|other| other.cgroup != payload.cgroup);
                match now >= *since + GONE_WITHIN {
                    is_late if is_killed && (is_gone || is_late) => {
                        cgroups.open_gate(holder);
                        Some(Stage::Open)
                    }
                    true => Some(whole),
                    false => None,
                }
            }
            (Stage::Told, Some((holder, _, shape))) => (shape.brood == 0).then(|| {
                cgroups.open_gate(holder);
                Stage::Open
            }),
        };
        if let Some(stage) = next {
            self.enter(stage, cgroups);
            out.need(job.key, Need::Review);
        }
        is_noted
    }
}

/// The pilot as it would be now, had the gate let the waiting forks through. `None` if that falls short of multiplying into
/// its task `limit`. A tree that stays below the limit never comes to that, whatever its shape.
fn evidence(limit: u64, payloads: &[Payload], holder: CgroupId, closure: Bomb, shape: Shape) -> Option<Bomb> {
    if closure.limit != BombLimit::Tasks {
        return Some(closure);
    }
    // Not the kernel's count, which has the children that their stopped parents cannot reap.
    let living: u64 = payloads.iter().filter(|payload| payload.holder == holder).map(|payload| payload.tasks).sum();
    let tasks = closure.tasks.max(living as u32 + shape.waiting_forks);
    let copies = (closure.copies.max(shape.brood) + shape.waiting_forks).min(tasks);
    let is_a_bomb = u64::from(tasks) >= limit && u64::from(copies) >= limit.div_ceil(4).max(FEWEST_COPIES);
    is_a_bomb.then_some(Bomb { tasks, copies, ..closure })
}

/// The payload that has tried hardest to grow since the gate closed, if it is large. A small one may be an honest tree
/// that has only tipped the pilot over.
fn culprit(payloads: &[Payload], holder: CgroupId, bomb: Bomb) -> Option<&Payload> {
    let payloads = || payloads.iter().filter(|payload| payload.holder == holder);
    // Several bombs at once share the pilot's tasks between them.
    let shares = payloads().count().max(4) as u64;
    let keenest = payloads().max_by_key(|payload| payload.barred_forks)?;
    (keenest.barred_forks > 0 && keenest.tasks * shares >= bomb.tasks.into() && !keenest.is_pilot).then_some(keenest)
}

fn in_words(payload: &Payload, bomb: Bomb, task_limit: u64, outcome: &str) -> String {
    let limit = match bomb.limit {
        BombLimit::Tasks => {
            format!("had reached its limit of {task_limit} tasks, counting the forks that were stopped,")
        }
        BombLimit::Memory => "had reached its memory limit".into(),
        BombLimit::Swarm => "had reached its limit on multiplying copies".into(),
    };
    format!(
        "fork_bomb: the payload {}, with {} tasks, {outcome}. The pilot {limit} with {} tasks, and {} of \
         them were multiplying copies of one program.",
        payload.name, payload.tasks, bomb.tasks, bomb.copies
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_payload_is_a_bomb_only_if_the_pilot_would_be_at_its_limit_with_a_quarter_of_it_copies() {
        let is_a_bomb = |tasks: u32, copies, waiting_forks| {
            let payload = Payload { tasks: tasks.into(), ..Payload::default() };
            let (holder, bomb) = (payload.holder, Bomb { limit: BombLimit::Tasks, tasks, copies });
            evidence(120, &[payload], holder, bomb, Shape { waiting_forks, ..Shape::default() }).is_some()
        };
        assert!(is_a_bomb(90, 8, 30) && is_a_bomb(120, 30, 0));
        assert!(!is_a_bomb(90, 60, 29), "a tree that would stay below the limit");
        assert!(!is_a_bomb(115, 20, 9), "a small tree that only tips the pilot over");
    }
}
