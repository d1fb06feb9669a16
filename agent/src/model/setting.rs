use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};

use super::{CgroupId, CpuLimits, IdSet, IoLimits, PayloadGate};

/// One change to a cgroup. Each can be made twice with no harm.
#[derive(Clone, Debug, PartialEq, strum::EnumDiscriminants)]
#[strum_discriminants(
    name(Control),
    derive(PartialOrd, Ord, Hash, Serialize, Deserialize, strum::EnumCount, strum::IntoStaticStr),
    serde(rename_all = "snake_case"),
    strum(serialize_all = "snake_case")
)]
pub enum Setting {
    Tasks(Option<u64>),
    Cpuset(Option<Assignment>),
    Io(IoLimits),
    Cpu(CpuLimits),
    /// `memory.high`.
    Memory(Option<u64>),
    /// Whether they are forbidden.
    SubCgroups(bool),
    /// New terms open a closed gate, and so does a new count of `openings`.
    ForkGate {
        terms: ForkGate,
        openings: u32,
    },
    Freeze(bool),
    /// The processes that the fork gate stopped.
    Continue,
    Terminate,
    Kill,
    /// The processes that had started by this time.
    KillOlder(Duration),
    /// The processes of this sub-cgroup.
    KillPayload(CgroupId),
}

impl Setting {
    /// Each limit, as it is for a job that is left alone.
    pub const LIFTED: [Self; 6] = [
        Self::Tasks(None),
        Self::Cpuset(None),
        Self::Io(IoLimits { read_bytes: None, write_bytes: None, reads: None, writes: None }),
        Self::Cpu(CpuLimits { weight: None, idle: false, cap: None, is_for_a_storm: false }),
        Self::Memory(None),
        Self::SubCgroups(false),
    ];

    pub fn control(&self) -> Control {
        self.into()
    }
}

impl Control {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// The CPUs and memory nodes that a job may use.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Assignment {
    pub own: IdSet,
    /// Borrowed, or open to every job that has none of its own.
    pub shared: IdSet,
    pub mems: IdSet,
}

/// When the kernel takes a job for a fork bomb. The default never closes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ForkGate {
    pub task_limit: u64,
    pub swarm_limit: Option<u32>,
    /// Once closed, an armed gate stops whoever forks. An unarmed gate only tells.
    pub is_armed: bool,
    pub payloads: PayloadGate,
    /// Where it stops payloads, it closes with one in this many of the task limit to spare. 0 spares none.
    pub spared_share: u32,
    /// The job's memory limit is also that of the cgroup this many levels above.
    pub memory_limit_above: u16,
}

/// What tells slotguard's values in a cgroup from those of others.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Originals {
    /// The task limits that slotguard has written. A lower limit of someone else's is never raised.
    pub own_task_limits: BTreeSet<u64>,
    /// The `cpu.weight` that the job came with, if that has been changed.
    pub weight: Option<u64>,
}

/// An effect that has not come about.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    /// A [`Control`], `eviction` or `record`.
    pub change: String,
    pub cause: String,
}
