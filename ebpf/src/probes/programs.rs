//! Adds up each program's runs, CPU time and peak of memory, for each job.
//!
//! Hooks: the tracepoints `sched_process_exec`, `sched_process_exit` and `sched_process_free`, and a `cpu-clock` perf event
//! on every CPU. Each adds what the kernel has counted for a thread since the last, so the sums are exact once a thread has
//! gone, and the clock only keeps them up to date. `memory` tells of the sizes of processes.

use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST},
    helpers::generated::bpf_probe_read_kernel_str,
    macros::{btf_tracepoint, map, perf_event},
    maps::HashMap,
    programs::{BtfTracePointContext, PerfEventContext},
};
use slotguard_common::{MAX_JOBS, PROGRAM_PLACES, ProgramName, ProgramTable, ProgramUse, Run, ThreadCharge, lost};

use crate::{
    jobs::current_job,
    kernel::{Address, Struct, atomic_add, count_lost, current_task, entry, now, offset},
};

/// The places that a program may have, from the one that its name's hash gives.
const PLACES_TRIED: usize = 8;
/// In the contest for a place, a page of memory weighs as much as this many nanoseconds of CPU time.
const NANOSECONDS_PER_PAGE: u64 = 1 << 18;

#[map]
static PROGRAMS: HashMap<u64, ProgramTable> = HashMap::with_max_entries(MAX_JOBS, BPF_F_NO_PREALLOC);
/// By the address of the thread's task.
#[map]
static THREAD_CHARGES: HashMap<u64, ThreadCharge> = HashMap::with_max_entries(131_072, BPF_F_NO_PREALLOC);

static NO_PROGRAMS: ProgramTable = ProgramTable::EMPTY;

#[inline(always)]
fn own_name(task: Address) -> ProgramName {
    let mut name = ProgramName::default();
    let source = task.0.wrapping_add(offset!(task.name).into()) as *const _;
    // SAFETY: the helper checks the source, and writes at most the size of `name`.
    unsafe { bpf_probe_read_kernel_str((&raw mut name).cast(), size_of::<ProgramName>() as u32, source) };
    name
}

/// The run of the task's process. Its name is the one that the process got at its exec, or that its parent did, since a
/// program can rename itself and its threads.
#[inline(never)]
fn find_run(task: Address, run: &mut Run) {
    let leader = task.follow(offset!(task.group_leader));
    if let Some(known) = entry(&THREAD_CHARGES, &leader.0) {
        *run = known.run;
        return;
    }
    *run = Run { name: own_name(leader), began_at: leader.get(offset!(task.start_time)) };
    let parent = leader.follow(offset!(task.parent)).follow(offset!(task.group_leader));
    if leader.get::<u32>(offset!(task.execs)) == parent.get::<u32>(offset!(task.execs))
        && let Some(known) = entry(&THREAD_CHARGES, &parent.0)
    {
        run.name = known.run.name;
    }
}

/// The index of the program's place. A new program takes that of the least of its rivals, whose use passes to the others.
/// Should two CPUs take one place at the same instant, one run counts under the wrong name.
#[inline(never)]
fn place_of(table: &mut ProgramTable, name: &ProgramName) -> usize {
    let hash = (name.0 ^ name.1.rotate_left(29)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let first = (hash >> (64 - PROGRAM_PLACES.ilog2())) as usize;
    let (mut least, mut least_weight) = (first, u64::MAX);
    for step in 0..PLACES_TRIED {
        let index = (first + step) % PROGRAM_PLACES;
        let place = &table.places[index];
        if (place.name.0 ^ name.0) | (place.name.1 ^ name.1) == 0 {
            return index;
        }
        let weight = place.runs + place.cpu_nanoseconds + place.peak_pages * NANOSECONDS_PER_PAGE;
        if weight < least_weight {
            (least, least_weight) = (index, weight);
        }
    }
    // Linux 6.1 forgets the bounds of an index that has been on the stack, so the compiler must not leave out the remainder.
    let (place, others) = (&mut table.places[core::hint::black_box(least) % PROGRAM_PLACES], &mut table.others);
    let old = core::mem::replace(place, ProgramUse { name: *name, ..ProgramUse::default() });
    atomic_add(&mut others.runs, old.runs);
    atomic_add(&mut others.cpu_nanoseconds, old.cpu_nanoseconds);
    others.peak_pages = others.peak_pages.max(old.peak_pages);
    least
}

#[inline(always)]
fn use_of<'a>(table: &'a mut ProgramTable, name: &ProgramName) -> &'a mut ProgramUse {
    let index = core::hint::black_box(place_of(table, name));
    &mut table.places[index % PROGRAM_PLACES]
}

