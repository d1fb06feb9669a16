//! Counts a job's tasks, and follows the shape of its process tree.
//!
//! Hooks: the tracepoints `task_newtask` or `sched_wakeup_new`, `sched_process_exec`, `sched_process_exit`,
//! `sched_process_free` and `cgroup_attach_task`.
//!
//! A kernel that preempts programs skips some of their calls. A skipped exec or exit would make honest work look like
//! a bomb, so the first is made up for at the process's next fork, and the second when the kernel frees it.

use core::mem::MaybeUninit;

use aya_ebpf::{helpers::generated::bpf_probe_read_user, macros::btf_tracepoint, programs::BtfTracePointContext};
use slotguard_common::{ABSENT, job_event};
use slotguard_ebpf::lineage::{self, Family, ForkSite, Image};

use crate::{
    exits, failures, fuse, gate,
    jobs::{Job, cgroup_id, cgroup_of_task, current_job, is_unified, job_of_cgroup, job_of_task, tell_agent},
    kernel::{Address, Struct, atomic_add, current_task, now, offset, registers},
    payloads,
    processes::{PROCESSES, Processes, process_key},
};

#[inline(always)]
fn mix(hash: u64, word: u64) -> u64 {
    (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
}

/// Hashes up to `WORDS` words of the current process's memory. An `Option` would leave a register undefined on a path
/// that Linux 6.1's verifier cannot rule out, hence `if_unreadable`.
#[inline(always)]
fn hash_user_memory<const WORDS: usize>(seed: u64, address: u64, len: u64, if_unreadable: u32) -> u32 {
    let mut buffer = MaybeUninit::<[u64; WORDS]>::uninit();
    let (words, len) = (buffer.as_mut_ptr().cast::<u64>(), len.min(8 * WORDS as u64) as u32);
    // SAFETY: every word is written before it is read, the helper checks the source, and `len` is within the buffer.
    // Plain zeroing would call `memset`, which goes byte by byte.
    unsafe {
        (0..WORDS).for_each(|index| words.add(index).write_volatile(0));
        if bpf_probe_read_user(words.cast(), len, address as *const _) != 0 {
            return if_unreadable;
        }
        buffer.assume_init_ref().iter().fold(seed, |hash, &word| mix(hash, word)) as u32
    }
}

/// Not inlined, so that its buffer does not share a stack frame with a `Process`.
#[inline(never)]
fn stack_hash() -> u32 {
    let stack_pointer = offset!(task.regs_stack_pointer);
    if stack_pointer == ABSENT {
        return 0;
    }
    let top: u64 = registers().get(stack_pointer);
    // Enough to reach past the C library's frames to the return address in its caller.
    hash_user_memory::<36>(top, top, u64::MAX, 0)
}

#[inline(never)]
fn command_hash(program: u64) -> u32 {
    let task = current_task();
    let mm = task.follow(offset!(task.mm));
    let start: u64 = mm.get(offset!(task.mm_arg_start));
    let len = mm.get::<u64>(offset!(task.mm_arg_end)).wrapping_sub(start);
    let cwd: u64 = task.follow(offset!(task.fs)).get(offset!(task.fs_cwd));
    // Arguments that cannot be read must not look like anyone else's.
    hash_user_memory::<32>(mix(mix(program, cwd), len), start, len, start as u32)
}

#[inline(always)]
fn add_tasks(job: &mut Job, count: i32) {
    atomic_add(&mut job.counters.live, count);
    if job.counters.live > job.counters.peak {
        job.counters.peak = job.counters.live;
    }
}

#[inline(always)]
fn admit(job: &mut Job, task: Address, threads: i32) {
    let pid = task.get(offset!(task.tgid));
    if job.counters.first_pid == 0 {
        job.counters.first_came_at = now();
        job.counters.first_pid = pid;
    } else {
        // It may be the slot's next job, in a cgroup that has outlived the last.
        tell_agent(job_event::ENTERED, job.id, pid, Address(0));
    }
    add_tasks(job, threads);
    lineage::found(&Processes, &mut job.counters.family, job.id, process_key(task, job.id));
}

/// Reads no clone flags, which `sched_wakeup_new` does not give.
#[btf_tracepoint]
fn task_created(ctx: BtfTracePointContext) -> i32 {
    let (child, task) = (Address(ctx.arg(0)), current_task());
    let shares = |field: u32| child.follow(field) == task.follow(field);
    let Some(mut job) = job_of_task(child) else { return 0 };
    if !shares(offset!(cgroup.task_css_set)) && current_job().is_none_or(|creator| creator.id != job.id) {
        admit(&mut job, child, 1);
        return 0;
    }
    add_tasks(&mut job, 1);
    if shares(offset!(task.signal)) {
        atomic_add(&mut job.counters.threads, 1);
        return 0;
    }
    atomic_add(&mut job.counters.processes, 1);
    if payloads::are_counted(job.id) {
        payloads::note_process(job.id, cgroup_id(cgroup_of_task(child)), 1);
    }

    let parent = process_key(task, job.id);
    if PROCESSES.get_ptr(parent).is_none() {
        lineage::found(&Processes, &mut job.counters.family, job.id, parent);
    }
    let missed_an_exec = note_execs(task, parent);
    if missed_an_exec {
        note_image(&mut job, task, parent);
    }
    let site = ForkSite {
        stack: if shares(offset!(task.mm)) { 0 } else { stack_hash() },
        faults: task.get(offset!(task.minor_faults)),
    };
    let child = process_key(child, job.id);
    lineage::fork(&Processes, &mut job.counters.family, parent, child, site);
    gate::stop_after_a_fork(&mut job, child);
    0
}

#[btf_tracepoint]
fn process_executed(_: BtfTracePointContext) -> i32 {
    if let Some(mut job) = current_job() {
        let task = current_task();
        let key = process_key(task, job.id);
        note_execs(task, key);
        note_image(&mut job, task, key);
    }
    0
}

#[inline(always)]
fn note_execs(task: Address, key: u64) -> bool {
    lineage::note_execs(&Processes, key, task.get::<u32>(offset!(task.execs)) as u8)
}

#[inline(always)]
fn note_image(job: &mut Job, task: Address, key: u64) {
    let executable = task.follow(offset!(task.mm)).follow(offset!(task.mm_exe_file));
    let program = mix(0, executable.get(offset!(file.inode)));
    let image = Image { program: program as u32, command: command_hash(program) };
    lineage::exec(&Processes, &mut job.counters.family, key, image);
}

#[btf_tracepoint]
fn task_exited(_: BtfTracePointContext) -> i32 {
    if let Some(job) = current_job() {
        atomic_add(&mut job.counters.live, -1);
        let task = current_task();
        if live_threads(task) == 0 {
            let (key, status) = (process_key(task, job.id), task.get::<u32>(offset!(task.exit_code)));
            if status != 0 {
                failures::note_exit(job.counters, status, Processes.with(key, |process| process.command).unwrap_or(0));
            }
            lineage::exit(&Processes, &mut job.counters.family, key);
            fuse::note_exit(job.id as u32);
            exits::note(&job, task, status);
        }
        if job.counters.live == 0 {
            tell_agent(job_event::EMPTIED, job.id, 0, Address(0));
        }
    }
    0
}

/// Runs in a soft interrupt, which is not preempted.
#[btf_tracepoint]
fn task_freed(ctx: BtfTracePointContext) -> i32 {
    let task = Address(ctx.arg(0));
    if task.follow(offset!(task.group_leader)) == task
        && let Some(job) = job_of_task(task)
        && lineage::exit(&Processes, &mut job.counters.family, process_key(task, job.id))
    {
        atomic_add(&mut job.counters.live, -1);
    }
    0
}

#[inline(always)]
fn live_threads(task: Address) -> i32 {
    task.follow(offset!(task.signal)).get(offset!(task.signal_live))
}

#[btf_tracepoint]
fn task_moved(ctx: BtfTracePointContext) -> i32 {
    let (cgroup, task) = (Address(ctx.arg(0)), Address(ctx.arg(2)));
    if is_unified(cgroup)
        && let Some(mut job) = job_of_cgroup(cgroup)
    {
        if PROCESSES.get_ptr(process_key(task, job.id)).is_none() {
            admit(&mut job, task, live_threads(task));
        }
        if payloads::are_counted(job.id) {
            payloads::note_process(job.id, cgroup_id(cgroup), 0);
        }
    }
    0
}
