use serde::{Deserialize, Serialize};

use super::{Action, CgroupId, Check, Identity, JobView, Permit, PermitState, Timeline};

/// What someone asks of the core. Whoever passes it on has checked that they may.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    Evict {
        job: Identity,
        by: String,
        reason: String,
        action: Action,
        at_once: bool,
        /// The order comes from another host, so the breaker may refuse it.
        #[serde(default)]
        is_remote: bool,
    },
    Pardon {
        job: Identity,
        by: String,
    },
    Checks {
        job: Identity,
    },
    Timeline {
        job: Identity,
    },
    Alert(Alert),
    /// About a process in `cgroup`, as `Permit` is.
    Wrap {
        cgroup: String,
        hints: Hints,
    },
    Permit {
        cgroup: String,
        permit: Permit,
    },
    /// Asks for the figures of the job whose main process has just exited from this cgroup.
    LastLook {
        cgroup: CgroupId,
    },
    /// `slotguard run` reports its job, so that the job is listed and scraped.
    Report {
        job: Box<JobView>,
        checks: Vec<Check>,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Done(String),
    Checks(Vec<Check>),
    Job(Box<JobView>),
    Timeline(Option<Box<Timeline>>),
    #[serde(rename = "claim")]
    Permit(PermitState),
    /// The orders that wait for the `slotguard run` that reported.
    Orders(Vec<Order>),
}

/// A firing alert, and the labels by which it names a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Alert {
    pub name: String,
    pub job_id: String,
    pub slot: String,
    pub global_id: Option<String>,
    pub job_started_at: Option<u64>,
    pub fired_at: u64,
}

/// What the job's own files say at its start. It can only make the job wait for its scheduler's word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Hints {
    pub cpus: Option<u32>,
    #[serde(rename = "has_wishes")]
    pub has_preferences: bool,
}
