use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{GpuUse, IdSet, Memory, Network, Program, Sign, VolumeIo, merge_programs};

/// One reading of a job. `None` is unknown, never zero.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sample {
    pub forks: Forks,
    pub io: Io,
    pub block: Block,
    pub disk: Disk,
    /// Net bytes added to each shared volume, by the name that the config gives it.
    pub growth: BTreeMap<String, i64>,
    pub numa: Numa,
    pub cpu_seconds: Option<f64>,
    pub memory_bytes: Option<u64>,
    pub memory: Memory,
    pub pressure: Pressure,
    pub network: Network,
    /// Ordered by CPU time.
    pub programs: Option<Arc<[Program]>>,
    /// `None` for a job that has none.
    pub gpu: Option<GpuUse>,
    /// Kept in records, and left out of a job's view.
    #[serde(skip_serializing_if = "Details::is_empty")]
    pub details: Details,
    #[serde(skip)]
    pub shape: Option<Shape>,
}

/// A job with several cgroups has the sum of their samples, less what earlier jobs left in them. Each reading that adds
/// up is named in one of the first three functions.
impl Sample {
    /// The totals that start from zero when the probes register the cgroup again.
    fn merge_probe_totals(&mut self, other: &Self, sign: Sign) {
        sign.merge(&mut self.forks.processes, other.forks.processes);
        sign.merge(&mut self.forks.threads, other.forks.threads);
        sign.merge(&mut self.forks.refused, other.forks.refused);
        sign.merge(&mut self.details.failed_exits, other.details.failed_exits);
        sign.merge(&mut self.details.crashes, other.details.crashes);
        sign.merge(&mut self.details.repeated_failures, other.details.repeated_failures);
        sign.merge(&mut self.details.repeated_crashes, other.details.repeated_crashes);
        sign.merge(&mut self.details.repeated_seconds, other.details.repeated_seconds);
        sign.merge(&mut self.details.frozen_seconds, other.details.frozen_seconds);
        sign.merge(&mut self.details.timed_cpu_seconds, other.details.timed_cpu_seconds);
        sign.merge(&mut self.details.weighted_cpu_seconds, other.details.weighted_cpu_seconds);
        sign.merge(&mut self.memory.oom_kills, other.memory.oom_kills);
        sign.merge(&mut self.io.read_bytes, other.io.read_bytes);
        sign.merge(&mut self.io.write_bytes, other.io.write_bytes);
        self.io.lower_bound |= other.io.lower_bound && sign == Sign::Plus;
        if let Some(others) = &other.io.volumes {
            sign.merge_volumes(self.io.volumes.get_or_insert_default(), others);
        }
        if let Some(others) = &other.numa.cpu_seconds {
            sign.merge_each(self.numa.cpu_seconds.get_or_insert_default(), others);
        }
        self.network.merge(&other.network, sign);
        if let Some(others) = other.programs.as_ref().filter(|_| self.programs.is_some() || sign == Sign::Plus) {
            self.programs = Some(merge_programs(self.programs.as_deref().unwrap_or_default(), others, sign));
        }
        for (volume, bytes) in &other.growth {
            *self.growth.entry(volume.clone()).or_default() += bytes * sign as i64;
        }
    }

    /// The totals that last as long as the cgroup.
    pub fn merge_cgroup_totals(&mut self, other: &Self, sign: Sign) {
        sign.merge(&mut self.cpu_seconds, other.cpu_seconds);
        sign.merge(&mut self.block.read_bytes, other.block.read_bytes);
        sign.merge(&mut self.block.write_bytes, other.block.write_bytes);
        sign.merge(&mut self.pressure.cpu_seconds, other.pressure.cpu_seconds);
        sign.merge(&mut self.pressure.memory_seconds, other.pressure.memory_seconds);
        sign.merge(&mut self.pressure.io_seconds, other.pressure.io_seconds);
        sign.merge(&mut self.details.system_cpu_seconds, other.details.system_cpu_seconds);
        sign.merge(&mut self.details.thrashed_seconds, other.details.thrashed_seconds);
        sign.merge(&mut self.details.refused_at_a_cap, other.details.refused_at_a_cap);
        sign.merge(&mut self.details.refaulted_bytes, other.details.refaulted_bytes);
        sign.merge(&mut self.details.cgroup_oom_kills, other.details.cgroup_oom_kills);
    }

