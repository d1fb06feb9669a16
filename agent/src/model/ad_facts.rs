use serde::{Deserialize, Serialize};

use super::Topic;

/// What only a job's ad or its accounting record tells. The rest of the job's view is about its last run. It is about one
/// of its `hosts`, or about all of its `nodes`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AdFacts {
    pub status: QueueStatus,
    /// slotguard's figures include the end of the job's last run.
    #[serde(rename = "final")]
    pub is_final: bool,
    /// For how much of the run the ad has slotguard's figures.
    pub measured_seconds: Option<f64>,
    /// For how much of the run the ad has the CPU time, where that is not all of it.
    pub cpu_measured_seconds: Option<f64>,
    /// The peak over all runs, as the scheduler sampled it.
    pub peak_memory_bytes: Option<u64>,
    /// That peak is known to leave page cache out.
    pub peak_memory_lacks_cache: bool,
    /// The job failed, was removed or is held.
    pub cut_short: bool,
    /// Why the job was held, if it has not run since.
    pub hold: Option<Hold>,
    pub runs: u64,
    /// The time of the earlier runs, less that in which they were suspended.
    pub earlier_seconds: f64,
    /// A parallel job's hosts. Each has the job's request.
    pub hosts: Option<u32>,
    /// Each node's part, where the job's figures are the sum of slotguard's over several nodes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<NodeUse>,
    /// How many of the job's nodes ran none of its steps.
    pub unused_nodes: Option<u32>,
    /// The two that differ most, of its nodes, or else of one step's ranks on different nodes.
    pub extremes: Option<Extremes>,
    /// The ad is one of several, one for each run.
    pub is_of_one_run: bool,
    /// The job's scheduler can run a job again with more memory, when it has run out.
    pub can_retry: bool,
    /// Seconds since the epoch.
    pub ended_at: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeUse {
    pub name: String,
    pub cpus: u32,
    pub cpu_seconds: Option<f64>,
    pub peak_used_bytes: Option<u64>,
    /// The most that the node may have used, and the cache that it went back to.
    pub most_needed_bytes: Option<u64>,
}

/// The names of two nodes, each with the seconds for which one of its CPUs or ranks computed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Extremes {
    pub busiest: (String, f64),
    pub idlest: (String, f64),
    pub are_of_ranks: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum QueueStatus {
    #[default]
    Completed,
    /// It ended by itself, with a code other than 0 or by a signal.
    Failed,
    Running,
    Suspended,
    Idle,
    Held,
    Removed,
    /// The run was ended for the job, which may have run again since.
    Evicted,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub reason: Option<String>,
    /// What the job had too little of.
    pub lacked: Option<Topic>,
    /// How much of that the reason advises.
    pub advised_bytes: Option<u64>,
}
