//! Knows the processes that serve a FUSE file system inside a job, such as squashfuse under Apptainer.
//!
//! The bytes that they move were counted when the job asked for them. `io` and `own_io` report who reads a
//! request.

use aya_ebpf::{helpers::generated::bpf_get_current_pid_tgid, macros::map, maps::Array};
use slotguard_common::Settings;

use crate::jobs::{SETTINGS, likely_job, start_generation};

/// `/dev/fuse`.
pub const DEVICE: u32 = 10 << 20 | 229;
const SLOTS: u32 = 4096;

/// A job and a process, by the process's id. One that loses its slot to another has it again at its next request.
#[map]
static FUSE_SERVERS: Array<u64> = Array::with_max_entries(SLOTS, 0);

/// The current process's slot, and what that holds if the process is a server.
#[inline(always)]
fn slot(job: u32) -> Option<(*mut u64, u64)> {
    // SAFETY: the helper takes no arguments.
    let process = unsafe { bpf_get_current_pid_tgid() } >> 32;
    Some((FUSE_SERVERS.get_ptr_mut(process as u32 % SLOTS)?, u64::from(job) << 32 | process))
}

#[inline(never)]
pub fn note_request() {
    let Some(settings) = SETTINGS.get_ptr_mut(0) else { return };
    // SAFETY: both pointers are elements of live maps.
    unsafe {
        let job = likely_job(&*settings).job();
        if job != 0
            && let Some((slot, mark)) = slot(job)
            && (slot.read_volatile() != mark || (*settings).has_fuse_servers == 0)
        {
            slot.write_volatile(mark);
            (*settings).has_fuse_servers = 1;
            start_generation();
        }
    }
}

#[inline(always)]
pub fn is_a_server(settings: &Settings, job: u32) -> bool {
    // SAFETY: the slot is an element of a live map.
    settings.has_fuse_servers != 0 && slot(job).is_some_and(|(slot, mark)| unsafe { slot.read_volatile() } == mark)
}

/// Forgets an exiting server, whose id may pass to another process of the job.
#[inline(always)]
pub fn note_exit(job: u32) {
    if let Some((slot, mark)) = slot(job) {
        // SAFETY: the slot is an element of a live map.
        unsafe {
            if slot.read_volatile() == mark {
                slot.write_volatile(0);
            }
        }
    }
}
