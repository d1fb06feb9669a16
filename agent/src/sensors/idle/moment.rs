//! Shares a job's idle CPUs out among the waits of its threads, at one moment.

use super::{
    family::{self, Family},
    waits::{self, Awaited, Wait},
};
use crate::{model::Cause, sensors::probes::Thread};

#[derive(Debug, Default)]
pub struct Moment {
    /// Each cause with its share of the job's CPUs. What they leave is at work.
    pub shares: Vec<(Cause, Option<Awaited>, f64)>,
    /// The CPU time of the threads that wait on a local service. It changes whenever the service has answered them.
    pub local_service_mark: u64,
}

/// `now` is on the monotonic clock.
pub fn of(threads: &[Thread], cpus: u32, now: u64) -> Moment {
    let (family, cpus) = (Family::of(threads, now), cpus.max(1) as usize);
    let (sleepers, mut moment) = (|| threads.iter().filter(|it| !family::is_running(&it.listed)), Moment::default());
    let running = threads.len() - sleepers().count();
    if running >= cpus || threads.is_empty() {
        return moment;
    }
    let mut waits: Vec<Wait> = sleepers().map(|thread| waits::of(thread, &family)).collect();
    let on_services = sleepers().zip(&waits).filter(|(_, wait)| wait.is_on_a_local_service);
    moment.local_service_mark =
        on_services.fold(0, |mark, (thread, _)| mark.wrapping_add(thread.listed.cpu_nanoseconds));

    if running > 0 {
        waits.retain(|wait| wait.wants_a_cpu);
    } else {
        let top = waits.iter().map(|wait| wait.rank).max();
        waits.retain(|wait| Some(wait.rank) == top);
    }
    let explained = if running == 0 { cpus } else { waits.len().min(cpus - running) };
    let share = |count: usize| count as f64 / cpus as f64;
    moment.shares.extend(waits.iter().map(|wait| (wait.cause, wait.awaited, share(explained) / waits.len() as f64)));
    moment.shares.push((Cause::Unused, None, share(cpus - running - explained)));
    moment.shares.retain(|(_, _, share)| *share > 0.0);
    moment
}
