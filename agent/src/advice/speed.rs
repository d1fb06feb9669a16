//! What slowed a job down, other than the size of its slot.

use super::{
    needs::{SHORTEST_SECONDS, peak_memory},
    recommendation::{Finding, Recommendation},
    time::{share_of, sole_peer, while_runnable},
};
use crate::model::{Change, JobView, TimeSpent, TimeUse, VolumeIo};

/// A wait is long from this share of one CPU's time on.
const LONG_WAIT: f64 = 0.2;
const LEAST_WAIT_SECONDS: f64 = 5.0;
/// This many operations, at this rate, weigh on a server even if the job hardly waits.
const MANY_OPERATIONS: u64 = 100_000;
const HIGH_RATE: f64 = 500.0;
const POOR_LOCALITY: f64 = 0.5;
/// Less fits into the CPUs' caches, or is mostly libraries that other jobs have placed.
const LEAST_REMOTE_BYTES: u64 = 256 << 20;

/// Advice about the mount that cost the job most.
pub fn mounts(job: &JobView) -> Option<Recommendation> {
    let (seconds, cpus) = (job.runnable_seconds()?, f64::from(job.request.cpus.unwrap_or(1)));
    let spent = while_runnable(job);
    let suggest = |volume: &VolumeIo| {
        let (operations, wait) = (volume.operations?, volume.wait_seconds?);
        let is_storm = operations >= MANY_OPERATIONS && operations as f64 >= HIGH_RATE * seconds;
        let share = share_of(&spent, |time| matches!(time, TimeUse::MountWait { mount } if *mount == volume.mount));
        if !is_storm && (wait < LEAST_WAIT_SECONDS || (share * cpus).min(wait / seconds) < LONG_WAIT) {
            return None;
        }
        let (mount, worth) = (volume.mount.clone(), (share * cpus).max(LONG_WAIT));
        if !is_storm && job.slow_mounts.contains(&mount) {
            return Some(Recommendation {
                finding: Finding::WaitedForASlowMount { mount, seconds: wait },
                change: None,
                worth,
            });
        }
        let bytes = volume.read_bytes.saturating_add(volume.write_bytes);
        Some(
            Finding::WorkedOnAMount { mount, wait_seconds: wait, operations, bytes }
                .calls_for(Change::WorkInScratch, worth),
        )
    };
    job.sample.io.volumes.iter().flatten().filter_map(suggest).max_by(|a, b| a.worth.total_cmp(&b.worth))
}

/// The part of the job's time in which such waits held it up, and its seconds, if that is long.
fn long_wait(job: &JobView, is_such_a_wait: fn(&TimeUse) -> bool) -> Option<(TimeSpent, f64)> {
    let time = job.idle.as_ref().map(|_| while_runnable(job))?.into_iter().find(|time| is_such_a_wait(&time.on))?;
    let seconds = time.share * job.runnable_seconds()?;
    (time.share >= LONG_WAIT && seconds >= LEAST_WAIT_SECONDS).then_some((time, seconds))
}

fn without_a_change(job: &JobView, finding: Finding, share: f64) -> Recommendation {
    Recommendation { finding, change: None, worth: share * f64::from(job.request.cpus.unwrap_or(1)) }
}

pub fn network(job: &JobView) -> Option<Recommendation> {
    let (time, seconds) = long_wait(job, |on| matches!(on, TimeUse::Network { .. }))?;
    Some(without_a_change(job, Finding::WaitedForTheNetwork { peer: sole_peer(job), seconds }, time.share))
}

pub fn locks(job: &JobView) -> Option<Recommendation> {
    let (TimeSpent { on: TimeUse::Lock { file }, share }, seconds) =
        long_wait(job, |on| matches!(on, TimeUse::Lock { .. }))?
    else {
        return None;
    };
    Some(without_a_change(job, Finding::WaitedForALock { file: file?, seconds }, share))
}

pub fn locality(job: &JobView) -> Option<Recommendation> {
    let locality = job.sample.numa.locality.filter(|&locality| locality < POOR_LOCALITY)?;
    let busy = job.average_cpus()?;
    // The job's wish counts only where jobs get CPUs of their own.
    let would_gain = job.placed && peak_memory(job) >= Some(LEAST_REMOTE_BYTES) && busy >= 0.5;
    // Remote memory costs a program a tenth or so.
    (would_gain && job.runnable_seconds() >= Some(SHORTEST_SECONDS))
        .then(|| Finding::RemoteMemory { locality }.calls_for(Change::OneNumaNode, busy / 10.0))
}
