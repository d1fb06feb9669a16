//! Which kernel fields each probe reads.

use anyhow::{Context, Result, ensure};
use slotguard_common::{
    ABSENT, AioLayout, AlarmLayout, CallLayout, CgroupLayout, FaultLayout, FileLayout, KindLayout, Layout, NameLayout,
    PidsLayout, RequestLayout, SocketLayout, TaskLayout, UringLayout, WaitLayout,
};

use super::btf::Btf;
use crate::model::Probe;

/// Fills in the offsets that `probe` needs.
pub fn resolve(layout: &mut Layout, probe: Probe, btf: &Btf) -> Result<()> {
    match probe {
        Probe::Jobs => layout.cgroup = cgroup(btf)?,
        Probe::Forks => {
            layout.cgroup = cgroup(btf)?;
            layout.task = task(btf)?;
            layout.file = file(btf)?;
            layout.pids = pids(btf).unwrap_or(PidsLayout { css_set_state: ABSENT, ..PidsLayout::default() });
        }
        // An older kernel cannot safely make a map entry in an interrupt.
        Probe::Programs => layout.task = btf.size("bpf_mem_alloc").context("it needs Linux 6.1").and(task(btf))?,
        Probe::Waits => {
            layout.names.dentry_inode = btf.offset("dentry", "d_inode")?;
            layout.names.dentry_name = btf.offset("dentry", "d_name.name")?;
            layout.calls = calls(btf)?;
            layout.waits = waits(btf)?;
            layout.sockets = sockets(btf)?;
        }
        Probe::Alarms => {
            let timer = |field| btf.offset("signal_struct", &format!("real_timer.{field}"));
            layout.alarm = AlarmLayout {
                task_tgid: btf.offset("task_struct", "tgid")?,
                task_signal: btf.offset("task_struct", "signal")?,
                signal_is_set: timer("is_queued").or_else(|_| timer("state"))?,
            }
        }
        Probe::Io => {
            layout.file = file(btf)?;
            layout.names = names(btf)?;
            layout.kind = KindLayout {
                name: btf.offset("file_system_type", "name")?,
                context_kind: btf.offset("fs_context", "fs_type")?,
                context_root: btf.offset("fs_context", "root")?,
                dentry_super: btf.offset("dentry", "d_sb")?,
                super_kind: btf.offset("super_block", "s_type")?,
            };
            layout.request = request(btf).unwrap_or_default();
        }
        Probe::Aio => {
            layout.aio = AioLayout {
                file: btf.offset("aio_kiocb", "ki_filp")?,
                references: btf.offset("aio_kiocb", "ki_refcnt")?,
                result: btf.offset("aio_kiocb", "ki_res.res")?,
            }
        }
        Probe::IoUring => {
            layout.uring = UringLayout {
                file: btf.offset("io_kiocb", "file")?,
                opcode: btf.offset("io_kiocb", "opcode")?,
                result: btf.offset("io_kiocb", "cqe.res")?,
            }
        }
        Probe::Files => {
            layout.names.inode_writers = btf.offset("inode", "i_writecount")?;
            layout.names.inode_readers = btf.offset("inode", "i_readcount")?;
        }
        Probe::Mmap => layout.fault = fault(btf)?,
        Probe::MemoryPeak => {
            layout.memory.file_pages = resident_pages(btf, 0)?;
            layout.memory.anonymous_pages = resident_pages(btf, 1)?;
            layout.memory.swapped_pages = resident_pages(btf, 2)?;
            layout.memory.huge_pages = btf.offset("mm_struct", "hugetlb_usage").unwrap_or(ABSENT);
            layout.memory.page_shift = procfs::page_size().ilog2();
            layout.memory.most_pages = btf.offset("mm_struct", "hiwater_rss")?;
        }
        Probe::MemoryGate => layout.memory.exhausted_cgroup = btf.offset("oom_control", "memcg")?,
        Probe::Mounts => {
            layout.calls = calls(btf)?;
            layout.fault = fault(btf)?;
        }
        Probe::ForkGate
        | Probe::KernelWrites
        | Probe::Sendfile
        | Probe::Oom
        | Probe::Growth
        | Probe::Numa
        | Probe::Sockets
        | Probe::Starts
        | Probe::Affinity => {}
    }
    Ok(())
}

/// This does not go by the version number, since enterprise kernels take newer BPF code.
fn has_helpers_of_5_15(btf: &Btf) -> bool {
    btf.arity("bpf_task_pt_regs").is_some()
}

