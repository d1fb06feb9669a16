use serde::{Deserialize, Serialize};

use super::CgroupId;

/// One of a pilot's sub-cgroups that has processes. What it has used is a part of the pilot's own figures.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Payload {
    /// The payload's path below the pilot's cgroup. The pilot chooses it.
    pub name: String,
    /// The pilot's first process is in it.
    pub is_pilot: bool,
    pub tasks: u64,
    pub forks: Option<u64>,
    pub cpu_seconds: Option<f64>,
    pub memory_bytes: Option<u64>,
    pub read_bytes: Option<u64>,
    pub write_bytes: Option<u64>,
    #[serde(skip)]
    pub cgroup: CgroupId,
    /// The pilot's cgroup that holds it.
    #[serde(skip)]
    pub holder: CgroupId,
    /// Its forks that have met the closed gate, since one of its multiplying copies did.
    #[serde(skip)]
    pub barred_forks: u32,
}

/// What the fork gate does for a job's sub-cgroups. Each includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum PayloadGate {
    #[default]
    Ignore,
    Count,
    /// A bomb in one of them closes it for that one.
    Tell,
    /// The gate also closes early, and stops the payloads that are multiplying.
    Stop,
}
