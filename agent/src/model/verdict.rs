use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rule {
    ForkBomb,
    DiskLimit,
    TaskLimit,
    MemoryLimit,
    CpuOveruse,
    Hung,
    Spinning,
    /// Another job of its gang was evicted.
    Gang,
    Admin,
}

impl Rule {
    pub const ALL: [Self; 9] = [
        Self::ForkBomb,
        Self::DiskLimit,
        Self::TaskLimit,
        Self::MemoryLimit,
        Self::CpuOveruse,
        Self::Hung,
        Self::Spinning,
        Self::Gang,
        Self::Admin,
    ];

    /// Something outside the job, such as a dead file server, can make it break these.
    pub fn is_about_progress(self) -> bool {
        matches!(self, Self::Hung | Self::Spinning)
    }

    /// The job does more harm with every second, so it is frozen and gets no retirement time.
    pub fn is_urgent(self) -> bool {
        matches!(self, Self::ForkBomb | Self::DiskLimit)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::ForkBomb => "fork_bomb",
            Self::DiskLimit => "disk_limit",
            Self::TaskLimit => "task_limit",
            Self::MemoryLimit => "memory_limit",
            Self::CpuOveruse => "cpu_overuse",
            Self::Hung => "hung",
            Self::Spinning => "spinning",
            Self::Gang => "gang",
            Self::Admin => "admin",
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

    /// For readings that an honest job could give too.
    pub fn short_of_eviction(self) -> Self {
        if self.evicts() { Self::Report } else { self }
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

/// One rule's reading of a job against its threshold, in words.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Check {
    pub rule: Rule,
    pub action: Action,
    pub reading: String,
    pub threshold: String,
}
