//! Follows a pilot's payloads, and ends one that is a fork bomb without the others.
//!
//! The kernel closes the fork gate when the pilot is nearly full and has multiplying copies, and stops each payload with
//! such copies as it forks. That is only a suspicion. A payload is killed if the pilot's tasks and the forks that wait at the
//! gate together reach the pilot's limit, and a quarter of them are copies. Otherwise the gate opens again, and closes next
//! with half as much to spare.

use std::time::Duration;

use crate::{
    core::{
        job::{Job, Pilot, Stage},
        limits::cgroups::Cgroups,
        messages::{Effect, Mark, Need, OURSELVES, Outbox},
    },
    model::{Bomb, BombLimit, CgroupId, Event, ForkGate, Limits, Payload, PayloadGate, Shape},
};

const READ_EVERY: Duration = Duration::from_secs(5);
/// The time that a bomb's copies get to reach the closed gate.
const EVIDENCE_TAKES: Duration = Duration::from_millis(500);
/// What is left of a killed payload after this time cannot be killed, and does not fork.
const GONE_WITHIN: Duration = Duration::from_secs(10);
/// How long the pilot is judged as a whole, after a closure that no payload accounts for.
const WHOLE_FOR: Duration = Duration::from_secs(60);

/// At first the gate closes with one in this many of the pilot's tasks to spare, in which the other payloads can fork.
const FIRST_SPARED_SHARE: u32 = 4;
/// The fewest copies in a payload's bomb, however low the pilot's limit. The gate asks the same of a whole job.
const FEWEST_COPIES: u64 = 8;

/// Adds the terms for payloads to the job's gate.
pub fn gate(job: &Job, limits: &Limits, gate: ForkGate) -> ForkGate {
    let is_whole = job.pilot.as_ref().is_some_and(|pilot| matches!(pilot.stage, Stage::Whole { .. }));
    match job.spec.pilot {
        true if limits.on_payload_bomb.evicts() && !is_whole => {
            let share = FIRST_SPARED_SHARE << job.pilot.as_ref().map_or(0, |pilot| pilot.acquittals);
            let spared_share = if u64::from(share) > limits.tasks { 0 } else { share };
            ForkGate { payloads: PayloadGate::Stop, spared_share, ..gate }
        }
        true => ForkGate { payloads: PayloadGate::Count, ..gate },
        false => gate,
    }
}

/// Takes the search for a bomb one stage further, and asks for the next reading of the payloads.
pub fn follow(job: &mut Job, gate: ForkGate, cgroups: &mut Cgroups, out: &mut Outbox) {
    let pilot = job.pilot.take();
    if !job.spec.pilot {
        return pilot.into_iter().for_each(|mut former| enter(&mut former, Stage::Open, cgroups));
    }
    let mut pilot = pilot.unwrap_or_default();
    if let Some(stage) = next_stage(&mut pilot, job, gate, cgroups, out) {
        enter(&mut pilot, stage, cgroups);
        out.need(job.key, Need::Review);
    }
    let pause = if pilot.has_a_bomb() { EVIDENCE_TAKES } else { READ_EVERY };
    if pilot.asked_at.is_none_or(|then| out.now.uptime >= then + pause) {
        pilot.asked_at = Some(out.now.uptime);
        out.push(Effect::ReadPayloads { job: job.key, cgroups: job.cgroups(), first_pid: job.past.first_pid });
    }
    job.pilot = Some(pilot);
}

fn enter(pilot: &mut Pilot, stage: Stage, cgroups: &mut Cgroups) {
    if let Stage::Killing { payload, .. } = std::mem::replace(&mut pilot.stage, stage) {
        cgroups.kill_payload(payload.holder, None);
    }
}

