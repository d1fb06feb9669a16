//! Judges a job, and turns the outcome into its walls.

use slotguard_common::Gate;
use tracing::warn;

use super::{Engine, job::Job};
use crate::{
    enforce::Walls,
    model::{Action, Limits, Mode, Rule},
    policy,
    scheduler::Eviction,
};

impl Engine {
    pub(super) fn decide(&mut self, job: &mut Job) {
        let usable_cpus =
            job.meter.sample.numa.cpus.as_ref().map_or_else(|| self.topology.cpus().len(), |cpus| cpus.len());
        let limits = job.limits.insert(policy::limits(&self.config, &job.spec, usable_cpus as u32));
        // No verdict rests on a guess about who the job is.
        if job.known_since.is_none() {
            return;
        }
        job.meter.sample.disk.limit_bytes = limits.disk.map(|limit| limit.bytes);
        let current = policy::judge(&job.meter.sample, limits, self.crowded_out.contains(&job.id));
        job.record.verdicts = policy::carry_over(&job.record.verdicts, current);
        for verdict in &job.record.verdicts {
            if !job.announced.insert((verdict.rule, verdict.action)) {
                continue;
            }
            *self.actions.entry((verdict.rule, verdict.action)).or_default() += 1;
            warn!(
                job = job.name(),
                slot = job.spec.identity.slot,
                owner = job.spec.identity.owner,
                rule = verdict.rule.name(),
                action = verdict.action.name(),
                mode = self.config.mode.name(),
                "{}",
                verdict.reason
            );
            if (verdict.rule, verdict.action) == (Rule::ForkBomb, Action::Throttle) {
                job.record.throttled_tasks = job.meter.sample.forks.live;
            }
        }
    }

    pub(super) fn act(&mut self, job: &mut Job) {
        let (Some(cgroup), Some(limits)) = (job.cgroup.clone(), &job.limits) else { return };
        let gate = self.gate(job, limits);
        let gate_stopped_it =
            gate.armed == 1 && job.meter.sample.shape.is_some_and(|shape| shape.swarm >= limits.swarm);
        let evicting = job.eviction().is_some();
        let wanted = Walls {
            gate,
            tasks: Some(job.record.throttled_tasks.unwrap_or(limits.tasks).min(limits.tasks)),
            cpuset: job.record.cpuset.clone(),
            io: match job.is_throttled_for(Rule::DiskLimit) {
                true => self.config.io.limits().tightest(self.config.io_throttle.limits()),
                false => self.config.io.limits(),
            },
            frozen: self.config.mode == Mode::Enforce && (evicting || gate_stopped_it),
            killed: evicting
                && job.known_since.is_some()
                && self.schedulers[job.scheduler].eviction() == Eviction::Kill,
        };

        // Saved first, so that an agent that dies in between still knows what it froze.
        let was_frozen = job.record.frozen_at;
        job.record.frozen_at = wanted.frozen.then(|| was_frozen.unwrap_or_else(ticks_since_boot));
        if job.record != job.saved {
            self.records.save(job.id, &job.record);
            job.saved = job.record.clone();
        }
        // The kernel's first gate may have stopped a job that turns out to be larger, or a pilot.
        let stopped_on_a_guess = self.config.mode == Mode::Enforce
            && gate != job.walls.gate
            && job.meter.sample.shape.is_some_and(|shape| shape.swarm >= self.config.rules.fork_bomb.swarm.get());
        let thaw = !wanted.frozen && !job.walls.frozen && (was_frozen.is_some() || stopped_on_a_guess);
        self.enforcer.apply(&mut self.probes, &cgroup, &mut job.walls, wanted);
        if thaw {
            self.enforcer.release(&cgroup);
        }
    }

    fn gate(&self, job: &Job, limits: &Limits) -> Gate {
        // A job that ran before the agent may be a pilot, with payloads well under way.
        let may_stop = job.known_since.is_some() || job.meter.from_birth;
        match limits.on_fork_bomb {
            Action::Off => Gate::default(),
            action => self.enforcer.gate(limits.swarm, action.evicts() && may_stop),
        }
    }
}

fn ticks_since_boot() -> u64 {
    let since_boot = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    let per_second = rustix::param::clock_ticks_per_second();
    since_boot.tv_sec as u64 * per_second + since_boot.tv_nsec as u64 * per_second / 1_000_000_000
}
