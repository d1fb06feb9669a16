//! Notes that a job uses sockets, and that it chooses its own CPUs.
//!
//! Hooks: entry to `security_socket_sendmsg`, `security_socket_recvmsg` and `sched_setaffinity`.

use aya_ebpf::{helpers::generated::bpf_jiffies64, macros::fentry, programs::FEntryContext};

use crate::jobs::current_job;

/// Stores a time and not a count, so that a job's threads seldom write to the same cache line.
#[inline(always)]
fn note_socket_use() -> i32 {
    if let Some(job) = current_job() {
        // SAFETY: the helper takes no arguments.
        let now = (unsafe { bpf_jiffies64() } >> 5) as u32;
        if job.counters.socket_mark != now {
            job.counters.socket_mark = now;
        }
    }
    0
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
