//! The fork gate: stops a bomb at its task limit or its memory limit, with no help from the agent.
//!
//! Hooks: entry to and exit from `kernel_clone`, and entry to `mem_cgroup_out_of_memory` and to `out_of_memory`.

use aya_ebpf::{
    helpers::generated::bpf_send_signal,
    macros::{fentry, fexit, kprobe},
    programs::{FEntryContext, FExitContext, ProbeContext},
};
use slotguard_common::{
    ABSENT, Closure, Gate,
    closure_cause::IN_A_PAYLOAD,
    job_event,
    payloads::{STOP, TELL},
};
use slotguard_ebpf::{
    bomb::{self, Tasks},
    lineage,
};

use crate::{
    failures,
    jobs::{
        GATES, Job, SETTINGS, ancestor_id, cgroup_id, cgroup_of_task, current_job, is_unified, likely_job, tell_agent,
    },
    kernel::{Address, SIGKILL, SIGSTOP, Struct, atomic_add, current_task, entry, offset},
    payloads,
    processes::{Processes, process_key},
};

const EAGAIN: i32 = 11;

/// How many sub-cgroups with task limits of their own are passed on the way up to the job's.
const MAX_DEPTH: usize = 8;

#[inline(always)]
fn is_of_job(controller_state: Address, job: u64) -> bool {
    let cgroup = controller_state.follow(offset!(cgroup.state_cgroup));
    cgroup_id(cgroup) == job && is_unified(cgroup)
}

/// The address of the job's `pids_cgroup`, or 0.
#[inline(never)]
fn pids_controller(job: u64) -> u64 {
    if offset!(pids.css_set_state) == ABSENT {
        return 0;
    }
    let mut state = current_task().follow(offset!(cgroup.task_css_set)).follow(offset!(pids.css_set_state));
    for _ in 0..MAX_DEPTH {
        if is_of_job(state, job) {
            return state.0;
        }
        state = state.follow(offset!(cgroup.state_parent));
    }
    0
}

/// The controller's count has the zombies too, and is right for a job that the probes met late.
#[inline(always)]
fn tasks(job: &Job) -> Tasks {
    match Address(pids_controller(job.id)) {
        Address(0) => Tasks { current: job.counters.live, max: i32::MAX },
        pids => Tasks {
            current: pids.get::<i64>(offset!(pids.current)) as i32,
            max: pids.get::<i64>(offset!(pids.max)) as i32,
        },
    }
}

/// Whether the gate is closed and armed for the current process. Tells the agent when it closes. `child` is the key of
/// the process that it has just made, or 0.
#[inline(always)]
fn is_barred(job: &mut Job, child: u64, judge: impl FnOnce(&Gate, &Job, bool) -> Closure) -> bool {
    let Some(gate) = entry(&GATES, &job.id) else { return false };
    if !job.counters.closure.closes(gate) {
        let in_a_payload = gate.payloads >= TELL && payloads::current().is_some();
        let mut closure = judge(gate, job, in_a_payload);
        if closure.cause == 0 {
            return false;
        }
        closure.cause |= if in_a_payload { IN_A_PAYLOAD } else { 0 };
        job.counters.closure = closure;
        tell_agent(job_event::GATE_CLOSED, job.id, 0, Address(0));
    }
    if job.counters.closure.cause & IN_A_PAYLOAD == 0 {
        return gate.armed != 0;
    }
    is_payload_barred(job.id, gate.serial, child) && gate.payloads == STOP
}

/// A payload is barred from when one of its multiplying copies forks or is born. The agent tells from the counts which
/// payload is the bomb.
#[inline(never)]
fn is_payload_barred(job: u64, serial: u32, child: u64) -> bool {
    let Some(payload) = payloads::current() else { return false };
    if payload.serial != serial {
        if !lineage::is_in_brood(&Processes, process_key(current_task(), job))
            && !lineage::is_in_brood(&Processes, child)
        {
            return false;
        }
        payload.serial = serial;
        payload.barred = 0;
    }
    atomic_add(&mut payload.barred, 1);
    true
}

#[inline(always)]
fn signal_current_process(signal: u32) {
    // SAFETY: the helper takes an integer, and refuses kernel threads and init.
    unsafe { bpf_send_signal(signal) };
}

