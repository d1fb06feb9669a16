//! Carries running jobs' counts over from the maps of another build of the probes.

use anyhow::{Context, Result, ensure};
use aya::{
    Pod,
    maps::{HashMap, Map, MapData, MapError, PerCpuHashMap},
};
use slotguard_common::{
    Closure, FamilyCounters, Gate, JobCounters, MAPS_VERSION, MAX_NUMA_NODES, PayloadCounters, Process, Stripes,
    VolumeBytes, VolumeKey, closure_cause,
};

use super::{cpu_totals::Slots, maps::plain_data, pins::Pins};
use crate::sensors::clock;

pub fn carry_over(old: &Pins, new: &Pins) -> Result<()> {
    let version = old.version();
    ensure!(version <= MAPS_VERSION, "their maps are of version {version}, and this agent reads up to {MAPS_VERSION}");
    copy_map::<u64, Process>(old, new, "PROCESSES")?;
    if version < 3 {
        stripe_volumes(old, new)?;
    } else {
        copy_volumes(old, new)?;
        copy_map::<u64, PayloadCounters>(old, new, "PAYLOADS")?;
    }
    // The new probes count for a job from the moment that it has counters, so those go last.
    match version {
        1 => copy_jobs(old, new, from_version_1),
        2 => copy_jobs(old, new, from_version_2),
        3 => copy_jobs(old, new, |counters, gate| (extended(counters), gate)),
        _ => copy_jobs(old, new, |counters, gate| (counters, gate)),
    }
}

fn open<T: TryFrom<Map, Error = MapError>>(pins: &Pins, name: &str) -> Result<T> {
    let map = MapData::from_pin(pins.map(name)).and_then(Map::from_map_data).and_then(T::try_from);
    map.with_context(|| format!("cannot open the map {name}"))
}

fn copy_map<K: Pod, V: Pod>(old: &Pins, new: &Pins, name: &str) -> Result<()> {
    let mut map: HashMap<_, K, V> = open(new, name)?;
    Ok(open::<HashMap<_, K, V>>(old, name)?.iter().flatten().try_for_each(|(key, value)| map.insert(key, value, 0))?)
}

/// The new probes know nothing of the waits that are under way, and would never end them.
fn copy_volumes(old: &Pins, new: &Pins) -> Result<()> {
    let mut volumes: HashMap<_, VolumeKey, Stripes> = open(new, "VOLUMES")?;
    let slots =
        || Ok::<_, anyhow::Error>(Slots { totals: open(old, "CPU_TOTALS")?, owners: open(old, "SLOT_OWNERS")? });
    let slots = (old.version() >= 5).then(slots).transpose()?;
    for (key, stripes) in open::<HashMap<_, VolumeKey, Stripes>>(old, "VOLUMES")?.iter().flatten() {
        let mut stripes = slots.as_ref().map_or(Ok(stripes), |slots| slots.gathered(stripes))?;
        let now = clock::monotonic_nanoseconds();
        stripes.0.iter_mut().for_each(|stripe| stripe.calls.waits = stripe.calls.waits.as_if_ended_at(now));
        volumes.insert(key, stripes, 0)?;
    }
    Ok(())
}

/// Up to version 2, each CPU had totals of its own.
fn stripe_volumes(old: &Pins, new: &Pins) -> Result<()> {
    let mut volumes: HashMap<_, VolumeKey, Stripes> = open(new, "VOLUMES")?;
    for (key, per_cpu) in open::<PerCpuHashMap<_, VolumeKey, VolumeBytes>>(old, "VOLUMES")?.iter().flatten() {
        let mut stripes = Stripes::ZERO;
        stripes.0[0].bytes = per_cpu.iter().sum();
        volumes.insert(key, stripes, 0)?;
    }
    Ok(())
}

fn copy_jobs<C: Pod, G: Pod + Default>(old: &Pins, new: &Pins, convert: fn(C, G) -> (JobCounters, Gate)) -> Result<()> {
    let mut jobs: HashMap<_, u64, JobCounters> = open(new, "JOBS")?;
    let mut gates: HashMap<_, u64, Gate> = open(new, "GATES")?;
    let mut old_jobs: HashMap<_, u64, C> = open(old, "JOBS")?;
    let old_gates: HashMap<_, u64, G> = open(old, "GATES")?;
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

/// Up to version 3, a job's counters ended with its samples by node.
type ShortCounters = [u8; std::mem::offset_of!(JobCounters, memory)];

fn extended(counters: ShortCounters) -> JobCounters {
    plain_data(&[&counters[..], &[0; size_of::<JobCounters>()]].concat()).expect("there are enough bytes")
}

fn from_version_2(counters: ShortCounters, [task_limit, swarm_limit, armed, serial]: [i32; 4]) -> (JobCounters, Gate) {
    (
        extended(counters),
        Gate { task_limit, swarm_limit, armed: armed as u32, serial: serial as u32, ..Gate::default() },
    )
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
    (counters, Gate { task_limit: i32::MAX, armed: armed as u32, ..Gate::default() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layout_changes_only_with_its_version() {
        let sizes = [
            size_of::<JobCounters>(),
            size_of::<Gate>(),
            size_of::<Process>(),
            size_of::<PayloadCounters>(),
            size_of::<Stripes>(),
            size_of::<slotguard_common::CpuTotals>(),
        ];
        assert_eq!((MAPS_VERSION, sizes), (5, [496, 20, 72, 24, 1024, 24]));
        assert_eq!((size_of::<CountersOfVersion1>(), size_of::<ShortCounters>()), (352, 368));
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
