//! The context of a program that the agent runs over all tasks.

use aya_ebpf::{bindings::seq_file, helpers::generated::bpf_seq_write};

/// The start of the kernel's `bpf_iter_meta`.
#[repr(C)]
struct Listing {
    output: *mut seq_file,
    number: u64,
}

/// The kernel's `bpf_iter__task`.
#[repr(C)]
pub struct Visit {
    meta: *const Listing,
    /// 0 after the last task.
    pub task: u64,
}

impl Visit {
    /// Grows by one with each listing on the node.
    #[inline(always)]
    pub fn listing_number(&self) -> u64 {
        // SAFETY: the kernel gives a valid `meta`.
        unsafe { (*self.meta).number }
    }

    #[inline(always)]
    pub fn write<T>(&self, record: &T) {
        // SAFETY: the kernel gives a valid `meta`, and the helper reads exactly the size of `record`.
        unsafe { bpf_seq_write((*self.meta).output, (record as *const T).cast(), size_of::<T>() as u32) };
    }
}
