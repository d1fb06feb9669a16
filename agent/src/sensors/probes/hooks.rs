//! Which programs make up each probe, and where they attach.

use std::fmt;

use super::btf::Btf;
use crate::model::Probe;

/// Prime, so that sampling does not fall in step with periodic work.
pub const SAMPLES_PER_SECOND: u64 = 19;
pub const ALARM_LISTER: &str = "alarm_listed";
pub const THREAD_LISTER: &str = "thread_listed";
pub const START_HOLDER: &str = "start_held";

#[derive(Clone, Copy)]
pub enum Hook<'a> {
    Tracepoint(&'a str),
    /// A function and the number of arguments that the program expects it to have.
    Entry(&'a str, usize),
    Exit(&'a str, usize),
    /// A kprobe on a function's entry.
    Trap(&'a str),
    CpuClock,
    /// Runs when the agent asks.
    EachTask,
    /// The packets of a job's cgroup, in the direction that the program's section names.
    Packets,
}
use Hook::{CpuClock, EachTask, Entry, Exit, Packets, Tracepoint, Trap};

/// Each stands in for a program of its probe on a kernel that preempts programs and skips their other calls meanwhile,
/// which would hide a bomb's forks and let them through. Neither hook can be preempted. Old kernels cannot safely allocate
/// a map entry in the first, nor pin the second.
const NEVER_PREEMPTED: [(&str, (&str, Hook)); 2] = [
    ("task_created", ("task_created", Tracepoint("sched_wakeup_new"))),
    ("fork_entered", ("fork_trapped", Trap("kernel_clone"))),
];

/// Kernels with fast SRCU are those that preempt programs.
pub fn suited_to(btf: &Btf, programs: Programs) -> Vec<(&'static str, Hook<'static>)> {
    let preempts = btf.offset("srcu_struct", "srcu_ctrp").is_ok();
    let stand_in = |name| NEVER_PREEMPTED.iter().find(|(replaced, _)| preempts && *replaced == name);
    programs.iter().map(|&(name, hook)| stand_in(name).map_or((name, hook), |(_, other)| *other)).collect()
}

/// Of all the programs that the probe has on some kernel, but for those of `io` that come and go.
pub fn program_names(probe: Probe) -> impl Iterator<Item = &'static str> {
    let own = move || programs(probe).iter().chain(clocks(probe)).map(|(name, _)| *name);
    let stand_ins = NEVER_PREEMPTED.iter().filter(move |(replaced, _)| own().any(|name| name == *replaced));
    own().chain(stand_ins.map(|(_, (name, _))| *name))
}

impl<'a> Hook<'a> {
    pub fn function(self) -> Option<&'a str> {
        match self {
            Entry(function, _) | Exit(function, _) | Trap(function) => Some(function),
            Tracepoint(_) | CpuClock | EachTask | Packets => None,
        }
    }
}

impl fmt::Display for Hook<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Tracepoint(name) => write!(f, "tp_btf/{name}"),
            Entry(function, _) => write!(f, "fentry/{function}"),
            Exit(function, _) => write!(f, "fexit/{function}"),
            Trap(function) => write!(f, "kprobe/{function}"),
            CpuClock => write!(f, "perf_event/cpu-clock"),
            EachTask => write!(f, "iter/task"),
            Packets => write!(f, "cgroup_skb"),
        }
    }
}

pub type Programs = &'static [(&'static str, Hook<'static>)];

/// The part of the `io` probe that every read and write on the node passes, whatever its file.
pub const GENERAL_IO: Programs = &[("file_read", Exit("vfs_read", 4)), ("file_written", Exit("vfs_write", 4))];
/// The rest of that part. A compiler may have inlined these functions, and only a node that needs them misses them.
pub const GENERAL_VECTORS: Programs =
    &[("vector_read", Exit("vfs_readv", 5)), ("vector_written", Exit("vfs_writev", 5))];

/// The programs of the `io` probe that the agent links itself.
pub const LINKED: [&str; 12] = [
    "own_read",
    "own_written",
    "generic_read",
    "generic_written",
    "branch_read",
    "fuse_branch",
    "fuse_asked",
    "request_trapped",
    "call_trapped",
    "trap_left",
    "file_opened",
    "nothing_done",
];

/// These are attached only while and where they are needed.
pub fn is_on_demand(probe: Probe) -> bool {
    matches!(probe, Probe::Mounts | Probe::Sockets | Probe::Starts)
}

/// The programs that a probe has besides its [`programs`]. They are attached anew whenever the CPUs change.
pub fn clocks(probe: Probe) -> Programs {
    match probe {
        Probe::Numa => &[("cpu_sampled", CpuClock)],
        Probe::MemoryPeak => &[("memory_sampled", CpuClock)],
        Probe::Programs => &[("program_sampled", CpuClock)],
        _ => &[],
    }
}

