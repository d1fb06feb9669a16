//! Samples which NUMA node each job runs on.
//!
//! Hook: a `cpu-clock` perf event on every CPU, whose cost does not depend on what the job does.

use aya_ebpf::{helpers::generated::bpf_get_numa_node_id, macros::perf_event, programs::PerfEventContext};

use crate::{jobs::current_job, kernel::atomic_add};

#[perf_event]
fn cpu_sampled(_: PerfEventContext) -> u32 {
    if let Some(job) = current_job() {
        // SAFETY: the helper takes no arguments.
        let node = unsafe { bpf_get_numa_node_id() } as usize;
        if let Some(samples) = job.counters.node_samples.get_mut(node) {
            atomic_add(samples, 1);
        }
    }
    0
}