#[inline(always)]
fn note_run_time(program: &mut ProgramUse, task: Address, run: &Run) {
    if program.peak_pid == task.get::<u32>(offset!(task.tgid)) {
        program.peak_run_seconds = (now().wrapping_sub(run.began_at) / 1_000_000_000) as u32;
    }
}

/// Adds the thread's CPU time since the last call to its program's.
#[inline(always)]
fn charge(thread: &mut ThreadCharge, task: Address, table: &mut ProgramTable) {
    let total: u64 = task.get(offset!(task.cpu_time));
    let uncharged = total.saturating_sub(core::mem::replace(&mut thread.charged_nanoseconds, total));
    let program = use_of(table, &thread.run.name);
    atomic_add(&mut program.cpu_nanoseconds, uncharged);
    note_run_time(program, task, &thread.run);
}

/// A process's time from its fork to its exec goes to the new program, unless the clock has seen the process meanwhile.
#[inline(always)]
fn charge_current(is_an_exec: bool) {
    let Some(job) = current_job() else { return };
    let (job, task) = (job.id, current_task());
    if PROGRAMS.get_ptr(job).is_none() {
        #[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would not fit on a probe's stack")]
        let _ = PROGRAMS.insert(job, &NO_PROGRAMS, BPF_NOEXIST.into());
    }
    if THREAD_CHARGES.get_ptr(task.0).is_none() {
        let mut new = ThreadCharge { job, run: Run::default(), charged_nanoseconds: 0 };
        match is_an_exec {
            true => new.run.name = own_name(task),
            false => find_run(task, &mut new.run),
        }
        let _ = THREAD_CHARGES.insert(task.0, new, BPF_NOEXIST.into());
    }
    let Some(table) = entry(&PROGRAMS, &job) else { return count_lost(lost::PROGRAMS) };
    let Some(thread) = entry(&THREAD_CHARGES, &task.0) else { return count_lost(lost::PROGRAMS) };
    thread.job = job;
    charge(thread, task, table);
    if is_an_exec {
        thread.run = Run { name: own_name(task), began_at: now() };
        atomic_add(&mut use_of(table, &thread.run.name).runs, 1);
    }
}

/// Notes the anonymous pages of the current process.
#[inline(never)]
pub fn note_memory(job: u64, pages: i64) {
    let (Some(table), task) = (entry(&PROGRAMS, &job), current_task()) else { return };
    let mut run = Run::default();
    find_run(task, &mut run);
    let program = use_of(table, &run.name);
    if pages > program.peak_pages as i64 {
        program.peak_pages = pages as u64;
        program.peak_pid = task.get(offset!(task.tgid));
        note_run_time(program, task, &run);
    }
}

#[btf_tracepoint]
fn program_started(_: BtfTracePointContext) -> i32 {
    charge_current(true);
    0
}

#[perf_event]
fn program_sampled(_: PerfEventContext) -> u32 {
    charge_current(false);
    0
}

#[btf_tracepoint]
fn program_exited(_: BtfTracePointContext) -> i32 {
    charge_current(false);
    0
}

/// Only now has the kernel counted the thread's last slice of time, which for a short program is most of it.
#[btf_tracepoint]
fn program_freed(ctx: BtfTracePointContext) -> i32 {
    let task = Address(ctx.arg(0));
    let Some(thread) = entry(&THREAD_CHARGES, &task.0) else { return 0 };
    if let Some(table) = entry(&PROGRAMS, &thread.job) {
        let uncharged = task.get::<u64>(offset!(task.cpu_time)).saturating_sub(thread.charged_nanoseconds);
        atomic_add(&mut use_of(table, &thread.run.name).cpu_nanoseconds, uncharged);
    }
    let _ = THREAD_CHARGES.remove(task.0);
    0
}
