//! The control socket: one line of JSON each way.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::{Action, Check, EntryFilter, Grouping, Hints, Identity, JobView};

/// The longest wait for an answer. Reading the whole journal takes longest.
pub const TIMEOUT: Duration = Duration::from_secs(15);
pub const MAX_REQUEST_BYTES: usize = 64 << 10;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Request {
    Jobs,
    /// The disk usage of the jobs that have a slot, which costs far less than their whole views.
    Disks,
    /// The orders that the scheduler is to carry out.
    Evictions,
    Node,
    /// A relay asks that its scheduler be made to publish its ads, which the relay itself may not do.
    Prompt {
        is_important: bool,
    },
    History {
        #[serde(flatten)]
        filter: EntryFilter,
        limit: usize,
    },
    Usage {
        by: Grouping,
        since: u64,
        #[serde(default)]
        digest: bool,
    },
    Checks {
        job: Identity,
    },
    Timeline {
        job: Identity,
    },
    Evict {
        job: Identity,
        reason: String,
        action: Action,
        at_once: bool,
    },
    Pardon {
        job: Identity,
    },
    Report {
        job: Box<JobView>,
        checks: Vec<Check>,
    },
    Wrap {
        hints: Hints,
        /// The job's cgroup, if root asks in its place.
        cgroup: Option<String>,
    },
    #[serde(rename = "claim")]
    Permit {
        name: String,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Response<T> {
    Ok(T),
    Error(String),
}

/// The answer that tells of an error.
pub fn refusal(error: &anyhow::Error) -> Vec<u8> {
    serde_json::to_vec(&Response::<()>::Error(format!("{error:#}"))).expect("a message is plain data")
}
