use std::{collections::BTreeMap, net::SocketAddr};

use serde::{Deserialize, Serialize};

use super::{Change, Request, Source, Topic};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "UPPERCASE")]
pub enum Grouping {
    Owner,
    Group,
    Program,
}

/// The sum over some jobs. A job adds to a figure only what is known of it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UsageRow {
    /// `None` for the jobs of which it is unknown.
    pub key: Option<String>,
    pub jobs: u64,
    /// How many of the jobs have memory figures of slotguard's.
    pub measured_jobs: u64,
    /// How many have figures that include their end.
    pub final_jobs: u64,
    pub core_hours: Option<f64>,
    pub wasted_core_hours: Option<f64>,
    pub memory_gib_hours: Option<f64>,
    pub wasted_memory_gib_hours: Option<f64>,
    pub gpu_hours: Option<f64>,
    pub wasted_gpu_hours: Option<f64>,
    pub mount_operations: Option<u64>,
    pub mount_wait_hours: Option<f64>,
    pub oom_kills: Option<u64>,
    #[serde(flatten)]
    pub idle: IdleHours,
    /// How many of the jobs get advice on each topic.
    pub advice: BTreeMap<Topic, u64>,
    /// Only in a digest: the clusters whose requests should change, the most wasteful first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub clusters: Vec<ClusterRow>,
}

/// The time in which some jobs held CPUs and did not compute.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct IdleHours {
    /// By what the time was spent on, as a report names it.
    pub idle_core_hours: BTreeMap<String, f64>,
    /// The longest wait first.
    pub peers: Vec<PeerHours>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PeerHours {
    pub peer: SocketAddr,
    pub jobs: u64,
    pub wait_core_hours: f64,
}

/// The jobs that were submitted together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ClusterRow {
    pub cluster: String,
    pub source: Source,
    /// That of one of its jobs.
    pub request: Request,
    pub program: Option<String>,
    pub jobs: u64,
    /// How many of the jobs had too little of something.
    pub lacking_jobs: u64,
    pub wasted_core_hours: f64,
    pub wasted_memory_gib_hours: f64,
    pub wasted_gpu_hours: f64,
    pub changes: Vec<Change>,
    /// The same as lines of a submit file.
    pub submit: Vec<String>,
}
