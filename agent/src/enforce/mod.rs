//! The only code that changes a job. In watch mode it changes nothing, unless an admin says so.

pub mod cgroup;
pub mod environment;
pub mod journal;
pub mod launch;
mod migration;
pub mod records;
mod slow_lane;
mod walls;

use std::{error::Error, io, sync::Arc};

use anyhow::Result;
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use tracing::warn;

pub use self::{
    migration::Migration,
    walls::{Ending, Marks, Wall, Walls},
};
use self::{records::Record, slow_lane::SlowLane};
use crate::{
    model::IdSet,
    sensors::{Cgroup, CgroupTree},
};

/// A record or a journal entry, as it is written.
#[derive(Serialize, Deserialize)]
struct Stored<T> {
    version: u32,
    #[serde(flatten)]
    content: T,
}

pub struct Enforcer {
    slow_lane: SlowLane,
    migrations: SlowLane,
}

impl Enforcer {
    pub fn start() -> Self {
        Self { slow_lane: SlowLane::start(), migrations: SlowLane::start() }
    }

    /// Takes a job to the walls that it should have. With no `built`, every wall in `marks` is written afresh.
    pub fn apply(&self, job: &Arc<Cgroup>, marks: &Marks, built: Option<&Walls>, wanted: &Walls) {
        let differs = |wall| marks.touched.contains(&wall) && built.is_none_or(|built| built.differs(wanted, wall));
        if wanted.frozen && built.is_none_or(|built| !built.frozen) {
            report(job, "freeze", cgroup::freeze(job));
        }
        if marks.touched.contains(&Wall::Tasks) {
            let outcome = cap_tasks(job, marks, wanted.tasks);
            report(job, "set the task limit", if differs(Wall::Tasks) { outcome } else { Ok(()) });
        }
        if differs(Wall::Cpu) {
            report(job, "set the CPU share", cgroup::limit_cpu(job, wanted.cpu, marks.first_weight));
        }
        if differs(Wall::SubCgroups) {
            report(job, "limit sub-cgroups", cgroup::forbid_sub_cgroups(job, wanted.no_sub_cgroups));
        }
        let (cpuset, io, high) = (wanted.cpuset.clone(), wanted.io, wanted.memory_high);
        if differs(Wall::Cpuset) {
            self.slowly(job, "set the cpuset", move |job| cgroup::bind(job, cpuset.as_ref()));
        }
        if differs(Wall::Io) {
            self.slowly(job, "limit block I/O", move |job| cgroup::limit_io(job, io));
        }
        if differs(Wall::Memory) {
            self.slowly(job, "set memory.high", move |job| cgroup::slow_memory_at(job, high));
        }
        match wanted.ending {
            Ending::Killed => report(job, "kill", cgroup::kill(job)),
            Ending::Asked if built.is_none_or(|built| built.ending != Ending::Asked) => {
                cgroup::signal(job, Signal::TERM, |_| true);
                cgroup::signal(job, Signal::CONT, |_| true);
            }
            Ending::Asked | Ending::No => {}
        }
    }

    fn slowly(
        &self,
        job: &Arc<Cgroup>,
        deed: &'static str,
        write: impl FnOnce(&Cgroup) -> Result<()> + Send + 'static,
    ) {
        let job = job.clone();
        self.slow_lane.push(move || report(&job, deed, write(&job)));
    }

    /// Undoes a freeze or the fork gate's stops, in either mode: nobody else will.
    pub fn release(&self, job: &Cgroup) {
        report(job, "thaw", cgroup::release(job));
    }

    /// Lifts every wall of a job, if its cgroup is still there.
    pub fn take_back(&self, tree: &CgroupTree, id: u64, record: &Record) -> bool {
        let Some(job) = tree.reopen(&record.cgroup, id).map(Arc::new) else {
            return false;
        };
        self.apply(&job, &record.marks, None, &Walls::default());
        if record.frozen_at.is_some() {
            self.release(&job);
        }
        true
    }

    /// Kills what the scheduler left of a job that it has ended. Processes younger than `frozen_at` are not the job's.
    pub fn sweep(&self, job: &Cgroup, frozen_at: u64) {
        cgroup::signal(job, Signal::KILL, |process| process.starttime <= frozen_at);
    }

    /// Jobs migrate one after another, so the rate holds for the node.
    pub fn migrate(&self, job: &Arc<Cgroup>, nodes: IdSet, bytes_per_second: u64) -> Migration {
        let (migration, work) = migration::plan(job.clone(), nodes, bytes_per_second);
        let migrations = self.migrations.clone();
        // The cpuset must allow the new nodes first.
        self.slow_lane.push(move || migrations.push(work));
        migration
    }

    /// Runs `then` once every change asked for so far is in force.
    pub fn when_settled(&self, then: impl FnOnce() + Send + 'static) {
        self.slow_lane.push(then);
    }

    pub async fn settled(&self) {
        self.slow_lane.drained().await;
    }
}

/// Checked every time, since systemd rewrites the file. A lower limit that someone else set is never raised.
fn cap_tasks(job: &Cgroup, marks: &Marks, wanted: Option<u64>) -> Result<()> {
    let found = job.number("pids.max");
    let too_high = wanted.is_some_and(|wanted| found.is_none_or(|found| found > wanted));
    let is_ours = found.is_some_and(|found| marks.task_limits.contains(&found));
    if too_high || (is_ours && found != wanted) { cgroup::limit_tasks(job, wanted) } else { Ok(()) }
}

/// A job that has just ended cannot be changed, and need not be.
fn report(job: &Cgroup, deed: &str, outcome: Result<()>) {
    let is_being_removed =
        |cause: &(dyn Error + 'static)| cause.downcast_ref().and_then(io::Error::raw_os_error) == Some(libc::ENODEV);
    if let Err(error) = outcome
        && !error.chain().any(is_being_removed)
        && job.is_populated().is_some()
    {
        warn!(cgroup = job.path, "cannot {deed}: {error:#}");
    }
}
