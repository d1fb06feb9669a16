use serde::{Deserialize, Serialize};

use super::Sample;

/// A job's running totals at one moment: all that the rules about progress see, and one line of a trace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pulse {
    /// Seconds, on a clock that never jumps.
    pub at: f64,
    /// It is suspended, frozen or waiting for a claim.
    pub paused: bool,
    /// It has a cpuset, so it gets no CPU that it was not given or lent.
    pub placed: bool,
    pub cpu: Option<f64>,
    pub system_cpu: Option<f64>,
    pub cpu_stall: Option<f64>,
    pub read: Option<f64>,
    pub written: Option<f64>,
    pub socket_mark: Option<f64>,
    pub processes: Option<f64>,
    pub failed_exits: Option<f64>,
    pub crashes: Option<f64>,
    pub refused: Option<f64>,
    pub refused_at_a_cap: Option<f64>,
    pub swarm: Option<u32>,
    pub thrashed: Option<f64>,
    /// Memory that is not page cache, as a share of the `memory.high` that slotguard set.
    pub memory_share: Option<f64>,
    pub tasks: Option<u64>,
    /// As a share of the task limit.
    pub peak_tasks_share: Option<f64>,
    pub waits: Option<Waits>,
}

/// How many of a job's threads were in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Waits {
    pub runnable: u32,
    /// Any wait that ends by itself.
    pub timer: u32,
    /// A lock or a pipe that only the job itself can release or serve.
    pub lock: u32,
    pub pipe: u32,
    pub uninterruptible: u32,
    pub stopped: u32,
    pub child: u32,
    /// On a signal.
    pub other: u32,
    /// On a socket, or on anything else that someone outside the job can bring about.
    pub outside: u32,
}

impl Pulse {
    pub fn of(
        sample: &Sample,
        at: f64,
        paused: bool,
        placed: bool,
        memory_high: Option<u64>,
        waits: Option<Waits>,
    ) -> Self {
        let number = |count: Option<u64>| count.map(|count| count as f64);
        let share = |part: Option<u64>, whole: Option<u64>| Some(number(part)? / number(whole)?.max(1.0));
        // What passes through a mapping shows only at the block device.
        let with_block = |file: Option<u64>, block: Option<u64>| number(Some(file? + block.unwrap_or(0)));
        let (signs, forks) = (&sample.signs, &sample.forks);
        Self {
            at,
            paused: paused || signs.is_frozen,
            placed,
            cpu: sample.cpu_seconds,
            system_cpu: signs.system_cpu_seconds,
            cpu_stall: sample.pressure.cpu_seconds,
            read: with_block(sample.io.read_bytes, sample.block.read_bytes),
            written: with_block(sample.io.write_bytes, sample.block.write_bytes),
            socket_mark: number(signs.socket_mark),
            processes: number(forks.processes),
            failed_exits: number(signs.failed_exits),
            crashes: number(signs.crashes),
            refused: number(forks.refused),
            refused_at_a_cap: number(signs.refused_at_a_cap),
            swarm: sample.shape.map(|shape| shape.swarm),
            thrashed: signs.thrashed_seconds,
            memory_share: share(signs.unreclaimable_bytes, memory_high),
            tasks: forks.live,
            peak_tasks_share: share(forks.peak, forks.limit),
            waits,
        }
    }
}
