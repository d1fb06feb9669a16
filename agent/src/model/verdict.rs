use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rule {
    ForkBomb,
    DiskLimit,
}

impl Rule {
    pub const ALL: [Self; 2] = [Self::ForkBomb, Self::DiskLimit];

    pub fn name(self) -> &'static str {
        match self {
            Self::ForkBomb => "fork_bomb",
            Self::DiskLimit => "disk_limit",
        }
    }
}

/// Ordered from mildest to hardest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Off,
    Report,
    Throttle,
    Requeue,
    Hold,
}

impl Action {
    pub const TAKEN: [Self; 4] = [Self::Report, Self::Throttle, Self::Requeue, Self::Hold];

    pub fn evicts(self) -> bool {
        self >= Self::Requeue
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Off => "off",
            Self::Report => "report",
            Self::Throttle => "throttle",
            Self::Requeue => "requeue",
            Self::Hold => "hold",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    pub rule: Rule,
    pub action: Action,
    /// For the job's owner: what was seen, what the limit is, and what to do.
    pub reason: String,
}
