//! Counts each job's operations on the watched mounts, and the time that its threads sleep in calls to them.
//!
//! Hooks: entry to `terminate_walk`, which ends every look-up of a path, failed or not, and to `iterate_dir`; entry to and
//! exit from `filemap_fault`, which reads a page of a mapped file; and the tracepoint `sched_switch`. Timing each call
//! would take two more hooks on every call to every file system. Here only a thread that goes to sleep is asked what
//! it waits for.

use aya_ebpf::{
    macros::{btf_tracepoint, fentry, fexit, map},
    maps::Array,
    programs::{BtfTracePointContext, FEntryContext, FExitContext},
};
use slotguard_common::{MOUNT_SLOTS, VolumeKey, WaitSum, mount_slot};

use crate::{
    jobs::likely_job_id,
    kernel::{
        Address, DIRECTORY, FREEZING, INTERRUPTIBLE, REGULAR_FILE, Struct, Typed, UNINTERRUPTIBLE, atomic_add,
        current_task, current_thread, device_of, file_type, lists, now, offset, open_file, registers,
    },
    volumes::{self, Total},
};

const THREAD_SLOTS: u32 = 8192;
const NO_CALL: u32 = u32::MAX;
const IN_A_FAULT: u32 = NO_CALL - 1;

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
    /// The system call in which it did, unless it has looked up a path elsewhere since; or [`IN_A_FAULT`].
    call: u32,
    /// The thread's job while it sleeps in a call to `device`, and otherwise 0.
    waiting_job: u32,
    asleep_since: u64,
    /// The thread's time in run queues until then.
    queued_before: u64,
}

/// No map, which would take longer to index on every look-up of a path.
static mut THREADS: [Thread; THREAD_SLOTS as usize] =
    [const { Thread { id: 0, device: 0, call: 0, waiting_job: 0, asleep_since: 0, queued_before: 0 } };
        THREAD_SLOTS as usize];

#[inline(always)]
fn slot_of(thread: u32) -> &'static mut Thread {
    // SAFETY: the index is within the array, which lasts as long as the programs and holds only integers.
    unsafe { &mut *(&raw mut THREADS).cast::<Thread>().add((thread % THREAD_SLOTS) as usize) }
}

#[inline(always)]
fn is_watched(device: u32) -> bool {
    WATCHED_MOUNTS.get(mount_slot(device)) == Some(&device)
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
        thread.id = id;
        thread.device = device;
        thread.call = call;
    }
    if is_an_operation && let Some(stripe) = volumes::stripe(job, inode, device) {
        let halves = if lists!(calls.with_two_paths, call) { 1 } else { 2 };
        volumes::add(stripe, VolumeKey { job, device }, Total::HalfOperations, halves);
    }
}

/// This is a function of its own, so that a look-up elsewhere saves and restores fewer registers.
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

#[fentry]
fn page_sought(ctx: FEntryContext) -> i32 {
    let area = Address(ctx.arg(0)).follow(offset!(fault.area));
    let inode = area.follow(offset!(fault.area_file)).follow(offset!(file.inode));
    let (device, id) = (device_of(inode), current_thread());
    if !is_watched(device) {
        return 0;
    }
    let (job, thread) = (likely_job_id(), slot_of(id));
    if job != 0 && thread.waiting_job == 0 && volumes::stripe(job, inode, device).is_some() {
        thread.id = id;
        thread.device = device;
        thread.call = IN_A_FAULT;
    }
    0
}

#[fexit]
fn page_found(_: FExitContext) -> i32 {
    let id = current_thread();
    let thread = slot_of(id);
    if thread.id == id && thread.call == IN_A_FAULT {
        thread.call = NO_CALL;
    }
    0
}

/// Begins a wait of the current thread, whose slot must be free.
#[inline(never)]
fn begin_wait(thread: &mut Thread) {
    let (job, id, task) = (likely_job_id(), current_thread(), current_task());
    if job == 0 || task.get::<u64>(offset!(calls.task_job_control)) & FREEZING != 0 {
        return;
    }
    let (lookup, registers) = (task.follow(offset!(calls.task_lookup)), registers());
    let is_in_a_fault = thread.id == id && thread.call == IN_A_FAULT;
    let call = if is_in_a_fault { IN_A_FAULT } else { registers.get(offset!(calls.regs_number)) };
    let inode = if is_in_a_fault {
        Address(0)
    } else if lookup.0 != 0 {
        lookup.follow(offset!(calls.lookup_inode))
    } else if lists!(calls.with_a_descriptor, call) {
        open_file(registers.get(offset!(calls.regs_first_argument))).follow(offset!(file.inode))
    } else {
        Address(0)
    };
    let device = match file_type(inode) {
        REGULAR_FILE | DIRECTORY => device_of(inode),
        // A mapped file needs no descriptor, and a file has lost its own by the time that closing it waits for its writes.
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
        volumes::stripe(job, inode, device);
    }
    if let Some(stripe) = volumes::known_stripe(job, device) {
        let queued_before = task.get(offset!(calls.task_queued_for));
        *thread = Thread { id, device, call, waiting_job: job, asleep_since: now(), queued_before };
        atomic_add(&mut stripe.calls.waits.0, WaitSum::end_at(thread.asleep_since).wrapping_neg());
    }
}

/// Ends the wait of a thread that is about to run. Its time in the queue since it was woken was a wait for a CPU.
#[inline(never)]
fn end_wait(thread: &mut Thread, task: Address) {
    let queued_at: u64 = task.get(offset!(calls.task_queued_at));
    let queue = task.follow(offset!(calls.task_fair_queue)).follow(offset!(calls.fair_queue_owner));
    let in_this_queue =
        if queued_at == 0 { 0 } else { queue.get::<u64>(offset!(calls.queue_clock)).saturating_sub(queued_at) };
    let in_others = task.get::<u64>(offset!(calls.task_queued_for)).wrapping_sub(thread.queued_before);
    if let Some(stripe) = volumes::known_stripe(thread.waiting_job, thread.device) {
        let woken_at = now().saturating_sub(in_this_queue.wrapping_add(in_others)).max(thread.asleep_since);
        atomic_add(&mut stripe.calls.waits.0, WaitSum::end_at(woken_at));
    }
    thread.waiting_job = 0;
}

/// Every switch on the node comes here. A second hook, on wake-ups, would double what they all pay.
#[btf_tracepoint]
fn thread_switched(ctx: BtfTracePointContext) -> i32 {
    let (is_preempted, task, next) = (ctx.arg::<u64>(0) as u8 != 0, Typed(ctx.arg(1)), Typed(ctx.arg(2)));
    let id = next.get(offset!(calls.task_id));
    let thread = slot_of(id);
    if thread.waiting_job != 0 && thread.id == id {
        end_wait(thread, next.address());
    }

    let state: u32 = task.get(offset!(calls.task_state));
    if is_preempted || state & (INTERRUPTIBLE | UNINTERRUPTIBLE) == 0 {
        return 0;
    }
    let id = task.get(offset!(calls.task_id));
    let thread = slot_of(id);
    // Pipes, sockets and locks are waited for interruptibly, and most of those waits stop here.
    if thread.waiting_job == 0
        && (state & UNINTERRUPTIBLE != 0 || thread.id == id || task.follow(offset!(calls.task_lookup)).0 != 0)
    {
        begin_wait(thread);
    }
    0
}
