//! When a job is a fork bomb. A finite tree and a bomb look the same until one of them stops, so shape alone convicts
//! nobody: the job must also have run into a limit that it was given.

use slotguard_common::{Closure, FamilyCounters, Gate, closure_cause, payloads};

/// Under a tiny cap, a few nested subshells would otherwise pass for a bomb.
const FEWEST_COPIES_AT_THE_CAP: i32 = 8;
/// A few large workers run out of memory by their size, not by their number.
const FEWEST_COPIES_OUT_OF_MEMORY: i32 = 32;

/// A job's tasks, as the kernel counts them against `max`.
#[derive(Clone, Copy)]
pub struct Tasks {
    pub current: i32,
    pub max: i32,
}

#[inline(always)]
fn is_multiplying(family: &FamilyCounters, tasks: Tasks) -> bool {
    family.brood * 4 >= tasks.current
}

#[inline(always)]
fn closure(gate: &Gate, cause: u32, tasks: Tasks, copies: i32) -> Closure {
    Closure { cause, serial: gate.serial, tasks: tasks.current, copies }
}

/// The default where the gate stays open. `tasks` costs reads, so it is asked of few jobs.
#[inline(always)]
pub fn at_a_fork(gate: &Gate, family: &FamilyCounters, in_a_payload: bool, tasks: impl FnOnce() -> Tasks) -> Closure {
    let is_swarm_limit = gate.swarm_limit != 0 && family.swarm >= gate.swarm_limit;
    // An early stop is only a suspicion, on which the agent seeks evidence. It cannot wait for a large brood, since most
    // of a young bomb is not yet known for one.
    let stops_early = in_a_payload && gate.payloads == payloads::STOP && gate.spared_share != 0;
    let fewest_copies = if stops_early { 1 } else { FEWEST_COPIES_AT_THE_CAP };
    if gate.task_limit == 0 || (family.brood < fewest_copies && !is_swarm_limit) {
        return Closure::default();
    }
    let tasks = tasks();
    let limit = tasks.max.min(gate.task_limit) as u32;
    let is_due = match stops_early {
        // Hundreds of a bomb's forks can be past the gate and not yet counted, and would take what is spared.
        true => tasks.current + gate.forks_under_way >= (limit - limit / u32::from(gate.spared_share)) as i32,
        false => tasks.current >= limit as i32 && is_multiplying(family, tasks),
    };
    if is_swarm_limit {
        closure(gate, closure_cause::SWARM, tasks, family.swarm)
    } else if is_due {
        closure(gate, closure_cause::TASKS, tasks, family.brood)
    } else {
        Closure::default()
    }
}

/// Decides whether the gate closes for a job that the OOM killer is about to end.
#[inline(always)]
pub fn out_of_memory(gate: &Gate, family: &FamilyCounters, tasks: Tasks) -> Closure {
    if gate.task_limit != 0 && family.brood >= FEWEST_COPIES_OUT_OF_MEMORY && is_multiplying(family, tasks) {
        closure(gate, closure_cause::MEMORY, tasks, family.brood)
    } else {
        Closure::default()
    }
}
