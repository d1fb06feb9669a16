//! How much of each resource a job needs, and how far its figures can be trusted to say so.
//!
//! A request that is too small costs a whole run, so each need has headroom.

use super::{
    balance,
    recommendation::{CORES_PER_GPU, GIBIBYTE, GIBIBYTES_OF_DISK_PER_CORE, GIBIBYTES_OF_MEMORY_PER_CORE},
    time::{share_of, while_runnable},
};
use crate::model::{Change, Hold, JobState, JobView, NodeUse, Rule, TimeUse, Topic};

/// The averages of a shorter job are mostly those of its start.
pub const SHORTEST_SECONDS: f64 = 20.0;
/// A shorter job is a trial, or has found nothing to do.
const SHORTEST_SECONDS_FOR_A_PEAK: f64 = 5.0;
const HEADROOM: f64 = 1.25;
const LEAST_HEADROOM_BYTES: u64 = 64 << 20;
/// A job that has run out is advised four times as much, but no more than this on top, unless that is less than twice.
const LARGEST_STEP_BYTES: u64 = 4 << 30;
/// A request is worth changing if this share of it would do.
const WORTH_LOWERING: f64 = 0.55;
const LEAST_MEMORY_SAVED: u64 = 256 << 20;
const LEAST_DISK_SAVED: u64 = 1 << 30;
/// A job that has waited for others for this share of its time has not shown how many CPUs it can use.
const MOSTLY_HELD_UP: f64 = 0.3;
const IDLE_GPU: f64 = 0.05;
/// The share by which fewer CPUs may lengthen a job that uses many in bursts.
const MOST_SLOWDOWN: f64 = 0.31;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Resource {
    Cpus,
    Memory,
    Disk,
    Gpus,
}

/// Amounts are counts or bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Need {
    pub asked: u64,
    /// More than `asked` only if the job lacked the resource.
    pub enough: u64,
    pub basis: Basis,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Basis {
    /// The job had too little.
    Lack,
    /// The job ran to its end, and all of that was measured.
    WholeRun,
    /// The job may need more than has been seen.
    PartOfARun,
}

/// Whether a job's run says what a whole run of it takes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sizing {
    Possible,
    TooShort,
    CutShort,
    Unfinished,
    Unknown,
}

impl Resource {
    pub const ALL: [Self; 4] = [Self::Cpus, Self::Memory, Self::Disk, Self::Gpus];

    /// `None` if the job's request is unknown.
    pub fn need(self, job: &JobView) -> Option<Need> {
        match self {
            Self::Cpus => cpus(job),
            Self::Memory => memory(job),
            Self::Disk => disk(job),
            Self::Gpus => gpus(job),
        }
    }

    pub fn request(self, amount: u64) -> Change {
        let count = amount.try_into().unwrap_or(u32::MAX);
        match self {
            Self::Cpus => Change::Cpus(count),
            Self::Memory => Change::Memory(amount),
            Self::Disk => Change::Disk(amount),
            Self::Gpus => Change::Gpus(count),
        }
    }

    pub fn is_worth_lowering(self, asked: u64, enough: u64) -> bool {
        let least_saved = match self {
            Self::Cpus | Self::Gpus => 1,
            Self::Memory => LEAST_MEMORY_SAVED,
            Self::Disk => LEAST_DISK_SAVED,
        };
        enough as f64 <= WORTH_LOWERING * asked as f64 && asked - enough >= least_saved
    }

    /// No smaller request is advised for a shorter job.
    pub fn shortest_seconds(self) -> f64 {
        match self {
            Self::Cpus | Self::Gpus => SHORTEST_SECONDS,
            Self::Memory | Self::Disk => SHORTEST_SECONDS_FOR_A_PEAK,
        }
    }

    pub fn in_cores(self, amount: u64) -> f64 {
        let amount = amount as f64;
        match self {
            Self::Cpus => amount,
            Self::Memory => amount / GIBIBYTE / GIBIBYTES_OF_MEMORY_PER_CORE,
            Self::Disk => amount / GIBIBYTE / GIBIBYTES_OF_DISK_PER_CORE,
            Self::Gpus => amount * CORES_PER_GPU,
        }
    }
}

impl Need {
    fn for_lack(asked: u64, enough: u64) -> Self {
        // The owner may have raised the request since the run.
        let basis = if enough > asked { Basis::Lack } else { Basis::PartOfARun };
        Self { asked, enough: enough.max(asked), basis }
    }

    /// For a job that did with what it asked for.
    fn within(asked: u64, enough: u64, is_of_a_whole_run: bool) -> Self {
        let basis = if is_of_a_whole_run { Basis::WholeRun } else { Basis::PartOfARun };
        Self { asked, enough: enough.min(asked), basis }
    }
}

pub fn sizing(job: &JobView) -> Sizing {
    let was_stopped = job.interrupted || job.eviction.is_some() || job.sample.memory.oom_kills > Some(0);
    let has_failed = job.failed.is_some() || job.from_ad.as_ref().is_some_and(|ad| ad.cut_short);
    match job.runnable_seconds() {
        _ if was_stopped || has_failed => Sizing::CutShort,
        _ if job.state != JobState::Ended => Sizing::Unfinished,
        None => Sizing::Unknown,
        Some(..SHORTEST_SECONDS) => Sizing::TooShort,
        Some(_) => Sizing::Possible,
    }
}

