//! Keys, values and events of the maps that describe jobs. A job is named by its cgroup's id.

pub const MAX_JOBS: u32 = 8192;
/// Different depths in the cgroup tree at which jobs can sit at once.
pub const MAX_LEVELS: usize = 8;
pub const MAX_NUMA_NODES: usize = 64;
/// File systems counted apart for one job. The rest add up under [`OTHER_DEVICES`].
pub const MAX_VOLUMES_PER_JOB: i32 = 64;
pub const OTHER_DEVICES: u32 = 0;
/// Sub-cgroups of one pilot that are counted apart at once.
pub const MAX_PAYLOADS_PER_JOB: i32 = 1024;
/// Of the maps that an upgrade carries over: those of jobs, gates, processes, payloads, volumes, programs and traffic.
pub const MAPS_VERSION: u32 = 9;
pub const WATCH_PREFIX_LEN: usize = 191;
pub const CGROUP_PATH_LEN: usize = 512;

/// Written by the agent, but for `generation` and `has_fuse_servers`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Settings {
    /// Depths at which jobs sit, deepest first, ended by 0.
    pub levels: [u8; MAX_LEVELS],
    /// A changed file is reported once in each epoch. 0 while no file is followed.
    pub epoch: u32,
    /// Changes whenever what a CPU remembers of cgroups and files may be out of date. The probes add 1, and the agent
    /// more with each write, which is at least once in each epoch.
    pub generation: u32,
    /// 1 once some job has served a file system of its own.
    pub has_fuse_servers: u32,
    /// Values from [`io_hooks`].
    pub io_hooks: u32,
    /// 1 once the reads of ext4, XFS, NFS and FUSE count in the functions to which those pass them on.
    pub reads_are_split: u32,
    /// The file systems on which jobs' growth is counted, ended by 0.
    pub shared_devices: [u32; crate::MAX_SHARED_VOLUMES],
}

/// Which of the hooks on plain reads and writes count. The kernel takes its time to detach one, so it is silenced first.
pub mod io_hooks {
    /// A call can pass both a file system's own hook and the general one, which must then look for the other's mark.
    pub const BOTH: u32 = 1;
    pub const OWN_ARE_SILENT: u32 = 2;
    pub const GENERAL_ARE_SILENT: u32 = 4;
    /// The general hooks report the functions of each file whose kind is not provided for.
    pub const GENERAL_LEARN: u32 = 8;
}

/// New cgroups at `level` whose path starts with `prefix` are registered as jobs by the kernel.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct WatchKey {
    pub level: u8,
    pub prefix: [u8; WATCH_PREFIX_LEN],
}

/// When a job is a fork bomb, and what the kernel does then. The default never closes.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Gate {
    /// A lower `pids.max` counts in its place.
    pub task_limit: i32,
    /// 0 is no limit.
    pub swarm_limit: i32,
    /// 1: a closed gate stops whoever forks. 0: it only tells the agent.
    pub armed: u32,
    /// Changes with the other fields, which opens the gate again.
    pub serial: u32,
    /// One of [`payloads`].
    pub payloads: u32,
    /// Where a payload's bomb is stopped, the gate closes with one in this many of the task limit to spare. 0 spares none.
    pub spared_share: u16,
    /// The cgroup this many levels above the job's has the job's memory limit too, and is usually the first to reach it.
    pub memory_limit_above: u16,
    /// The probes count these two, which start from 0 with each serial: the payloads' forks that have passed the gate and
    /// not yet returned, and those that the closed gate keeps waiting.
    pub forks_under_way: i32,
    pub forks_waiting: u32,
}

/// What is done for each of a job's sub-cgroups. Each includes those before it.
pub mod payloads {
    pub const IGNORE: u32 = 0;
    pub const COUNT: u32 = 1;
    /// A bomb in one closes the gate for that one.
    pub const TELL: u32 = 2;
    /// The gate then stops only the sub-cgroups that are multiplying, and early, while the others still have room to fork.
    pub const STOP: u32 = 3;
}

pub mod closure_cause {
    pub const TASKS: u32 = 1;
    pub const MEMORY: u32 = 2;
    pub const SWARM: u32 = 3;
    /// Added to one of those.
    pub const IN_A_PAYLOAD: u32 = 1 << 8;
}

/// The job at the moment that its gate last closed.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Closure {
    /// One of [`closure_cause`], or 0 if it never has.
    pub cause: u32,
    pub serial: u32,
    pub tasks: i32,
    pub copies: i32,
}

