//! The context of a program that the agent runs over all tasks.

use aya_ebpf::{bindings::seq_file, helpers::generated::bpf_seq_write};

/// The kernel's `bpf_iter__task`. Its `meta` starts with the output file.
#[repr(C)]
pub struct Visit {
    meta: *const *mut seq_file,
    /// 0 after the last task.
    pub task: u64,
}

impl Visit {
    #[inline(always)]
    pub fn write<T>(&self, record: &T) {
        // SAFETY: the kernel gives a valid `meta`, and the helper reads exactly the size of `record`.
        unsafe { bpf_seq_write(*self.meta, (record as *const T).cast(), size_of::<T>() as u32) };
    }
}
