//! Adds up the bytes that each job moves to and from regular files, by file system.
//!
//! Hooks: the exits of `vfs_read`, `vfs_write`, `vfs_readv`, `vfs_writev`, `do_splice`, `do_sendfile`,
//! `vfs_copy_file_range`, `aio_read` and `aio_write`, and the tracepoint `io_uring_complete`. None of them calls
//! another, but for a copy on overlayfs.

use aya_ebpf::{
    helpers::bpf_probe_read_user,
    macros::{btf_tracepoint, fexit},
    programs::{BtfTracePointContext, FExitContext},
};
use slotguard_common::{FileKey, VolumeBytes};

use crate::{
    files, fuse,
    jobs::{SETTINGS, likely_job},
    kernel::{Address, CHARACTER_DEVICE, REGULAR_FILE, Struct, Typed, atomic_add, file_type, offset, open_file},
    volumes,
};

#[derive(Clone, Copy)]
enum Direction {
    Read,
    Write,
}
use Direction::{Read, Write};

#[inline(always)]
fn add(totals: &mut VolumeBytes, direction: Direction, bytes: i64) {
    match direction {
        Read => atomic_add(&mut totals.read, bytes as u64),
        Write => atomic_add(&mut totals.written, bytes as u64),
    }
}

#[inline(always)]
fn count(file: impl Struct, direction: Direction, bytes: i64) {
    if bytes <= 0 {
        return;
    }
    let inode = file.follow(offset!(file.inode));
    let kind = file_type(inode);
    if kind != REGULAR_FILE {
        if let (CHARACTER_DEVICE, Read) = (kind, direction)
            && inode.get::<u32>(offset!(file.inode_special_device)) == fuse::DEVICE
        {
            fuse::note_request();
        }
        return;
    }
    let Some(settings) = SETTINGS.get(0) else { return };
    let file_system = inode.follow(offset!(file.inode_super));
    let device = file_system.get(offset!(file.super_device));
    let owner = likely_job(settings);
    if owner.job() != 0
        && !fuse::is_a_server(settings, owner.job())
        && let Some(totals) = volumes::totals(owner.job(), file_system, device)
    {
        add(totals, direction, bytes);
        if owner.is_in_a_payload()
            && let Some(totals) = volumes::totals_of_current_payload()
        {
            add(totals, direction, bytes);
        }
    }
    if let Write = direction {
        let key = FileKey { inode: inode.get(offset!(file.inode_number)), device, unused: 0 };
        files::written(settings, file.follow(offset!(file.dentry)), inode, key, bytes as u64);
    }
}

#[fexit]
fn file_read(ctx: FExitContext) -> i32 {
    count(Typed(ctx.arg(0)), Read, ctx.arg(4));
    0
}

#[fexit]
fn file_written(ctx: FExitContext) -> i32 {
    count(Typed(ctx.arg(0)), Write, ctx.arg(4));
    0
}

#[fexit]
fn vector_read(ctx: FExitContext) -> i32 {
    count(Typed(ctx.arg(0)), Read, ctx.arg(5));
    0
}

#[fexit]
fn vector_written(ctx: FExitContext) -> i32 {
    count(Typed(ctx.arg(0)), Write, ctx.arg(5));
    0
}

#[inline(always)]
fn count_transfer<File: Struct>(from: File, to: File, bytes: i64) {
    count(from, Read, bytes);
    count(to, Write, bytes);
}

#[fexit]
fn file_spliced(ctx: FExitContext) -> i32 {
    count_transfer(Typed(ctx.arg(0)), Typed(ctx.arg(2)), ctx.arg(6));
    0
}

/// Overlayfs passes a copy on to the same function, with files that it has opened for itself.
#[fexit]
fn range_copied(ctx: FExitContext) -> i32 {
    const OPENED_BY_THE_KERNEL: u32 = 1 << 29;

    let to = Typed(ctx.arg(2));
    if to.get::<u32>(offset!(file.mode)) & OPENED_BY_THE_KERNEL == 0 {
        count_transfer(Typed(ctx.arg(0)), to, ctx.arg(6));
    }
    0
}

/// The functions below `do_sendfile` take files, but splice and `copy_file_range` call them too.
#[fexit]
fn file_sent(ctx: FExitContext) -> i32 {
    count_transfer(open_file(ctx.arg(1)), open_file(ctx.arg(0)), ctx.arg(5));
    0
}

#[fexit]
fn aio_read_submitted(ctx: FExitContext) -> i32 {
    count_aio(&ctx, Read);
    0
}

#[fexit]
fn aio_write_submitted(ctx: FExitContext) -> i32 {
    count_aio(&ctx, Write);
    0
}

/// A transfer still under way ends in an interrupt, outside the job, so it counts as the bytes requested.
#[inline(always)]
fn count_aio(ctx: &FExitContext, direction: Direction) {
    // From the user-space ABI of `struct iocb`.
    const BUFFER: u32 = 24;
    const LENGTH: u32 = 32;
    const MAX_SEGMENTS: u64 = 64;

    if ctx.arg::<i32>(4) != 0 {
        return;
    }
    let (request, control, vectored) = (Address(ctx.arg(0)), Address(ctx.arg(1)), ctx.arg::<u8>(2) != 0);
    let length: u64 = control.get(LENGTH);
    let bytes = if request.get::<u32>(offset!(aio.references)) == 1 {
        request.get(offset!(aio.result))
    } else if vectored {
        let segments: u64 = control.get(BUFFER);
        (0..length.min(MAX_SEGMENTS)).fold(0_u64, |sum, index| {
            let segment_length = segments.wrapping_add(16 * index + 8) as *const u64;
            // SAFETY: the helper checks the address.
            sum.wrapping_add(unsafe { bpf_probe_read_user(segment_length) }.unwrap_or(0))
        })
    } else {
        length
    };
    count(request.follow(offset!(aio.file)), direction, bytes as i64);
}

#[btf_tracepoint]
fn uring_completed(ctx: BtfTracePointContext) -> i32 {
    const READV: u8 = 1;
    const WRITEV: u8 = 2;
    const READ_FIXED: u8 = 4;
    const WRITE_FIXED: u8 = 5;
    const READ: u8 = 22;
    const WRITE: u8 = 23;
    const READV_FIXED: u8 = 60;
    const WRITEV_FIXED: u8 = 61;

    // The request can be null, which the verifier would not let us add an offset to.
    let request = Address(aya_ebpf::EbpfContext::as_ptr(&ctx) as u64).follow(8);
    let direction = match request.get(offset!(uring.opcode)) {
        READV | READ_FIXED | READ | READV_FIXED => Read,
        WRITEV | WRITE_FIXED | WRITE | WRITEV_FIXED => Write,
        _ => return 0,
    };
    count(request.follow(offset!(uring.file)), direction, request.get::<i32>(offset!(uring.result)).into());
    0
}
