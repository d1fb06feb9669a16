//! The only code that changes a job. In watch mode it changes nothing.

pub mod cgroup;
pub mod launch;
pub mod records;
mod slow_lane;

use std::sync::Arc;

use anyhow::Result;
use slotguard_common::Gate;
use tracing::warn;

use self::slow_lane::SlowLane;
use crate::{
    model::{Cpuset, IoLimits, Mode},
    sensors::{Cgroup, Probes},
};

/// How a job should stand now. The default is a job left alone.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Walls {
    pub gate: Gate,
    pub tasks: Option<u64>,
    pub cpuset: Option<Cpuset>,
    pub io: IoLimits,
    pub frozen: bool,
    pub killed: bool,
}

pub struct Enforcer {
    mode: Mode,
    slow_lane: SlowLane,
}

impl Enforcer {
    pub fn new(mode: Mode) -> Self {
        Self { mode, slow_lane: SlowLane::start() }
    }

    /// A gate that in watch mode only reports.
    pub fn gate(&self, swarm_limit: u32, stops: bool) -> Gate {
        Gate { swarm_limit: swarm_limit as i32, armed: (stops && self.mode == Mode::Enforce).into() }
    }

    /// Takes a job from the walls that it has to the walls that it should have.
    pub fn apply(&self, probes: &mut Probes, job: &Arc<Cgroup>, built: &mut Walls, mut wanted: Walls) {
        if self.mode == Mode::Watch {
            wanted = Walls { gate: wanted.gate, ..Walls::default() };
        }
        if wanted.gate != built.gate {
            report(job, "set the fork gate", probes.set_gate(job.id, wanted.gate));
        }
        if wanted.frozen && !built.frozen {
            report(job, "freeze", cgroup::freeze(job));
        }
        cap_tasks(job, built.tasks, wanted.tasks);
        if wanted.cpuset != built.cpuset {
            let (job, cpuset) = (job.clone(), wanted.cpuset.clone());
            self.slow_lane.push(move || report(&job, "set the cpuset", cgroup::bind(&job, cpuset.as_ref())));
        }
        if wanted.io != built.io {
            let job = job.clone();
            self.slow_lane.push(move || report(&job, "limit block I/O", cgroup::limit_io(&job, wanted.io)));
        }
        if wanted.killed {
            report(job, "kill", cgroup::kill(job));
        }
        if built.frozen && !wanted.frozen {
            report(job, "thaw", cgroup::release(job));
        }
        *built = wanted;
    }

    /// Undoes a freeze that an earlier agent made, in either mode: nobody else will.
    pub fn release(&self, job: &Cgroup) {
        report(job, "thaw", cgroup::release(job));
    }

    /// Kills what the scheduler left of a job that it has ended. Processes younger than `frozen_at` are not the job's.
    pub fn sweep(&self, job: &Cgroup, frozen_at: u64) {
        if self.mode == Mode::Enforce {
            cgroup::signal(job, rustix::process::Signal::KILL, |process| process.starttime <= frozen_at);
        }
    }

    /// Ends when every change asked for so far is in force.
    pub async fn settled(&self) {
        self.slow_lane.drained().await;
    }
}

/// Checked on every pass, since systemd rewrites the file. A lower limit that someone else set is never raised.
fn cap_tasks(job: &Cgroup, built: Option<u64>, wanted: Option<u64>) {
    if built.or(wanted).is_none() {
        return;
    }
    let found = job.number("pids.max");
    let too_high = wanted.is_some_and(|wanted| found.is_none_or(|found| found > wanted));
    if too_high || (built != wanted && found == built) {
        let outcome = cgroup::limit_tasks(job, wanted);
        if built != wanted {
            report(job, "set the task limit", outcome);
        }
    }
}

/// A job that has just ended cannot be changed, and need not be.
fn report(job: &Cgroup, deed: &str, outcome: Result<()>) {
    if let Err(error) = outcome
        && job.is_populated().is_some()
    {
        warn!(cgroup = job.path, "cannot {deed}: {error:#}");
    }
}
