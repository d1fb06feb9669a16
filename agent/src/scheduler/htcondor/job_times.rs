//! The times in a job's ad, which mean something else in each of the job's states.
//!
//! `RemoteWallClockTime` is the life of every shadow that has ended, with transfers, suspension and a lost lease. The dates
//! are those of the last run that got so far, and `RemoteUserCpu` is the last run's, as of the starter's last update.

use super::ad::Ad;
use crate::model::QueueStatus;

/// A running job's CPU time is up to twenty minutes old, which matters little after this long.
const STALENESS_NEGLIGIBLE_AFTER: f64 = 6.0 * 3600.0;
/// The starter's first update says next to nothing of a job.
const SHORTEST_UPDATED: f64 = 20.0;

/// All but `earlier_seconds` are of the last run.
#[derive(Debug, Default, PartialEq)]
pub struct Times {
    /// From the start of the job's program to its end.
    pub run_seconds: Option<f64>,
    pub suspended_seconds: Option<f64>,
    /// Of all hosts together.
    pub cpu_seconds: Option<f64>,
    /// The runnable time that the CPU time is of, where that is not all of it.
    pub cpu_measured_seconds: Option<f64>,
    pub earlier_seconds: f64,
}

/// The shadow writes this ad as its run ends, before the schedd has changed the job's status or added the run's time.
pub fn is_of_one_run(ad: &Ad) -> bool {
    ad.get("EpochWriteDate").is_some()
}

pub fn runs(ad: &Ad) -> u64 {
    ad.number("NumShadowStarts").max(ad.number("NumJobStarts")).unwrap_or(0)
}

pub fn of(ad: &Ad, status: QueueStatus) -> Times {
    let is_running = matches!(status, QueueStatus::Running | QueueStatus::Suspended);
    let ended_by_itself = matches!(status, QueueStatus::Completed | QueueStatus::Failed);
    let (start, of_ended_runs) = (ad.real("JobCurrentStartDate"), ad.real("RemoteWallClockTime"));
    let since_start = |end| Some((ad.real(end)? - start?).max(0.0));
    let (last_run, earlier) = if is_of_one_run(ad) {
        (since_start("EpochWriteDate"), of_ended_runs.unwrap_or(0.0))
    } else if is_running {
        (since_start("ServerTime"), of_ended_runs.unwrap_or(0.0))
    } else {
        let last_run = ad.real("LastRemoteWallClockTime").or(of_ended_runs);
        (last_run, (of_ended_runs.unwrap_or(0.0) - last_run.unwrap_or(0.0)).max(0.0))
    };
    let Some(last_run) = last_run else { return Times { earlier_seconds: earlier, ..Times::default() } };

    // An ad that has been cut down to a few attributes may not tell its runs apart.
    let is_all_one = earlier == 0.0;
    let sum = |names: [&str; 2]| names.into_iter().filter_map(|name| ad.real(name)).reduce(|a, b| a + b);
    let of_all_runs = sum(["CumulativeRemoteUserCpu", "CumulativeRemoteSysCpu"]).filter(|_| is_all_one);
    let cpu_seconds = sum(["RemoteUserCpu", "RemoteSysCpu"]).into_iter().chain(of_all_runs).reduce(f64::max);

    let run_seconds = without_transfers(ad, last_run, ended_by_itself);
    let all_suspended = ad.real("CumulativeSuspensionTime").unwrap_or(0.0);
    let in_last_run = match (ended_by_itself, is_of_one_run(ad)) {
        _ if is_all_one => None,
        (_, true) => Some(ad.real("UncommittedSuspensionTime").unwrap_or(0.0)),
        (true, _) => ad.real("CommittedSuspensionTime"),
        _ => None,
    };
    let in_last_run = in_last_run.unwrap_or(all_suspended).min(run_seconds);
    let ongoing = ad.real("ServerTime").zip(ad.real("LastSuspensionTime").filter(|&since| since > 0.0));
    let ongoing =
        ongoing.filter(|_| status == QueueStatus::Suspended).map_or(0.0, |(now, since)| (now - since).max(0.0));
    let suspended = (in_last_run + ongoing).min(run_seconds);

    // The starter's age at its last update stays in the ad until the next run's starter has sent one.
    let updated_at = ad.real("StatsLifetimeStarter").map(|age| (age.min(run_seconds) - suspended).max(0.0));
    let (cpu_seconds, cpu_measured_seconds) = match updated_at {
        _ if ended_by_itself => (cpu_seconds, None),
        Some(seconds) if !is_running => (cpu_seconds, Some(seconds)),
        None if !is_running => (cpu_seconds, None),
        Some(seconds) if runs(ad) <= 1 && seconds >= SHORTEST_UPDATED => (cpu_seconds, Some(seconds)),
        _ if run_seconds - suspended >= STALENESS_NEGLIGIBLE_AFTER => (cpu_seconds, None),
        _ => (None, None),
    };
    Times {
        run_seconds: Some(run_seconds),
        suspended_seconds: Some(suspended),
        cpu_seconds,
        cpu_measured_seconds,
        earlier_seconds: (earlier - (all_suspended - in_last_run).max(0.0)).max(0.0),
    }
}

/// The part of the last run's time in which the job's program ran.
fn without_transfers(ad: &Ad, seconds: f64, ended_by_itself: bool) -> f64 {
    let (start, executing) = (ad.real("JobCurrentStartDate"), ad.real("JobCurrentStartExecutingDate"));
    let before = match start.zip(executing) {
        Some((start, executing)) if executing >= start => executing - start,
        // The run never got so far.
        Some(_) if !ended_by_itself => seconds,
        None if !ended_by_itself && ad.number("NumJobStarts") == Some(0) => seconds,
        _ => 0.0,
    };
    // A checkpoint's transfer sets the same date, so it is the end only of a run that has finished.
    let output = ad
        .real("JobCurrentStartTransferOutputDate")
        .filter(|&date| ended_by_itself && Some(date) >= executing.or(start));
    let end = ad.real("EpochWriteDate").or(ad.real("CompletionDate"));
    let after = end.zip(output).map_or(0.0, |(end, output)| (end - output).max(0.0));
    (seconds - before - after).max(0.0)
}