    /// Adds the levels of a cgroup that runs at the same time. Limits and locality stay those of the first.
    pub fn add_levels(&mut self, other: &Self) {
        Sign::Plus.merge(&mut self.forks.live, other.forks.live);
        Sign::Plus.merge(&mut self.memory_bytes, other.memory_bytes);
        Sign::Plus.merge(&mut self.memory.used_bytes, other.memory.used_bytes);
        Sign::Plus.merge(&mut self.memory.cache_bytes, other.memory.cache_bytes);
        Sign::Plus.merge(&mut self.memory.swap_bytes, other.memory.swap_bytes);
        // The peaks of the two may have come at the same moment.
        Sign::Plus.merge(&mut self.memory.peak_possible_bytes, other.memory.peak_possible_bytes);
        Sign::Plus.merge(&mut self.memory.peak_reused_cache_bytes, other.memory.peak_reused_cache_bytes);
        let (details, others) = (&mut self.details, &other.details);
        Sign::Plus.merge(&mut details.unreclaimable_bytes, others.unreclaimable_bytes);
        Sign::Plus.merge(&mut details.socket_mark, others.socket_mark);
        Sign::Plus.merge_each(&mut details.anonymous_by_node, &others.anonymous_by_node);
        details.memory_max = details.memory_max.zip(others.memory_max).map(|(own, other)| own.saturating_add(other));
        details.file_bytes = details.file_bytes.max(others.file_bytes);
        details.has_set_affinity |= others.has_set_affinity;
        details.is_frozen |= others.is_frozen;
        self.shape = self.shape.into_iter().chain(other.shape).max_by_key(|shape| (shape.bomb.is_some(), shape.swarm));
    }

    pub fn merge_totals(&mut self, other: &Self, sign: Sign) {
        self.merge_probe_totals(other, sign);
        self.merge_cgroup_totals(other, sign);
    }

    /// A copy with only the totals and the peaks.
    pub fn totals(&self) -> Self {
        let mut totals = Self::default();
        totals.merge_totals(self, Sign::Plus);
        totals.keep_peaks(self);
        totals.details.cgroup_peak = self.details.cgroup_peak;
        totals
    }

    pub fn keep_peaks(&mut self, earlier: &Self) {
        self.forks.peak = self.forks.peak.max(earlier.forks.peak);
        self.memory.keep_peaks(&earlier.memory);
        self.details.chain = self.details.chain.take().max(earlier.details.chain.clone());
    }

    /// Drops each peak that has not passed the one in `baseline`.
    pub fn drop_peaks_of(&mut self, baseline: &Self) {
        let (memory, earlier) = (&mut self.memory, &baseline.memory);
        for (peak, earlier) in [
            (&mut self.forks.peak, baseline.forks.peak),
            (&mut self.details.cgroup_peak, baseline.details.cgroup_peak),
            (&mut memory.peak_used_bytes, earlier.peak_used_bytes),
            (&mut memory.peak_bytes, earlier.peak_bytes),
            (&mut memory.peak_possible_bytes, earlier.peak_possible_bytes),
            (&mut memory.peak_huge_bytes, earlier.peak_huge_bytes),
            (&mut memory.peak_reused_cache_bytes, earlier.peak_reused_cache_bytes),
        ] {
            peak.take_if(|peak| Some(*peak) <= earlier);
        }
        memory.oom_victim.take_if(|_| earlier.oom_victim.is_some());
        self.details.chain.take_if(|chain| Some(&*chain) <= baseline.details.chain.as_ref());
    }

    /// The operations on all watched mounts together.
    pub fn operations(&self) -> Option<u64> {
        self.io.volumes.as_ref().map(|volumes| volumes.iter().filter_map(|volume| volume.operations).sum())
    }
}