fn cgroup(btf: &Btf) -> Result<CgroupLayout> {
    let (ancestors, ancestor_ids) = match btf.offset("cgroup", "ancestors") {
        Ok(ancestors) => (ancestors, ABSENT),
        Err(_) => (ABSENT, btf.offset("cgroup", "ancestor_ids")?),
    };
    Ok(CgroupLayout {
        level: btf.offset("cgroup", "level")?,
        root: btf.offset("cgroup", "root")?,
        root_hierarchy_id: btf.offset("cgroup_root", "hierarchy_id")?,
        node: btf.offset("cgroup", "kn")?,
        node_id: btf.offset("kernfs_node", "id")?,
        ancestors,
        ancestor_ids,
        task_css_set: btf.offset("task_struct", "cgroups")?,
        css_set_cgroup: btf.offset("css_set", "dfl_cgrp")?,
        state_cgroup: btf.offset("cgroup_subsys_state", "cgroup")?,
        state_parent: btf.offset("cgroup_subsys_state", "parent")?,
        has_ancestor_helper: has_helpers_of_5_15(btf).into(),
    })
}

fn pids(btf: &Btf) -> Result<PidsLayout> {
    Ok(PidsLayout {
        css_set_state: btf.offset("css_set", "subsys")? + 8 * btf.enumerator("cgroup_subsys_id", "pids_cgrp_id")?,
        current: btf.offset("pids_cgroup", "counter")?,
        max: btf.offset("pids_cgroup", "limit")?,
    })
}

fn task(btf: &Btf) -> Result<TaskLayout> {
    let stack_pointer = btf.offset("pt_regs", "sp").ok().filter(|_| has_helpers_of_5_15(btf));
    Ok(TaskLayout {
        tgid: btf.offset("task_struct", "tgid")?,
        group_leader: btf.offset("task_struct", "group_leader")?,
        flags: btf.offset("task_struct", "flags")?,
        parent: btf.offset("task_struct", "real_parent")?,
        name: btf.offset("task_struct", "comm")?,
        start_time: btf.offset("task_struct", "start_time")?,
        cpu_time: btf.offset("task_struct", "se.sum_exec_runtime")?,
        minor_faults: btf.offset("task_struct", "min_flt")?,
        execs: btf.offset("task_struct", "self_exec_id")?,
        ptrace: btf.offset("task_struct", "ptrace")?,
        exit_code: btf.offset("task_struct", "exit_code")?,
        signal: btf.offset("task_struct", "signal")?,
        signal_live: btf.offset("signal_struct", "live")?,
        pid: btf.offset("task_struct", "thread_pid")?,
        pid_level: btf.offset("pid", "level")?,
        pid_number: btf.offset("pid", "numbers")? + btf.offset("upid", "nr")?,
        pid_number_step: btf.size("upid")?,
        mm: btf.offset("task_struct", "mm")?,
        mm_arg_start: btf.offset("mm_struct", "arg_start")?,
        mm_arg_end: btf.offset("mm_struct", "arg_end")?,
        mm_exe_file: btf.offset("mm_struct", "exe_file")?,
        fs: btf.offset("task_struct", "fs")?,
        fs_cwd: btf.offset("fs_struct", "pwd.dentry")?,
        regs_stack_pointer: stack_pointer.unwrap_or(ABSENT),
    })
}

fn file(btf: &Btf) -> Result<FileLayout> {
    Ok(FileLayout {
        inode: btf.offset("file", "f_inode")?,
        dentry: btf.offset("file", "f_path.dentry")?,
        mode: btf.offset("file", "f_mode")?,
        inode_number: btf.offset("inode", "i_ino")?,
        inode_links: btf.offset("inode", "i_nlink")?,
        inode_size: btf.offset("inode", "i_size")?,
        inode_changed: btf
            .offset("inode", "i_ctime_sec")
            .or_else(|_| btf.offset("inode", "__i_ctime.tv_sec"))
            .or_else(|_| btf.offset("inode", "i_ctime.tv_sec"))?,
        inode_mode: btf.offset("inode", "i_mode")?,
        inode_super: btf.offset("inode", "i_sb")?,
        inode_special_device: btf.offset("inode", "i_rdev")?,
        inode_end: btf.size("inode")?,
        super_device: btf.offset("super_block", "s_dev")?,
        super_magic: btf.offset("super_block", "s_magic")?,
        super_flags: btf.offset("super_block", "s_flags")?,
        super_block_size: btf.offset("super_block", "s_blocksize")?,
        task_files: btf.offset("task_struct", "files")?,
        files_table: btf.offset("files_struct", "fdt")?,
        table_len: btf.offset("fdtable", "max_fds")?,
        table_files: btf.offset("fdtable", "fd")?,
    })
}

