//! Counts apart for each sub-cgroup of a pilot.
//!
//! Hook: the tracepoint `cgroup_rmdir`. `forks` reports the processes that come.

use aya_ebpf::{
    bindings::BPF_NOEXIST, helpers::generated::bpf_get_current_cgroup_id, macros::btf_tracepoint,
    programs::BtfTracePointContext,
};
use slotguard_common::{MAX_PAYLOADS_PER_JOB, PayloadCounters, lost, payloads};

use crate::{
    jobs::{GATES, JOBS, PAYLOADS, cgroup_id, is_unified, start_generation},
    kernel::{Address, atomic_add, count_lost, entry},
    volumes,
};

#[inline(always)]
pub fn current() -> Option<&'static mut PayloadCounters> {
    // SAFETY: the helper takes no arguments.
    entry(&PAYLOADS, &unsafe { bpf_get_current_cgroup_id() })
}

#[inline(always)]
pub fn are_counted(job: u64) -> bool {
    entry(&GATES, &job).is_some_and(|gate| gate.payloads != payloads::IGNORE)
}

/// A process has come into `cgroup`, which is the job's or lies below it.
#[inline(never)]
pub fn note_process(job: u64, cgroup: u64, forks: u64) {
    if let Some(payload) = entry(&PAYLOADS, &cgroup) {
        return atomic_add(&mut payload.processes, forks);
    }
    let Some(pilot) = entry(&JOBS, &job).filter(|pilot| cgroup != job && pilot.payloads < MAX_PAYLOADS_PER_JOB) else {
        return;
    };
    if PAYLOADS
        .insert(cgroup, PayloadCounters { job, processes: forks, serial: 0, barred: 0 }, BPF_NOEXIST.into())
        .is_err()
    {
        return count_lost(lost::FORKS);
    }
    atomic_add(&mut pilot.payloads, 1);
    volumes::add_payload(cgroup);
    start_generation();
}

#[btf_tracepoint]
fn payload_removed(ctx: BtfTracePointContext) -> i32 {
    let cgroup = Address(ctx.arg(0));
    let id = cgroup_id(cgroup);
    if is_unified(cgroup)
        && let Some(payload) = entry(&PAYLOADS, &id)
    {
        if let Some(pilot) = entry(&JOBS, &payload.job) {
            atomic_add(&mut pilot.payloads, -1);
        }
        let _ = PAYLOADS.remove(id);
        volumes::remove_payload(id);
    }
    0
}