#[inline(always)]
fn is_fork_barred(job: &mut Job, child: u64) -> bool {
    is_barred(job, child, |gate, job, in_a_payload| {
        bomb::at_a_fork(gate, &job.counters.family, in_a_payload, || tasks(job))
    })
}

/// Stops a barred process that has just made `child`. This is the only brake where the hook on a fork's entry is
/// refused or skipped.
#[inline(always)]
pub fn stop_after_a_fork(job: &mut Job, child: u64) {
    // A payload's fork that has passed the gate shows that its next will meet it too, and count there as waiting.
    if is_fork_barred(job, child) && entry(&GATES, &job.id).is_some_and(|gate| gate.forks_under_way <= 0) {
        signal_current_process(SIGSTOP);
    }
}

/// With a signal pending, the kernel abandons the fork before it makes anything, and starts it again if the process
/// is ever continued. The process sees no error, so it cannot exit on one and pass for a completed job.
#[inline(always)]
fn enter_fork() {
    let Some(mut job) = current_job() else { return };
    let is_stopped = is_fork_barred(&mut job, 0);
    if is_stopped {
        signal_current_process(SIGSTOP);
        atomic_add(&mut job.counters.turned_back, 1);
    }
    count_a_payloads_fork(job.id, 1, is_stopped.into());
}

#[fentry]
fn fork_entered(_: FEntryContext) -> i32 {
    enter_fork();
    0
}

/// In place of `fork_entered` on a kernel that preempts probes. A preempted probe can wait behind the whole bomb, and is
/// skipped meanwhile. A kprobe is never preempted.
#[kprobe]
fn fork_trapped(_: ProbeContext) -> u32 {
    enter_fork();
    0
}

#[fexit]
fn fork_returned(ctx: FExitContext) -> i32 {
    let Some(job) = current_job() else { return 0 };
    if ctx.arg::<i32>(1) == -EAGAIN {
        failures::note_refusal(job.counters);
    }
    count_a_payloads_fork(job.id, -1, 0);
    0
}

/// Does nothing for a process that is in no payload.
#[inline(never)]
fn count_a_payloads_fork(job: u64, under_way: i32, waiting: u32) {
    if SETTINGS.get(0).is_some_and(|settings| likely_job(settings).is_in_a_payload())
        && let Some(gate) = entry(&GATES, &job)
        // A fork can have begun under the last serial.
        && gate.forks_under_way + under_way >= 0
    {
        atomic_add(&mut gate.forks_under_way, under_way);
        atomic_add(&mut gate.forks_waiting, waiting);
    }
}

/// Whether the exhausted cgroup lies above the job's, and has the limit that the job's steps share.
#[inline(always)]
fn is_shared_limit(exhausted: Address, job: u64) -> bool {
    let cgroup = exhausted.follow(offset!(cgroup.state_cgroup));
    let Some(gate) = entry(&GATES, &job).filter(|gate| gate.memory_limit_above != 0) else { return false };
    let (level, own) = (cgroup.get::<u32>(offset!(cgroup.level)) as u8, cgroup_of_task(current_task()));
    ancestor_id(own, level) == cgroup_id(cgroup)
        && ancestor_id(own, level.wrapping_add(gate.memory_limit_above as u8)) == job
        && is_unified(cgroup)
}

/// The OOM killer would end the whole job, with no word of a bomb. It stands down for a process that is dying already.
#[inline(always)]
fn forestall_the_oom_killer(exhausted: Address) -> i32 {
    if let Some(mut job) = current_job()
        && (is_of_job(exhausted, job.id) || is_shared_limit(exhausted, job.id))
        && is_barred(&mut job, 0, |gate, job, _| bomb::out_of_memory(gate, &job.counters.family, tasks(job)))
        && lineage::is_one_of_many(&Processes, process_key(current_task(), job.id))
    {
        signal_current_process(SIGKILL);
    }
    0
}

/// From here the kernel spares every dying process, or drops its wait for the OOM killer's lock.
#[fentry]
fn memory_exhausted(ctx: FEntryContext) -> i32 {
    forestall_the_oom_killer(Address(ctx.arg(0)))
}

/// A kernel that preempts probes can skip the one above. This one runs under the OOM killer's lock, so no other call of
/// it is ever under way.
#[fentry]
fn victim_sought(ctx: FEntryContext) -> i32 {
    forestall_the_oom_killer(Address(ctx.arg(0)).follow(offset!(memory.exhausted_cgroup)))
}