/// Readings that only rules and placement use.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Details {
    pub system_cpu_seconds: Option<f64>,
    /// Processes that ended by a signal or with a code other than 0.
    pub failed_exits: Option<u64>,
    /// The failed processes that a fault or an abort ended.
    pub crashes: Option<u64>,
    /// Failures of the same command as the last to fail, the crashes among them, and for how long they had run.
    pub repeated_failures: Option<u64>,
    pub repeated_crashes: Option<u64>,
    pub repeated_seconds: Option<f64>,
    pub chain: Option<Chain>,
    /// Read back after the kernel had taken them away.
    pub refaulted_bytes: Option<u64>,
    /// The files that it has mapped or open, together. Known only once it has refaulted.
    pub file_bytes: Option<u64>,
    /// The OOM kills in `memory.events`, which may be gone before it can be read.
    pub cgroup_oom_kills: Option<u64>,
    /// Forks that a `pids.max` refused. A `ulimit` refuses others.
    pub refused_at_a_cap: Option<u64>,
    /// Changes whenever the job has used the network, or is seen to use a local socket to the outside.
    pub socket_mark: Option<u64>,
    pub has_set_affinity: bool,
    /// The cgroup is frozen, by slotguard or by anyone else.
    pub is_frozen: bool,
    /// The time between two readings of which either found it frozen.
    pub frozen_seconds: Option<f64>,
    /// The CPU time between readings, and the same with each part multiplied by the CPUs that it kept busy.
    pub timed_cpu_seconds: Option<f64>,
    pub weighted_cpu_seconds: Option<f64>,
    /// Seconds in which no task could run for lack of memory.
    pub thrashed_seconds: Option<f64>,
    /// Memory that is not page cache.
    pub unreclaimable_bytes: Option<u64>,
    /// What the kernel enforces now on all of the job's cgroups together: none, if one of them has no limit.
    /// `memory.limit_bytes` is the limit to show, which is the first cgroup's and outlasts it.
    pub memory_max: Option<u64>,
    pub anonymous_by_node: Vec<u64>,
    /// `pids.peak`, which an earlier job in the same cgroup may have set.
    pub cgroup_peak: Option<u64>,
}

impl Details {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// The longest line of processes, each the child of the last, at whose end a fork was refused.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Chain {
    pub length: u64,
    /// The probes did not follow it to its start.
    pub may_be_longer: bool,
    /// The name of the last process, which chooses that name itself.
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Forks {
    pub processes: Option<u64>,
    pub threads: Option<u64>,
    pub refused: Option<u64>,
    pub live: Option<u64>,
    pub peak: Option<u64>,
    /// The `pids.max` in force.
    pub limit: Option<u64>,
}

/// A job's process tree as it is now. The probes' `lineage` module defines the terms.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Shape {
    pub swarm: u32,
    pub brood: u32,
    pub generations: u32,
    /// Set while its fork gate is closed.
    pub bomb: Option<Bomb>,
    /// Set in place of `bomb` if a fork in one of a pilot's sub-cgroups closed the gate.
    pub payload_bomb: Option<Bomb>,
    /// The payloads' forks that the closed gate keeps waiting.
    pub waiting_forks: u32,
}

/// A job at the moment that it multiplied into a limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bomb {
    pub limit: BombLimit,
    pub tasks: u32,
    pub copies: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BombLimit {
    Tasks,
    Memory,
    Swarm,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Io {
    pub read_bytes: Option<u64>,
    pub write_bytes: Option<u64>,
    /// Sorted by mount.
    pub volumes: Option<Vec<VolumeIo>>,
    /// The probes missed calls that may have been the job's: they came late, or the kernel skipped them.
    #[serde(default)]
    pub lower_bound: bool,
}

/// What the job's scratch directory holds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Disk {
    pub bytes: Option<u64>,
    pub peak_bytes: Option<u64>,
    pub files: Option<u64>,
    pub limit_bytes: Option<u64>,
    pub method: Option<DiskMethod>,
    /// What the slow check has had to correct.
    pub drift_bytes: Option<u64>,
    pub walks: Option<u64>,
    /// The file system counts holes or shared blocks as used, so the job may take less than `bytes`.
    #[serde(default)]
    pub upper_bound: bool,
    /// The job has ended, and `peak_bytes` may lack its last moments.
    #[serde(default)]
    pub lower_bound: bool,
    /// The part of `bytes` that may be held against the job.
    #[serde(skip)]
    pub sure_bytes: Option<u64>,
    #[serde(skip)]
    pub space: Option<Space>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum DiskMethod {
    Events,
    Walks,
    /// The job has a file system to itself.
    Volume,
}

impl DiskMethod {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// A file system's room, less what is reserved for root.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Space {
    pub device: u32,
    pub size_bytes: u64,
    pub free_bytes: u64,
}

/// Bytes that reached block devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Block {
    pub read_bytes: Option<u64>,
    pub write_bytes: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Numa {
    pub locality: Option<f64>,
    pub cpus: Option<IdSet>,
    pub mems: Option<IdSet>,
    /// Sampled CPU time, indexed by node.
    pub cpu_seconds: Option<Vec<f64>>,
}

/// Seconds in which some task waited for the resource.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pressure {
    pub cpu_seconds: Option<f64>,
    pub memory_seconds: Option<f64>,
    pub io_seconds: Option<f64>,
}
