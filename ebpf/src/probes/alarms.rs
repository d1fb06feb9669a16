//! Lists the processes that have called `alarm` or `setitimer` and still wait for it, which `/proc` does not show.
//!
//! Hook: none. The agent runs this over all tasks before it takes a job for deadlocked.

use aya_ebpf::{bindings::seq_file, helpers::generated::bpf_seq_write};

use crate::kernel::{Address, Struct, offset};

/// The kernel's `bpf_iter__task`. Its `meta` starts with the output file.
#[repr(C)]
struct Visit {
    meta: *const *mut seq_file,
    task: u64,
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
extern "C" fn alarm_listed(visit: &Visit) -> i32 {
    let task = Address(visit.task);
    if task.0 != 0 && task.follow(offset!(alarm.task_signal)).get::<u8>(offset!(alarm.signal_is_set)) != 0 {
        let process: u32 = task.get(offset!(alarm.task_tgid));
        // SAFETY: the kernel gives a valid `meta`, and the helper reads exactly the size of `process`.
        unsafe { bpf_seq_write(*visit.meta, (&raw const process).cast(), size_of::<u32>() as u32) };
    }
    0
}
