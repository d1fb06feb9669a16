//! Where the time went for which a job had its CPUs.

use crate::model::{Cause, Idle, JobView, MainPeer, TimeSpent, TimeUse};

/// An ad's figures stand for the whole run if they cover this share of it.
const LEAST_MEASURED_SHARE: f64 = 1.0 / 3.0;
/// Samples may fall short of the idle time by chance. What they lack beyond this factor is unknown.
const MOST_STRETCH: f64 = 1.1;
/// A wait is named for one peer or file that has this share of it.
const NEARLY_ALL: f64 = 0.8;

/// The shares of the job's whole run, which add up to one.
pub fn time_spent(job: &JobView) -> Vec<TimeSpent> {
    let mut spent = while_runnable(job);
    let Some((runnable, all)) = job.runnable_seconds().zip(job.run_seconds).filter(|(part, all)| part < all) else {
        return spent;
    };
    spent.iter_mut().for_each(|time| time.share *= runnable / all);
    match spent.iter().position(|time| time.on == TimeUse::Suspended) {
        Some(index) => spent[index].share += 1.0 - runnable / all,
        None if runnable > 0.0 && spent.is_empty() => {}
        None => spent.push(TimeSpent { on: TimeUse::Suspended, share: 1.0 - runnable / all }),
    }
    spent
}

/// The same in CPU seconds, for all but computing.
pub fn idle_cpu_seconds(job: &JobView) -> impl Iterator<Item = (TimeUse, f64)> + use<> {
    let held = job.run_seconds.unwrap_or(0.0) * f64::from(job.request.cpus.unwrap_or(1).max(1));
    let idle = time_spent(job).into_iter().filter(|time| time.on != TimeUse::Computing && time.share > 0.0);
    idle.map(move |time| (time.on, time.share * held))
}

/// The shares of the time in which the job was not frozen. Computing is exact, and comes first. Samples tell how many CPUs
/// had no thread that wanted them, and come next. The kernel's figures of waits get what is left, since a job's threads also
/// wait for each other's CPUs, and side by side.
pub fn while_runnable(job: &JobView) -> Vec<TimeSpent> {
    let seconds = job.runnable_seconds().filter(|&seconds| seconds > 0.0);
    let Some((seconds, used)) = seconds.zip(job.average_cpus()) else { return Vec::new() };
    let cpus = f64::from(job.request.cpus.unwrap_or(1).max(1));
    let computing = (used / cpus).min(1.0);
    let measured = measured_seconds(job, seconds);

    let mut causes = job.idle.as_ref().map(|idle| causes(job, idle, measured)).unwrap_or_default();
    let explained = scale_to(&mut causes, |sum| sum.min(1.0 - computing));
    let mut waits = waits(job, measured * cpus);
    let seen = |cause| job.idle.as_ref().and_then(|idle| idle.seconds.get(&cause)).unwrap_or(&0.0) / measured;
    if let Some(idle) = &job.idle {
        // The kernel counts a wait once, however many CPUs it has left idle.
        let runnable = (idle.sampled_seconds - idle.seconds.values().sum::<f64>()) / measured;
        let (for_a_cpu, for_storage) = waits.split_at_mut(usize::from(job.sample.pressure.cpu_seconds.is_some()));
        scale_to(for_a_cpu, |sum| (runnable - computing).clamp(sum, sum * cpus));
        scale_to(for_storage, |sum| seen(Cause::Storage).clamp(sum, sum * cpus));
    }
    let waiting = scale_to(&mut waits, |sum| sum.min(1.0 - computing - explained));
    let explained =
        scale_to(&mut causes, |sum| (1.0 - computing - waiting - seen(Cause::Unknown)).clamp(sum, sum * MOST_STRETCH));
    let rest = TimeSpent {
        on: if job.idle.is_none() && job.sample.pressure.cpu_seconds.is_some() {
            TimeUse::Idle
        } else {
            TimeUse::Unknown
        },
        share: (1.0 - computing - waiting - explained).max(0.0),
    };
    [TimeSpent { on: TimeUse::Computing, share: computing }]
        .into_iter()
        .chain(waits)
        .chain(causes)
        .chain([rest])
        .collect()
}

