//! What slowed a job down, other than the size of its slot.

use super::{
    requests::{Sizing, sizing},
    suggestion::Suggestion,
    time::share_of,
};
use crate::{
    model::{JobView, TimeUse, Topic, VolumeIo, printable},
    units::round_size,
};

/// Of the job's time.
const LONG_WAIT: f64 = 0.2;
const LEAST_WAIT_SECONDS: f64 = 5.0;
/// So many, and so many in a second, weigh on a server even if the job hardly waits.
const MANY_OPERATIONS: u64 = 100_000;
const HIGH_RATE: f64 = 500.0;
const POOR_LOCALITY: f64 = 0.5;

/// About the one that cost it most.
pub fn mounts(job: &JobView) -> Option<Suggestion> {
    let (seconds, cpus) = (job.run_seconds?, f64::from(job.request.cpus.unwrap_or(1)));
    let suggest = |volume: &VolumeIo| {
        let (operations, wait) = (volume.operations?, volume.wait_seconds?);
        let is_storm = operations >= MANY_OPERATIONS && operations as f64 >= HIGH_RATE * seconds;
        let share = share_of(job, |time| matches!(time, TimeUse::MountWait { mount } if *mount == volume.mount));
        if !is_storm && (wait < LEAST_WAIT_SECONDS || share * cpus < LONG_WAIT) {
            return None;
        }
        let (mount, worth) = (printable(&volume.mount), (share * cpus).max(LONG_WAIT));
        if !is_storm && job.slow_mounts.contains(&volume.mount) {
            let text = format!(
                "It waited {wait:.0} s for {mount}, which was slow for most jobs on the node: tell the pool's admins."
            );
            return Some(Suggestion::in_words(Topic::Io, worth, text));
        }
        Some(Suggestion::submit(Topic::Io, worth, "should_transfer_files = YES".into(), |line| {
            format!(
                "It waited {wait:.0} s for {mount}, over {operations} file operations and {} of data: work in scratch, \
                 with {line} and its inputs in transfer_input_files, small ones packed into one archive.",
                round_size(volume.read_bytes.saturating_add(volume.write_bytes))
            )
        }))
    };
    job.sample.io.volumes.iter().flatten().filter_map(suggest).max_by(|a, b| a.worth.total_cmp(&b.worth))
}

pub fn locality(job: &JobView) -> Option<Suggestion> {
    let locality = job.sample.numa.locality.filter(|&locality| locality < POOR_LOCALITY)?;
    let busy = job.sample.cpu_seconds? / job.run_seconds?;
    (busy >= 0.5 && sizing(job) == Sizing::Possible).then(|| {
        // Remote memory costs a program a tenth or so.
        Suggestion::submit(Topic::Numa, busy / 10.0, "+SlotguardPlacement = \"numa\"".into(), |line| {
            format!("Only {:.0}% of its memory was near the CPUs that it ran on: try {line}.", 100.0 * locality)
        })
    })
}
