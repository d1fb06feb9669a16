//! Counts each job's operations on the watched mounts, and the time that its threads sleep in calls to them.
//!
//! Hooks: entry to `terminate_walk`, which ends every look-up of a path, failed or not, and to `iterate_dir`; and the
//! tracepoints `sched_switch` and `sched_wakeup`. Timing each call would take two more hooks on every call to every
//! file system. Here only a thread that goes to sleep is asked what it waits for.

use aya_ebpf::{
    macros::{btf_tracepoint, fentry, map},
    maps::Array,
    programs::{BtfTracePointContext, FEntryContext},
};
use slotguard_common::{MOUNT_SLOTS, Stripe, VolumeKey, WaitSum, mount_slot};

use crate::{
    jobs::likely_job_id,
    kernel::{
        Address, DIRECTORY, REGULAR_FILE, Struct, Typed, atomic_add, current_task, current_thread, file_type, lists,
        now, offset, open_file, registers,
    },
    volumes::{self, Total},
};

const THREAD_SLOTS: u32 = 8192;
const NO_CALL: u32 = u32::MAX;
const INTERRUPTIBLE: u32 = 1;
const UNINTERRUPTIBLE: u32 = 2;
/// In a task's `jobctl`: it is on its way into the freezer, with the number of its last call still in its registers.
const FREEZING: u64 = 1 << 23;

/// Each watched device, at its [`mount_slot`]. An empty slot makes device 0 pass, which is that of no inode at all.
#[map]
static WATCHED_MOUNTS: Array<u32> = Array::with_max_entries(MOUNT_SLOTS, 0);

/// A thread that has used a watched mount. Another with the same slot takes it over, unless this one is asleep.
/// It fills a cache line, since a job's threads have neighbouring ids.
#[repr(C, align(64))]
struct Thread {
    id: u32,
    /// The watched mount that it used last.
    device: u32,
    /// The system call in which it did, unless it has looked up a path elsewhere since.
    call: u32,
    /// Its job while it sleeps in a call to `device`, and otherwise 0.
    waiting_job: u32,
}

/// No map, which would take longer to index on every look-up of a path.
static mut THREADS: [Thread; THREAD_SLOTS as usize] =
    [const { Thread { id: 0, device: 0, call: 0, waiting_job: 0 } }; THREAD_SLOTS as usize];

#[inline(always)]
fn slot_of(thread: u32) -> &'static mut Thread {
    // SAFETY: the index is within the array, which lasts as long as the programs and holds only integers.
    unsafe { &mut *(&raw mut THREADS).cast::<Thread>().add((thread % THREAD_SLOTS) as usize) }
}

#[inline(always)]
fn is_watched(device: u32) -> bool {
    WATCHED_MOUNTS.get(mount_slot(device)) == Some(&device)
}

#[inline(always)]
fn device_of(inode: impl Struct) -> u32 {
    inode.follow(offset!(file.inode_super)).get(offset!(file.super_device))
}

#[inline(always)]
fn stripe_of(inode: Address, device: u32, job: u32) -> Option<&'static mut Stripe> {
    volumes::stripe(job, inode.follow(offset!(file.inode_super)), device)
}

#[inline(never)]
fn note_call(job: u32, inode: Address, is_an_operation: bool) {
    let device = device_of(inode);
    if job == 0 || device == 0 {
        return;
    }
    let (id, call) = (current_thread(), registers().get::<u32>(offset!(calls.regs_number)));
    let thread = slot_of(id);
    if thread.waiting_job == 0 {
        (thread.id, thread.device, thread.call) = (id, device, call);
    }
    if is_an_operation && let Some(stripe) = stripe_of(inode, device, job) {
        let halves = if lists!(calls.with_two_paths, call) { 1 } else { 2 };
        volumes::add(stripe, VolumeKey { job, device }, Total::HalfOperations, halves);
    }
}

/// Apart, so that a look-up elsewhere saves and restores fewer registers.
#[inline(never)]
fn note_lookup() {
    let job = likely_job_id();
    if job == 0 {
        return;
    }
    let lookup = current_task().follow(offset!(calls.task_lookup));
    // Some kernels pass `fstat` through here, with an empty path, and others do not.
    let path = lookup.follow(offset!(calls.lookup_name)).follow(offset!(calls.name_text));
    note_call(job, lookup.follow(offset!(calls.lookup_inode)), path.get::<u8>(0) != 0);
}

