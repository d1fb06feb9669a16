//! What a job should have asked for. A request that is too small costs a whole run, so each has headroom.

use super::{
    recommendation::{
        CORES_PER_GPU, Change, Finding, GIBIBYTE, GIBIBYTES_OF_DISK_PER_CORE, GIBIBYTES_OF_MEMORY_PER_CORE,
        Recommendation, VITAL,
    },
    time::{LEAST_MEASURED_SHARE, share_of, time_spent},
};
use crate::model::{JobView, TimeUse};

/// A shorter job is mostly its own start.
const SHORTEST_SECONDS: f64 = 20.0;
const HEADROOM: f64 = 1.25;
const LEAST_HEADROOM_BYTES: u64 = 64 << 20;
/// A request is worth changing if this share of it would do.
const WORTH_LOWERING: f64 = 0.55;
const LEAST_MEMORY_SAVED: u64 = 256 << 20;
const LEAST_DISK_SAVED: u64 = 1 << 30;
const IDLE_GPU: f64 = 0.05;

/// Whether a job's figures say what a whole run of it takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sizing {
    Possible,
    TooShort,
    CutShort,
    Unknown,
}

pub fn sizing(job: &JobView) -> Sizing {
    let has_failed = job.eviction.is_some() || job.sample.memory.oom_kills > Some(0);
    match job.run_seconds {
        _ if has_failed || job.from_ad.as_ref().is_some_and(|ad| ad.cut_short) => Sizing::CutShort,
        None => Sizing::Unknown,
        Some(..SHORTEST_SECONDS) => Sizing::TooShort,
        Some(_) => Sizing::Possible,
    }
}

fn if_sizable(job: &JobView) -> Option<f64> {
    job.run_seconds.filter(|_| sizing(job) == Sizing::Possible)
}

fn with_headroom(bytes: u64) -> u64 {
    ((bytes as f64 * HEADROOM) as u64).max(bytes.saturating_add(LEAST_HEADROOM_BYTES))
}

/// Rounds up to a figure that a person would write: hundreds of mebibytes, or past 4 GiB whole gibibytes.
fn round_up(bytes: u64) -> u64 {
    let mebibytes = bytes.div_ceil(1 << 20);
    mebibytes.next_multiple_of(if mebibytes > 4096 { 1024 } else { 100 }).saturating_mul(1 << 20)
}

/// Whether slotguard's figures are of most of the job's run. An ad can have the last ones from long before its end.
fn is_measured_to_its_end(job: &JobView) -> bool {
    job.from_ad
        .as_ref()
        .is_none_or(|ad| ad.measured_seconds >= job.run_seconds.map(|seconds| seconds * LEAST_MEASURED_SHARE))
}

/// The most memory that the job is known to have used.
pub fn peak_memory(job: &JobView) -> Option<u64> {
    let (own, of_scheduler) =
        (job.sample.memory.peak_used_bytes, job.from_ad.as_ref().and_then(|ad| ad.peak_memory_bytes));
    // What the scheduler saw beyond slotguard's own peak with cache came after the ad's figures, and may be no cache.
    let later = of_scheduler.zip(job.sample.memory.peak_bytes).map_or(0, |(last, known)| last.saturating_sub(known));
    let own = own.map(|own| own.saturating_add(later));
    if own.is_some() && is_measured_to_its_end(job) { own } else { own.max(of_scheduler) }
}

