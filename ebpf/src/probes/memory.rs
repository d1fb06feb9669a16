//! Tells the agent when a job's memory rises, so that no peak falls between two readings, and names the OOM killer's
//! victims. The cgroup's own figures are of no use here: the kernel adds them up only when someone reads them.
//!
//! Hooks: a `cpu-clock` perf event on every CPU, and entry to `exit_mmap` and to `__oom_kill_process`.

use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST},
    macros::{fentry, map, perf_event},
    maps::HashMap,
    programs::{FEntryContext, PerfEventContext},
};
use slotguard_common::{JobCounters, MemoryCounters, job_event};

use crate::{
    jobs::{JOBS, current_job, job_of_task, tell_agent},
    kernel::{Address, Struct, atomic_add, copy_name, current_task, entry, now, offset},
};

/// A rise matters from this many pages on, and from one part in `1 << RISE_SHIFT`.
const LEAST_RISE: i64 = 2048;
const RISE_SHIFT: u32 = 5;
/// Pages that forks share make the sum too high, which must not hide a true peak for ever.
const HIGH_LASTS_NANOSECONDS: u64 = 60_000_000_000;

const FORKED_WITHOUT_EXEC: u32 = 0x40;

#[repr(C)]
struct Sampled {
    job: u64,
    pages: i64,
}

/// The last sample of each address space, by the address of its `mm_struct`.
#[map]
static ADDRESS_SPACES: HashMap<u64, Sampled> = HashMap::with_max_entries(16_384, BPF_F_NO_PREALLOC);

#[inline(always)]
fn measure(memory: &mut MemoryCounters, space: Address) -> i64 {
    let pages = space.get(offset!(memory.anonymous_pages));
    if pages > memory.largest {
        memory.largest = pages;
    }
    pages
}

/// Until its exec, the job's first process has the memory of whoever started it. It can be in the job's cgroup a moment
/// before the probes have its id.
#[inline(always)]
fn is_the_launcher(job: &JobCounters, task: Address) -> bool {
    (job.first_pid == 0 || task.get::<u32>(offset!(task.tgid)) == job.first_pid)
        && task.get::<u32>(offset!(task.flags)) & FORKED_WITHOUT_EXEC != 0
}

#[perf_event]
fn memory_sampled(_: PerfEventContext) -> u32 {
    let Some(job) = current_job() else { return 0 };
    let task = current_task();
    let space = task.follow(offset!(task.mm));
    if space.0 == 0 || is_the_launcher(job.counters, task) {
        return 0;
    }
    let memory = &mut job.counters.memory;
    let pages = measure(memory, space);
    let rise = match entry(&ADDRESS_SPACES, &space.0) {
        Some(sampled) => pages - core::mem::replace(&mut sampled.pages, pages),
        None if ADDRESS_SPACES.insert(space.0, Sampled { job: job.id, pages }, BPF_NOEXIST.into()).is_ok() => pages,
        None => 0,
    };
    if rise == 0 {
        return 0;
    }
    let (before, now) = (memory.sum, now());
    atomic_add(&mut memory.sum, rise);
    if before < memory.told_sum && now > memory.told_at + HIGH_LASTS_NANOSECONDS {
        memory.told_sum = before;
        memory.told_at = now;
    }
    if memory.sum > memory.told_sum + LEAST_RISE.max(memory.told_sum >> RISE_SHIFT) {
        memory.told_sum = memory.sum;
        memory.told_at = now;
        tell_agent(job_event::GREW, job.id, 0, Address(0));
    }
    0
}

#[fentry]
fn memory_freed(ctx: FEntryContext) -> i32 {
    let space = Address(ctx.arg(0));
    // The last to let go of it may be a reader of `/proc`, in a job of its own, which has its own memory still.
    if current_task().follow(offset!(task.mm)).0 == 0
        && let Some(job) = current_job()
        && !is_the_launcher(job.counters, current_task())
    {
        measure(&mut job.counters.memory, space);
        // It may have given back most of its memory on the way out.
        let pages = space.get::<i64>(offset!(memory.most_pages)) - space.get::<i64>(offset!(memory.file_pages));
        if pages > job.counters.largest_before_exit {
            job.counters.largest_before_exit = pages;
        }
    }
    if let Some(sampled) = entry(&ADDRESS_SPACES, &space.0) {
        if let Some(job) = entry(&JOBS, &sampled.job) {
            atomic_add(&mut job.memory.sum, -sampled.pages);
        }
        let _ = ADDRESS_SPACES.remove(space.0);
    }
    0
}

#[fentry]
fn oom_killing(ctx: FEntryContext) -> i32 {
    let victim = Address(ctx.arg(0));
    let Some(job) = job_of_task(victim) else { return 0 };
    let (memory, pid) = (&mut job.counters.memory, victim.get(offset!(task.tgid)));
    // Where the whole cgroup is killed, the chosen victim comes first, and again among the rest.
    if pid == memory.victim_pid {
        return 0;
    }
    if memory.victim_pid == 0 {
        copy_name(victim, &mut memory.victim_name);
        memory.victim_pid = pid;
    }
    atomic_add(&mut memory.oom_kills, 1);
    0
}
