//! The scratch directory that is being measured for one job.

use std::time::Duration;

use crate::model::{CgroupId, Scratch};

pub struct FollowedScratch {
    /// The cgroup through which the directory was found.
    pub cgroup: CgroupId,
    pub scratch: Scratch,
    pub since: Duration,
    /// The limit that the meter has been told of.
    pub limit_bytes: Option<u64>,
    /// What the job's earlier meters counted. A new meter starts from zero.
    pub earlier_walks: u64,
    pub earlier_drift_bytes: u64,
}
