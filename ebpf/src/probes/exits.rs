//! Tells of the exit of a job's main process, so that the job's figures can be read a last time before its scheduler
//! reports its end.

use aya_ebpf::{macros::map, maps::RingBuf};
use slotguard_common::{MainExit, job_event};

use crate::{
    jobs::{Job, tell_agent},
    kernel::{Address, Struct, now, offset},
};

/// In the flags of a process's signals: it is the first of a pid namespace, such as a container's.
const UNKILLABLE: u32 = 0x40;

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
    } else if task.follow(offset!(task.signal)).get::<u32>(offset!(task.signal_flags)) & UNKILLABLE == 0 {
        return;
    }
    let parent = task.follow(offset!(task.parent)).get(offset!(task.tgid));
    // It fills up only while nobody reads it.
    if let Some(mut event) = MAIN_EXITS.reserve::<MainExit>(0) {
        event.write(MainExit { job: job.id, at: now(), pid, parent, status, is_first: is_first.into() });
        event.submit(0);
    }
}
