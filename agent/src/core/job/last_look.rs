use std::time::Duration;

use crate::model::{CgroupId, Failed};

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
