use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{Action, Claim, IdSet, Identity, Mode, NodeView, Request, Rule, Sample, Verdict};

/// Everything that the agent publishes, at one moment.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub node: NodeView,
    pub jobs: Vec<Arc<JobView>>,
    pub probes: Vec<ProbeStatus>,
    pub events_lost: BTreeMap<&'static str, u64>,
    pub events_skipped: BTreeMap<&'static str, u64>,
    pub actions: BTreeMap<(Rule, Action, Mode), u64>,
}

/// The job object of `status --json` and `run --report`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobView {
    #[serde(flatten)]
    pub identity: Identity,
    pub state: JobState,
    pub cgroup: Option<String>,
    pub pilot: bool,
    /// It ran before the probes knew of it, so their counts start late.
    pub adopted: bool,
    /// It has CPUs of its own.
    pub placed: bool,
    pub own_cpus: Option<IdSet>,
    pub borrowed_cpus: IdSet,
    pub gang: Option<String>,
    /// Many copies of one program are multiplying in it, as in a fork bomb or a large recursive script.
    pub swarming: bool,
    pub request: Request,
    #[serde(flatten)]
    pub sample: Sample,
    /// The hardest of `verdicts`.
    pub verdict: Option<Verdict>,
    pub verdicts: Vec<Verdict>,
    /// How the job is being ended. In watch mode, only by an admin.
    pub eviction: Option<Action>,
    /// With no retirement time and no soft kill.
    pub eviction_at_once: bool,
    pub eviction_overdue: bool,
    /// Its scheduler has begun to end it.
    pub retiring: bool,
    pub pardoned: bool,
    pub claims: Vec<Claim>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    #[default]
    Running,
    Frozen,
    Unguarded,
    Ended,
}

impl JobState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Frozen => "frozen",
            Self::Unguarded => "unguarded",
            Self::Ended => "ended",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Probe {
    Jobs,
    Forks,
    ForkGate,
    MemoryGate,
    Io,
    Aio,
    IoUring,
    Files,
    Mmap,
    Growth,
    Numa,
    Sockets,
    Affinity,
    Alarms,
}

impl Probe {
    /// Each comes after the one that it needs.
    pub const ALL: [Self; 14] = [
        Self::Jobs,
        Self::Forks,
        Self::ForkGate,
        Self::MemoryGate,
        Self::Io,
        Self::Aio,
        Self::IoUring,
        Self::Files,
        Self::Mmap,
        Self::Growth,
        Self::Numa,
        Self::Sockets,
        Self::Affinity,
        Self::Alarms,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Jobs => "jobs",
            Self::Forks => "forks",
            Self::ForkGate => "fork_gate",
            Self::MemoryGate => "memory_gate",
            Self::Io => "io",
            Self::Aio => "aio",
            Self::IoUring => "io_uring",
            Self::Files => "files",
            Self::Mmap => "mmap",
            Self::Growth => "growth",
            Self::Numa => "numa",
            Self::Sockets => "sockets",
            Self::Affinity => "affinity",
            Self::Alarms => "alarms",
        }
    }

    /// What an admin loses while the probe is down.
    pub fn loss(self) -> &'static str {
        match self {
            Self::Jobs => "jobs are found by polling, so their first moments go uncounted",
            Self::Forks => "forks are not counted and bombs are not recognised; the task cap still holds",
            Self::ForkGate => "a bomb is only slowed in the kernel until the agent freezes it",
            Self::MemoryGate => "a bomb that runs out of memory before tasks is left to the OOM killer",
            Self::Io => "file I/O is null",
            Self::Aio => "AIO is left out of file I/O",
            Self::IoUring => "io_uring is left out of file I/O",
            Self::Files => "disk usage comes from paced walks",
            Self::Mmap => "space taken through mmap shows only after the slow check",
            Self::Growth => "growth on shared volumes is null",
            Self::Numa => "NUMA locality is null",
            Self::Sockets => "no job is found hung or spinning",
            Self::Affinity => "a job that pins itself to exactly its own CPUs may still be moved",
            Self::Alarms => "a hung job is only reported, since a timer may yet wake it",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ProbeStatus {
    pub probe: Probe,
    /// Why it is down, if it is.
    pub failure: Option<String>,
}
