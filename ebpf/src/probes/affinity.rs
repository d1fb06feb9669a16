//! Notes that a job chooses its own CPUs.
//!
//! Hook: entry to `sched_setaffinity`.

use aya_ebpf::{macros::fentry, programs::FEntryContext};

use crate::jobs::current_job;

#[fentry]
fn pinning(_: FEntryContext) -> i32 {
    if let Some(job) = current_job() {
        job.counters.has_set_affinity = 1;
    }
    0
}
