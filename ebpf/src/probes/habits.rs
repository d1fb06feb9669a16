//! Notes that a job uses sockets, and that it chooses its own CPUs.
//!
//! Hooks: entry to `security_socket_sendmsg`, `security_socket_recvmsg` and `sched_setaffinity`.

use aya_ebpf::{
    helpers::generated::bpf_get_current_cgroup_id,
    macros::{fentry, map},
    maps::PerCpuArray,
    programs::FEntryContext,
};

use crate::jobs::{SETTINGS, current_job};

/// The last cgroup that was noted on this CPU, with the generation of the settings.
#[map]
static LAST_SOCKET_USER: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

/// Once in each generation, so that a job's CPUs seldom write to the same cache line.
#[inline(always)]
fn note_socket_use() -> i32 {
    let (Some(settings), Some(last)) = (SETTINGS.get(0), LAST_SOCKET_USER.get_ptr_mut(0)) else { return 0 };
    // SAFETY: the helper takes no arguments, and the pointer is this CPU's element of a live map.
    unsafe {
        let user = bpf_get_current_cgroup_id() << 32 | u64::from(settings.generation);
        if last.read_volatile() != user {
            last.write_volatile(user);
            mark_job(settings.generation);
        }
    }
    0
}

#[inline(never)]
fn mark_job(generation: u32) {
    if let Some(job) = current_job() {
        job.counters.socket_mark = generation;
    }
}

#[fentry]
fn sending(_: FEntryContext) -> i32 {
    note_socket_use()
}

#[fentry]
fn receiving(_: FEntryContext) -> i32 {
    note_socket_use()
}

#[fentry]
fn pinning(_: FEntryContext) -> i32 {
    if let Some(job) = current_job() {
        job.counters.has_set_affinity = 1;
    }
    0
}