#[fentry]
fn path_looked_up(ctx: FEntryContext) -> i32 {
    if is_watched(device_of(Typed(ctx.arg(0)).follow(offset!(calls.lookup_inode)))) {
        note_lookup();
        return 0;
    }
    let id = current_thread();
    let thread = slot_of(id);
    if thread.id == id && thread.call != NO_CALL {
        thread.call = NO_CALL;
    }
    0
}

#[fentry]
fn folder_listed(ctx: FEntryContext) -> i32 {
    let inode = Typed(ctx.arg(0)).follow(offset!(file.inode));
    if is_watched(device_of(inode)) {
        note_call(likely_job_id(), inode.address(), true);
    }
    0
}

/// For the current thread, whose slot is free.
#[inline(never)]
fn begin_wait(thread: &mut Thread) {
    let (job, id, task) = (likely_job_id(), current_thread(), current_task());
    if job == 0 || task.get::<u64>(offset!(calls.task_job_control)) & FREEZING != 0 {
        return;
    }
    let (lookup, registers) = (task.follow(offset!(calls.task_lookup)), registers());
    let call: u32 = registers.get(offset!(calls.regs_number));
    let inode = if lookup.0 != 0 {
        lookup.follow(offset!(calls.lookup_inode))
    } else if lists!(calls.with_a_descriptor, call) {
        open_file(registers.get(offset!(calls.regs_first_argument))).follow(offset!(file.inode))
    } else {
        Address(0)
    };
    let device = match file_type(inode) {
        REGULAR_FILE | DIRECTORY => device_of(inode),
        // A file has lost its descriptor by the time that closing it waits for its writes.
        _ if inode.0 == 0
            && thread.id == id
            && call != NO_CALL
            && (call == thread.call || lists!(calls.closing_files, call)) =>
        {
            thread.device
        }
        _ => return,
    };
    if !is_watched(device) {
        return;
    }
    if inode.0 != 0 && offset!(calls.may_allocate) != 0 {
        stripe_of(inode, device, job);
    }
    if let Some(stripe) = volumes::known_stripe(job, device) {
        atomic_add(&mut stripe.calls.waits.0, WaitSum::end_at(now()).wrapping_neg());
        *thread = Thread { id, device, call, waiting_job: job };
    }
}

#[inline(never)]
fn end_wait(thread: &mut Thread) {
    if let Some(stripe) = volumes::known_stripe(thread.waiting_job, thread.device) {
        atomic_add(&mut stripe.calls.waits.0, WaitSum::end_at(now()));
    }
    thread.waiting_job = 0;
}

#[btf_tracepoint]
fn thread_switched(ctx: BtfTracePointContext) -> i32 {
    let (is_preempted, task) = (ctx.arg::<u64>(0) as u8 != 0, Typed(ctx.arg(1)));
    let (state, id) = (task.get::<u32>(offset!(calls.task_state)), task.get(offset!(calls.task_id)));
    let thread = slot_of(id);
    if thread.waiting_job != 0 && thread.id == id {
        // Its wake-up went unseen.
        end_wait(thread);
    }
    if is_preempted || state & (INTERRUPTIBLE | UNINTERRUPTIBLE) == 0 || thread.waiting_job != 0 {
        return 0;
    }
    // Pipes, sockets and locks are waited for interruptibly, and most of those waits stop here.
    if state & UNINTERRUPTIBLE != 0 || thread.id == id || task.follow(offset!(calls.task_lookup)).0 != 0 {
        begin_wait(thread);
    }
    0
}

/// The time from here until it runs is a wait for a CPU.
#[btf_tracepoint]
fn thread_woken(ctx: BtfTracePointContext) -> i32 {
    let id = Typed(ctx.arg(0)).get(offset!(calls.task_id));
    let thread = slot_of(id);
    if thread.waiting_job != 0 && thread.id == id {
        end_wait(thread);
    }
    0
}
