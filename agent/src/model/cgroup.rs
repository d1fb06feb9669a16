use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Failed, Holdups, IdSet, JobSpec, Sample};

/// The kernel's. A path passes to the slot's next cgroup, but an id never does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CgroupId(pub u64);

/// Where jobs' cgroups appear.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Watch {
    pub prefix: String,
    /// The number of components in a job's path.
    pub level: usize,
    /// The last of those components, where it is always the same.
    pub name: Option<&'static str>,
    /// Everything that matches is a job, so the kernel may stop a bomb before the agent has looked.
    pub only_jobs: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Occupancy {
    Populated,
    Empty,
    #[default]
    Removed,
}

/// A cgroup that may be a job's.
#[derive(Clone, Debug)]
pub struct Found {
    pub cgroup: CgroupId,
    pub path: String,
    pub description: Description,
    pub occupancy: Occupancy,
    /// Some process has been in it.
    pub has_run: bool,
    /// The probes count for it already.
    pub is_registered: bool,
    pub first_pid: Option<u32>,
}

/// What the schedulers can tell of a cgroup without asking a daemon.
#[derive(Clone, Debug, PartialEq)]
pub enum Description {
    Known(JobSpec),
    /// A guess that stands until the job's scheduler lists it.
    Guess(JobSpec),
    /// A scheduler has not yet learnt where its jobs are, or whose container this is.
    Undecided,
    NotAJob,
}

/// How much a reading takes in. Each includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    /// The probes' counters.
    #[default]
    Counters,
    /// The cgroup files that rules and placement need, which cost far more.
    Usage,
    /// Limits, cpusets and I/O pressure too.
    Everything,
    /// All of that, and what matters only before the first write.
    SetUp,
}

/// One cgroup at one moment. What its depth leaves out keeps its last value.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    /// The time since boot, as every time in the core is.
    pub at: Duration,
    pub depth: Depth,
    pub sample: Sample,
    pub occupancy: Occupancy,
    /// The first process that the probes saw enter.
    pub first_pid: Option<u32>,
    pub first_came_at: Option<Duration>,
    pub is_registered: bool,
    /// The probes have counted since before the cgroup's first process.
    pub from_birth: bool,
    /// The CPUs that the cgroups above this one allow.
    pub allowed_cpus: Option<IdSet>,
    pub cpu_weight: Option<u64>,
    /// What has held the whole job up since the last reading. Only that of its oldest cgroup has this.
    pub holdups: Option<Holdups>,
}

/// The totals that lending reads, several times a second.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    pub at: Duration,
    pub cpu_seconds: f64,
    /// The seconds in which some task waited for a CPU.
    pub stalled_seconds: f64,
}

/// What keeps a job from being moved. Finding out takes a look at every thread.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pinning {
    pub has_set_affinity: bool,
    /// Some of the job's memory is locked, or pinned for a device.
    pub has_pinned_memory: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KernelEvent {
    /// A process has come from outside, and is not the first to do so.
    Entered {
        pid: u32,
    },
    /// The cgroup's memory may be at a peak.
    Grew,
    GateClosed,
    /// A fork gate that had stopped processes was opened or removed.
    GateOpened,
    /// The cgroup's first process is exiting.
    FirstExited(Option<Failed>),
    /// The cgroup's last task is exiting.
    Emptied,
    Removed,
}