fn ran_to_its_end(job: &JobView) -> bool {
    matches!(sizing(job), Sizing::Possible | Sizing::TooShort)
}

/// The scheduler's own averages are final once a job has ended, and a peak is only if slotguard's figures are.
fn has_final_averages(job: &JobView) -> bool {
    ran_to_its_end(job) && (job.from_ad.is_some() || job.is_final)
}

fn with_headroom(bytes: u64) -> u64 {
    round_up(((bytes as f64 * HEADROOM) as u64).max(bytes.saturating_add(LEAST_HEADROOM_BYTES)))
}

/// For a job that was stopped at that size. A run with too much is told what would do, and one with too little is lost.
fn after_running_out(bytes: u64) -> u64 {
    round_up(bytes.saturating_add(bytes.saturating_mul(3).min(LARGEST_STEP_BYTES).max(bytes)))
}

/// Rounds up to a figure that a person would write: hundreds of mebibytes, or past 4 GiB whole gibibytes.
fn round_up(bytes: u64) -> u64 {
    let mebibytes = bytes.div_ceil(1 << 20);
    mebibytes.next_multiple_of(if mebibytes > 4096 { 1024 } else { 100 }).saturating_mul(1 << 20)
}

fn hold(job: &JobView) -> Option<&Hold> {
    job.from_ad.as_ref()?.hold.as_ref()
}

fn nodes(job: &JobView) -> &[NodeUse] {
    job.from_ad.as_ref().map_or(&[], |ad| &ad.nodes)
}

/// What a job that breaks the rule has too little of.
pub fn lacked_under(rule: &Rule) -> Option<Topic> {
    match rule.name() {
        "disk_limit" => Some(Topic::Disk),
        "memory_limit" | "thrashing" => Some(Topic::Memory),
        _ => None,
    }
}

/// What the job was stopped for having too little of.
pub fn ran_out_of(job: &JobView) -> Option<Topic> {
    let by_a_rule =
        job.verdict.as_ref().filter(|_| job.eviction.is_some()).and_then(|verdict| lacked_under(&verdict.rule));
    let by_the_kernel = (job.sample.memory.oom_kills > Some(0)).then_some(Topic::Memory);
    hold(job).and_then(|hold| hold.lacked).or(by_a_rule).or(by_the_kernel)
}

/// The most memory that the job is known to have used. The scheduler's figure stands in for what slotguard's lack.
pub fn peak_memory(job: &JobView) -> Option<u64> {
    let own = job.sample.memory.peak_used_bytes;
    let of_scheduler = job.from_ad.as_ref().and_then(|ad| ad.peak_memory_bytes);
    if job.has_final_figures() { own } else { own.max(of_scheduler) }
}

/// The most that the job may have used, as far as anyone has seen.
pub fn possible_memory(job: &JobView) -> Option<u64> {
    // An earlier run can have needed more, and have left a checkpoint.
    let of_scheduler = job.from_ad.as_ref().filter(|ad| ad.peak_memory_lacks_cache || ad.runs > 1);
    peak_memory(job).max(job.sample.memory.peak_possible_bytes).max(of_scheduler.and_then(|ad| ad.peak_memory_bytes))
}

/// The peak as far as it surely has no cache in it.
pub fn proven_memory(job: &JobView) -> Option<u64> {
    let lacks_cache = job.from_ad.as_ref().is_some_and(|ad| ad.peak_memory_lacks_cache);
    if lacks_cache { peak_memory(job) } else { job.sample.memory.peak_used_bytes }
}

fn memory(job: &JobView) -> Option<Need> {
    let memory = &job.sample.memory;
    let asked = job.request.memory_bytes.or(memory.limit_bytes).or(memory.needed_bytes)?;
    if let Some(needed) = memory.needed_bytes {
        return Some(Need::for_lack(asked, with_headroom(needed)));
    }
    if ran_out_of(job) == Some(Topic::Memory) {
        let had = memory.limit_bytes.unwrap_or(asked).max(proven_memory(job).unwrap_or(0));
        return Some(Need::for_lack(
            asked,
            hold(job).and_then(|hold| hold.advised_bytes).unwrap_or(after_running_out(had)),
        ));
    }
    if let Some(peak) = proven_memory(job).filter(|&peak| peak > asked.max(LEAST_HEADROOM_BYTES)) {
        return Some(Need::for_lack(asked, with_headroom(peak)));
    }
    // Without room for the files that it goes back to, the job would thrash.
    let most = possible_memory(job).unwrap_or(0).saturating_add(memory.peak_reused_cache_bytes.unwrap_or(0));
    // Each node gets the same, which must do for the fullest.
    let fullest = nodes(job).iter().filter_map(|node| node.most_needed_bytes).max().map_or(0, with_headroom);
    let on_all_nodes = fullest.saturating_mul(job.request.layout.map_or(1, |layout| layout.nodes.into()));
    let is_whole = ran_to_its_end(job) && job.has_final_figures() && memory.peak_possible_bytes.is_some();
    Some(Need::within(asked, with_headroom(most).max(on_all_nodes), is_whole))
}

