//! What the core saves, so that the next agent carries on from there. Times are since boot.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::{
    core::{
        job::ProfileRecord,
        verdicts::breaker::{Breaker, Hangs},
    },
    model::{
        Action, ActionCount, CgroupId, Control, Cpuset, GivenVerdict, Identity, JobKey, Memory, Mode, Originals,
        Permit, Sample, Setting, Source, Verdict,
    },
    policy::{self, Throttle},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Records {
    pub jobs: BTreeMap<JobKey, JobRecord>,
    pub profiles: BTreeMap<JobKey, Arc<ProfileRecord>>,
    pub cgroups: BTreeMap<CgroupId, CgroupRecord>,
    pub node: NodeRecord,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RecordName {
    Job(JobKey),
    Profile(JobKey),
    Cgroup(CgroupId),
    Node,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Record {
    Job(Box<JobRecord>),
    Profile(Arc<ProfileRecord>),
    Cgroup(Box<CgroupRecord>),
    Node(Box<NodeRecord>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobRecord {
    pub source: Source,
    /// `None` while the scheduler has not named the job.
    pub identity: Option<Identity>,
    #[serde(flatten)]
    pub past: Past,
    pub members: Vec<Membership>,
    pub judgement: Judgement,
    pub evicting_since: Option<Duration>,
    pub placement: PlacementRecord,
    pub permits: Vec<Permit>,
    pub peak_disk_bytes: Option<u64>,
    pub memory_peaks: Memory,
}

/// What a job's present cgroups do not tell.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Past {
    /// The path of the job's oldest cgroup, or else of its last.
    pub path: String,
    /// The endings of the job's cgroup paths, as its scheduler has listed them.
    pub cgroup_endings: Vec<String>,
    pub found_at: Duration,
    /// When the job was first seen with a process.
    pub began: Option<Duration>,
    pub named_at: Option<Duration>,
    /// When the job was named, in seconds since the epoch.
    pub first_seen: Option<u64>,
    pub first_pid: Option<u32>,
    /// The job ran before the probes knew of it.
    pub is_adopted: bool,
    /// The mounts that were slow for all at some time when the job waited for them.
    pub slow_mounts: BTreeSet<String>,
    /// The totals of the cgroups that the job has left.
    pub totals: Option<Box<Sample>>,
}

/// A job's share in one cgroup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    pub cgroup: CgroupId,
    pub path: String,
    /// What earlier jobs had left in the cgroup's totals.
    pub baseline: Option<Box<Sample>>,
    /// The arrivals since the scheduler last confirmed the job.
    pub arrivals: Vec<Arrival>,
}

/// A process that came into a job's cgroup from outside: a login, or the slot's next job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Arrival {
    pub at: Duration,
    pub pid: u32,
    /// No agent ran when the process came, so `totals` were read late.
    pub is_late: bool,
    /// The cgroup's totals at the arrival, once they have been read.
    pub totals: Option<Box<Sample>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Judgement {
    /// The mode in which the verdicts were given.
    pub mode: Mode,
    pub verdicts: Vec<Verdict>,
    /// Neither a pardon nor a change of mode takes one out.
    pub given: Vec<GivenVerdict>,
    /// The `admin` verdict is a person's and not an alert's, and so holds in watch mode.
    pub by_admin: bool,
    pub at_once: bool,
    pub pardoned: bool,
    /// The breaker has kept the job from an eviction.
    pub spared: bool,
    /// The task limit that a throttle set.
    pub throttled_tasks: Option<u64>,
    /// How many of the job's payloads were fork bombs, and when the latest were.
    pub payload_bombs: u64,
    pub payload_bombs_at: Vec<Duration>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PlacementRecord {
    /// The job's own CPUs, without those that it borrows.
    pub cpuset: Option<Cpuset>,
    /// The job has set its affinity or pinned memory.
    pub is_immovable: bool,
    pub ran_unplaced: bool,
    pub moved_at: Option<Duration>,
}

/// What slotguard may have done to a cgroup. It is saved before each write, so a crash leaves none unlisted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CgroupRecord {
    pub path: String,
    /// The limits that may be in force.
    pub limits: BTreeSet<Control>,
    pub originals: Originals,
    pub frozen_at: Option<Duration>,
    /// Someone else wants the cgroup frozen too.
    pub is_suspended: bool,
    /// The processes that had started by this time must die before the cgroup is thawed.
    pub kill_older: Option<Duration>,
    pub must_open_gate: bool,
    pub vacancy: Option<Vacancy>,
}

/// What is known of a cgroup that has outlived its job, or never had one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Vacancy {
    /// Processes that no scheduler lists are still in the cgroup.
    pub has_remnants: bool,
    /// The task limit that those processes keep.
    pub task_limit: Option<u64>,
    /// The first process of the job that left, to tell its counts from the next job's.
    pub first_pid: Option<u32>,
    pub totals: Option<Box<Sample>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeRecord {
    pub breaker: Breaker,
    pub hangs: Hangs,
    pub moves: u64,
    pub actions: Vec<ActionCount>,
}

impl Judgement {
    pub fn throttles(&self, throttle: Throttle) -> bool {
        let mut throttling = self.verdicts.iter().filter(|verdict| verdict.action == Action::Throttle);
        throttling.any(|verdict| policy::traits(&verdict.rule).throttle == throttle)
    }
}

impl CgroupRecord {
    /// The writes that leave the cgroup as if slotguard had never run, in order.
    pub fn undoing(&self) -> impl Iterator<Item = Setting> {
        let limits = Setting::LIFTED.into_iter().filter(|limit| self.limits.contains(&limit.control()));
        let thaw = (self.frozen_at.is_some() && !self.is_suspended).then_some(Setting::Freeze(false));
        self.kill_older.map(Setting::KillOlder).into_iter().chain(limits).chain([Setting::Continue]).chain(thaw)
    }
}
