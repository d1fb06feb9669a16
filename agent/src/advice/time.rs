//! Where the time went for which a job had its CPUs and could run.

use crate::model::{JobView, TimeSpent, TimeUse};

/// An ad's figures stand for the whole run if they cover this share of it.
const LEAST_MEASURED_SHARE: f64 = 1.0 / 3.0;

/// The shares add up to one. Threads wait side by side, so waits that would overfill the time are scaled down together.
pub fn time_spent(job: &JobView) -> Vec<TimeSpent> {
    let (sample, seconds) = (&job.sample, job.runnable_seconds().filter(|&seconds| seconds > 0.0));
    let Some((seconds, used)) = seconds.zip(job.average_cpus()) else { return Vec::new() };
    let cpus = f64::from(job.request.cpus.unwrap_or(1).max(1));
    let computing = (used / cpus).min(1.0);

    let volumes = || sample.io.volumes.iter().flatten();
    let mounts = volumes().map(|volume| (TimeUse::MountWait { mount: volume.mount.clone() }, volume.wait_seconds));
    // The kernel counts some waits for memory and for a server as waits for I/O too.
    let elsewhere =
        volumes().filter_map(|volume| volume.wait_seconds).chain(sample.pressure.memory_seconds).sum::<f64>();
    let stalls = [
        (TimeUse::CpuWait, sample.pressure.cpu_seconds),
        (TimeUse::MemoryWait, sample.pressure.memory_seconds),
        (TimeUse::DiskWait, sample.pressure.io_seconds.map(|io| (io - elsewhere).max(0.0))),
    ];
    // An ad's waits are those of the part of the run that was measured.
    let measured = job
        .from_ad
        .as_ref()
        .and_then(|ad| ad.measured_seconds)
        .map_or(seconds, |part| part.clamp(seconds * LEAST_MEASURED_SHARE, seconds));
    let share = |(on, wait): (TimeUse, Option<f64>)| Some(TimeSpent { on, share: wait? / (measured * cpus) });
    let mut waits: Vec<_> = stalls.into_iter().chain(mounts).filter_map(share).collect();
    let waiting: f64 = waits.iter().map(|wait| wait.share).sum();
    if waiting > 1.0 - computing {
        waits.iter_mut().for_each(|wait| wait.share *= (1.0 - computing) / waiting);
    }
    let rest = TimeSpent {
        on: if sample.pressure.cpu_seconds.is_some() { TimeUse::Idle } else { TimeUse::Unknown },
        share: (1.0 - computing - waiting).max(0.0),
    };
    [TimeSpent { on: TimeUse::Computing, share: computing }].into_iter().chain(waits).chain([rest]).collect()
}

pub fn share_of(spent: &[TimeSpent], is_wanted: impl Fn(&TimeUse) -> bool) -> f64 {
    spent.iter().filter(|time| is_wanted(&time.on)).map(|time| time.share).sum()
}
