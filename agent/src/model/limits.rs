use serde::{Deserialize, Serialize};

use super::{Action, IdSet};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// Decide and record, but change nothing
    #[default]
    Watch,
    /// Limit and evict jobs
    Enforce,
}

impl Mode {
    pub fn name(self) -> &'static str {
        match self {
            Self::Watch => "watch",
            Self::Enforce => "enforce",
        }
    }
}

/// The thresholds and actions that hold for one job.
#[derive(Clone, Debug, PartialEq)]
pub struct Limits {
    pub cpus: u32,
    pub tasks: u64,
    pub swarm: u32,
    pub on_fork_bomb: Action,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cpuset {
    pub cpus: IdSet,
    pub mems: IdSet,
}
