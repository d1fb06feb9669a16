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
    use crate::core::fixtures::*;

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

    const HOLDER: CgroupId = CgroupId(1);
    const CLOSURE: Bomb = Bomb { limit: BombLimit::Tasks, tasks: 100, copies: 90 };
    const STOPPING: ForkGate = ForkGate {
        task_limit: 100,
        swarm_limit: None,
        is_armed: false,
        payloads: PayloadGate::Stop,
        spared_share: 4,
        memory_limit_above: 0,
    };

    fn payload(number: u64, tasks: u64, barred_forks: u32) -> Payload {
        Payload { cgroup: CgroupId(number), holder: HOLDER, tasks, barred_forks, ..Payload::default() }
    }

    /// A pilot whose gate a bomb among its payloads has closed.
    struct Rig {
        job: Job,
        cgroups: Cgroups,
        gate: ForkGate,
    }

    impl Rig {
        fn new(gate: ForkGate) -> Self {
            let mut job = job_with(1, |job| job.spec.pilot = true);
            job.members[0].gate_since = Some(at(START));
            let mut rig = Self { job, cgroups: node_with("", START, [self::job(1)]).cgroups, gate };
            rig.show(Shape { payload_bomb: Some(CLOSURE), brood: 90, ..Shape::default() });
            rig
        }

        fn show(&mut self, shape: Shape) {
            read(&mut self.job, START, |reading| reading.sample.shape = Some(shape));
        }

        /// Follows the pilot after a reading of these payloads. Returns the name of its stage.
        fn step(&mut self, milliseconds: u64, payloads: &[Payload]) -> &'static str {
            let mut out = Outbox::default();
            out.now.uptime = Duration::from_millis(milliseconds);
            self.job.pilot.get_or_insert_default().take_reading(out.now.uptime, payloads.into());
            follow(&mut self.job, self.gate, &mut self.cgroups, &mut out);
            match self.job.pilot.as_ref().unwrap().stage {
                Stage::Open => "open",
                Stage::Closed { .. } => "closed",
                Stage::Killing { .. } => "killing",
                Stage::Told => "told",
                Stage::Whole { .. } => "whole",
            }
        }

        fn bombs_and_openings(&self) -> (u64, bool) {
            (self.job.assessment.judgement.payload_bombs, self.cgroups.record(HOLDER).unwrap().must_open_gate)
        }
    }

    #[test]
    fn each_acquittal_halves_what_the_gate_spares_and_a_pilot_judged_whole_is_only_counted() {
        let terms = |keys, acquittals, stage| {
            let mut job = job_with(1, |job| job.spec.pilot = true);
            job.pilot = Some(Pilot { acquittals, stage, ..Pilot::default() }.into());
            let limits = Limits { tasks: 16, ..limits_for(&enforcing(keys), &job.spec) };
            let terms = gate(&job, &limits, ForkGate::default());
            (terms.payloads, terms.spared_share)
        };
        assert_eq!(
            [0, 1, 2, 3].map(|acquittals| terms("", acquittals, Stage::Open)),
            [4, 8, 16, 0].map(|share| (PayloadGate::Stop, share))
        );
        assert_eq!(
            [terms("", 0, Stage::Whole { until: at(1) }), terms("pilots.kill_payloads = false", 0, Stage::Open)],
            [(PayloadGate::Count, 0); 2]
        );
    }

    #[test]
    fn a_killed_payload_is_journalled_once_and_the_gate_opens_when_it_has_gone_or_after_ten_seconds() {
        let bomb = [payload(7, 90, 5), payload(8, 1, 0)];
        for (remains, opens_at) in [(&bomb[1..], 1700), (&bomb[..], 11_500)] {
            let mut rig = Rig::new(STOPPING);
            assert_eq!([1000, 1499, 1500].map(|time| rig.step(time, &bomb)), ["closed", "closed", "killing"]);
            assert_eq!((rig.step(1550, &bomb), rig.bombs_and_openings()), ("killing", (0, false)));
            assert_eq!(settle(&mut rig.cgroups, &mut outbox(2)), [Setting::KillPayload(CgroupId(7))]);
            assert_eq!(
                [rig.step(1600, &bomb), rig.step(opens_at - 1, &bomb), rig.step(opens_at, remains)],
                ["killing", "killing", "open"]
            );
            assert_eq!(
                (rig.bombs_and_openings(), rig.cgroups.has_killed_payload(HOLDER, CgroupId(7))),
                ((1, true), false)
            );
        }
    }

    #[test]
    fn a_kill_that_fails_has_the_pilot_judged_whole_for_a_minute_or_while_it_is_a_bomb() {
        let (mut rig, bomb) = (Rig::new(STOPPING), [payload(7, 90, 5)]);
        assert_eq!(
            [1000, 1500, 11_499, 11_500, 71_499].map(|time| rig.step(time, &bomb)),
            ["closed", "killing", "killing", "whole", "whole"]
        );
        rig.show(Shape { bomb: Some(CLOSURE), ..Shape::default() });
        assert_eq!(rig.step(71_500, &bomb), "whole");
        rig.show(Shape::default());
        assert_eq!(rig.step(71_500, &bomb), "open");
    }

    #[test]
    fn a_gate_that_only_tells_is_opened_once_the_copies_have_gone() {
        let (mut rig, bomb) = (Rig::new(ForkGate { payloads: PayloadGate::Tell, ..STOPPING }), [payload(7, 90, 5)]);
        assert_eq!(
            ([1000, 1500, 9000].map(|time| rig.step(time, &bomb)), rig.bombs_and_openings()),
            (["closed", "told", "told"], (1, false))
        );
        rig.show(Shape { payload_bomb: Some(CLOSURE), ..Shape::default() });
        assert_eq!((rig.step(9500, &bomb), rig.bombs_and_openings()), ("open", (1, true)));
    }

    #[test]
    fn acquittals_count_while_the_gate_spares_anything_and_until_the_pilot_is_half_empty() {
        for (spared_share, counted) in [(0, 0), (4, 2)] {
            let mut rig = Rig::new(ForkGate { task_limit: 200, spared_share, ..STOPPING });
            assert_eq!(
                [1000, 1500, 2000, 2500].map(|time| rig.step(time, &[payload(7, 90, 5)])),
                ["closed", "open", "closed", "open"]
            );
            rig.show(Shape::default());
            let acquittals = [101, 100].map(|tasks| {
                rig.job.sample.forks.live = Some(tasks);
                rig.step(3000, &[]);
                rig.job.pilot.as_ref().unwrap().acquittals
            });
            assert_eq!(acquittals, [counted, 0]);
        }
    }

    #[test]
    fn a_calm_pilots_payloads_are_read_every_five_seconds_and_cause_no_review() {
        let mut job = job_with(1, |job| job.spec.pilot = true);
        job.sample.forks.live = Some(1);
        let is_read = |&second: &u64| {
            let mut out = outbox(second);
            follow(&mut job, STOPPING, &mut Cgroups::default(), &mut out);
            assert_eq!(take_needs(&mut out), []);
            take_effects(&mut out) == ["ReadPayloads"]
        };
        assert_eq!((10..=20).filter(is_read).collect::<Vec<_>>(), [10, 15, 20]);
    }

    #[test]
    fn the_culprit_is_the_keenest_payload_if_it_is_large_and_not_the_pilot_itself() {
        let of = |payloads: &[Payload]| culprit(payloads, HOLDER, CLOSURE).map(|payload| payload.cgroup.0);
        let elsewhere = Payload { holder: CgroupId(2), ..payload(9, 99, 9) };
        assert_eq!(of(&[payload(7, 70, 1), payload(8, 25, 2), elsewhere]), Some(8));
        assert_eq!(of(&[7, 8, 9, 10, 11].map(|number| payload(number, 20, number as u32))), Some(11));
        let pilot = Payload { is_pilot: true, ..payload(7, 90, 5) };
        assert_eq!([payload(7, 24, 5), payload(7, 90, 0), pilot].map(|payload| of(&[payload])), [None; 3]);
    }

    #[test]
    fn the_evidence_and_its_words_give_the_pilot_as_it_would_be() {
        let (payloads, shape) = (
            [payload(7, 98, 5), Payload { holder: CgroupId(2), ..payload(8, 50, 0) }],
            Shape { waiting_forks: 5, ..Shape::default() },
        );
        let bomb = evidence(100, &payloads, HOLDER, CLOSURE, shape).unwrap();
        assert_eq!(bomb, Bomb { tasks: 103, copies: 95, ..CLOSURE });
        assert!(
            in_words(&payloads[0], bomb, 100, "was killed")
                .contains("with 98 tasks, was killed. The pilot had reached its limit of 100 tasks")
        );
        let out_of_memory = Bomb { limit: BombLimit::Memory, tasks: 40, copies: 35 };
        assert_eq!(evidence(100, &[], HOLDER, out_of_memory, shape), Some(out_of_memory));
    }
}
