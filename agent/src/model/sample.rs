use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::IdSet;

/// One reading of a job. `None` is unknown, never zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sample {
    pub forks: Forks,
    pub io: Io,
    pub block: Block,
    pub disk: Disk,
    /// Net bytes added to each shared volume, by the name that the config gives it.
    pub growth: BTreeMap<String, i64>,
    pub numa: Numa,
    pub cpu_seconds: Option<f64>,
    pub memory_bytes: Option<u64>,
    pub pressure: Pressure,
    #[serde(skip)]
    pub signs: Signs,
    #[serde(skip)]
    pub shape: Option<Shape>,
}

/// Readings that only rules and placement use.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Signs {
    pub system_cpu_seconds: Option<f64>,
    /// Processes that ended by a signal or with a code other than 0.
    pub failed_exits: Option<u64>,
    /// Those of them that a fault or an abort ended.
    pub crashes: Option<u64>,
    /// Forks that a `pids.max` refused. A `ulimit` refuses others.
    pub refused_at_a_cap: Option<u64>,
    /// Changes whenever the job has used a socket.
    pub socket_mark: Option<u64>,
    pub has_set_affinity: bool,
    /// By anyone.
    pub is_frozen: bool,
    /// Seconds in which no task could run for lack of memory.
    pub thrashed_seconds: Option<f64>,
    /// Memory that is not page cache.
    pub unreclaimable_bytes: Option<u64>,
    pub memory_max: Option<u64>,
    pub anonymous_by_node: Vec<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Forks {
    pub processes: Option<u64>,
    pub threads: Option<u64>,
    pub refused: Option<u64>,
    pub live: Option<u64>,
    pub peak: Option<u64>,
    /// The `pids.max` in force.
    pub limit: Option<u64>,
}

/// A job's process tree as it is now. The probes' `lineage` module defines the terms.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Shape {
    pub swarm: u32,
    pub brood: u32,
    pub generations: u32,
    /// Set while its fork gate is closed.
    pub bomb: Option<Bomb>,
}

/// A job at the moment that it multiplied into a limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bomb {
    pub limit: BombLimit,
    pub tasks: u32,
    pub copies: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BombLimit {
    Tasks,
    Memory,
    Swarm,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Io {
    pub read_bytes: Option<u64>,
    pub write_bytes: Option<u64>,
    pub volumes: Option<Vec<VolumeIo>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct VolumeIo {
    pub mount: String,
    pub read_bytes: u64,
    pub write_bytes: u64,
}

/// What the job's scratch directory holds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Disk {
    pub bytes: Option<u64>,
    pub peak_bytes: Option<u64>,
    pub files: Option<u64>,
    pub limit_bytes: Option<u64>,
    pub method: Option<DiskMethod>,
    /// What the slow check has had to correct.
    pub drift_bytes: Option<u64>,
    pub walks: Option<u64>,
    /// The part of `bytes` that may be held against the job.
    #[serde(skip)]
    pub sure_bytes: Option<u64>,
    #[serde(skip)]
    pub space: Option<Space>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DiskMethod {
    Events,
    Walks,
}

impl DiskMethod {
    pub fn name(self) -> &'static str {
        match self {
            Self::Events => "events",
            Self::Walks => "walks",
        }
    }
}

/// A file system's room, less what is reserved for root.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Space {
    pub device: u32,
    pub size_bytes: u64,
    pub free_bytes: u64,
}

/// Bytes that reached block devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Block {
    pub read_bytes: Option<u64>,
    pub write_bytes: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Numa {
    pub locality: Option<f64>,
    pub cpus: Option<IdSet>,
    pub mems: Option<IdSet>,
    /// Sampled CPU time, indexed by node.
    pub cpu_seconds: Option<Vec<f64>>,
}

/// Seconds in which some task waited for the resource.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pressure {
    pub cpu_seconds: Option<f64>,
    pub memory_seconds: Option<f64>,
    pub io_seconds: Option<f64>,
}
