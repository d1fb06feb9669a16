//! Joins the probes' counters and the cgroup's files into one job's [`Sample`].

use std::{collections::BTreeMap, time::Instant};

use slotguard_common::{JobCounters, OTHER_DEVICES, VolumeBytes, closure_cause};

use super::{Cgroup, Probes, block::Stacks, locality::RecentCpu, mounts, probes::SAMPLES_PER_SECOND};
use crate::model::{Bomb, BombLimit, Io, Probe, Sample, Shape, VolumeIo};

/// How much a reading takes in. Each includes those before it, and costs far more.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Depth {
    /// The probes' counters.
    Counters,
    /// The cgroup files that rules and placement need.
    Usage,
    /// Limits, cpusets and I/O pressure too.
    Everything,
}

/// What one job's readings need to remember.
#[derive(Debug, Default)]
pub struct Meter {
    /// Totals keep their last value once the cgroup is gone.
    pub sample: Sample,
    /// The first process that the probes saw enter.
    pub first_pid: Option<u32>,
    pub from_birth: bool,
    /// The probes have an entry for it.
    pub is_probed: bool,
    /// `None` once the cgroup is removed.
    pub is_populated: Option<bool>,
    /// What an earlier job left in the same cgroup's counters.
    pub inherited: Option<CgroupTotals>,
    totals: CgroupTotals,
    stacks: Stacks,
    recent_cpu: RecentCpu,
    mapped_by_node: Vec<u64>,
    read_at: Option<Instant>,
    mount_names: BTreeMap<u32, String>,
}

/// Refused forks, CPU time, block reads and writes, and the three stall times.
pub type CgroupTotals = [Option<f64>; 7];

impl Meter {
    /// For the next job in a cgroup that was not removed after this one.
    pub fn successor(&self) -> Self {
        Self { inherited: Some(self.totals), ..Self::default() }
    }

    pub fn read(&mut self, probes: &Probes, job: u64, cgroup: Option<&Cgroup>, depth: Depth, now: Instant) {
        if let Some(cgroup) = cgroup.filter(|_| depth >= Depth::Usage) {
            // Whether a job is at its task limit matters once a fork has been refused.
            let may_be_capped = !probes.is_up(Probe::ForkGate) || self.sample.forks.refused != Some(0);
            self.read_cgroup(cgroup, depth == Depth::Everything || may_be_capped);
        }
        let counters = probes.counters(job);
        self.is_probed = counters.is_some();
        if let Some(counters) = counters {
            let signs = &mut self.sample.signs;
            signs.socket_mark = probes.is_up(Probe::Sockets).then_some(counters.socket_mark.into());
            signs.failed_exits = probes.is_up(Probe::Forks).then_some(counters.failed_exits);
            signs.crashes = probes.is_up(Probe::Forks).then_some(counters.crashes);
            signs.has_set_affinity = counters.has_set_affinity == 1;
            self.first_pid = Some(counters.first_pid).filter(|&pid| pid != 0);
            self.from_birth = counters.from_birth == 1;
            self.read_forks(probes, job, &counters);
            if probes.is_up(Probe::Numa) {
                self.read_numa(&counters.node_samples[..probes.numa_nodes], now);
            }
            if probes.is_up(Probe::Io) {
                let devices = probes.volumes(job, counters.volumes);
                self.read_io(&devices, cgroup);
                let grown = |shared: u32| {
                    devices.iter().find(|(device, _)| *device == shared).map_or(0, |(_, bytes)| bytes.grown)
                };
                self.sample.growth =
                    probes.shared_volumes.iter().map(|(name, device)| (name.clone(), grown(*device))).collect();
            }
        }
        let forks = &mut self.sample.forks;
        forks.peak = forks.peak.max(forks.live);
    }

    /// Levels fall to zero when a job ends; totals stay.
    pub fn close(&mut self) {
        self.sample.forks.live = Some(0);
        self.sample.memory_bytes = self.sample.memory_bytes.and(Some(0));
    }

