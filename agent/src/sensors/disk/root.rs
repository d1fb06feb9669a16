//! A job's scratch directory, held open.

use std::{
    os::fd::{AsRawFd, OwnedFd},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use rustix::fs::{self, AtFlags, CWD, Mode, OFlags, ResolveFlags};
use slotguard_common::FileKey;

use super::{
    directory::{self, Node},
    walker::Walker,
};
use crate::{
    model::Space,
    sensors::{
        Cgroup,
        mounts::{self, Mount},
    },
};

const EXT4: u32 = 0xef53;
const XFS: u32 = 0x5846_5342;
const TMPFS: u32 = 0x0102_1994;
const BTRFS: u32 = 0x9123_683e;
const CEPH: u32 = 0x00c3_6400;
const ZFS: u32 = 0x2fc1_2fc1;

pub enum Location {
    /// A path with no symbolic link in it.
    Path(PathBuf),
    /// The same, for a directory that all the processes below that cgroup use.
    Shared(PathBuf, Cgroup),
    /// From the working directory of a process of the scheduler's, which may have a mount namespace of its own.
    SeenBy { pid: i32, path: &'static str },
    /// Such a process works at the root of a file system that is the job's alone.
    VolumeOf(i32),
}

pub struct Root {
    pub handle: OwnedFd,
    pub inode: u64,
    /// The device, in the kernel's own numbering.
    pub device: u32,
    /// The same as the mount table and the probes have it. A Btrfs subvolume gives its files a number of its own.
    mount_device: u32,
    /// Its path within its file system, which is the same in every mount namespace.
    pub inner_path: Option<PathBuf>,
    /// Where it was in its opener's mount namespace.
    seen_at: PathBuf,
    /// Elsewhere, files change with no event on this machine, or inode numbers do not name them.
    pub suits_a_ledger: bool,
    pub preallocates: bool,
    pub has_reflinks: bool,
    /// CephFS counts a sparse file's holes as blocks, and ZFS a clone's shared ones, and neither tells which those are.
    pub overstates: bool,
}

impl Root {
    pub fn at(path: &Path) -> Result<Self> {
        Self::open(path, ResolveFlags::NO_SYMLINKS, "self")
    }

    pub fn seen_by(pid: i32, path: &str) -> Result<Self> {
        Self::open(format!("/proc/{pid}/cwd/{path}").as_ref(), ResolveFlags::empty(), &pid.to_string())
    }

    fn open(path: &Path, resolve: ResolveFlags, namespace_of: &str) -> Result<Self> {
        let handle = fs::openat2(CWD, path, directory::FOR_LISTING, Mode::empty(), resolve)
            .with_context(|| format!("cannot open {}", path.display()))?;
        let status = directory::status(&handle, c"", AtFlags::EMPTY_PATH).context("cannot read its status")?;
        let seen_at = std::fs::read_link(format!("/proc/self/fd/{}", handle.as_raw_fd()))?;
        let kind = fs::fstatfs(&handle)?.f_type as u32;
        let (device, table) = (mounts::device_of(&status), mounts::of(namespace_of));
        Ok(Self {
            handle,
            inode: status.stx_ino,
            device,
            mount_device: table.iter().find(|mount| mount.id == status.stx_mnt_id).map_or(device, |mount| mount.device),
            inner_path: mounts::inner_path(&table, status.stx_mnt_id, &seen_at),
            seen_at,
            suits_a_ledger: [EXT4, XFS, TMPFS].contains(&kind),
            preallocates: kind == XFS,
            has_reflinks: [XFS, BTRFS].contains(&kind),
            overstates: [CEPH, ZFS].contains(&kind),
        })
    }

    pub fn key(&self) -> FileKey {
        FileKey { inode: self.inode, device: self.device, generation: 0 }
    }

    pub fn holds(&self, inner_path: &Path) -> bool {
        self.inner_path.as_ref().is_some_and(|own| inner_path.starts_with(own))
    }

    /// Whether what is written through that mount lands in this directory, as with a container's writable layer.
    pub fn backs(&self, overlay: &Mount) -> bool {
        overlay.upper_layer.as_ref().is_some_and(|layer| layer.starts_with(&self.seen_at))
    }

    pub fn walker(&self) -> Option<Walker> {
        Some(Walker::new(directory::open(&self.handle, &[], self.inode)?, self.inode))
    }

    /// Whether a small file takes just one block. It does not with ext4's clusters or inline data, with huge pages on
    /// tmpfs, or where its attributes need a block of their own.
    pub fn allocates_by_the_block(&self) -> bool {
        let trial = || {
            let file = fs::openat(&self.handle, ".", OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())
                .ok()?;
            rustix::io::write(&file, &[0]).ok()?;
            Some(directory::measure_self(&file)?.bytes == fs::fstatvfs(&self.handle).ok()?.f_frsize)
        };
        self.suits_a_ledger && trial() == Some(true)
    }

    pub fn space(&self) -> Option<Space> {
        let volume = fs::fstatvfs(&self.handle).ok().filter(|volume| volume.f_blocks > 0)?;
        let bytes = |blocks: u64| blocks.saturating_mul(volume.f_frsize);
        let usable = volume.f_blocks.saturating_sub(volume.f_bfree).saturating_add(volume.f_bavail);
        Some(Space { device: self.mount_device, size_bytes: bytes(usable), free_bytes: bytes(volume.f_bavail) })
    }

    /// XFS sets aside up to twice the size of a growing file, past its end. The job did not ask for that.
    pub fn speculative_bytes(&self, file: Node) -> u64 {
        let past_the_end = file.bytes.saturating_sub(file.size.saturating_add(64 << 10));
        if self.preallocates && !file.is_directory { past_the_end.min(file.size.saturating_mul(2)) } else { 0 }
    }
}