impl Closure {
    #[inline(always)]
    pub fn closes(&self, gate: &Gate) -> bool {
        self.cause != 0 && self.serial == gate.serial
    }
}

/// Written by the probes alone.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct JobCounters {
    pub processes: u64,
    pub threads: u64,
    /// Forks that failed with `EAGAIN`.
    pub refused: u64,
    /// Forks that the closed gate turned back.
    pub turned_back: u64,
    /// Processes that ended by a signal or with a code other than 0.
    pub failed_exits: u64,
    /// The failed processes that a fault or an abort ended.
    pub crashes: u64,
    pub unused: u32,
    pub has_set_affinity: u32,
    pub live: i32,
    pub peak: i32,
    pub family: FamilyCounters,
    pub volumes: i32,
    pub first_pid: u32,
    pub closure: Closure,
    /// 1 if the probes saw the job's first process arrive, so that every counter is complete.
    pub from_birth: u32,
    /// The job's entries among the [`PayloadCounters`].
    pub payloads: i32,
    /// Wrapping counts of the times the job was found running on each node.
    pub node_samples: [u32; MAX_NUMA_NODES],
    pub memory: MemoryCounters,
    pub repeats: RepeatCounters,
    /// The longest line of parents above a process that was refused a fork, and that process's name.
    pub chain_length: u64,
    pub chain_name: ProcessName,
    /// The most pages that a process which has exited once had resident, less those of files that it had at its end.
    pub largest_before_exit: i64,
    /// When the job last read a file that was newer than all it had read before, on the monotonic clock.
    pub input_changed_at: u64,
    pub peaks: MemoryPeaks,
    /// When `first_pid` came, on the monotonic clock. Zero if that is unknown.
    pub first_came_at: u64,
}

/// Ended by a zero.
pub type ProcessName = [u8; 16];
/// A longer line of parents is not followed.
pub const MAX_CHAIN: u64 = 64;

/// Sizes are in pages of anonymous memory, resident or swapped out.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct MemoryCounters {
    /// Over the processes that have been sampled, without what each has inherited at its fork.
    pub sum: i64,
    /// The sum and the time when the agent was last told of a rise.
    pub told_sum: i64,
    pub told_at: u64,
    /// The most that one process has had, less all that it had freed lazily by then.
    pub largest: i64,
    pub oom_kills: u32,
    /// The process id of the OOM killer's first victim.
    pub victim_pid: u32,
    pub victim_name: ProcessName,
}

/// What the samples say of a job's memory besides its [`MemoryCounters`]. Sizes are in pages.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct MemoryPeaks {
    /// The highest [`MemoryCounters::sum`].
    pub sum: i64,
    /// The most pages of files that one process has had mapped, whichever cgroup they are cached under.
    pub largest_mapped: i64,
    /// The mapped pages of files over the sampled processes, now and at most, less an allowance for each one's libraries.
    /// A page that several map counts for each.
    pub mapped_now: i64,
    pub mapped: i64,
    /// The most that one process has had from the pool of huge pages.
    pub largest_huge: i64,
    /// 1 once a process has used `MADV_FREE`.
    pub has_freed_lazily: u64,
}

/// Counts the processes that failed with the same command line, directory and input file as the last that did.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RepeatCounters {
    /// This includes the parents that failed straight after such a process.
    pub failures: u64,
    pub crashes: u64,
    /// The time for which those processes had run.
    pub nanoseconds: u64,
    /// The rest is about the last process that failed.
    pub last_nanoseconds: u64,
    pub last_command: u64,
    pub last_parent: u32,
    pub last_was_a_repeat: u32,
}