    fn read_cgroup(&mut self, cgroup: &Cgroup, everything: bool) {
        let block = cgroup.read("io.stat").map(|text| self.stacks.totals(&text)).unwrap_or_default();
        let count = |count: Option<u64>| count.map(|count| count as f64);
        let seconds = |microseconds: Option<u64>| microseconds.map(|microseconds| microseconds as f64 / 1e6);
        let [cpu, system_cpu] = cgroup.keyed("cpu.stat", ["usage_usec", "system_usec"]).map(seconds);
        let [memory_stall, thrashed] = cgroup.stalled_seconds("memory.pressure");
        let latest = [
            count(everything.then(|| cgroup.keyed("pids.events", ["max"])[0]).flatten()),
            cpu,
            count(block.read_bytes),
            count(block.write_bytes),
            cgroup.stalled_seconds("cpu.pressure")[0],
            memory_stall,
            everything.then(|| cgroup.stalled_seconds("io.pressure")[0]).flatten(),
        ];
        self.totals = std::array::from_fn(|index| latest[index].or(self.totals[index]));
        let inherited = self.inherited.unwrap_or_default();
        let [refused, cpu, read, written, cpu_stall, memory_stall, io_stall] =
            std::array::from_fn(|index| Some((self.totals[index]? - inherited[index].unwrap_or(0.0)).max(0.0)));

        let whole = |total: Option<f64>| total.map(|total| total as u64);
        let sample = &mut self.sample;
        sample.forks.refused = sample.forks.refused.max(whole(refused));
        sample.signs.refused_at_a_cap = whole(refused);
        sample.cpu_seconds = cpu;
        (sample.block.read_bytes, sample.block.write_bytes) = (whole(read), whole(written));
        let pressure = &mut sample.pressure;
        (pressure.cpu_seconds, pressure.memory_seconds, pressure.io_seconds) = (cpu_stall, memory_stall, io_stall);

        let live = cgroup.number("pids.current").unwrap_or_else(|| cgroup.threads().len() as u64);
        let (memory, resident) = (cgroup.number("memory.current"), cgroup.resident_by_node());
        let limits = everything.then(|| ["pids.max", "memory.max"].map(|file| cgroup.number(file)));
        let cpuset = everything.then(|| ["cpus", "mems"].map(|resource| cgroup.effective(resource)));
        if everything && self.inherited.is_none() {
            sample.forks.peak = sample.forks.peak.max(cgroup.number("pids.peak"));
        }
        // Only a job that has been stalled for memory can be thrashing.
        let kept = (thrashed > Some(0.0)).then(|| cgroup.keyed("memory.stat", ["anon", "shmem"]));
        // Checked last, so that a cgroup that vanished in mid-read leaves the earlier values standing.
        let [populated, frozen] = cgroup.keyed("cgroup.events", ["populated", "frozen"]).map(|flag| Some(flag? == 1));
        self.is_populated = populated;
        if let Some(frozen) = frozen {
            (sample.forks.live, sample.memory_bytes) = (Some(live), memory);
            if let Some((limits, cpuset)) = limits.zip(cpuset) {
                [sample.forks.limit, sample.signs.memory_max] = limits;
                [sample.numa.cpus, sample.numa.mems] = cpuset;
            }
            let signs = &mut sample.signs;
            (signs.system_cpu_seconds, signs.thrashed_seconds) = (system_cpu, thrashed);
            signs.is_frozen = frozen;
            signs.unreclaimable_bytes = kept.and_then(|parts| parts.into_iter().sum());
            [signs.anonymous_by_node, self.mapped_by_node] = resident.unwrap_or_default();
        }
    }

    fn read_forks(&mut self, probes: &Probes, job: u64, counters: &JobCounters) {
        let forks = &mut self.sample.forks;
        if probes.is_up(Probe::ForkGate) {
            forks.refused = forks.refused.max(Some(counters.refused + counters.turned_back));
        }
        if probes.is_up(Probe::Forks) {
            (forks.processes, forks.threads) = (Some(counters.processes), Some(counters.threads));
            if self.from_birth {
                forks.peak = forks.peak.max(counters.peak.try_into().ok());
            }
            let (family, closure, count) = (&counters.family, &counters.closure, |count: i32| count.max(0) as u32);
            let is_closed = closure.cause != 0 && probes.gate(job).is_some_and(|gate| closure.closes(&gate));
            let limit = match closure.cause {
                closure_cause::TASKS => BombLimit::Tasks,
                closure_cause::MEMORY => BombLimit::Memory,
                _ => BombLimit::Swarm,
            };
            self.sample.shape = Some(Shape {
                swarm: count(family.swarm),
                brood: count(family.brood),
                generations: count(family.generations),
                bomb: is_closed.then_some(Bomb { limit, tasks: count(closure.tasks), copies: count(closure.copies) }),
            });
        }
    }

    fn read_numa(&mut self, node_samples: &[u32], now: Instant) {
        let elapsed = self.read_at.replace(now).map(|then| now - then).unwrap_or_default();
        self.recent_cpu.update(node_samples, elapsed);
        let numa = &mut self.sample.numa;
        let seconds = |&samples: &u64| (samples * 1000 / SAMPLES_PER_SECOND) as f64 / 1000.0;
        numa.cpu_seconds = Some(self.recent_cpu.totals.iter().map(seconds).collect());
        if self.sample.forks.live > Some(0) {
            let parts = self.sample.signs.anonymous_by_node.iter().zip(&self.mapped_by_node);
            let resident: Vec<u64> = parts.map(|(anonymous, mapped)| anonymous + mapped).collect();
            numa.locality = self.recent_cpu.locality(&resident).or(numa.locality);
        }
    }

    fn read_io(&mut self, devices: &[(u32, VolumeBytes)], cgroup: Option<&Cgroup>) {
        let mut by_mount = BTreeMap::<String, (u64, u64)>::new();
        for (device, bytes) in devices {
            let mount = self.mount_names.entry(*device).or_insert_with(|| mount_name(*device, cgroup));
            let (read, written) = by_mount.entry(mount.clone()).or_default();
            *read += bytes.read;
            *written += bytes.written;
        }
        let volumes: Vec<_> = by_mount
            .into_iter()
            .map(|(mount, (read_bytes, write_bytes))| VolumeIo { mount, read_bytes, write_bytes })
            .collect();
        self.sample.io = Io {
            read_bytes: Some(volumes.iter().map(|volume| volume.read_bytes).sum()),
            write_bytes: Some(volumes.iter().map(|volume| volume.write_bytes).sum()),
            volumes: Some(volumes),
        };
    }
}

/// The host's name for a file system, or else the job's, or else its device number.
fn mount_name(device: u32, cgroup: Option<&Cgroup>) -> String {
    if device == OTHER_DEVICES {
        return "other".into();
    }
    let named = |table: Vec<_>| mounts::point_of(&table, device).map(|point| point.to_string_lossy().into_owned());
    named(mounts::of("self"))
        .or_else(|| cgroup?.living_threads().into_iter().take(8).find_map(|pid| named(mounts::of(pid))))
        .unwrap_or_else(|| format!("device {}", mounts::device_label(device)))
}