pub fn memory(job: &JobView) -> Option<Recommendation> {
    let memory = &job.sample.memory;
    let more = |finding: Finding, bytes| Some(finding.calls_for(Change::Memory(round_up(bytes)), VITAL));
    if let Some(needed) = memory.needed_bytes {
        return more(Finding::Thrashed { needed }, with_headroom(needed));
    }
    let (asked, peak) = (job.request.memory_bytes.or(memory.limit_bytes)?, peak_memory(job));
    if memory.oom_kills > Some(0) {
        let victim = memory.oom_victim.as_ref().map(|victim| victim.name.clone());
        return more(Finding::RanOutOfMemory { asked, victim }, asked.max(peak.unwrap_or(0)).saturating_mul(2));
    }
    let peak = peak.filter(|_| if_sizable(job).is_some())?;
    if peak > asked {
        return more(Finding::TooLittleMemory { asked, peak }, with_headroom(peak));
    }
    // Without room for the files that it goes back to, the job would thrash.
    let cache = memory.peak_reused_cache_bytes.unwrap_or(0);
    let enough = round_up(with_headroom(peak.saturating_add(cache)));
    is_worth_lowering(asked, enough, LEAST_MEMORY_SAVED).then(|| {
        let worth = (asked - enough) as f64 / GIBIBYTE / GIBIBYTES_OF_MEMORY_PER_CORE;
        let reused_files = (cache > peak / 4).then_some(cache);
        Finding::TooMuchMemory { asked, peak, reused_files }.calls_for(Change::Memory(enough), worth)
    })
}

fn is_worth_lowering(asked: u64, enough: u64, least_saved: u64) -> bool {
    enough as f64 <= WORTH_LOWERING * asked as f64 && asked - enough >= least_saved
}

pub fn disk(job: &JobView) -> Option<Recommendation> {
    let (asked, peak) = (job.request.disk_bytes?, job.sample.disk.peak_bytes?);
    // A job that was evicted over its request had not finished writing.
    let was_stopped = job.eviction.is_some() && peak > asked;
    let enough = round_up(if was_stopped { peak.saturating_mul(2) } else { with_headroom(peak) });
    if (was_stopped || if_sizable(job).is_some()) && peak > asked && peak > LEAST_HEADROOM_BYTES {
        return Some(Finding::TooLittleDisk { asked, peak }.calls_for(Change::Disk(enough), VITAL));
    }
    let may_lower = if_sizable(job).is_some() && is_measured_to_its_end(job) && job.request.disk_stated;
    (may_lower && is_worth_lowering(asked, enough, LEAST_DISK_SAVED)).then(|| {
        let worth = (asked - enough) as f64 / GIBIBYTE / GIBIBYTES_OF_DISK_PER_CORE;
        Finding::TooMuchDisk { asked, peak }.calls_for(Change::Disk(enough), worth)
    })
}

pub fn cpus(job: &JobView) -> Option<Recommendation> {
    let (asked, seconds) = (job.request.cpus?, if_sizable(job)?);
    let (cpus, used) = (f64::from(asked), job.sample.cpu_seconds? / seconds);
    if used > cpus * HEADROOM {
        return Some(Finding::TooFewCpus { asked, used }.calls_for(Change::Cpus(used.ceil() as u32), used - cpus));
    }
    if job.verdicts.iter().any(|verdict| verdict.rule.name() == "cpu_overuse") {
        return Some(Recommendation {
            finding: Finding::TooManyThreads { cpus: asked },
            change: None,
            worth: cpus / 4.0,
        });
    }
    // CPUs that the job was kept from, or that stood idle for want of memory, are not too many.
    let held_back = cpus * share_of(&time_spent(job), |time| matches!(time, TimeUse::CpuWait | TimeUse::MemoryWait));
    let wanted = used + held_back;
    // A serial program is at one whole CPU, and needs no second.
    let enough = if wanted <= 1.1 { 1.0 } else { (wanted * HEADROOM).ceil() };
    (enough <= WORTH_LOWERING * cpus && job.sample.memory.needed_bytes.is_none())
        .then(|| Finding::TooManyCpus { asked, used }.calls_for(Change::Cpus(enough as u32), cpus - enough))
}

pub fn gpus(job: &JobView) -> Option<Recommendation> {
    let gpu = job.sample.gpu.filter(|_| if_sizable(job).is_some())?;
    let (count, utilization) = (f64::from(gpu.count), gpu.utilization?);
    let enough = match count * utilization {
        ..IDLE_GPU => 0.0,
        ..=1.0 => 1.0,
        busy => (busy * HEADROOM).ceil(),
    };
    let finding = Finding::IdleGpus { count: gpu.count, utilization };
    (enough <= WORTH_LOWERING * count)
        .then(|| finding.calls_for(Change::Gpus(enough as u32), (count - enough) * CORES_PER_GPU))
}
