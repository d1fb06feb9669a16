//! Reads records of version 1, in which a job was one cgroup. Their times are whole seconds since boot.

use std::{collections::BTreeSet, time::Duration};

use serde::Deserialize;

use crate::{
    core::record::{CgroupRecord, JobRecord, Judgement, Membership, NodeRecord, Past, PlacementRecord},
    model::{Action, ActionCount, CgroupId, Control, Cpuset, Identity, Mode, Originals, Permit, Rule, Sample},
    sensors::clock,
};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Job {
    cgroup: String,
    identity: Option<Identity>,
    /// In seconds since the epoch.
    first_seen: Option<u64>,
    #[serde(flatten)]
    judgement: Judgement,
    evicting_since: Option<u64>,
    cpuset: Option<Cpuset>,
    anchored: bool,
    ran_unplaced: bool,
    moved_at: Option<u64>,
    /// In clock ticks since boot.
    frozen_at: Option<u64>,
    marks: Written,
    claims: Vec<Permit>,
    /// Refused forks, CPU time, block reads and writes, and the stall times of CPU, memory and I/O.
    inherited: Option<[Option<f64>; 7]>,
    peak_disk_bytes: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Written {
    touched: BTreeSet<Control>,
    task_limits: BTreeSet<u64>,
    first_weight: Option<u64>,
}

#[derive(Deserialize)]
pub struct Node {
    #[serde(default)]
    actions: Vec<((Rule, Action, Mode), u64)>,
    #[serde(flatten)]
    rest: NodeRecord,
}

impl From<Node> for NodeRecord {
    fn from(Node { actions, rest }: Node) -> Self {
        let count = |((rule, action, mode), count)| ActionCount { rule, action, mode, count };
        Self { actions: actions.into_iter().map(count).collect(), ..rest }
    }
}

impl Job {
    pub fn split(self, cgroup: CgroupId) -> (JobRecord, CgroupRecord) {
        let Written { touched, task_limits, first_weight } = self.marks;
        let named_at = self.identity.as_ref().map(|_| Duration::ZERO);
        let job = JobRecord {
            source: self.identity.as_ref().map(|identity| identity.source).unwrap_or_default(),
            identity: self.identity,
            past: Past {
                path: self.cgroup.clone(),
                began: named_at,
                named_at,
                first_seen: self.first_seen,
                ..Past::default()
            },
            members: vec![Membership {
                cgroup,
                path: self.cgroup.clone(),
                baseline: self.inherited.map(baseline),
                arrivals: Vec::new(),
            }],
            judgement: self.judgement,
            evicting_since: self.evicting_since.map(Duration::from_secs),
            placement: PlacementRecord {
                cpuset: self.cpuset,
                is_immovable: self.anchored,
                ran_unplaced: self.ran_unplaced,
                moved_at: self.moved_at.map(Duration::from_secs),
            },
            permits: self.claims,
            peak_disk_bytes: self.peak_disk_bytes,
            ..JobRecord::default()
        };
        let cgroup = CgroupRecord {
            path: self.cgroup,
            limits: touched,
            originals: Originals { own_task_limits: task_limits, weight: first_weight },
            frozen_at: self.frozen_at.map(clock::from_ticks),
            ..CgroupRecord::default()
        };
        (job, cgroup)
    }
}

fn baseline([refused, cpu, read, written, cpu_stall, memory_stall, io_stall]: [Option<f64>; 7]) -> Box<Sample> {
    let whole = |total: Option<f64>| total.map(|total| total as u64);
    let mut sample = Box::<Sample>::default();
    (sample.details.refused_at_a_cap, sample.cpu_seconds) = (whole(refused), cpu);
    (sample.block.read_bytes, sample.block.write_bytes) = (whole(read), whole(written));
    let pressure = &mut sample.pressure;
    (pressure.cpu_seconds, pressure.memory_seconds, pressure.io_seconds) = (cpu_stall, memory_stall, io_stall);
    // The earlier job's peak was not kept, so none that the cgroup tells can be trusted.
    sample.details.cgroup_peak = Some(u64::MAX);
    sample
}
