use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

/// Something that a job's owner can change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Advice {
    pub topic: Topic,
    pub text: String,
    /// The line for a submit file, where one would help. `text` has it too.
    pub submit: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Topic {
    Cpu,
    Memory,
    Disk,
    Io,
    Gpu,
    Numa,
    Network,
    Lock,
    Balance,
}

/// A part of the time for which a job had its CPUs.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct TimeSpent {
    #[serde(flatten)]
    pub on: TimeUse,
    pub share: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, strum::IntoStaticStr)]
#[serde(tag = "on", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum TimeUse {
    Computing,
    CpuWait,
    MemoryWait,
    DiskWait,
    MountWait {
        mount: String,
    },
    Sleep,
    /// The peer and the file are given where nearly all of the wait was for one.
    Network {
        peer: Option<SocketAddr>,
    },
    Lock {
        file: Option<String>,
    },
    Pipe,
    Suspended,
    /// Part of the job worked, and had nothing for its other CPUs to do.
    Unused,
    /// What is left where the job's threads were not sampled.
    Idle,
    /// What is left that no reading explains.
    Unknown,
}

impl TimeUse {
    pub fn name(&self) -> &'static str {
        self.into()
    }
}

/// What a job should ask for. Sizes are in bytes, and are whole mebibytes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Memory(u64),
    /// What to ask for when a run has run out of memory.
    MemoryOnRetry(u64),
    Disk(u64),
    Cpus(u32),
    Gpus(u32),
    Nodes(u32),
    WorkInScratch,
    OneNumaNode,
}
