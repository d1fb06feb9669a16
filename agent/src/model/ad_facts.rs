use serde::{Deserialize, Serialize};

use super::Topic;

/// What only a job's ad tells. The rest of the job's view is about its last run, and about one of its hosts.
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
    /// The ad is one of several, one for each run.
    pub is_of_one_run: bool,
    /// The job's scheduler can run a job again with more memory, when it has run out.
    pub can_retry: bool,
    /// Seconds since the epoch.
    pub ended_at: Option<u64>,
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