fn fault(btf: &Btf) -> Result<FaultLayout> {
    Ok(FaultLayout { area: btf.offset("vm_fault", "vma")?, area_file: btf.offset("vm_area_struct", "vm_file")? })
}

/// Without it, which is before Linux 5.14, only the general hooks can count reads and writes.
fn request(btf: &Btf) -> Result<RequestLayout> {
    let bit = |name| btf.enumerator("iter_type", name).map(|number| 1 << number);
    let function = |name| btf.offset("file_operations", name);
    Ok(RequestLayout {
        file: btf.offset("kiocb", "ki_filp")?,
        completion: btf.offset("kiocb", "ki_complete")?,
        buffer_type: btf.offset("iov_iter", "iter_type")?,
        user_buffers: bit("ITER_IOVEC")? | bit("ITER_UBUF").unwrap_or(0),
        buffer_is_source: btf.offset("iov_iter", "data_source")?,
        file_operations: btf.offset("file", "f_op")?,
        functions: [function("read_iter")?, function("write_iter")?, function("read")?, function("write")?],
        regs_stack_pointer: btf.offset("pt_regs", "sp")?,
        ..RequestLayout::default()
    })
}

/// Fills in the offsets in FUSE's own structs, if they are in this BTF.
pub fn resolve_fuse(layout: &mut Layout, btf: &Btf) -> Result<()> {
    layout.request.fuse_request = btf.offset("fuse_io_priv", "iocb")?;
    layout.request.fuse_is_awaited = btf.offset("fuse_io_priv", "blocking")?;
    Ok(())
}

/// The fields that a write needs in order to name its file.
fn names(btf: &Btf) -> Result<NameLayout> {
    Ok(NameLayout {
        dentry_parent: btf.offset("dentry", "d_parent")?,
        dentry_inode: btf.offset("dentry", "d_inode")?,
        dentry_name: btf.offset("dentry", "d_name.name")?,
        dentry_name_len: btf.offset("dentry", "d_name.len")?,
        dentry_name_hash: btf.offset("dentry", "d_name.hash")?,
        dentry_hashed: btf.offset("dentry", "d_hash.pprev")?,
        inode_generation: btf.offset("inode", "i_generation")?,
        ..NameLayout::default()
    })
}

/// One of a process's counts of pages.
fn resident_pages(btf: &Btf, index: u32) -> Result<u32> {
    let counts = btf.offset("mm_struct", "rss_stat")?;
    // Up to Linux 6.1 they are plain numbers.
    if btf.size("mm_rss_stat").is_ok() {
        return Ok(counts + 8 * index);
    }
    Ok(counts + index * btf.size("percpu_counter")? + btf.offset("percpu_counter", "count")?)
}

fn calls(btf: &Btf) -> Result<CallLayout> {
    use libc::*;
    #[cfg(target_arch = "x86_64")]
    let (number, first_argument, older_calls) = ("orig_ax", "di", [SYS_rename, SYS_renameat, SYS_link, SYS_dup2]);
    #[cfg(not(target_arch = "x86_64"))]
    let (number, first_argument, older_calls) =
        ("syscallno", "orig_x0", [SYS_renameat, SYS_renameat, SYS_linkat, SYS_dup3]);
    let [rename, renameat, link, dup2] = older_calls;
    let with_a_descriptor = [
        SYS_read,
        SYS_write,
        SYS_pread64,
        SYS_pwrite64,
        SYS_readv,
        SYS_writev,
        SYS_preadv,
        SYS_pwritev,
        SYS_preadv2,
        SYS_pwritev2,
        SYS_copy_file_range,
        SYS_fsync,
        SYS_fdatasync,
        SYS_fstat,
        SYS_ftruncate,
        SYS_fallocate,
        SYS_getdents64,
        SYS_ioctl,
        SYS_lseek,
        SYS_sendfile,
        SYS_fstatfs,
        SYS_fchmod,
        SYS_fchown,
        SYS_fgetxattr,
    ];
    ensure!(has_helpers_of_5_15(btf), "it needs Linux 5.15");
    Ok(CallLayout {
        task_id: btf.offset("task_struct", "pid")?,
        task_state: btf.offset("task_struct", "__state")?,
        task_job_control: btf.offset("task_struct", "jobctl")?,
        task_queued_at: btf.offset("task_struct", "sched_info.last_queued")?,
        task_queued_for: btf.offset("task_struct", "sched_info.run_delay")?,
        task_fair_queue: btf.offset("task_struct", "se.cfs_rq")?,
        fair_queue_owner: btf.offset("cfs_rq", "rq")?,
        queue_clock: btf.offset("rq", "clock")?,
        task_lookup: btf.offset("task_struct", "nameidata")?,
        lookup_inode: btf.offset("nameidata", "inode")?,
        lookup_name: btf.offset("nameidata", "name")?,
        name_text: btf.offset("filename", "name")?,
        regs_number: btf.offset("pt_regs", number)?,
        regs_first_argument: btf.offset("pt_regs", first_argument)?,
        may_allocate: btf.size("bpf_mem_alloc").is_ok().into(),
        closing_files: [SYS_close, dup2, SYS_exit_group].map(|call| call as u32),
        with_two_paths: [SYS_renameat2, SYS_linkat, rename, renameat, link].map(|call| call as u32),
        with_a_descriptor: with_a_descriptor.map(|call| call as u32),
    })
}

