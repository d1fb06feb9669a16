//! Joins the probes' counters and the cgroup's files into one [`Reading`]. No job can make that take long.

use std::{sync::Arc, time::Duration};

use slotguard_common::{JobCounters, MAX_CHAIN, closure_cause};

use super::{
    Cgroup, Probes,
    background::Background,
    block::Stacks,
    census::process_name,
    cgroup, clock,
    host_mounts::HostMounts,
    locality::RecentCpu,
    memory::{self, MemoryFiles, MemoryMeter},
    network,
    pace::Pace,
    probes::SAMPLES_PER_SECOND,
    programs,
    volumes::VolumeMeter,
    working_files::WorkingFiles,
};
use crate::model::{Bomb, BombLimit, CgroupId, Chain, Depth, Occupancy, Probe, Reading, Shape};

/// What one cgroup's readings need to remember.
#[derive(Default)]
pub struct Meter {
    /// Totals keep their last value once the cgroup is gone.
    reading: Box<Reading>,
    stacks: Stacks,
    recent_cpu: RecentCpu,
    pace: Pace,
    memory: MemoryMeter,
    working_files: WorkingFiles,
    volumes: VolumeMeter,
    /// The I/O probes' count of lapses when the cgroup's CPU time was last read.
    io_lapses: u64,
    /// The count of threads in a cgroup without the pids controller, where they must be listed.
    thread_count: Background<u64>,
}

impl Meter {
    pub fn new(probes: &Probes) -> Self {
        Self { io_lapses: probes.io_lapses(), ..Self::default() }
    }

