//! A job as its ad tells of it, from the queue, the history or the list of epochs.

use std::sync::LazyLock;

use foldhash::HashSet;

use super::{ad::Ad, holds, job_times};
use crate::model::{AdFacts, Failed, GpuUse, Identity, JobState, JobView, QueueStatus, Request};
use crate::scheduler::figures;

const ATTRIBUTES: &str = "AccountingGroup AcctGroup ClusterId Cmd CommittedSuspensionTime CompletionDate CondorVersion \
    CpusProvisioned CumulativeRemoteSysCpu CumulativeRemoteUserCpu CumulativeSuspensionTime \
    DiskProvisioned DiskUsage DiskUsage_RAW EnteredCurrentStatus EpochAdType EpochWriteDate ExitBySignal \
    ExitCode ExitSignal GlobalJobId GPUsAverageUsage GPUsProvisioned GPUsUsage HoldReason HoldReasonCode \
    HoldReasonSubCode JobCurrentStartDate JobCurrentStartExecutingDate JobCurrentStartTransferOutputDate \
    JobStatus JobUniverse LastHoldReason LastHoldReasonCode LastHoldReasonSubCode LastJobStatus \
    LastRemoteHost LastRemoteWallClockTime LastSuspensionTime LastVacateTime MaxHosts MemoryProvisioned \
    MemoryUsage MyType NumJobStarts NumShadowStarts Owner ProcId RemoteHost RemoteSysCpu RemoteUserCpu \
    RemoteWallClockTime RequestCpus RequestDisk RequestGPUs RequestMemory ResidentSetSize \
    ResidentSetSize_RAW ServerTime SlotguardFinalUsage SlotguardJobUsage SlotguardScratchUsage \
    StatsLifetimeStarter SubmitVersion TransferInputSizeMB UncommittedSuspensionTime VacateReason \
    VacateReasonCode VacateReasonSubCode";

/// The job's figures. The starter copies only attributes that are named after a metric of some cron job.
pub const FIGURES: &str = "SlotguardJobUsage";
/// The same at the end of a run. No slot has it, so a slot's older figures can never replace it.
pub const FINAL_FIGURES: &str = "SlotguardFinalUsage";

const IDLE: u64 = 1;
const RUNNING: u64 = 2;
const REMOVED: u64 = 3;
const HELD: u64 = 5;
const TRANSFERRING_OUTPUT: u64 = 6;
const SUSPENDED: u64 = 7;
/// The jobs of these universes run on the access point, and hold no slot.
const SCHEDULER_UNIVERSE: u64 = 7;
const LOCAL_UNIVERSE: u64 = 12;
const PARALLEL_UNIVERSE: u64 = 11;

/// Whether [`view`] needs the attribute.
pub fn is_read(name: &str) -> bool {
    static NAMES: LazyLock<HashSet<Vec<u8>>> =
        LazyLock::new(|| ATTRIBUTES.split(' ').map(|name| name.to_ascii_lowercase().into()).collect());
    let mut buffer = [0; 40];
    let Some(lower_case) = buffer.get_mut(..name.len()) else { return false };
    lower_case.copy_from_slice(name.as_bytes());
    lower_case.make_ascii_lowercase();
    NAMES.contains(lower_case)
}

/// An earlier run's exit stays in the ad, so this counts only for a run that has ended by itself.
fn failure(ad: &Ad) -> Option<Failed> {
    match ad.is("ExitBySignal") {
        true => Some(Failed::Signal(ad.number("ExitSignal"))),
        false => ad.number("ExitCode").filter(|&code| code > 0).map(Failed::Code),
    }
}

fn status(ad: &Ad) -> QueueStatus {
    let by_itself = || if failure(ad).is_some() { QueueStatus::Failed } else { QueueStatus::Completed };
    if job_times::is_of_one_run(ad) {
        // An earlier run can have been vacated in the second in which this one began.
        let began = ad.number("JobCurrentStartDate").max(ad.number("JobCurrentStartExecutingDate"));
        let was_vacated = ad.text("VacateReason").is_some() || ad.number("LastVacateTime") > began;
        let has_exited = ad.is("ExitBySignal") || ad.number("ExitCode").is_some();
        return if was_vacated || !has_exited { QueueStatus::Evicted } else { by_itself() };
    }
    match ad.number("JobStatus") {
        Some(IDLE) => QueueStatus::Idle,
        Some(RUNNING | TRANSFERRING_OUTPUT) => QueueStatus::Running,
        Some(SUSPENDED) => QueueStatus::Suspended,
        Some(HELD) => QueueStatus::Held,
        Some(REMOVED) => QueueStatus::Removed,
        _ => by_itself(),
    }
}

pub fn request(ad: &Ad) -> Request {
    let given = |request, provision, unit| ad.bytes(request, unit).or(ad.bytes(provision, unit));
    // The queue keeps a request that the submitter left to HTCondor as an expression, and a shadow has its value.
    let disk_stated = match job_times::is_of_one_run(ad) {
        true => ad.has_stated_its_disk() == Some(true),
        false => ad.number("RequestDisk").is_some(),
    };
    Request {
        cpus: given("RequestCpus", "CpusProvisioned", 1).and_then(|cpus| cpus.max(1).try_into().ok()),
        memory_bytes: given("RequestMemory", "MemoryProvisioned", 1 << 20),
        disk_bytes: given("RequestDisk", "DiskProvisioned", 1024),
        disk_stated,
        ..Request::default()
    }
}