/// An ad's waits are those of the part of the run that was measured.
fn measured_seconds(job: &JobView, seconds: f64) -> f64 {
    let part = job.from_ad.as_ref().and_then(|ad| ad.measured_seconds);
    part.map_or(seconds, |part| part.clamp(seconds * LEAST_MEASURED_SHARE, seconds))
}

/// Scales the shares together, so that their sum becomes what `target` makes of it. Returns the new sum.
fn scale_to(spent: &mut [TimeSpent], target: impl FnOnce(f64) -> f64) -> f64 {
    let sum = share_of(spent, |_| true);
    if sum <= 0.0 {
        return 0.0;
    }
    let target = target(sum).max(0.0);
    spent.iter_mut().for_each(|time| time.share *= target / sum);
    target
}

/// The wait for a CPU comes first.
fn waits(job: &JobView, cpu_seconds: f64) -> Vec<TimeSpent> {
    let (pressure, volumes) = (&job.sample.pressure, || job.sample.io.volumes.iter().flatten());
    let mounts = volumes().map(|volume| (TimeUse::MountWait { mount: volume.mount.clone() }, volume.wait_seconds));
    // The kernel counts some waits for memory and for a server as waits for I/O too.
    let elsewhere = volumes().filter_map(|volume| volume.wait_seconds).chain(pressure.memory_seconds).sum::<f64>();
    let stalls = [
        (TimeUse::CpuWait, pressure.cpu_seconds),
        (TimeUse::MemoryWait, pressure.memory_seconds),
        (TimeUse::DiskWait, pressure.io_seconds.map(|io| (io - elsewhere).max(0.0))),
    ];
    stalls
        .into_iter()
        .chain(mounts)
        .filter_map(|(on, wait)| Some(TimeSpent { on, share: wait? / cpu_seconds }))
        .collect()
}

fn causes(job: &JobView, idle: &Idle, measured: f64) -> Vec<TimeSpent> {
    let seconds = |cause| idle.seconds.get(&cause).copied().unwrap_or(0.0);
    let lock = idle.locks.first().filter(|lock| is_nearly_all(idle, Cause::Lock, lock.wait_seconds));
    let causes = [
        (TimeUse::Sleep, seconds(Cause::Sleep)),
        (TimeUse::Network { peer: sole_peer(job).and_then(|peer| peer.socket) }, seconds(Cause::Network)),
        (TimeUse::Lock { file: lock.map(|lock| lock.file.clone()) }, seconds(Cause::Lock)),
        (TimeUse::Pipe, seconds(Cause::Pipe)),
        // Only a stop by a signal is left, since frozen time is not runnable.
        (TimeUse::Suspended, (seconds(Cause::Suspended) - job.suspended_seconds.unwrap_or(0.0)).max(0.0)),
        (TimeUse::Unused, seconds(Cause::Unused)),
    ];
    causes.into_iter().map(|(on, seconds)| TimeSpent { on, share: seconds / measured }).collect()
}

/// The peer that has had nearly all of the job's wait for the network.
pub fn sole_peer(job: &JobView) -> Option<MainPeer> {
    let idle = job.idle.as_ref()?;
    job.sample.network.main_peer().filter(|peer| is_nearly_all(idle, Cause::Network, peer.wait_seconds))
}

fn is_nearly_all(idle: &Idle, of: Cause, wait_seconds: f64) -> bool {
    wait_seconds > 0.0 && wait_seconds >= NEARLY_ALL * idle.seconds.get(&of).unwrap_or(&0.0)
}

pub fn share_of(spent: &[TimeSpent], is_wanted: impl Fn(&TimeUse) -> bool) -> f64 {
    spent.iter().filter(|time| is_wanted(&time.on)).map(|time| time.share).sum()
}
