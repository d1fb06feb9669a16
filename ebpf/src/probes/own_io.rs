//! Counts plain reads and writes in the file systems' own functions, which pipes and sockets never reach.
//!
//! Hooks: the exits of each kind's `read_iter` and `write_iter`, and of `fuse_dev_read`. The agent links and loads these
//! programs itself, once for each function.
//!
//! Each CPU remembers what `io` made of a thread's last call on a file, so most calls need no hash map.

use core::mem::{MaybeUninit, offset_of};

use aya_ebpf::{
    helpers::generated::bpf_get_current_task_btf,
    macros::{fexit, map},
    maps::PerCpuArray,
    programs::FExitContext,
};
use slotguard_common::{Layout, PLACEHOLDERS, Settings, io_hooks};

use crate::{
    fuse, handover,
    io::{self, route},
    jobs::SETTINGS,
    kernel::{Struct, TMPFS, Typed, offset},
    volumes::{
        self,
        Total::{self, Read, Written},
    },
};

/// Like `offset!`, but the agent writes it into the load itself, which saves three instructions.
macro_rules! linked {
    ($group:ident . $field:ident) => {
        (PLACEHOLDERS + offset_of!(Layout, $group.$field)) as u32
    };
}

/// The agent links this section to the value of `SETTINGS`, which saves looking that up.
#[unsafe(link_section = ".data.settings")]
#[unsafe(no_mangle)]
static mut SETTINGS_VALUE: MaybeUninit<Settings> = MaybeUninit::zeroed();

const ROUTE_INDEX_BITS: u32 = 8;

/// Each is one word, because a probe can be preempted.
#[repr(C)]
struct Recent {
    /// The last cgroup that was no job, with the generation.
    outsider: u64,
    /// The same with the file that it wrote, which has been reported.
    outside_write: u64,
    /// A hash of thread, file, cgroup and generation, above its [`route`].
    routes: [u64; 1 << ROUTE_INDEX_BITS],
}

#[map]
static RECENT_CALLS: PerCpuArray<Recent> = PerCpuArray::with_max_entries(1, 0);

/// `IS_GENERIC`: the function serves the simple file systems, and others call it from their own.
#[inline(always)]
fn returned<const WRITES: bool, const IS_GENERIC: bool>(ctx: &FExitContext) -> Option<()> {
    let direction = if WRITES { Written } else { Read };
    // SAFETY: the pointers are elements of live maps, and the helper only gives an address.
    let (recent, generation, task) = unsafe {
        let settings = (&raw const SETTINGS_VALUE).cast::<Settings>();
        let task = Typed(bpf_get_current_task_btf() as u64);
        (&mut *RECENT_CALLS.get_ptr_mut(0)?, (&raw const (*settings).generation).read_volatile(), task)
    };
    let cgroup = task.follow(linked!(cgroup.task_css_set)).follow(linked!(cgroup.css_set_cgroup));
    let caller = cgroup.follow(linked!(cgroup.node)).get::<u64>(linked!(cgroup.node_id)) << 32 | u64::from(generation);
    if !WRITES && recent.outsider == caller {
        return None;
    }
    let request = Typed(ctx.arg(0));
    let file = request.follow(linked!(request.file));
    let inode = file.follow(linked!(file.inode));
    let caller_and_file = inode.distance_from(file).wrapping_mul(0x3c6e_f35f) ^ caller;
    if WRITES && recent.outside_write == caller_and_file {
        return None;
    }

    // AIO, io_uring and splice come here too, and have hooks of their own. So do the kernel's reads for itself.
    let (bytes, buffer) = (ctx.arg::<i64>(2), Typed(ctx.arg(1)));
    if bytes <= 0
        || request.get::<u64>(linked!(request.completion)) != 0
        || offset!(request.user_buffers) >> (buffer.get::<u8>(linked!(request.buffer_type)) & 31) & 1 == 0
    {
        return None;
    }
    let mix = |hash: u64, word: u64| (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let hook = u64::from(WRITES) | u64::from(IS_GENERIC) << 1;
    let hash = mix(mix(mix(caller_and_file, hook), task.distance_from(file)), inode.get(linked!(file.inode_number)));
    let entry = &mut recent.routes[(hash >> (64 - ROUTE_INDEX_BITS)) as usize];
    // SAFETY: the pointer comes from a reference.
    let known = unsafe { (&raw const *entry).read_volatile() } ^ hash << route::BITS;
    if known >> route::BITS != 0 {
        count_in_full::<WRITES, IS_GENERIC>(file, bytes, entry, hash << route::BITS);
    } else if known as u32 & route::NO_JOB == 0 {
        volumes::add_in_slot(known as u32 & route::SLOT, direction, bytes as u64);
        if known as u32 & route::ALSO_A_PAYLOAD != 0 {
            volumes::add_for_current_payload(direction, bytes as u64);
        }
    } else if WRITES {
        recent.outside_write = caller_and_file;
    } else {
        recent.outsider = caller;
    }
    Some(())
}

#[inline(never)]
fn count_in_full<const WRITES: bool, const IS_GENERIC: bool>(file: Typed, bytes: i64, entry: &mut u64, tag: u64) {
    let direction: Total = if WRITES { Written } else { Read };
    let Some(settings) = SETTINGS.get(0) else { return };
    let hooks = settings.io_hooks;
    if io::is_the_kernels(file) || (IS_GENERIC && !is_simple(file)) || hooks & io_hooks::OWN_ARE_SILENT != 0 {
        *entry = tag;
        return;
    }
    let Some(inode) = io::regular_inode(file, direction) else { return };
    io::count_and_route(settings, file, inode, direction, bytes, |next| {
        if hooks & io_hooks::BOTH != 0 {
            handover::note_counted(file);
        } else if next != route::UNKNOWN {
            *entry = tag | u64::from(next);
        }
    });
}

/// Whether the file is on a kind of file system for which the agent attaches to the generic functions.
#[inline(always)]
fn is_simple(file: Typed) -> bool {
    const RAMFS: u64 = 0x8584_58f6;
    const FAT: u64 = 0x4d44;
    const SQUASHFS: u64 = 0x7371_7368;
    const ISO9660: u64 = 0x9660;

    let file_system = file.follow(offset!(file.inode)).follow(offset!(file.inode_super));
    matches!(file_system.get(offset!(file.super_magic)), TMPFS | RAMFS | FAT | SQUASHFS | ISO9660)
}

macro_rules! programs {
    ($($program:ident: $writes:literal $is_generic:literal),*) => {$(
        #[fexit]
        fn $program(ctx: FExitContext) -> i32 {
            returned::<$writes, $is_generic>(&ctx);
            0
        }
    )*};
}
programs!(own_read: false false, own_written: true false, generic_read: false true, generic_written: true true);

#[fexit]
fn fuse_asked(ctx: FExitContext) -> i32 {
    if ctx.arg::<i64>(2) > 0 {
        fuse::note_request();
    }
    0
}
