//! What a job needs of the machine, and what it has.

use crate::model::{IdSet, Preference};

/// Moving even an empty job cools its caches.
const COST_OF_ANY_MOVE: u64 = 256 << 20;

/// A job, or a gang of jobs that share their CPUs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Placement {
    pub cpus: usize,
    pub memory_bytes: u64,
    pub preference: Option<Preference>,
    /// Nothing can tell the job's programs to count hardware threads, so each CPU should be on a core of its own.
    pub counts_cores: bool,
    /// The CPUs next to the job's GPUs.
    pub near: IdSet,
    /// The CPUs next to the memory that the job already has.
    pub home: IdSet,
    /// The CPUs that the cgroups above the job do not allow.
    pub barred: IdSet,
    /// `None` if the job must stay where it is put.
    pub move_cost: Option<u64>,
    /// The job's CPUs. Empty while the job is unbound.
    pub held: IdSet,
}

pub fn move_cost(resident_bytes: u64, moved_lately: bool) -> u64 {
    (COST_OF_ANY_MOVE + resident_bytes) * if moved_lately { 8 } else { 1 }
}

impl Placement {
    /// Capped at a pebibyte, so that sums cannot overflow.
    pub(super) fn memory(&self) -> i64 {
        self.memory_bytes.min(1 << 50) as i64
    }
}