    /// `cgroup` is `None` if it was removed before it could be opened.
    pub fn read(
        &mut self,
        probes: &Probes,
        host: &HostMounts,
        id: CgroupId,
        cgroup: Option<&Arc<Cgroup>>,
        depth: Depth,
        now: Duration,
    ) -> Box<Reading> {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.reading.at, now));
        self.reading.depth = depth;
        self.reading.sample.forks.live = self.thread_count.collect().or(self.reading.sample.forks.live);
        let mut memory_files = None;
        if let Some(cgroup) = cgroup.filter(|_| depth >= Depth::Usage) {
            // Whether a job is at its task limit matters once a fork has been refused.
            let may_be_capped = self.reading.sample.forks.refused != Some(0);
            let depth = if may_be_capped { depth.max(Depth::Everything) } else { depth };
            let cpu_before = self.reading.sample.cpu_seconds;
            self.read_totals(cgroup, depth >= Depth::Everything, probes);
            let has_run = self.reading.sample.cpu_seconds != cpu_before;
            // Nothing says whose calls were missed, so they may be those of any job that has run.
            let has_lapsed = std::mem::replace(&mut self.io_lapses, probes.io_lapses()) != self.io_lapses;
            // A cgroup that has been removed does not tell whether it has run.
            let may_have_run = has_run || (has_lapsed && cgroup.occupancy() == Occupancy::Removed);
            self.reading.sample.io.lower_bound |= has_lapsed && may_have_run;
            self.read_traffic(probes, id, has_run);
            memory_files = self.read_levels(cgroup, depth, has_run);
            self.pace.take(&mut self.reading.sample, now);
            self.working_files.follow(cgroup, self.memory.is_refaulting, &mut self.reading.sample, now);
        }
        if depth >= Depth::Everything {
            self.read_programs(probes, id);
        }
        let counters = probes.counters(id);
        self.reading.is_registered = counters.is_some();
        if let Some(counters) = counters.as_ref().filter(|_| probes.is_up(Probe::Io)) {
            let volumes = probes.volumes(id, counters.volumes);
            let populated = cgroup.filter(|_| self.reading.occupancy == Occupancy::Populated);
            self.volumes.read(&volumes, probes, host, populated, &mut self.reading.sample);
        }
        let is_removed = cgroup.is_none() || self.reading.occupancy == Occupancy::Removed;
        self.read_memory(memory_files, counters.as_ref().filter(|_| probes.is_up(Probe::MemoryPeak)), is_removed);
        if let Some(counters) = counters {
            let sample = &mut self.reading.sample;
            sample.details.has_set_affinity = counters.has_set_affinity == 1;

            if probes.is_up(Probe::Oom) {
                memory::take_kills(&counters.memory, sample);
            }
            self.reading.first_pid = Some(counters.first_pid).filter(|&pid| pid != 0);
            self.reading.first_came_at =
                (counters.first_came_at != 0).then(|| clock::uptime_at(counters.first_came_at));
            self.reading.from_birth = counters.from_birth == 1;
            self.read_forks(probes, id, &counters);
            if probes.is_up(Probe::Numa) {
                self.read_numa(&counters.node_samples[..probes.numa_nodes], elapsed);
            }
        }
        self.reading.clone()
    }

    /// The kernel answers a peer's keep-alive packets by itself, so traffic is a sign of life only if the job has run.
    fn read_traffic(&mut self, probes: &Probes, id: CgroupId, has_run: bool) {
        let sample = &mut self.reading.sample;
        let is_due = has_run || self.reading.depth >= Depth::Everything || sample.network.bytes().is_none();
        if let Some(counts) = is_due.then(|| probes.traffic(id)).flatten() {
            let has_traffic = network::take_counts(&mut sample.network, &counts);
            *sample.details.socket_mark.get_or_insert(0) += u64::from(has_traffic && has_run);
        }
    }

    fn read_programs(&mut self, probes: &Probes, id: CgroupId) {
        if let Some(table) = probes.programs(id) {
            self.reading.sample.programs = Some(programs::list(&table, probes.is_up(Probe::MemoryPeak)));
        }
    }

    /// Notes a sign of life that no packet shows.
    pub fn note_local_socket_use(&mut self) {
        self.reading.sample.details.socket_mark.iter_mut().for_each(|mark| *mark += 1);
    }

    fn read_memory(&mut self, files: Option<MemoryFiles>, counters: Option<&JobCounters>, is_removed: bool) {
        let (sample, tmpfs) = (&mut self.reading.sample, self.volumes.in_memory);
        if let Some(files) = files {
            self.memory.take_files(&files, counters, tmpfs, sample);
        }
        let Some(counters) = counters else { return };
        self.memory.take_samples(counters, sample);
        if is_removed {
            self.memory.take_removal(counters, tmpfs, sample);
        }
    }

    fn read_totals(&mut self, cgroup: &Cgroup, everything: bool, probes: &Probes) {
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
        if everything || self.memory.is_refaulting {
            raise(&mut sample.pressure.io_seconds, cgroup.stalled_seconds("io.pressure")[0]);
        }
        if everything && !probes.is_up(Probe::Oom) {
            raise(&mut sample.details.cgroup_oom_kills, cgroup.keyed("memory.events", ["oom_kill"])[0]);
        }
        if everything {
            raise(&mut sample.details.refused_at_a_cap, cgroup.keyed("pids.events", ["max"])[0]);
            raise(&mut sample.details.cgroup_peak, cgroup.number("pids.peak"));
        }
    }

    fn read_levels(&mut self, cgroup: &Arc<Cgroup>, depth: Depth, has_run: bool) -> Option<MemoryFiles> {
        let (reading, everything) = (&mut self.reading, depth >= Depth::Everything);
        let (live, memory) = (cgroup.number("pids.current"), cgroup.number("memory.current"));
        let may_differ = has_run || everything || memory != reading.sample.memory_bytes;
        let memory_files = memory.filter(|_| may_differ).and_then(|current| MemoryFiles::read(cgroup, current));
        let limits = everything.then(|| ["pids.max", "memory.max"].map(|file| cgroup.number(file)));
        let cpuset = everything.then(|| ["cpus", "mems"].map(|resource| cgroup.effective(resource)));
        let set_up = (depth == Depth::SetUp).then(|| (cgroup.allowed("cpus"), cgroup.number("cpu.weight")));
        // Checked last, so that a cgroup that vanished in mid-read leaves the earlier values standing.
        let [populated, frozen] = cgroup.keyed("cgroup.events", ["populated", "frozen"]);
        reading.occupancy = cgroup::occupancy(populated);
        if reading.occupancy == Occupancy::Removed {
            return None;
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
            sample.memory.limit_bytes = sample.details.memory_max;
            [sample.numa.cpus, sample.numa.mems] = cpuset;
        }
        sample.memory_bytes = memory;
        sample.details.is_frozen = frozen == Some(1);
        if let Some(set_up) = set_up {
            (reading.allowed_cpus, reading.cpu_weight) = set_up;
        }
        memory_files
    }

    fn read_forks(&mut self, probes: &Probes, id: CgroupId, counters: &JobCounters) {
        let forks = &mut self.reading.sample.forks;
        if probes.is_up(Probe::ForkGate) {
            forks.refused = forks.refused.max(Some(counters.refused + counters.turned_back));
        }
        if probes.is_up(Probe::Forks) {
            forks.processes = Some(counters.processes);
            forks.threads = Some(counters.threads);
            if self.reading.from_birth {
                forks.peak = forks.peak.max(counters.peak.try_into().ok());
            }
            let (details, repeats) = (&mut self.reading.sample.details, &counters.repeats);
            details.failed_exits = Some(counters.failed_exits);
            details.crashes = Some(counters.crashes);
            details.repeated_failures = Some(repeats.failures);
            details.repeated_crashes = Some(repeats.crashes);
            details.repeated_seconds = Some(repeats.nanoseconds as f64 / 1e9);
            let (length, name) = (counters.chain_length, &counters.chain_name);
            details.chain =
                (length > 0).then(|| Chain { length, may_be_longer: length == MAX_CHAIN, name: process_name(name) });
            let (family, closure, count) = (&counters.family, &counters.closure, |count: i32| count.max(0) as u32);
            let closed_gate =
                (closure.cause != 0).then(|| probes.gate(id)).flatten().filter(|gate| closure.closes(gate));
            let limit = match closure.cause & !closure_cause::IN_A_PAYLOAD {
                closure_cause::TASKS => BombLimit::Tasks,
                closure_cause::MEMORY => BombLimit::Memory,
                _ => BombLimit::Swarm,
            };
            let bomb = closed_gate.map(|_| Bomb { limit, tasks: count(closure.tasks), copies: count(closure.copies) });
            let in_a_payload = closure.cause & closure_cause::IN_A_PAYLOAD != 0;
            self.reading.sample.shape = Some(Shape {
                swarm: count(family.swarm),
                brood: count(family.brood),
                generations: count(family.generations),
                bomb: bomb.filter(|_| !in_a_payload),
                payload_bomb: bomb.filter(|_| in_a_payload),
                waiting_forks: closed_gate.map_or(0, |gate| gate.forks_waiting),
            });
        }
    }

    fn read_numa(&mut self, node_samples: &[u32], elapsed: Duration) {
        self.recent_cpu.update(node_samples, elapsed);
        let numa = &mut self.reading.sample.numa;
        let seconds = |&samples: &u64| (samples * 1000 / SAMPLES_PER_SECOND) as f64 / 1000.0;
        numa.cpu_seconds = Some(self.recent_cpu.totals.iter().map(seconds).collect());
        if self.reading.occupancy == Occupancy::Populated {
            numa.locality = self.recent_cpu.locality(&self.memory.resident_by_node).or(numa.locality);
        }
    }

    /// For a file system that has gone, before its device number can be another's.
    pub fn retire_volume(&mut self, id: CgroupId, device: u32, probes: &mut Probes, host: &HostMounts) {
        if let Some(volume) = probes.retire_volume(id, device) {
            self.volumes.retire(&volume, probes, host);
        }
    }
}
