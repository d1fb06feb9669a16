//! Byte offsets in the running kernel's structs. The agent reads them from BTF before it loads the probes.

/// The offset of a field that this kernel lacks.
pub const ABSENT: u32 = u32::MAX;
/// A load at this offset plus a field's position in [`Layout`] gets the offset in that field, where the agent links a
/// program itself.
pub const PLACEHOLDERS: usize = 0x7000;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Layout {
    pub cgroup: CgroupLayout,
    pub task: TaskLayout,
    pub pids: PidsLayout,
    pub alarm: AlarmLayout,
    pub file: FileLayout,
    pub names: NameLayout,
    pub fault: FaultLayout,
    pub request: RequestLayout,
    pub kind: KindLayout,
    pub aio: AioLayout,
    pub uring: UringLayout,
    pub calls: CallLayout,
    pub memory: MemoryLayout,
    pub waits: WaitLayout,
    pub sockets: SocketLayout,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CgroupLayout {
    pub level: u32,
    pub root: u32,
    pub root_hierarchy_id: u32,
    pub node: u32,
    pub node_id: u32,
    /// Kernels have either an array of ancestors or an array of their ids.
    pub ancestors: u32,
    pub ancestor_ids: u32,
    pub task_css_set: u32,
    pub css_set_cgroup: u32,
    /// In a controller's state, such as a `mem_cgroup`.
    pub state_cgroup: u32,
    pub state_parent: u32,
    /// No offset: 1 if probes may call `bpf_get_current_ancestor_cgroup_id`.
    pub has_ancestor_helper: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct TaskLayout {
    pub tgid: u32,
    pub group_leader: u32,
    pub flags: u32,
    pub parent: u32,
    pub name: u32,
    pub start_time: u32,
    pub cpu_time: u32,
    pub minor_faults: u32,
    pub execs: u32,
    pub ptrace: u32,
    pub exit_code: u32,
    pub signal: u32,
    pub signal_live: u32,
    pub pid: u32,
    pub pid_level: u32,
    /// A pid's number in the outermost namespace, and how much further on the one in each next namespace is.
    pub pid_number: u32,
    pub pid_number_step: u32,
    pub mm: u32,
    pub mm_arg_start: u32,
    pub mm_arg_end: u32,
    pub mm_exe_file: u32,
    pub fs: u32,
    pub fs_cwd: u32,
    /// [`ABSENT`] where probes cannot read a task's registers.
    pub regs_stack_pointer: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PidsLayout {
    /// [`ABSENT`] in a kernel without the controller.
    pub css_set_state: u32,
    pub current: u32,
    pub max: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct AlarmLayout {
    pub task_tgid: u32,
    pub task_signal: u32,
    pub signal_is_set: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct FileLayout {
    pub inode: u32,
    pub dentry: u32,
    pub mode: u32,
    pub inode_mode: u32,
    pub inode_number: u32,
    pub inode_links: u32,
    pub inode_size: u32,
    /// The seconds of its time of change.
    pub inode_changed: u32,
    pub inode_super: u32,
    pub inode_special_device: u32,
    /// The size of an inode, where overlayfs keeps the file's entry in its upper layer.
    pub inode_end: u32,
    pub super_device: u32,
    pub super_magic: u32,
    pub super_flags: u32,
    pub super_block_size: u32,
    pub task_files: u32,
    pub files_table: u32,
    pub table_len: u32,
    pub table_files: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct NameLayout {
    pub dentry_parent: u32,
    pub dentry_inode: u32,
    pub dentry_name: u32,
    pub dentry_name_len: u32,
    /// Of its parent and its name.
    pub dentry_name_hash: u32,
    pub dentry_hashed: u32,
    pub inode_generation: u32,
    pub inode_writers: u32,
    pub inode_readers: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct FaultLayout {
    pub area: u32,
    pub area_file: u32,
}

/// The arguments of a file system's own read or write function.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct RequestLayout {
    pub file: u32,
    pub completion: u32,
    pub buffer_type: u32,
    pub buffer_is_source: u32,
    /// No offset: a bit for each type of buffer that is in user memory.
    pub user_buffers: u32,
    pub file_operations: u32,
    /// In a `file_operations`, in the order of [`crate::FileOperations::functions`].
    pub functions: [u32; 4],
    pub regs_stack_pointer: u32,
    /// These two are in a `fuse_io_priv`, and are known only once FUSE has loaded.
    pub fuse_request: u32,
    pub fuse_is_awaited: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct KindLayout {
    pub name: u32,
    pub context_kind: u32,
    pub context_root: u32,
    pub dentry_super: u32,
    pub super_kind: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct AioLayout {
    pub file: u32,
    pub references: u32,
    pub result: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct UringLayout {
    pub file: u32,
    pub opcode: u32,
    pub result: u32,
}

/// The fields that tell what a thread's system call is about.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct CallLayout {
    pub task_id: u32,
    pub task_state: u32,
    pub task_job_control: u32,
    /// When the task was queued, on the clock of its run queue.
    pub task_queued_at: u32,
    pub task_queued_for: u32,
    pub task_fair_queue: u32,
    pub fair_queue_owner: u32,
    pub queue_clock: u32,
    /// The `nameidata` of a path that is being looked up.
    pub task_lookup: u32,
    pub lookup_inode: u32,
    pub lookup_name: u32,
    pub name_text: u32,
    pub regs_number: u32,
    pub regs_first_argument: u32,
    /// No offset: 1 if a map entry may be allocated inside the scheduler.
    pub may_allocate: u32,
    /// No offsets: the numbers of system calls, filled up with repeats.
    pub closing_files: [u32; 3],
    pub with_two_paths: [u32; 5],
    pub with_a_descriptor: [u32; 24],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryLayout {
    /// These five are in an `mm_struct`.
    pub anonymous_pages: u32,
    pub swapped_pages: u32,
    pub file_pages: u32,
    pub most_pages: u32,
    /// [`ABSENT`] in a kernel without a pool of huge pages.
    pub huge_pages: u32,
    /// No offset: the base 2 logarithm of a page's size.
    pub page_shift: u32,
    /// In an `oom_control`.
    pub exhausted_cgroup: u32,
}

/// The fields that tell what a sleeping thread waits on, besides those of [`CallLayout`].
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct WaitLayout {
    /// The second to the fifth argument of a system call.
    pub regs_arguments: [u32; 4],
    /// [`ABSENT`] where the registers do not tell a 32-bit program.
    pub regs_code_segment: u32,
    pub lookup_dentry: u32,
    pub table_open_bits: u32,
    pub file_private: u32,
    pub file_epoll_items: u32,
    /// The heads of the lists of waiters.
    pub pipe_readers: u32,
    pub pipe_writers: u32,
    pub socket_waiters: u32,
    /// In a `wait_queue_entry`.
    pub waiter_link: u32,
    pub waiter_private: u32,
    pub poll_task: u32,
    /// No offset: the numbers of the system calls that wait on several files, filled up with repeats.
    pub polling_calls: [u32; 8],
    /// No offset: those that wait on the socket or the lock of their first argument.
    pub waiting_calls: [u32; 12],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct SocketLayout {
    /// The `sock` of a `socket`, which has the other fields.
    pub sock: u32,
    pub family: u32,
    pub protocol: u32,
    pub state: u32,
    pub own_port: u32,
    pub peer_port: u32,
    pub own_address: u32,
    pub peer_address: u32,
    /// [`ABSENT`] in a kernel without IPv6.
    pub own_address_6: u32,
    pub peer_address_6: u32,
    pub queued_bytes: u32,
    pub last_sent_at: u32,
    pub last_received_at: u32,
    pub local_peer: u32,
}
