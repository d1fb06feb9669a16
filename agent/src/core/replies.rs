//! Answers that wait until what was ordered is in force.

use std::time::Duration;

use super::effect::Ticket;
use crate::model::{Answer, CgroupId, Hints, JobKey};

pub struct Reply {
    pub ticket: Ticket,
    pub waits_for: Wait,
    pub deadline: Duration,
}

pub enum Wait {
    /// Past the deadline, the answer goes all the same.
    Writes { job: JobKey, answer: Answer },
    /// By cgroup, since its job may turn out to be another.
    Wrapper { cgroup: CgroupId, hints: Hints },
}