/// The schedd rounds a size up, and keeps the exact one apart. In the ad of a run, that one is still an earlier run's.
fn unrounded(ad: &Ad, name: &str) -> Option<u64> {
    let [exact, rounded] = [&format!("{name}_RAW"), name].map(|name| ad.bytes(name, 1024));
    if job_times::is_of_one_run(ad) { exact.max(rounded) } else { exact.or(rounded) }
}

/// What the ad tells that needs neither its status nor its times.
pub fn facts(ad: &Ad) -> AdFacts {
    let (version, hosts) = (ad.version().unwrap_or_default(), ad.number("MaxHosts").unwrap_or(1).clamp(1, 1 << 20));
    let peak = unrounded(ad, "ResidentSetSize").or(ad.bytes("MemoryUsage", 1 << 20));
    AdFacts {
        peak_memory_bytes: peak.filter(|&bytes| bytes > 0),
        // The access point's version stands in for the node's, which no job ad has.
        peak_memory_lacks_cache: version >= vec![24, 0, 3] || (vec![23, 0, 19]..vec![23, 1]).contains(&version),
        runs: job_times::runs(ad),
        hosts: (ad.number("JobUniverse") == Some(PARALLEL_UNIVERSE) || hosts > 1).then_some(hosts as u32),
        is_of_one_run: job_times::is_of_one_run(ad),
        can_retry: version >= vec![25, 2, 1],
        ..AdFacts::default()
    }
}

pub fn view(ad: &Ad) -> JobView {
    let (status, facts) = (status(ad), facts(ad));
    let holds_no_slot = matches!(ad.number("JobUniverse"), Some(SCHEDULER_UNIVERSE | LOCAL_UNIVERSE));
    let times = if holds_no_slot { job_times::Times::default() } else { job_times::of(ad, status) };
    let mut job = JobView {
        identity: Identity {
            id: ad.job_id(),
            global_id: ad.text("GlobalJobId"),
            slot: ad.text("RemoteHost").or(ad.text("LastRemoteHost")),
            owner: ad.name("Owner"),
            group: ad.name("AccountingGroup").or(ad.name("AcctGroup")),
            started_at: ad.number("JobCurrentStartDate"),
            ..Identity::default()
        },
        state: match status {
            QueueStatus::Running | QueueStatus::Suspended => JobState::Running,
            QueueStatus::Idle => JobState::Starting,
            _ => JobState::Ended,
        },
        program: ad.program(),
        run_seconds: times.run_seconds,
        suspended_seconds: times.suspended_seconds,
        failed: failure(ad).filter(|_| status == QueueStatus::Failed),
        interrupted: matches!(status, QueueStatus::Held | QueueStatus::Removed | QueueStatus::Evicted),
        request: request(ad),
        ..JobView::default()
    };
    let coverage = [FINAL_FIGURES, FIGURES].iter().find_map(|name| figures::decode(&ad.text(name)?, &mut job));
    let sample = &mut job.sample;
    sample.cpu_seconds = times.cpu_seconds.map(|seconds| seconds / f64::from(facts.hosts.unwrap_or(1)));
    let listed = ad.gpu_use(ad.number("RequestGPUs").or(ad.number("GPUsProvisioned")));
    sample.gpu = match sample.gpu {
        Some(own) => Some(GpuUse { utilization: own.utilization.or(listed.and_then(|gpu| gpu.utilization)), ..own }),
        None => listed,
    };
    sample.memory.limit_bytes = ad.bytes("MemoryProvisioned", 1 << 20);
    let (final_peak, of_scheduler) = (sample.disk.peak_bytes, unrounded(ad, "DiskUsage"));
    sample.disk.peak_bytes = final_peak.or(ad.bytes("SlotguardScratchUsage", 1024)).or(of_scheduler);
    // An earlier run can have stored more.
    sample.disk.lower_bound =
        final_peak.is_none() || (facts.runs > 1 && of_scheduler > final_peak.map(|bytes| bytes.saturating_mul(5) / 4));
    let hold = holds::read(ad, status, &mut job);
    holds::note_as_given(ad, &mut job);
    let ended_at = ["EpochWriteDate", "CompletionDate", "EnteredCurrentStatus"]
        .iter()
        .filter_map(|name| ad.number(name))
        .find(|&date| date > 0);
    job.from_ad = Some(Box::new(AdFacts {
        status,
        is_final: coverage.is_some_and(|coverage| coverage.is_final) && facts.hosts.is_none(),
        measured_seconds: coverage.map(|coverage| coverage.seconds),
        cpu_measured_seconds: times.cpu_measured_seconds,
        cut_short: job.interrupted || job.failed.is_some(),
        hold,
        earlier_seconds: times.earlier_seconds,
        ended_at: ended_at.filter(|_| job.state == JobState::Ended),
        ..facts
    }));
    job
}

#[cfg(test)]
mod tests;