fn waits(btf: &Btf) -> Result<WaitLayout> {
    use libc::*;
    let register = |name| btf.offset("pt_regs", name);
    #[cfg(target_arch = "x86_64")]
    let (regs_arguments, [poll, select, epoll_wait]) =
        ([register("si")?, register("dx")?, register("r10")?, register("r8")?], [SYS_poll, SYS_select, SYS_epoll_wait]);
    #[cfg(not(target_arch = "x86_64"))]
    let (regs_arguments, [poll, select, epoll_wait]) =
        (register("regs").map(|first| [1, 2, 3, 4].map(|index| first + 8 * index))?, [SYS_ppoll; 3]);
    let polling_calls =
        [poll, select, epoll_wait, SYS_ppoll, SYS_pselect6, SYS_epoll_pwait, SYS_epoll_pwait2, SYS_restart_syscall];
    let waiting_calls = [
        SYS_recvfrom,
        SYS_recvmsg,
        SYS_recvmmsg,
        SYS_sendto,
        SYS_sendmsg,
        SYS_sendmmsg,
        SYS_accept,
        SYS_accept4,
        SYS_connect,
        SYS_splice,
        SYS_flock,
        SYS_fcntl,
    ];
    Ok(WaitLayout {
        regs_arguments,
        regs_code_segment: register("cs").unwrap_or(ABSENT),
        lookup_dentry: btf.offset("nameidata", "path.dentry")?,
        table_open_bits: btf.offset("fdtable", "open_fds")?,
        file_private: btf.offset("file", "private_data")?,
        file_epoll_items: btf.offset("file", "f_ep")?,
        pipe_readers: btf.offset("pipe_inode_info", "rd_wait.head")?,
        pipe_writers: btf.offset("pipe_inode_info", "wr_wait.head")?,
        socket_waiters: btf.offset("socket", "wq.wait.head")?,
        waiter_link: btf.offset("wait_queue_entry", "entry")?,
        waiter_private: btf.offset("wait_queue_entry", "private")?,
        poll_task: btf.offset("poll_wqueues", "polling_task")?,
        polling_calls: polling_calls.map(|call| call as u32),
        waiting_calls: waiting_calls.map(|call| call as u32),
    })
}

fn sockets(btf: &Btf) -> Result<SocketLayout> {
    // Each kind of socket starts with the more general kind.
    let common = |field| btf.offset("sock_common", field);
    Ok(SocketLayout {
        sock: btf.offset("socket", "sk")?,
        family: common("skc_family")?,
        protocol: btf.offset("sock", "sk_protocol")?,
        state: common("skc_state")?,
        own_port: common("skc_num")?,
        peer_port: common("skc_dport")?,
        own_address: common("skc_rcv_saddr")?,
        peer_address: common("skc_daddr")?,
        own_address_6: common("skc_v6_rcv_saddr").unwrap_or(ABSENT),
        peer_address_6: common("skc_v6_daddr").unwrap_or(ABSENT),
        queued_bytes: btf.offset("sock", "sk_wmem_queued")?,
        last_sent_at: btf.offset("tcp_sock", "lsndtime")?,
        last_received_at: btf.offset("inet_connection_sock", "icsk_ack.lrcvtime")?,
        local_peer: btf.offset("unix_sock", "peer")?,
    })
}
