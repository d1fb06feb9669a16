//! Counts the processes that fail, tells a command that fails again from one that is new, and measures the line of
//! parents above a refused fork. `forks`, `gate` and `io` call it.

use slotguard_common::{JobCounters, MAX_CHAIN, Stripe};

use crate::{
    jobs::current_job,
    kernel::{PIPE, REGULAR_FILE, Struct, atomic_add, copy_name, current_task, file_type, now, offset, open_file},
};

/// A bit for each of SIGILL, SIGABRT, SIGBUS, SIGFPE and SIGSEGV.
const CRASHES: u64 = 1 << 4 | 1 << 6 | 1 << 7 | 1 << 8 | 1 << 11;

/// A file's time is compared in whole seconds, and a read of it is looked at once in each of the agent's ticks.
const NEW_INPUT_SHOWS_WITHIN_NANOSECONDS: u64 = 3_000_000_000;

/// Notes a file that the current job reads. `stripe` is the job's on that file system.
#[inline(always)]
pub fn note_input(stripe: &mut Stripe, inode: impl Struct) {
    let changed = inode.get::<u32>(offset!(file.inode_changed));
    if changed > stripe.calls.newest_input {
        stripe.calls.newest_input = changed;
        note_new_input();
    }
}

#[inline(never)]
fn note_new_input() {
    if let Some(job) = current_job() {
        job.counters.input_changed_at = now();
    }
}

/// Notes that the current process was refused a fork. `command` is a hash of its program, arguments and directory.
#[inline(never)]
pub fn note_exit(job: &mut JobCounters, status: u32, command: u32) {
    let (task, crashes) = (current_task(), CRASHES >> (status & 0x3f) & 1);
    atomic_add(&mut job.failed_exits, 1);
    atomic_add(&mut job.crashes, crashes);

    let repeats = &mut job.repeats;
    let started: u64 = task.follow(offset!(task.group_leader)).get(offset!(task.start_time));
    let lifetime = now().wrapping_sub(started);
    let mut new_time = lifetime;
    if task.get::<u32>(offset!(task.tgid)) == repeats.last_parent {
        // A wrapper that passes on its child's failure is a part of the same try.
        new_time = lifetime.saturating_sub(repeats.last_nanoseconds);
    } else {
        let input = open_file(0).follow(offset!(file.inode));
        // A pipe that is made for each try can carry anything.
        let input: u64 =
            if matches!(file_type(input), REGULAR_FILE | PIPE) { input.get(offset!(file.inode_number)) } else { 0 };
        let command = input << 32 | u64::from(command);
        let has_the_same_input = job.input_changed_at + NEW_INPUT_SHOWS_WITHIN_NANOSECONDS < started;
        repeats.last_was_a_repeat = (command == repeats.last_command && command != 0 && has_the_same_input).into();
        repeats.last_command = command;
    }
    repeats.last_nanoseconds = lifetime;
    repeats.last_parent = task.follow(offset!(task.parent)).get(offset!(task.tgid));
    if repeats.last_was_a_repeat != 0 {
        atomic_add(&mut repeats.failures, 1);
        atomic_add(&mut repeats.crashes, crashes);
        atomic_add(&mut repeats.nanoseconds, new_time);
    }
}

/// For the current process.
#[inline(never)]
pub fn note_refusal(job: &mut JobCounters) {
    atomic_add(&mut job.refused, 1);
    let (task, mut length) = (current_task(), 1);
    let (cgroups, mut ancestor) = (task.follow(offset!(cgroup.task_css_set)), task.follow(offset!(task.parent)));
    while length < MAX_CHAIN && ancestor.follow(offset!(cgroup.task_css_set)) == cgroups {
        length += 1;
        ancestor = ancestor.follow(offset!(task.parent));
    }
    if length > job.chain_length {
        copy_name(task, &mut job.chain_name);
        job.chain_length = length;
    }
}