fn disk(job: &JobView) -> Option<Need> {
    let (asked, disk) = (job.request.disk_bytes?, &job.sample.disk);
    let peak = disk.peak_bytes.unwrap_or(0);
    if ran_out_of(job) == Some(Topic::Disk) {
        let advised = hold(job).and_then(|hold| hold.advised_bytes);
        return Some(Need::for_lack(asked, advised.unwrap_or(after_running_out(peak.max(asked)))));
    }
    if peak > asked.max(LEAST_HEADROOM_BYTES) {
        return Some(Need::for_lack(asked, with_headroom(peak)));
    }
    let is_whole = ran_to_its_end(job) && job.has_final_figures() && disk.peak_bytes.is_some() && !disk.lower_bound;
    // A request that the scheduler chose is not the owner's to lower.
    Some(Need::within(asked, if job.request.disk_stated { with_headroom(peak) } else { asked }, is_whole))
}

fn cpus(job: &JobView) -> Option<Need> {
    let asked = u64::from(job.request.cpus?);
    let Some(used) = job.average_cpus() else { return Some(Need::within(asked, 1, false)) };
    let (cpus, is_whole) = (asked as f64, has_final_averages(job));
    let in_its_units = used / f64::from(job.threads_per_cpu.unwrap_or(1).max(1));
    // Only final figures say whether the job's node counts a core of two threads as one CPU.
    let may_be_threads = job.from_ad.as_ref().is_some_and(|ad| !ad.is_final) && used <= cpus * 2.1;
    if used > cpus * HEADROOM && may_be_threads {
        return Some(Need::within(asked, asked, false));
    }
    // An ad has the CPU time of all hosts together, and that of an unfinished run is not up to date.
    let is_exact = job.from_ad.as_ref().is_none_or(|ad| is_whole && ad.hosts.is_none());
    if in_its_units > cpus * HEADROOM && is_exact && job.runnable_seconds() >= Some(SHORTEST_SECONDS) {
        return Some(Need::for_lack(asked, in_its_units.ceil() as u64));
    }
    // CPUs that the job was kept from, or that stood idle for want of memory, are not too many.
    let spent = while_runnable(job);
    let held_back = cpus * share_of(&spent, |time| matches!(time, TimeUse::CpuWait | TimeUse::MemoryWait));
    // Nor are those that waited for someone else, who may be quicker next time.
    let for_others = share_of(&spent, |time| matches!(time, TimeUse::Network { .. } | TimeUse::Lock { file: Some(_) }));
    // The average of a job whose nodes differ says nothing of what the busiest needs.
    if for_others >= MOSTLY_HELD_UP || balance::of_nodes(job).is_some() {
        return Some(Need::within(asked, asked, false));
    }
    let at_its_pace =
        |node: &NodeUse| Some(cpus * node.cpu_seconds? / f64::from(node.cpus) / job.cpu_measured_seconds()?);
    let used = nodes(job).iter().filter_map(at_its_pace).fold(used, f64::max);
    let wanted = (used + held_back) / (1.0 - for_others);
    // A serial program is at one whole CPU, and needs no second.
    let for_its_average = if wanted <= 1.1 { 1.0 } else { wanted * HEADROOM };
    // On k CPUs, a moment that used u takes u/k - 1 longer, which is at most u²/4k². The mean of u² is `used` × `busy_cpus`.
    let for_its_bursts = (used * job.busy_cpus.unwrap_or(0.0) / 4.0 / MOST_SLOWDOWN).sqrt();
    let enough = as_it_can_be_asked(job, for_its_average.max(for_its_bursts).ceil() as u64).unwrap_or(asked);
    Some(Need::within(asked, enough, is_whole && job.sample.memory.needed_bytes.is_none()))
}

/// The next number of CPUs that the job's ranks or nodes can share evenly. `None` if it has asked for no more than that,
/// and was given the rest with whole cores or nodes.
fn as_it_can_be_asked(job: &JobView, cpus: u64) -> Option<u64> {
    let Some(layout) = job.request.layout else { return Some(cpus) };
    // Only where each rank has one CPU does a job need fewer ranks in order to have fewer CPUs.
    let ranks = layout.ranks.filter(|&ranks| ranks < layout.asked_cpus);
    let even = cpus.next_multiple_of(ranks.unwrap_or(layout.nodes).max(1).into());
    (even < layout.asked_cpus.into()).then_some(even)
}

fn gpus(job: &JobView) -> Option<Need> {
    let gpu = job.sample.gpu?;
    let enough = match f64::from(gpu.count) * gpu.utilization.unwrap_or(0.0) {
        ..IDLE_GPU => 0,
        ..=1.0 => 1,
        busy => (busy * HEADROOM).ceil() as u64,
    };
    Some(Need::within(gpu.count.into(), enough, has_final_averages(job) && gpu.utilization.is_some()))
}
