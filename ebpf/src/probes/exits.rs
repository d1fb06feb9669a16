//! Tells of the exit of a job's main process, so that the job's figures can be read a last time before its scheduler
//! reports its end.

use aya_ebpf::{macros::map, maps::RingBuf};
use slotguard_common::{MainExit, job_event};

use crate::{
    jobs::{Job, tell_agent},
    kernel::{Address, Struct, now, offset},
};

/// Apart from the other events, since its reader must not wait for the agent's loop.
#[map]
static MAIN_EXITS: RingBuf = RingBuf::with_byte_size(64 << 10, 0);

/// `task` is the last thread of its process.
#[inline(always)]
pub fn note(job: &Job, task: Address, status: u32) {
    let pid: u32 = task.get(offset!(task.tgid));
    let is_first = pid == job.counters.first_pid;
    if is_first {
        tell_agent(job_event::FIRST_EXITED, job.id, status, Address(0));
    } else if !leads_a_pid_namespace(task) {
        return;
    }
    let parent = task.follow(offset!(task.parent)).get(offset!(task.tgid));
    // It fills up only while nobody reads it.
    if let Some(mut event) = MAIN_EXITS.reserve::<MainExit>(0) {
        event.write(MainExit { job: job.id, at: now(), pid, parent, status, is_first: is_first.into() });
        event.submit(0);
    }
}

/// As a container's main process does.
#[inline(always)]
fn leads_a_pid_namespace(task: Address) -> bool {
    let pid = task.follow(offset!(task.group_leader)).follow(offset!(task.pid));
    let level: u32 = pid.get(offset!(task.pid_level));
    level > 0 && pid.get::<u32>(offset!(task.pid_number) + level * offset!(task.pid_number_step)) == 1
}
