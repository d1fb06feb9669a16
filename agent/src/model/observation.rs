use serde::{Deserialize, Serialize};

use super::Sample;

/// A job's running totals at one moment: all that the rules about progress see, and one line of a trace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Observation {
    /// Seconds, on a clock that never jumps.
    pub at: f64,
    /// The job is suspended or frozen.
    pub paused: bool,
    /// One of the job's processes waits in `slotguard claim`.
    #[serde(default)]
    pub awaits_a_permit: bool,
    /// The job waits for a mount that is slow for all.
    #[serde(default)]
    pub on_slow_mount: bool,
    /// The job has a cpuset, so it gets no CPU that it was not given or lent.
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
    /// The job's peak of tasks, as a share of its task limit.
    pub peak_tasks_share: Option<f64>,
    pub waits: Option<Waits>,
    /// The job's operations on the watched mounts.
    pub operations: Option<f64>,
    /// The CPUs to which `io_storm` has held it.
    pub storm_cap: Option<f64>,
    pub repeated_failures: Option<f64>,
    pub repeated_crashes: Option<f64>,
    pub repeated_seconds: Option<f64>,
    pub refaulted: Option<f64>,
    pub memory_stall: Option<f64>,
    pub io_stall: Option<f64>,
    /// The job's memory with the cache, as a share of its limit, if it has one.
    pub memory_fill: Option<f64>,
    /// The busy seconds for each of the job's GPUs, as of `gpu_read_at`.
    pub gpu_busy: Option<f64>,
    pub gpu_read_at: Option<f64>,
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
    /// Waiting for a signal.
    pub other: u32,
    /// On a socket, or on anything else that someone outside the job can bring about.
    pub outside: u32,
    /// Those of the `uninterruptible` that the kernel keeps waiting for passing `memory.high`.
    #[serde(default)]
    pub memory: u32,
    /// Changes whenever one of those that wait on a `lock` has run.
    #[serde(default)]
    pub lock_mark: u32,
}

impl Observation {
    /// This time is not held against the job.
    pub fn is_excused(&self) -> bool {
        self.paused || self.on_slow_mount
    }

    /// What the sample tells. The caller adds the rest.
    pub fn of(sample: &Sample, memory_high: Option<u64>) -> Self {
        let number = |count: Option<u64>| count.map(|count| count as f64);
        let share = |part: Option<u64>, whole: Option<u64>| Some(number(part)? / number(whole)?.max(1.0));
        // What passes through a mapping shows only at the block device.
        let with_block = |file: Option<u64>, block: Option<u64>| number(Some(file? + block.unwrap_or(0)));
        let (details, forks) = (&sample.details, &sample.forks);
        Self {
            paused: details.is_frozen,
            cpu: sample.cpu_seconds,
            system_cpu: details.system_cpu_seconds,
            cpu_stall: sample.pressure.cpu_seconds,
            read: with_block(sample.io.read_bytes, sample.block.read_bytes),
            written: with_block(sample.io.write_bytes, sample.block.write_bytes),
            socket_mark: number(details.socket_mark),
            processes: number(forks.processes),
            failed_exits: number(details.failed_exits),
            crashes: number(details.crashes),
            refused: number(forks.refused),
            refused_at_a_cap: number(details.refused_at_a_cap),
            swarm: sample.shape.map(|shape| shape.swarm),
            thrashed: details.thrashed_seconds,
            memory_share: share(details.unreclaimable_bytes, memory_high),
            tasks: forks.live,
            peak_tasks_share: share(forks.peak, forks.limit),
            operations: number(sample.operations()),
            repeated_failures: number(details.repeated_failures),
            repeated_crashes: number(details.repeated_crashes),
            repeated_seconds: details.repeated_seconds,
            refaulted: number(details.refaulted_bytes),
            memory_stall: sample.pressure.memory_seconds,
            io_stall: sample.pressure.io_seconds,
            memory_fill: share(sample.memory_bytes, memory_high.or(details.memory_max)),
            gpu_busy: sample.gpu.and_then(|gpu| Some(gpu.busy_seconds? / f64::from(gpu.count))),
            ..Self::default()
        }
    }
}
