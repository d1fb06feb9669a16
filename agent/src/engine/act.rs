//! Turns what was decided for a job into its walls.

use std::time::{Duration, Instant};

use tracing::warn;

use super::{Engine, decide::OURSELVES, job::Job};
use crate::{
    enforce::{Ending, Walls},
    model::{Event, Limits, Mode, Rule},
    policy,
    scheduler::{Eviction, Standing},
    sensors::clock,
};

const SET_UP_POLL: Duration = Duration::from_millis(50);

impl Engine {
    pub(super) fn act(&mut self, job: &mut Job) {
        let (Some(cgroup), Some(limits)) = (job.cgroup.clone(), job.limits.clone()) else { return };
        if job.awaits_confirmation() {
            return;
        }
        if self.config.mode == Mode::Enforce && job.is_being_set_up() {
            job.look_again = Some(Instant::now() + SET_UP_POLL);
        }
        let is_stopped = job.gate.is_some_and(|gate| gate.armed == 1)
            && job.meter.sample.shape.is_some_and(|shape| shape.bomb.is_some());
        let wanted = Walls {
            frozen: job.is_evicted_at_once() || is_stopped,
            ending: self.follow_eviction(job),
            ..if self.config.mode == Mode::Enforce { self.standing_walls(job, &limits) } else { Walls::default() }
        };

        // Thawed before the record says so, and frozen after, so that an agent that dies in between leaves no job frozen.
        if !wanted.frozen && job.record.frozen_at.is_some() {
            self.enforcer.release(&cgroup);
        }
        job.record.frozen_at = wanted.frozen.then(|| job.record.frozen_at.unwrap_or_else(clock::ticks_since_boot));
        job.record.marks.note(&cgroup, &wanted);
        self.save(job);
        self.enforcer.apply(&cgroup, &job.record.marks, job.walls.as_ref(), &wanted);
        job.has_new_walls |= job.walls.as_ref() != Some(&wanted);
        job.walls = Some(wanted);
    }

    pub(super) fn save(&self, job: &mut Job) {
        if job.record != job.saved {
            self.records.save(job.id, &job.record);
            job.saved = job.record.clone();
        }
    }

    fn standing_walls(&self, job: &Job, limits: &Limits) -> Walls {
        let config = &job.config;
        let fixed_memory = self.config.fixed_slot(&job.spec.identity).and_then(|slot| slot.memory);
        let is_known = job.known_since.is_some();
        Walls {
            tasks: (!job.is_being_set_up())
                .then(|| job.record.throttled_tasks.unwrap_or(limits.tasks).min(limits.tasks)),
            cpuset: self.cpuset(job),
            io: match job.is_throttled_for(Rule::DiskLimit) {
                true => config.io.limits().tightest(config.io_throttle.limits()),
                false => config.io.limits(),
            },
            // The guess of a job's CPUs comes from its weight.
            cpu: if is_known {
                policy::cpu_limits(config, limits, |rule| job.is_throttled_for(rule))
            } else {
                Default::default()
            },
            memory_high: policy::memory_high(config, &job.spec, fixed_memory, job.meter.sample.signs.memory_max)
                .filter(|_| !job.record.pardoned),
            no_sub_cgroups: !config.tasks.sub_cgroups,
            ..Walls::default()
        }
    }

    fn follow_eviction(&mut self, job: &mut Job) -> Ending {
        let now = clock::uptime().as_secs();
        job.record.evicting_since = job.eviction().map(|_| job.record.evicting_since.unwrap_or(now));
        let Some(since) = job.record.evicting_since else {
            job.is_overdue = false;
            return Ending::No;
        };
        let (config, at_once) = (&self.config.eviction, job.is_evicted_at_once());
        let is_ours = self.schedulers[job.scheduler].eviction() == Eviction::Kill;
        let grace = if is_ours && !at_once { config.grace.as_secs() } else { 0 };
        let is_overdue =
            now > since + grace + config.overdue_after.as_secs() && (at_once || job.standing != Standing::Retiring);
        let is_killed = if is_ours { at_once || now > since + grace } else { is_overdue && config.kill_when_overdue };
        if std::mem::replace(&mut job.is_overdue, is_overdue) != is_overdue && is_overdue {
            let outcome = if is_killed { "it is being killed" } else { "it stays as it is" };
            let detail = format!("the job is still here {} s after its eviction began; {outcome}", now - since);
            warn!(job = job.name(), slot = job.spec.identity.slot, "{detail}");
            self.note(job, Event::Overdue, OURSELVES, detail);
        }
        match (is_killed, is_ours) {
            (true, _) => Ending::Killed,
            (false, true) => Ending::Asked,
            (false, false) => Ending::No,
        }
    }
}
