//! Stops each process that a scheduler starts for a job, between its `exec` and its first instruction, and tells the start keeper, which continues
//! it. The `exec` is the scheduler's own, so the scheduler reports one that fails as it always does.
//!
//! Hook: the tracepoint `sched_process_exec`. The link is never pinned and belongs to the keeper alone, so no process is
//! stopped while there is no keeper to continue it.

use aya_ebpf::{
    helpers::generated::bpf_send_signal,
    macros::{btf_tracepoint, map},
    maps::RingBuf,
    programs::BtfTracePointContext,
};

use crate::{
    jobs::{current_job, job_of_task},
    kernel::{Address, SIGSTOP, Struct, current_task, offset},
};

/// The id of each process that has been stopped.
#[map]
static HELD_STARTS: RingBuf = RingBuf::with_byte_size(64 << 10, 0);

/// Older kernels leave bytes of an earlier name after the zero that ends this one.
#[inline(always)]
fn is_a_starter(task: Address) -> bool {
    let name = offset!(task.name);
    task.get::<u64>(name) == u64::from_ne_bytes(*b"condor_s")
        && task.get::<u64>(name + 7) == u64::from_ne_bytes(*b"starter\0")
}

/// A parallel debugger has slurmstepd trace a task and leave it stopped, and the keeper's signal would let that task go.
#[inline(always)]
fn is_an_untraced_slurm_task(task: Address, parent: Address) -> bool {
    let name = offset!(task.name);
    parent.get::<u64>(name) == u64::from_ne_bytes(*b"slurmste")
        && parent.get::<u64>(name + 3) == u64::from_ne_bytes(*b"rmstepd\0")
        && task.get::<u32>(offset!(task.ptrace)) == 0
}

#[btf_tracepoint]
fn start_held(_: BtfTracePointContext) -> i32 {
    let task = current_task();
    let parent = task.follow(offset!(task.parent));
    // A fork passes the count on. An orphan that the starter has adopted is therefore further ahead.
    let is_first_exec = task.get::<u32>(offset!(task.execs)) == parent.get::<u32>(offset!(task.execs)).wrapping_add(1);
    let is_a_start = is_first_exec && (is_a_starter(parent) || is_an_untraced_slurm_task(task, parent));
    // The starters of a pilot are inside the job.
    if !is_a_start || current_job().is_none() || job_of_task(parent).is_some() {
        return 0;
    }
    let Some(mut event) = HELD_STARTS.reserve::<u32>(0) else { return 0 };
    event.write(task.get(offset!(task.tgid)));
    // SAFETY: the helper takes an integer, and refuses kernel threads and init.
    if unsafe { bpf_send_signal(SIGSTOP) } == 0 {
        event.submit(0)
    } else {
        event.discard(0)
    }
    0
}
