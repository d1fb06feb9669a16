//! The `[rules.*]` tables.

use std::{num::NonZeroU32, time::Duration};

use serde::Deserialize;

use super::units;
use crate::model::{Action, Kind};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rules {
    pub fork_bomb: ForkBomb,
    pub disk_limit: DiskLimit,
    pub task_limit: TaskLimit,
    pub memory_limit: MemoryLimit,
    pub cpu_overuse: CpuOveruse,
    pub hung: Hung,
    pub spinning: Spinning,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ForkBomb {
    pub action: Action,
    /// Convicts by shape alone, and so convicts large recursive scripts too.
    pub swarm: Option<NonZeroU32>,
    pub swarm_per_extra_cpu: u32,
}

impl Default for ForkBomb {
    fn default() -> Self {
        Self { action: Action::Hold, swarm: None, swarm_per_extra_cpu: 32 }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DiskLimit {
    pub action: Action,
    /// For a job that stated no request, while its volume has room. Never harder than `action`.
    pub unstated_action: Action,
    #[serde(deserialize_with = "units::percentage")]
    pub margin: f64,
    #[serde(deserialize_with = "units::size")]
    pub min_margin: u64,
    #[serde(deserialize_with = "units::percentage")]
    pub nearly_full: f64,
}

impl Default for DiskLimit {
    fn default() -> Self {
        Self {
            action: Action::Hold,
            unstated_action: Action::Report,
            margin: 0.1,
            min_margin: 100 << 20,
            nearly_full: 0.95,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TaskLimit {
    pub action: Action,
    #[serde(deserialize_with = "units::period")]
    pub after: Duration,
    pub refusals: u32,
}

impl Default for TaskLimit {
    fn default() -> Self {
        Self { action: Action::Report, after: Duration::from_mins(1), refusals: 10 }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MemoryLimit {
    pub action: Action,
    #[serde(deserialize_with = "units::period")]
    pub after: Duration,
    /// The share of the time in which no task can run for lack of memory.
    #[serde(deserialize_with = "units::percentage")]
    pub stalled: f64,
}

impl Default for MemoryLimit {
    fn default() -> Self {
        Self { action: Action::Hold, after: Duration::from_mins(2), stalled: 0.5 }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CpuOveruse {
    pub action: Action,
    #[serde(deserialize_with = "units::period")]
    pub after: Duration,
    pub threads_per_cpu: NonZeroU32,
}

impl Default for CpuOveruse {
    fn default() -> Self {
        Self {
            action: Action::Report,
            after: Duration::from_mins(30),
            threads_per_cpu: const { NonZeroU32::new(4).unwrap() },
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Hung {
    pub action: Action,
    #[serde(deserialize_with = "units::period")]
    pub after: Duration,
    /// Of one CPU.
    #[serde(deserialize_with = "units::percentage")]
    pub cpu_floor: f64,
    #[serde(deserialize_with = "units::rate")]
    pub read_floor: u64,
    pub exempt: Vec<Kind>,
}

impl Default for Hung {
    fn default() -> Self {
        Self {
            action: Action::Report,
            after: Duration::from_mins(30),
            cpu_floor: 0.05,
            read_floor: 16 << 10,
            exempt: vec![Kind::Interactive, Kind::Gpu, Kind::Parallel, Kind::Pilot],
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Spinning {
    pub action: Action,
    #[serde(deserialize_with = "units::period")]
    pub after: Duration,
    #[serde(deserialize_with = "units::percentage")]
    pub system_time: f64,
    #[serde(deserialize_with = "units::percentage")]
    pub failed_processes: f64,
}

impl Default for Spinning {
    fn default() -> Self {
        Self { action: Action::Report, after: Duration::from_mins(30), system_time: 0.9, failed_processes: 0.9 }
    }
}
