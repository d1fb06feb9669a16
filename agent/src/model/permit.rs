use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// One unit of a concurrency limit, which a process takes with `slotguard claim` and holds until it exits.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Permit {
    pub name: String,
    pub state: PermitState,
    pub pid: i32,
    /// When that process started, in clock ticks since boot.
    pub since: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PermitState {
    Waiting,
    /// Advertised, but not yet counted by the pool.
    Reserved,
    Held,
}

/// One limit as the central manager sees it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PoolCount {
    pub limit: f64,
    /// The units held by jobs that asked for them when they were submitted.
    pub submitted: f64,
    pub taken_by_slot: BTreeMap<String, f64>,
}
