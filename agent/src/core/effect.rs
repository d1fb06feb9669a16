//! What the core asks for.

use std::sync::Arc;

use super::record::{Record, RecordName};
use crate::{
    config::Config,
    model::{
        Answer, CgroupId, Depth, Entry, Eviction, ForkGate, IdSet, Identity, JobKey, Observation, Originals, Permit,
        Scratch, Setting, Snapshot, Source, Watch,
    },
};

/// Pairs an order with its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(pub u64);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Level {
    Info,
    Warning,
}

/// They are begun in order. Each names the [`Input`](super::Input) that answers it, if one does.
#[derive(Debug)]
pub enum Effect {
    /// The kernel registers new cgroups there, each with that gate.
    Watch(Vec<(Watch, ForkGate)>),
    /// `Found` for each watched cgroup that is not registered by the agent, and then `Registered` if asked for.
    Scan {
        with_registered: bool,
    },
    /// `Found`.
    Describe {
        cgroup: CgroupId,
        path: String,
    },
    /// Holds it, so that no reading or write can reach the next cgroup at its path.
    Open {
        cgroup: CgroupId,
        path: String,
    },
    Close(CgroupId),
    /// With the probes.
    Register {
        cgroup: CgroupId,
        from_birth: bool,
    },
    /// Its counts and its fork gate go.
    Unregister(CgroupId),

    /// `Readings`.
    Read(Vec<(CgroupId, Depth)>),
    /// `Loads`.
    ReadLoads(Vec<(JobKey, Vec<CgroupId>)>),
    /// `Machine`.
    ReadMachine {
        with_memory: bool,
    },
    /// `Node`.
    ReadNode,
    /// `Census`.
    TakeCensus {
        job: JobKey,
        cgroups: Vec<CgroupId>,
    },
    /// Whether the probes are to see calls on sockets from now on.
    WatchSockets(bool),
    /// `Inspected`.
    Inspect {
        job: JobKey,
        cgroups: Vec<CgroupId>,
    },
    /// `Payloads`.
    ReadPayloads {
        job: JobKey,
        cgroups: Vec<CgroupId>,
        first_pid: Option<u32>,
    },
    /// In place of what was followed for the job before.
    FollowScratch {
        job: JobKey,
        source: Source,
        cgroup: CgroupId,
        first_pid: Option<u32>,
        scratch: Scratch,
    },
    /// Past it, shared blocks are worth looking for.
    SetDiskLimit {
        job: JobKey,
        bytes: Option<u64>,
    },
    ForgetScratch(JobKey),
    /// `Disks`.
    MeasureScratch(Arc<Config>),
    /// `PermitsReturned`, if any are.
    CheckHolders {
        job: JobKey,
        permits: Vec<Permit>,
    },

    /// `Listing`, and `History` before it if asked for.
    Ask {
        source: Source,
        with_history: bool,
    },
    /// `Evicted`.
    Evict {
        job: JobKey,
        identity: Identity,
        eviction: Eviction,
    },
    /// `Counted`.
    CountPermits {
        source: Source,
        name: String,
    },

    /// `Written`. It fails while an earlier write of the same kind to the cgroup has not returned.
    Write {
        cgroup: CgroupId,
        setting: Setting,
        originals: Originals,
    },
    Migrate {
        job: JobKey,
        cgroups: Vec<CgroupId>,
        nodes: IdSet,
        bytes_per_second: u64,
    },
    StopMigration(JobKey),

    /// `Saved`. With no `record`, it is removed.
    Save {
        name: RecordName,
        record: Option<Record>,
    },
    Journal(Box<Entry>),
    /// Journals the end and removes the job's record, both or neither. The scheduler adds its cause if `asks_cause`.
    End {
        job: JobKey,
        entry: Box<Entry>,
        asks_cause: bool,
    },
    Publish(Arc<Snapshot>),
    Answer {
        ticket: Ticket,
        answer: Result<Answer, String>,
    },
    Trace(Arc<Observation>),
    Log {
        level: Level,
        job: Option<Box<Identity>>,
        cgroup: Option<String>,
        text: String,
    },
}
