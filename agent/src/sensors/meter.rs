//! Joins the probes' counters and the cgroup's files into one [`Reading`]. No job can make that take long.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use slotguard_common::{JobCounters, VolumeBytes, closure_cause};

use super::{
    Cgroup, Probes, background::Background, block::Stacks, cgroup, locality::RecentCpu, mount_names::MountNames,
    probes::SAMPLES_PER_SECOND,
};
use crate::model::{Bomb, BombLimit, CgroupId, Depth, Io, Occupancy, Probe, Reading, Shape, VolumeIo};

/// What one cgroup's readings need to remember.
#[derive(Default)]
pub struct Meter {
    /// Totals keep their last value once the cgroup is gone.
    reading: Box<Reading>,
    stacks: Stacks,
    recent_cpu: RecentCpu,
    mapped_by_node: Vec<u64>,
    mount_names: MountNames,
    /// For a cgroup without the pids controller, whose threads must be listed.
    thread_count: Background<u64>,
}

impl Meter {
    /// With no `cgroup`, it was removed before it could be opened.
    pub fn read(
        &mut self,
        probes: &Probes,
        id: CgroupId,
        cgroup: Option<&Arc<Cgroup>>,
        depth: Depth,
        now: Duration,
    ) -> Box<Reading> {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.reading.at, now));
        self.reading.depth = depth;
        self.reading.sample.forks.live = self.thread_count.collect().or(self.reading.sample.forks.live);
        if let Some(cgroup) = cgroup.filter(|_| depth >= Depth::Usage) {
            // Whether a job is at its task limit matters once a fork has been refused.
            let may_be_capped = self.reading.sample.forks.refused != Some(0);
            let depth = if may_be_capped { depth.max(Depth::Everything) } else { depth };
            self.read_totals(cgroup, depth >= Depth::Everything);
            self.read_levels(cgroup, depth);
        }
        let counters = probes.counters(id);
        self.reading.is_registered = counters.is_some();
        if let Some(counters) = counters {
            let details = &mut self.reading.sample.details;
            details.socket_mark = probes.is_up(Probe::Sockets).then_some(counters.socket_mark.into());
            details.failed_exits = probes.is_up(Probe::Forks).then_some(counters.failed_exits);
            details.crashes = probes.is_up(Probe::Forks).then_some(counters.crashes);
            details.has_set_affinity = counters.has_set_affinity == 1;
            self.reading.first_pid = Some(counters.first_pid).filter(|&pid| pid != 0);
            self.reading.from_birth = counters.from_birth == 1;
            self.read_forks(probes, id, &counters);
            if probes.is_up(Probe::Numa) {
                self.read_numa(&counters.node_samples[..probes.numa_nodes], elapsed);
            }
            if probes.is_up(Probe::Io) {
                let devices = probes.volumes(id, counters.volumes);
                self.read_io(&devices, cgroup.filter(|_| self.reading.occupancy == Occupancy::Populated));
                let grown = |shared: u32| {
                    devices.iter().find(|(device, _)| *device == shared).map_or(0, |(_, bytes)| bytes.grown)
                };
                self.reading.sample.growth =
                    probes.shared_volumes.iter().map(|(name, device)| (name.clone(), grown(*device))).collect();
            }
        }
        self.reading.clone()
    }

    fn read_totals(&mut self, cgroup: &Cgroup, everything: bool) {
        /// A total never falls, nor becomes unknown again.
        fn raise<T: PartialOrd>(total: &mut Option<T>, latest: Option<T>) {
            if latest > *total {
                *total = latest;
            }
        }

        let sample = &mut self.reading.sample;
        let block = cgroup.read("io.stat").map(|text| self.stacks.totals(&text)).unwrap_or_default();
        raise(&mut sample.block.read_bytes, block.read_bytes);
        raise(&mut sample.block.write_bytes, block.write_bytes);
        let seconds = |microseconds: Option<u64>| microseconds.map(|microseconds| microseconds as f64 / 1e6);
        let [cpu, system_cpu] = cgroup.keyed("cpu.stat", ["usage_usec", "system_usec"]).map(seconds);
        raise(&mut sample.cpu_seconds, cpu);
        raise(&mut sample.details.system_cpu_seconds, system_cpu);
        let [memory_stall, thrashed] = cgroup.stalled_seconds("memory.pressure");
        raise(&mut sample.pressure.memory_seconds, memory_stall);
        raise(&mut sample.details.thrashed_seconds, thrashed);
        raise(&mut sample.pressure.cpu_seconds, cgroup.stalled_seconds("cpu.pressure")[0]);
        if everything {
            raise(&mut sample.pressure.io_seconds, cgroup.stalled_seconds("io.pressure")[0]);
            raise(&mut sample.details.refused_at_a_cap, cgroup.keyed("pids.events", ["max"])[0]);
            raise(&mut sample.details.cgroup_peak, cgroup.number("pids.peak"));
        }
    }

    fn read_levels(&mut self, cgroup: &Arc<Cgroup>, depth: Depth) {
        let (reading, everything) = (&mut self.reading, depth >= Depth::Everything);
        let (live, memory) = (cgroup.number("pids.current"), cgroup.number("memory.current"));
        let resident = cgroup.resident_by_node();
        let limits = everything.then(|| ["pids.max", "memory.max"].map(|file| cgroup.number(file)));
        let cpuset = everything.then(|| ["cpus", "mems"].map(|resource| cgroup.effective(resource)));
        let set_up = (depth == Depth::SetUp).then(|| (cgroup.allowed("cpus"), cgroup.number("cpu.weight")));
        // Only a job that has been stalled for memory can be thrashing.
        let may_thrash = match reading.sample.details.thrashed_seconds {
            Some(seconds) => seconds > 0.0,
            None => cgroup.keyed("memory.events", ["high"])[0] > Some(0),
        };
        let kept = may_thrash.then(|| cgroup.keyed("memory.stat", ["anon", "shmem"]));
        // Checked last, so that a cgroup that vanished in mid-read leaves the earlier values standing.
        let [populated, frozen] = cgroup.keyed("cgroup.events", ["populated", "frozen"]);
        reading.occupancy = cgroup::occupancy(populated);
        if reading.occupancy == Occupancy::Removed {
            return;
        }
        let sample = &mut reading.sample;
        match live {
            None if reading.occupancy == Occupancy::Populated => {
                let cgroup = cgroup.clone();
                self.thread_count.start(move || cgroup.threads().len() as u64);
            }
            live => sample.forks.live = live.or(Some(0)),
        }
        if let Some((limits, cpuset)) = limits.zip(cpuset) {
            [sample.forks.limit, sample.details.memory_max] = limits;
            [sample.numa.cpus, sample.numa.mems] = cpuset;
        }
        (sample.memory_bytes, sample.details.is_frozen) = (memory, frozen == Some(1));
        sample.details.unreclaimable_bytes = kept.and_then(|parts| parts.into_iter().sum());
        [sample.details.anonymous_by_node, self.mapped_by_node] = resident.unwrap_or_default();
        if let Some(set_up) = set_up {
            (reading.allowed_cpus, reading.cpu_weight) = set_up;
        }
    }

    fn read_forks(&mut self, probes: &Probes, id: CgroupId, counters: &JobCounters) {
        let forks = &mut self.reading.sample.forks;
        if probes.is_up(Probe::ForkGate) {
            forks.refused = forks.refused.max(Some(counters.refused + counters.turned_back));
        }
        if probes.is_up(Probe::Forks) {
            (forks.processes, forks.threads) = (Some(counters.processes), Some(counters.threads));
            if self.reading.from_birth {
                forks.peak = forks.peak.max(counters.peak.try_into().ok());
            }
            let (family, closure, count) = (&counters.family, &counters.closure, |count: i32| count.max(0) as u32);
            let is_closed = closure.cause != 0 && probes.gate(id).is_some_and(|gate| closure.closes(&gate));
            let limit = match closure.cause & !closure_cause::IN_A_PAYLOAD {
                closure_cause::TASKS => BombLimit::Tasks,
                closure_cause::MEMORY => BombLimit::Memory,
                _ => BombLimit::Swarm,
            };
            let bomb = is_closed.then_some(Bomb { limit, tasks: count(closure.tasks), copies: count(closure.copies) });
            let in_a_payload = closure.cause & closure_cause::IN_A_PAYLOAD != 0;
            self.reading.sample.shape = Some(Shape {
                swarm: count(family.swarm),
                brood: count(family.brood),
                generations: count(family.generations),
                bomb: bomb.filter(|_| !in_a_payload),
                payload_bomb: bomb.filter(|_| in_a_payload),
            });
        }
    }

    fn read_numa(&mut self, node_samples: &[u32], elapsed: Duration) {
        self.recent_cpu.update(node_samples, elapsed);
        let numa = &mut self.reading.sample.numa;
        let seconds = |&samples: &u64| (samples * 1000 / SAMPLES_PER_SECOND) as f64 / 1000.0;
        numa.cpu_seconds = Some(self.recent_cpu.totals.iter().map(seconds).collect());
        if self.reading.occupancy == Occupancy::Populated {
            let parts = self.reading.sample.details.anonymous_by_node.iter().zip(&self.mapped_by_node);
            let resident: Vec<u64> = parts.map(|(anonymous, mapped)| anonymous + mapped).collect();
            numa.locality = self.recent_cpu.locality(&resident).or(numa.locality);
        }
    }

    fn read_io(&mut self, devices: &[(u32, VolumeBytes)], cgroup: Option<&Arc<Cgroup>>) {
        let mut by_mount = BTreeMap::<String, (u64, u64)>::new();
        for (device, bytes) in devices {
            let Some(mount) = self.mount_names.of(*device, cgroup) else { continue };
            let (read, written) = by_mount.entry(mount.into()).or_default();
            *read += bytes.read;
            *written += bytes.written;
        }
        let volumes: Vec<_> = by_mount
            .into_iter()
            .map(|(mount, (read_bytes, write_bytes))| VolumeIo { mount, read_bytes, write_bytes })
            .collect();
        self.reading.sample.io = Io {
            read_bytes: Some(devices.iter().map(|(_, bytes)| bytes.read).sum()),
            write_bytes: Some(devices.iter().map(|(_, bytes)| bytes.written).sum()),
            volumes: Some(volumes),
        };
    }
}