/// A probe with only some of its programs would count wrongly, so it has all or none.
pub fn programs(probe: Probe) -> Programs {
    match probe {
        Probe::Jobs => &[
            ("job_removed", Tracepoint("cgroup_rmdir")),
            ("job_created", Tracepoint("cgroup_mkdir")),
            // Programs on one tracepoint run in the order attached, and `task_moved` needs the job registered.
            ("job_entered", Tracepoint("cgroup_attach_task")),
        ],
        Probe::Forks => &[
            ("task_exited", Tracepoint("sched_process_exit")),
            ("process_executed", Tracepoint("sched_process_exec")),
            ("task_created", Tracepoint("task_newtask")),
            ("task_moved", Tracepoint("cgroup_attach_task")),
            ("task_freed", Tracepoint("sched_process_free")),
            ("payload_removed", Tracepoint("cgroup_rmdir")),
        ],
        Probe::ForkGate => &[("fork_entered", Entry("kernel_clone", 1)), ("fork_returned", Exit("kernel_clone", 1))],
        Probe::MemoryGate => {
            &[("memory_exhausted", Entry("mem_cgroup_out_of_memory", 3)), ("victim_sought", Entry("out_of_memory", 1))]
        }
        Probe::Io => &[
            ("kind_sought", Entry("get_fs_type", 1)),
            ("kind_registered", Entry("register_filesystem", 1)),
            ("kind_mounted", Exit("vfs_get_tree", 1)),
            ("device_freed", Entry("generic_shutdown_super", 1)),
            ("file_spliced", Exit("do_splice", 6)),
            ("range_copied", Exit("vfs_copy_file_range", 6)),
        ],
        Probe::Sendfile => &[("file_sent", Exit("do_sendfile", 5))],
        Probe::Aio => &[("aio_read_submitted", Exit("aio_read", 4)), ("aio_write_submitted", Exit("aio_write", 4))],
        Probe::IoUring => &[("uring_completed", Tracepoint("io_uring_complete"))],
        Probe::KernelWrites => &[("kernel_wrote", Exit("__kernel_write_iter", 3))],
        Probe::Files => &[
            ("creating", Entry("security_inode_create", 3)),
            ("linking", Entry("security_inode_link", 3)),
            ("making_symlink", Entry("security_inode_symlink", 3)),
            ("making_directory", Entry("security_inode_mkdir", 3)),
            ("making_node", Entry("security_inode_mknod", 4)),
            ("removing_directory", Entry("security_inode_rmdir", 2)),
            ("unlinking", Entry("security_inode_unlink", 2)),
            ("renaming", Entry("security_inode_rename", 5)),
            ("truncated", Exit("do_truncate", 5)),
            ("allocated", Exit("vfs_fallocate", 4)),
            ("cloned", Exit("vfs_clone_file_range", 6)),
        ],
        Probe::Mmap => {
            &[("page_dirtied", Entry("fault_dirty_shared_page", 1)), ("tmpfs_faulted", Exit("shmem_fault", 1))]
        }
        Probe::Growth => &[("opening", Entry("security_file_open", 1))],
        Probe::Numa => &[],
        Probe::Sockets => &[("packet_received", Packets), ("packet_sent", Packets)],
        Probe::Programs => &[
            // First, so that no thread's entry is made that nothing would remove.
            ("program_freed", Tracepoint("sched_process_free")),
            ("program_exited", Tracepoint("sched_process_exit")),
            ("program_started", Tracepoint("sched_process_exec")),
        ],
        Probe::Waits => &[(THREAD_LISTER, EachTask)],
        Probe::Affinity => &[("pinning", Entry("sched_setaffinity", 2))],
        Probe::MemoryPeak => &[
            ("memory_freed", Entry("exit_mmap", 1)),
            ("freed_lazily", Entry("madvise_free_pte_range", 4)),
            ("memory_charged", Entry("page_counter_try_charge", 3)),
        ],
        Probe::Oom => &[("oom_killing", Entry("__oom_kill_process", 2))],
        Probe::Mounts => &[
            ("thread_switched", Tracepoint("sched_switch")),
            ("path_looked_up", Entry("terminate_walk", 1)),
            ("folder_listed", Entry("iterate_dir", 2)),
            ("page_found", Exit("filemap_fault", 1)),
            ("page_sought", Entry("filemap_fault", 1)),
        ],
        Probe::Starts => &[(START_HOLDER, Tracepoint("sched_process_exec"))],
        Probe::Alarms => &[(ALARM_LISTER, EachTask)],
    }
}

pub fn prerequisite(probe: Probe) -> Option<Probe> {
    match probe {
        Probe::ForkGate | Probe::MemoryGate | Probe::MemoryPeak | Probe::Oom | Probe::Starts | Probe::Waits => {
            Some(Probe::Forks)
        }
        Probe::Sendfile | Probe::Aio | Probe::IoUring | Probe::KernelWrites | Probe::Files | Probe::Mounts => {
            Some(Probe::Io)
        }
        Probe::Mmap | Probe::Growth => Some(Probe::Files),
        Probe::Jobs
        | Probe::Forks
        | Probe::Io
        | Probe::Numa
        | Probe::Sockets
        | Probe::Affinity
        | Probe::Alarms
        | Probe::Programs => None,
    }
}
