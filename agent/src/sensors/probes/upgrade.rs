//! Carries running jobs' counts over from the maps of another build of the probes.

use anyhow::{Context, Result, bail};
use aya::{
    Pod,
    maps::{HashMap, Map, MapData, MapError, PerCpuHashMap},
};
use slotguard_common::{
    Closure, FamilyCounters, Gate, JobCounters, MAPS_VERSION, MAX_NUMA_NODES, Process, VolumeBytes, VolumeKey,
    closure_cause,
};

use super::pins::Pins;

pub fn carry_over(old: &Pins, new: &Pins) -> Result<()> {
    match old.version() {
        1 => copy(old, new, from_version_1),
        MAPS_VERSION => copy(old, new, |counters, gate| (counters, gate)),
        other => bail!("their maps are of version {other}, and this agent reads up to {MAPS_VERSION}"),
    }
}

fn open<T: TryFrom<Map, Error = MapError>>(pins: &Pins, name: &str) -> Result<T> {
    let map = MapData::from_pin(pins.map(name)).and_then(Map::from_map_data).and_then(T::try_from);
    map.with_context(|| format!("cannot open the map {name}"))
}

/// The new probes count for a job from the moment that it has counters, so those go last.
fn copy<C: Pod, G: Pod + Default>(old: &Pins, new: &Pins, convert: fn(C, G) -> (JobCounters, Gate)) -> Result<()> {
    type Processes = HashMap<MapData, u64, Process>;
    type Volumes = PerCpuHashMap<MapData, VolumeKey, VolumeBytes>;

    let (mut processes, mut volumes): (Processes, Volumes) = (open(new, "PROCESSES")?, open(new, "VOLUMES")?);
    let mut jobs: HashMap<_, u64, JobCounters> = open(new, "JOBS")?;
    let mut gates: HashMap<_, u64, Gate> = open(new, "GATES")?;
    let mut old_jobs: HashMap<_, u64, C> = open(old, "JOBS")?;
    let old_gates: HashMap<_, u64, G> = open(old, "GATES")?;
    for (key, process) in open::<Processes>(old, "PROCESSES")?.iter().flatten() {
        processes.insert(key, process, 0)?;
    }
    for (key, bytes) in open::<Volumes>(old, "VOLUMES")?.iter().flatten() {
        volumes.insert(key, bytes, 0)?;
    }
    for job in old_jobs.keys().flatten().collect::<Vec<_>>() {
        let counters = old_jobs.get(&job, 0)?;
        let (counters, gate) = convert(counters, old_gates.get(&job, 0).unwrap_or_default());
        gates.insert(job, gate, 0)?;
        jobs.insert(job, counters, 0)?;
        // The kernel detaches the old probes a while after they are unpinned, and their gate must stop nobody meanwhile.
        old_jobs.remove(&job)?;
    }
    Ok(())
}

#[repr(C)]
#[derive(Clone, Copy)]
struct CountersOfVersion1 {
    processes: u64,
    threads: u64,
    refused: u64,
    turned_back: u64,
    failed_exits: u64,
    socket_mark: u32,
    has_set_affinity: u32,
    live: i32,
    peak: i32,
    records: i32,
    brood: i32,
    brood_peak: i32,
    swarm: i32,
    swarm_peak: i32,
    generations: i32,
    volumes: i32,
    first_pid: u32,
    reported_limit: i32,
    from_birth: u32,
    node_samples: [u32; MAX_NUMA_NODES],
}

// SAFETY: `repr(C)` over integers with no padding, so every bit pattern is a value.
unsafe impl Pod for CountersOfVersion1 {}

/// A gate that was closed stays so until the agent sets its own, and so continues the processes that it has stopped.
fn from_version_1(old: CountersOfVersion1, [swarm_limit, armed]: [i32; 2]) -> (JobCounters, Gate) {
    let was_closed = swarm_limit != 0 && old.swarm_peak >= swarm_limit;
    let cause = if was_closed { closure_cause::SWARM } else { 0 };
    let counters = JobCounters {
        processes: old.processes,
        threads: old.threads,
        refused: old.refused,
        turned_back: old.turned_back,
        failed_exits: old.failed_exits,
        socket_mark: old.socket_mark,
        has_set_affinity: old.has_set_affinity,
        live: old.live,
        peak: old.peak,
        family: FamilyCounters {
            records: old.records,
            brood: old.brood,
            swarm: old.swarm,
            generations: old.generations,
        },
        volumes: old.volumes,
        first_pid: old.first_pid,
        closure: Closure { cause, serial: 0, tasks: old.peak, copies: old.swarm_peak },
        from_birth: old.from_birth,
        node_samples: old.node_samples,
        ..JobCounters::ZERO
    };
    (counters, Gate { task_limit: i32::MAX, swarm_limit: 0, armed: armed as u32, serial: 0 })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sensors::probes::maps::plain_data;

    #[test]
    fn a_layout_changes_only_with_its_version() {
        let sizes = [size_of::<JobCounters>(), size_of::<Gate>(), size_of::<Process>(), size_of::<VolumeBytes>()];
        assert_eq!((MAPS_VERSION, sizes), (2, [368, 16, 72, 24]));
        assert_eq!(size_of::<CountersOfVersion1>(), 352);
    }

    #[test]
    fn version_1_keeps_its_counts_and_a_closed_gate() {
        // Each word of four bytes holds its own position.
        let bytes: Vec<u8> = (0..88_u32).flat_map(u32::to_ne_bytes).collect();
        let convert = |swarm_limit| from_version_1(plain_data(&bytes).unwrap(), [swarm_limit, 1]);
        let (counters, gate) = convert(18);
        assert_eq!((counters.threads, counters.peak, counters.family.swarm), (3 << 32 | 2, 13, 17));
        assert_eq!((counters.volumes, counters.from_birth, counters.node_samples[63]), (20, 23, 87));
        assert!(counters.closure.closes(&gate));
        let (counters, gate) = convert(19);
        assert!(!counters.closure.closes(&gate));
    }
}
