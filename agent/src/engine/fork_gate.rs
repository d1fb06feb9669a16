//! Tells the kernel when each job is a fork bomb.

use slotguard_common::Gate;

use super::{Engine, job::Job};
use crate::{
    model::{Action, Limits, Mode, Rule},
    scheduler::Standing,
    sensors::GateChange,
};

impl Engine {
    pub(super) fn gate(&self, limits: &Limits, may_stop: bool) -> Gate {
        if limits.on_fork_bomb == Action::Off {
            return Gate::default();
        }
        Gate {
            task_limit: limits.tasks as i32,
            swarm_limit: if limits.swarm_is_a_bomb { limits.swarm as i32 } else { 0 },
            armed: (may_stop && limits.on_fork_bomb.evicts() && self.config.mode == Mode::Enforce).into(),
            serial: 0,
        }
    }

    /// Comes before the verdicts: what closed another gate, in watch mode or on a guess, is not held against the job.
    pub(super) fn set_gate(&mut self, job: &mut Job, limits: &Limits) {
        // A job that ran before the agent may be a pilot with payloads under way, so its gate may not stop it yet.
        let gate = self.gate(limits, job.known_since.is_some() || job.meter.from_birth);
        // A gate that only tells is the same in both modes, and the verdict that it gave lasts only as long as its cause.
        let is_past = job.record.mode != self.config.mode
            || job.meter.sample.shape.is_some_and(|shape| shape.brood == 0 && job.has_verdict(Rule::ForkBomb));
        let is_closed = job.meter.sample.shape.is_some_and(|shape| shape.bomb.is_some());
        let must_open = gate.armed == 0 && is_closed && is_past;
        if job.awaits_confirmation() || (job.gate.replace(gate) == Some(gate) && !must_open) {
            return;
        }
        // A job that the probes have no room for has no gate, and is counted as unprobed.
        let change = self.probes.set_gate(job.id, gate, must_open).unwrap_or_default();
        if let Some(shape) = job.meter.sample.shape.as_mut().filter(|_| change != GateChange::None) {
            shape.bomb = None;
        }
        // One that is frozen is continued when it is thawed.
        let may_run = job.record.frozen_at.is_none() && job.standing != Standing::Suspended;
        if let Some(cgroup) = job.cgroup.as_ref().filter(|_| change == GateChange::OpenedOnStoppedJob && may_run) {
            self.enforcer.release(cgroup);
        }
    }
}