impl JobCounters {
    pub const ZERO: Self = Self {
        processes: 0,
        threads: 0,
        refused: 0,
        turned_back: 0,
        failed_exits: 0,
        crashes: 0,
        unused: 0,
        has_set_affinity: 0,
        live: 0,
        peak: 0,
        family: FamilyCounters { records: 0, brood: 0, swarm: 0, generations: 0 },
        volumes: 0,
        first_pid: 0,
        closure: Closure { cause: 0, serial: 0, tasks: 0, copies: 0 },
        from_birth: 0,
        payloads: 0,
        node_samples: [0; MAX_NUMA_NODES],
        memory: MemoryCounters {
            sum: 0,
            told_sum: 0,
            told_at: 0,
            largest: 0,
            oom_kills: 0,
            victim_pid: 0,
            victim_name: [0; 16],
        },
        repeats: RepeatCounters {
            failures: 0,
            crashes: 0,
            nanoseconds: 0,
            last_nanoseconds: 0,
            last_command: 0,
            last_parent: 0,
            last_was_a_repeat: 0,
        },
        chain_length: 0,
        chain_name: [0; 16],
        largest_before_exit: 0,
        input_changed_at: 0,
        first_came_at: 0,
        peaks: MemoryPeaks {
            sum: 0,
            largest_mapped: 0,
            mapped_now: 0,
            mapped: 0,
            largest_huge: 0,
            has_freed_lazily: 0,
        },
    };
}

/// A part of a pilot's counts, by sub-cgroup. Its bytes are among the volumes, under its own id and [`OTHER_DEVICES`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PayloadCounters {
    pub job: u64,
    pub processes: u64,
    /// The serial of the closed gate that `barred` is about.
    pub serial: u32,
    /// The payload's forks since one of its multiplying copies met that gate.
    pub barred: u32,
}

/// The shape of a job's process tree. `slotguard_ebpf::lineage` defines the terms.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct FamilyCounters {
    /// [`Process`] entries that the job holds.
    pub records: i32,
    pub brood: i32,
    pub swarm: i32,
    /// The longest line of copies of copies.
    pub generations: i32,
}

/// A process's place in its job's family tree.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Process {
    pub job: u64,
    pub parent: u64,
    /// The first of its children to breed, while that child has no rival.
    pub sole_breeder: u64,
    pub program: u32,
    pub parent_program: u32,
    pub command: u32,
    /// The last two different commands among its ancestors.
    pub ancestral_commands: [u32; 2],
    /// The state of its parent's stack at the fork that made it.
    pub birth_site: u32,
    pub faults_at_last_fork: u32,
    pub generation: i32,
    /// What keeps this entry: one for the process while it lives, and one for each living child.
    pub holds: i32,
    /// Children that have forked and whose line may still be alive.
    pub breeders: i32,
    pub rank: u8,
    pub likeness: u8,
    pub has_forked: u8,
    pub has_exited: u8,
    pub in_brood: u8,
    pub in_swarm: u8,
    pub born_of_echo: u8,
    /// The low byte of the kernel's count of its execs, as of `program` and `command`.
    pub execs: u8,
}

pub mod job_event {
    pub const REGISTERED: u32 = 1;
    pub const REMOVED: u32 = 2;
    pub const GATE_CLOSED: u32 = 3;
    /// The job's last task is exiting.
    pub const EMPTIED: u32 = 4;
    /// A process has come from outside, and is not the first to do so.
    pub const ENTERED: u32 = 5;
    /// The job's processes have more memory than at any time in the last minute.
    pub const GREW: u32 = 6;
    /// Of no job: a kind of file system for which no hook is known to be attached is being loaded or mounted.
    pub const NEW_KIND: u32 = 7;
    /// Of no job: a file system has gone, and the next to be mounted can get its device number.
    pub const DEVICE_GONE: u32 = 8;
    /// The job's first process is exiting.
    pub const FIRST_EXITED: u32 = 9;
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct JobEvent {
    pub job: u64,
    /// One of [`job_event`].
    pub kind: u32,
    /// With `REGISTERED`, how many components of `path` name the job's cgroup. With `ENTERED`, the process. With
    /// `DEVICE_GONE`, the device. With `FIRST_EXITED`, the status as `wait` gives it.
    pub number: u32,
    pub path: [u8; CGROUP_PATH_LEN],
}

/// The exit of a process whose end may be its job's: the job's first process, or the first of a pid namespace.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MainExit {
    pub job: u64,
    /// Nanoseconds on the monotonic clock.
    pub at: u64,
    pub pid: u32,
    pub parent: u32,
    /// As `wait` gives it.
    pub status: u32,
    /// 1 for the job's first process.
    pub is_first: u32,
}

/// Indexes into the per-CPU counts of what the probes had to drop.
pub mod lost {
    pub const JOBS: u32 = 0;
    pub const FORKS: u32 = 1;
    pub const IO: u32 = 2;
    pub const FILES: u32 = 3;
    pub const PROGRAMS: u32 = 4;
    pub const KINDS: u32 = 5;
}
