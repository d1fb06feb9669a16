//! What a job should have asked for. A request that is too small costs a whole run, so each has headroom.

use super::{
    suggestion::{
        CORES_PER_GPU, GIBIBYTE, GIBIBYTES_OF_DISK_PER_CORE, GIBIBYTES_OF_MEMORY_PER_CORE, Suggestion, VITAL,
    },
    time::share_of,
};
use crate::{
    model::{JobView, TimeUse, Topic, printable},
    units::round_size,
};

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

/// Rounded up to a figure that a person would write, in bytes and as a submit file has it.
fn round_up(bytes: u64) -> (u64, String) {
    let mebibytes = bytes.div_ceil(1 << 20);
    let step = if mebibytes > 4096 { 1024 } else { 100 };
    let mebibytes = mebibytes.next_multiple_of(step);
    (
        mebibytes.saturating_mul(1 << 20),
        if step == 1024 { format!("{}G", mebibytes >> 10) } else { format!("{mebibytes}M") },
    )
}

/// Whether slotguard's figures are of most of the job's run. An ad can have the last ones from long before its end.
fn is_measured_to_its_end(job: &JobView) -> bool {
    job.from_ad.as_ref().is_none_or(|ad| ad.measured_seconds >= job.run_seconds.map(|seconds| seconds / 3.0))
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

pub fn memory(job: &JobView) -> Option<Suggestion> {
    let (memory, line) = (&job.sample.memory, |bytes| format!("request_memory = {}", round_up(bytes).1));
    let asked = job.request.memory_bytes.or(memory.limit_bytes);
    let more = |bytes, finding: String| {
        Some(Suggestion::submit(Topic::Memory, VITAL, line(bytes), |line| format!("{finding}: try {line}.")))
    };
    if let Some(needed) = memory.needed_bytes {
        let finding =
            format!("It kept reading back what did not fit in its memory, and needs about {}", round_size(needed));
        return more(with_headroom(needed), finding);
    }
    let (asked, peak) = (asked?, peak_memory(job));
    if memory.oom_kills > Some(0) {
        let victim =
            memory.oom_victim.as_ref().map(|victim| format!(", and the kernel killed {}", printable(&victim.name)));
        let finding = format!("It ran out of its {} of memory{}", round_size(asked), victim.unwrap_or_default());
        return more(asked.max(peak.unwrap_or(0)).saturating_mul(2), finding);
    }
    let peak = peak.filter(|_| if_sizable(job).is_some())?;
    let finding = || format!("It asked for {} and used {} at most", round_size(asked), round_size(peak));
    if peak > asked {
        return more(with_headroom(peak), finding());
    }
    // Without the files that it goes back to, it would thrash.
    let cache = memory.peak_reused_cache_bytes.unwrap_or(0);
    let enough = round_up(with_headroom(peak.saturating_add(cache))).0;
    is_worth_lowering(asked, enough, LEAST_MEMORY_SAVED).then(|| {
        let worth = (asked - enough) as f64 / GIBIBYTE / GIBIBYTES_OF_MEMORY_PER_CORE;
        let files = (cache > peak / 4).then(|| format!(", with {} of files that it read often", round_size(cache)));
        let sentence = |line: &str| format!("{}{}: {line} would do.", finding(), files.unwrap_or_default());
        Suggestion::submit(Topic::Memory, worth, line(enough), sentence)
    })
}

fn is_worth_lowering(asked: u64, enough: u64, least_saved: u64) -> bool {
    enough as f64 <= WORTH_LOWERING * asked as f64 && asked - enough >= least_saved
}

pub fn disk(job: &JobView) -> Option<Suggestion> {
    let (asked, peak) = (job.request.disk_bytes?, job.sample.disk.peak_bytes?);
    let stopped_by_it = job.eviction.is_some() && peak > asked;
    let (enough, figure) = round_up(if stopped_by_it { peak.saturating_mul(2) } else { with_headroom(peak) });
    let suggest = |worth, ending: fn(&str) -> String| {
        let finding = format!("It had {} of disk and used {} at most", round_size(asked), round_size(peak));
        Suggestion::submit(Topic::Disk, worth, format!("request_disk = {figure}"), |line| {
            format!("{finding}: {}.", ending(line))
        })
    };
    if (stopped_by_it || if_sizable(job).is_some()) && peak > asked && peak > LEAST_HEADROOM_BYTES {
        return Some(suggest(VITAL, |line| format!("try {line}")));
    }
    let may_lower = if_sizable(job).is_some() && is_measured_to_its_end(job) && job.request.disk_stated;
    (may_lower && is_worth_lowering(asked, enough, LEAST_DISK_SAVED)).then(|| {
        suggest((asked - enough) as f64 / GIBIBYTE / GIBIBYTES_OF_DISK_PER_CORE, |line| format!("{line} would do"))
    })
}

pub fn cpus(job: &JobView) -> Option<Suggestion> {
    let (asked, seconds) = (f64::from(job.request.cpus?), if_sizable(job)?);
    let used = job.sample.cpu_seconds? / seconds;
    let suggest = |worth, enough: f64, ending: &str| {
        let unit = if asked == 1.0 { "CPU" } else { "CPUs" };
        Suggestion::submit(Topic::Cpu, worth, format!("request_cpus = {enough}"), |line| {
            format!("It asked for {asked} {unit} and used {used:.1} on average: {line}{ending}.")
        })
    };
    if used > asked * HEADROOM {
        return Some(suggest(used - asked, used.ceil(), " is what it takes"));
    }
    if job.verdicts.iter().any(|verdict| verdict.rule.name() == "cpu_overuse") {
        let text = format!("Its threads queued for its CPUs: start {asked} of them, or request more CPUs.");
        return Some(Suggestion::in_words(Topic::Cpu, asked / 4.0, text));
    }
    // CPUs that it was kept from, or that stood idle for want of memory, are not too many.
    let held_back = asked * share_of(job, |time| matches!(time, TimeUse::CpuWait | TimeUse::MemoryWait));
    let wanted = used + held_back;
    // A serial program is at one whole CPU, and needs no second.
    let enough = if wanted <= 1.1 { 1.0 } else { (wanted * HEADROOM).ceil() };
    (enough <= WORTH_LOWERING * asked && job.sample.memory.needed_bytes.is_none())
        .then(|| suggest(asked - enough, enough, " would do"))
}

pub fn gpus(job: &JobView) -> Option<Suggestion> {
    let gpu = job.sample.gpu.filter(|_| if_sizable(job).is_some())?;
    let (count, utilization) = (f64::from(gpu.count), gpu.utilization?);
    let busy = count * utilization;
    let enough = if busy < IDLE_GPU {
        0.0
    } else if busy <= 1.0 {
        1.0
    } else {
        (busy * HEADROOM).ceil()
    };
    (enough <= WORTH_LOWERING * count).then(|| {
        let finding = match gpu.count {
            1 => format!("Its GPU was busy for {:.0}% of the time", 100.0 * utilization),
            _ => format!("Its {count} GPUs were busy for {:.0}% of the time", 100.0 * utilization),
        };
        let ending = if enough == 0.0 { ", unless the program failed to find one" } else { "" };
        let line = format!("request_gpus = {enough}");
        Suggestion::submit(Topic::Gpu, (count - enough) * CORES_PER_GPU, line, |line| {
            format!("{finding}: {line} would do{ending}.")
        })
    })
}
