use std::time::Duration;

use crate::model::{CgroupId, Failed};

/// A scheduler kills what the job's first process has left behind within this time. A job that goes on for longer, such
/// as a systemd unit, has not ended with that process.
const LEFTOVERS_KILLED_WITHIN: Duration = Duration::from_secs(5);

/// The readings that are taken of a job as its processes leave, before its scheduler removes its cgroup and its scratch.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LastLook {
    pub cgroup: CgroupId,
    pub since: Duration,
    pub disk: LastDisk,
    pub failed: Option<Failed>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LastDisk {
    Awaited,
    Read,
    Missed,
}

impl LastLook {
    /// Whether the job may still be ending with the exit that began this look.
    pub fn is_recent(&self, now: Duration) -> bool {
        now < self.since + LEFTOVERS_KILLED_WITHIN
    }
}
