//! What a job's figures say of its size and its speed, for one job and for many. Pure: no I/O and no clock.

#![cfg_attr(not(test), forbid(clippy::disallowed_macros, clippy::disallowed_methods, clippy::disallowed_types))]

mod balance;
pub mod cluster;
#[cfg(test)]
mod cluster_tests;
mod digest;
mod fit;
mod idle_tally;
mod needs;
pub mod phases;
mod recommendation;
mod requests;
mod speed;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod thresholds;
mod time;
#[cfg(test)]
mod time_tests;
mod usage;
mod waste;

pub use idle_tally::main_peers;
pub use needs::{Basis, Resource, Sizing, lacked_under, peak_memory, ran_out_of, sizing};
pub use recommendation::{Finding, Recommendation};
pub use requests::doubt_about_memory;
pub use time::{idle_cpu_seconds, time_spent};
pub use usage::{Tally, wasted_cores};

use crate::model::{Change, JobView};

/// The job's advice, the most valuable first.
pub fn of(job: &JobView) -> Vec<Recommendation> {
    let topics = [
        requests::memory,
        requests::cpus,
        requests::disk,
        requests::gpus,
        balance::of_nodes,
        speed::mounts,
        speed::network,
        speed::locks,
        speed::locality,
    ];
    let mut advice: Vec<_> = topics.iter().filter_map(|topic| topic(job)).collect();
    advice.sort_by(|a, b| b.worth.total_cmp(&a.worth));
    advice
}

/// The change for a job that is being evicted for a lack of something.
pub fn remedy(job: &JobView) -> Option<Change> {
    let topic = ran_out_of(job).filter(|_| job.eviction.is_some())?;
    of(job).into_iter().find(|piece| piece.finding.topic() == topic)?.change
}