/// Returns `None` if the pilot stays at its stage.
fn next_stage(
    pilot: &mut Pilot,
    job: &mut Job,
    gate: ForkGate,
    cgroups: &mut Cgroups,
    out: &mut Outbox,
) -> Option<Stage> {
    let now = out.now.uptime;
    let closure = job.members.iter().find_map(|member| {
        let shape = member.sample()?.shape?;
        Some((member.id(), shape.payload_bomb?, shape))
    });
    let limit = job.sample.forks.limit.map_or(gate.task_limit, |found| found.min(gate.task_limit));
    let is_a_bomb_as_a_whole = job.sample.shape.is_some_and(|shape| shape.bomb.is_some());
    let whole = Stage::Whole { until: now + WHOLE_FOR };
    match (&mut pilot.stage, closure) {
        (Stage::Whole { until }, _) if now < *until || is_a_bomb_as_a_whole => None,
        (Stage::Open, None) if pilot.acquittals > 0 && job.sample.forks.live <= Some(limit / 2) => {
            pilot.acquittals = 0;
            Some(Stage::Open)
        }
        (Stage::Open, None) => None,
        (Stage::Whole { .. }, _) | (_, None) => Some(Stage::Open),
        (Stage::Open, Some(_)) => Some(Stage::Closed { since: now }),
        (Stage::Closed { since }, _) if pilot.read_at < *since + EVIDENCE_TAKES => None,
        (Stage::Closed { .. }, Some((holder, closure, shape))) => {
            let Some(bomb) = evidence(limit, &pilot.payloads, holder, closure, shape) else {
                out.mark(Mark::PayloadAcquitted);
                pilot.acquittals += u32::from(gate.spared_share != 0);
                cgroups.open_gate(holder);
                return Some(Stage::Open);
            };
            let Some(payload) = culprit(&pilot.payloads, holder, closure) else { return Some(whole) };
            if gate.payloads != PayloadGate::Stop {
                journal(job, in_words(payload, bomb, limit, "would be killed in enforce mode"), out);
                return Some(Stage::Told);
            }
            cgroups.kill_payload(holder, Some(payload.cgroup));
            Some(Stage::Killing { payload: payload.clone().into(), bomb, since: now, is_journalled: false })
        }
        (Stage::Killing { payload, bomb, since, is_journalled }, Some((holder, ..))) => {
            let is_late = now >= *since + GONE_WITHIN;
            if !cgroups.has_killed_payload(holder, payload.cgroup) {
                return is_late.then_some(whole);
            }
            if !*is_journalled {
                *is_journalled = true;
                out.mark(Mark::PayloadKilled);
                journal(job, in_words(payload, *bomb, limit, "was killed"), out);
            }
            let is_gone = pilot.payloads.iter().all(|other| other.cgroup != payload.cgroup);
            (is_gone || is_late).then(|| {
                cgroups.open_gate(holder);
                Stage::Open
            })
        }
        (Stage::Told, Some((holder, _, shape))) => (shape.brood == 0).then(|| {
            cgroups.open_gate(holder);
            Stage::Open
        }),
    }
}

fn journal(job: &mut Job, words: String, out: &mut Outbox) {
    out.note(job.key, Event::Payload, OURSELVES, words);
    job.assessment.note_payload_bomb(out.now.uptime);
}

/// Returns the pilot as it would be now, had the gate let the waiting forks through, if that is a bomb: at its task `limit`,
/// with a quarter of that in copies. A tree that stays below the limit is never one, whatever its shape.
fn evidence(limit: u64, payloads: &[Payload], holder: CgroupId, closure: Bomb, shape: Shape) -> Option<Bomb> {
    if closure.limit != BombLimit::Tasks {
        return Some(closure);
    }
    // The kernel's own count is too high: it has the children that their stopped parents cannot reap.
    let living: u64 = payloads.iter().filter(|payload| payload.holder == holder).map(|payload| payload.tasks).sum();
    let tasks = closure.tasks.max(living as u32 + shape.waiting_forks);
    let copies = (closure.copies.max(shape.brood) + shape.waiting_forks).min(tasks);
    let is_a_bomb = u64::from(tasks) >= limit && u64::from(copies) >= limit.div_ceil(4).max(FEWEST_COPIES);
    is_a_bomb.then_some(Bomb { tasks, copies, ..closure })
}

/// The payload that has tried hardest to grow since the gate closed, if it is large. A small payload may be an honest tree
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
