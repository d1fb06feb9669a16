use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Topic;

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
    pub core_hours: Option<f64>,
    pub wasted_core_hours: Option<f64>,
    pub memory_gib_hours: Option<f64>,
    pub wasted_memory_gib_hours: Option<f64>,
    pub gpu_hours: Option<f64>,
    pub wasted_gpu_hours: Option<f64>,
    pub mount_operations: Option<u64>,
    pub mount_wait_hours: Option<f64>,
    pub oom_kills: Option<u64>,
    /// How many of the jobs get advice on each topic.
    pub advice: BTreeMap<Topic, u64>,
}
