//! Carries running jobs' counts over from the maps of another build of the probes.

use anyhow::{Context, Result, ensure};
use aya::{
    Pod,
    maps::{HashMap, Map, MapData, MapError},
};
use slotguard_common::{
    Gate, JobCounters, MAPS_VERSION, PayloadCounters, Process, ProgramTable, Stripes, ThreadCharge, VolumeKey,
};

use super::{cpu_totals::Slots, maps::plain_data, pins::Pins, traffic};
use crate::{model::CgroupId, sensors::clock};

/// The version of the last release.
const RELEASED_VERSION: u32 = 5;

/// Fields have since been added at the ends of these two.
type CountersOfVersion5 = [u8; std::mem::offset_of!(JobCounters, largest_before_exit)];
type GateOfVersion5 = [u8; std::mem::offset_of!(Gate, spared_share)];

pub fn carry_over(old: &Pins, new: &Pins) -> Result<()> {
    let version = old.version();
    ensure!(
        [RELEASED_VERSION, MAPS_VERSION].contains(&version),
        "their maps are of version {version}, and this agent reads versions {RELEASED_VERSION} and {MAPS_VERSION}"
    );
    copy_map::<u64, Process>(old, new, "PROCESSES")?;
    copy_volumes(old, new)?;
    copy_map::<u64, PayloadCounters>(old, new, "PAYLOADS")?;
    if version == MAPS_VERSION {
        copy_map::<u64, ProgramTable>(old, new, "PROGRAMS")?;
        copy_map::<u64, ThreadCharge>(old, new, "THREAD_CHARGES")?;
    }
    // The new probes count for a job from the moment that it has counters, so those go last.
    match version {
        RELEASED_VERSION => copy_jobs(old, new, |counters: CountersOfVersion5, gate: GateOfVersion5| {
            (extended(&counters), extended(&gate))
        }),
        _ => copy_jobs(old, new, |counters, gate| (counters, gate)),
    }
}

/// The network counts of the old probes, which the new ones start from once they are attached.
pub fn traffic_of(old: &Pins) -> Vec<(CgroupId, traffic::Counts)> {
    let Some(storage) = open(old, "TRAFFIC").ok().filter(|_| old.version() == MAPS_VERSION) else { return Vec::new() };
    traffic::pinned(old).filter_map(|(id, is_late)| Some((id, traffic::counts_in(&storage, id, is_late)?))).collect()
}

/// Reads a value with zeros in the fields that the bytes do not reach.
fn extended<T: Pod>(bytes: &[u8]) -> T {
    plain_data(&[bytes, &vec![0; size_of::<T>()]].concat()).expect("there are enough bytes")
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
    let slots = Slots { totals: open(old, "CPU_TOTALS")?, owners: open(old, "SLOT_OWNERS")? };
    for (key, stripes) in open::<HashMap<_, VolumeKey, Stripes>>(old, "VOLUMES")?.iter().flatten() {
        let mut stripes = slots.gathered(stripes)?;
        let now = clock::monotonic_nanoseconds();
        stripes.0.iter_mut().for_each(|stripe| stripe.calls.waits = stripe.calls.waits.as_if_ended_at(now));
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
        let (mut counters, gate) = convert(counters, old_gates.get(&job, 0).unwrap_or_default());
        // The new probes sample each process afresh.
        counters.memory.sum = 0;
        counters.peaks.mapped_now = 0;
        gates.insert(job, gate, 0)?;
        jobs.insert(job, counters, 0)?;
        // The kernel detaches the old probes a while after they are unpinned, and their gate must stop nobody meanwhile.
        old_jobs.remove(&job)?;
    }
    Ok(())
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
            size_of::<ProgramTable>(),
            size_of::<ThreadCharge>(),
            size_of::<slotguard_common::Traffic>(),
        ];
        assert_eq!((MAPS_VERSION, sizes), (9, [568, 32, 72, 24, 1024, 24, 3120, 40, 648]));
        assert_eq!((size_of::<CountersOfVersion5>(), size_of::<GateOfVersion5>()), (496, 20));
    }
}
