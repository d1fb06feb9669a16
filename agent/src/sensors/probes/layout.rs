//! Which kernel fields each probe reads.

use anyhow::Result;
use slotguard_common::{
    ABSENT, AioLayout, AlarmLayout, CgroupLayout, FaultLayout, FileLayout, Layout, NameLayout, PidsLayout, TaskLayout,
    UringLayout,
};

use super::btf::Btf;
use crate::model::Probe;

/// Fills in the offsets that `probe` needs.
pub fn resolve(layout: &mut Layout, probe: Probe, btf: &Btf) -> Result<()> {
    match probe {
        Probe::Jobs => layout.cgroup = cgroup(btf)?,
        Probe::Forks => {
            (layout.cgroup, layout.task, layout.file) = (cgroup(btf)?, task(btf)?, file(btf)?);
            layout.pids = pids(btf).unwrap_or(PidsLayout { css_set_state: ABSENT, ..PidsLayout::default() });
        }
        Probe::Alarms => {
            let timer = |field| btf.offset("signal_struct", &format!("real_timer.{field}"));
            layout.alarm = AlarmLayout {
                task_tgid: btf.offset("task_struct", "tgid")?,
                task_signal: btf.offset("task_struct", "signal")?,
                signal_is_set: timer("is_queued").or_else(|_| timer("state"))?,
            }
        }
        Probe::Io => (layout.file, layout.names) = (file(btf)?, names(btf)?),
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
        Probe::Mmap => {
            layout.fault = FaultLayout {
                area: btf.offset("vm_fault", "vma")?,
                area_file: btf.offset("vm_area_struct", "vm_file")?,
            }
        }
        Probe::ForkGate | Probe::MemoryGate | Probe::Growth | Probe::Numa | Probe::Sockets | Probe::Affinity => {}
    }
    Ok(())
}

/// Not by version number, since enterprise kernels take newer BPF code.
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
        start_time: btf.offset("task_struct", "start_time")?,
        minor_faults: btf.offset("task_struct", "min_flt")?,
        execs: btf.offset("task_struct", "self_exec_id")?,
        exit_code: btf.offset("task_struct", "exit_code")?,
        signal: btf.offset("task_struct", "signal")?,
        signal_live: btf.offset("signal_struct", "live")?,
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
        inode_mode: btf.offset("inode", "i_mode")?,
        inode_super: btf.offset("inode", "i_sb")?,
        inode_special_device: btf.offset("inode", "i_rdev")?,
        inode_end: btf.size("inode")?,
        super_device: btf.offset("super_block", "s_dev")?,
        super_magic: btf.offset("super_block", "s_magic")?,
        super_flags: btf.offset("super_block", "s_flags")?,
        task_files: btf.offset("task_struct", "files")?,
        files_table: btf.offset("files_struct", "fdt")?,
        table_len: btf.offset("fdtable", "max_fds")?,
        table_files: btf.offset("fdtable", "fd")?,
    })
}

/// Those that a write needs.
fn names(btf: &Btf) -> Result<NameLayout> {
    Ok(NameLayout {
        dentry_parent: btf.offset("dentry", "d_parent")?,
        dentry_inode: btf.offset("dentry", "d_inode")?,
        dentry_name: btf.offset("dentry", "d_name.name")?,
        dentry_name_len: btf.offset("dentry", "d_name.len")?,
        dentry_hashed: btf.offset("dentry", "d_hash.pprev")?,
        inode_generation: btf.offset("inode", "i_generation")?,
        ..NameLayout::default()
    })
}
