//! A piece of advice as data. Each scheduler puts it into the words of its own submit files.

use crate::model::{Change, Extremes, MainPeer, Topic};

pub const GIBIBYTE: f64 = (1 << 30) as f64;
/// What takes as much of a usual node as one core does, and how many cores go with a GPU.
pub const GIBIBYTES_OF_MEMORY_PER_CORE: f64 = 4.0;
pub const GIBIBYTES_OF_DISK_PER_CORE: f64 = 100.0;
pub const CORES_PER_GPU: f64 = 16.0;
/// The worth of a change that decides whether the job finishes at all.
pub const VITAL: f64 = f64::INFINITY;

#[derive(Clone, Debug, PartialEq)]
pub struct Recommendation {
    pub finding: Finding,
    /// `None` where no change to the job's requests would help.
    pub change: Option<Change>,
    /// What following it would save, in cores.
    pub worth: f64,
}

/// What a job's figures show. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq)]
pub enum Finding {
    Thrashed {
        needed: u64,
    },
    /// The job was stopped, so its need is unknown. The job chooses the `victim`'s name.
    RanOutOfMemory {
        asked: u64,
        victim: Option<String>,
    },
    TooLittleMemory {
        asked: u64,
        peak: u64,
    },
    /// `possible` is the most that the job may have used, and `reused_files` the cache that it needs besides. Each is given
    /// where it is notable.
    TooMuchMemory {
        asked: u64,
        peak: u64,
        possible: Option<u64>,
        reused_files: Option<u64>,
    },
    TooLittleDisk {
        asked: u64,
        peak: u64,
    },
    /// The job was stopped, so its need is unknown.
    RanOutOfDisk {
        asked: u64,
    },
    TooMuchDisk {
        asked: u64,
        peak: u64,
    },
    TooFewCpus {
        asked: u32,
        used: f64,
    },
    TooManyCpus {
        asked: u32,
        used: f64,
    },
    TooManyThreads {
        cpus: u32,
    },
    IdleGpus {
        count: u32,
        utilization: f64,
    },
    UnusedNodes {
        unused: u32,
        nodes: u32,
    },
    Imbalance(Extremes),
    /// The mount was slow for most jobs on the node, so this job was not the cause.
    WaitedForASlowMount {
        mount: String,
        seconds: f64,
    },
    WorkedOnAMount {
        mount: String,
        wait_seconds: f64,
        operations: u64,
        bytes: u64,
    },
    /// The peer is given where nearly all of the wait was for one.
    WaitedForTheNetwork {
        peer: Option<MainPeer>,
        seconds: f64,
    },
    WaitedForALock {
        file: String,
        seconds: f64,
    },
    RemoteMemory {
        locality: f64,
    },
}

impl Finding {
    pub fn calls_for(self, change: Change, worth: f64) -> Recommendation {
        Recommendation { finding: self, change: Some(change), worth }
    }

    pub fn topic(&self) -> Topic {
        match self {
            Self::Thrashed { .. } | Self::RanOutOfMemory { .. } => Topic::Memory,
            Self::TooLittleMemory { .. } | Self::TooMuchMemory { .. } => Topic::Memory,
            Self::RanOutOfDisk { .. } | Self::TooLittleDisk { .. } | Self::TooMuchDisk { .. } => Topic::Disk,
            Self::TooFewCpus { .. } | Self::TooManyCpus { .. } | Self::TooManyThreads { .. } => Topic::Cpu,
            Self::IdleGpus { .. } => Topic::Gpu,
            Self::UnusedNodes { .. } | Self::Imbalance(_) => Topic::Balance,
            Self::WaitedForASlowMount { .. } | Self::WorkedOnAMount { .. } => Topic::Io,
            Self::WaitedForTheNetwork { .. } => Topic::Network,
            Self::WaitedForALock { .. } => Topic::Lock,
            Self::RemoteMemory { .. } => Topic::Numa,
        }
    }
}
