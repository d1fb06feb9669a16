//! Lets a call count once while both a file system's own hook and the general one are attached: the first leaves a
//! mark, which the second takes.

use aya_ebpf::{macros::map, maps::Array};

use crate::{
    jobs::SETTINGS,
    kernel::{Struct, Typed, current_thread, now, offset},
};

const SLOTS: u32 = 8192;
/// A call that began before the general hook was attached leaves its mark behind.
const LASTS_NANOSECONDS: u64 = 4_000_000_000;

#[repr(C)]
struct Mark {
    call: u64,
    at: u64,
}

#[map]
static COUNTED_CALLS: Array<Mark> = Array::with_max_entries(SLOTS, 0);

/// The current thread's slot, and what tells its call on that file. `None` while there is one kind of hook only.
#[inline(always)]
fn slot(file: Typed) -> Option<(&'static mut Mark, u64)> {
    SETTINGS.get(0).filter(|settings| settings.has_both_io_hooks != 0)?;
    let (thread, inode) = (current_thread(), file.follow(offset!(file.inode)));
    // SAFETY: the pointer is an element of a live map, which holds only integers.
    let mark = unsafe { &mut *COUNTED_CALLS.get_ptr_mut(thread % SLOTS)? };
    Some((mark, inode.distance_from(file) << 24 ^ u64::from(thread)))
}

/// False if there was no need.
#[inline(always)]
pub fn note_counted(file: Typed) -> bool {
    slot(file).map(|(mark, call)| *mark = Mark { call, at: now() }).is_some()
}

#[inline(always)]
pub fn was_counted(file: Typed) -> bool {
    slot(file).is_some_and(|(mark, call)| {
        mark.call == call && now().wrapping_sub(core::mem::take(&mut mark.at)) < LASTS_NANOSECONDS
    })
}
