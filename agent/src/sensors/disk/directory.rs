//! The only calls that touch a job's files. None follows a link, crosses a mount or opens a FIFO or a device.

use std::{
    ffi::CStr,
    fs::File,
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, OwnedFd},
};

use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, RawDir, ResolveFlags, Statx, StatxAttributes, StatxFlags},
    io::Errno,
};

pub const FOR_LISTING: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::NOATIME).union(OFlags::CLOEXEC);
const CONFINED: ResolveFlags = ResolveFlags::BENEATH.union(ResolveFlags::NO_SYMLINKS).union(ResolveFlags::NO_XDEV);
pub const WITHOUT_OPENING: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Node {
    pub inode: u64,
    /// Allocated, as `du` counts.
    pub bytes: u64,
    pub size: u64,
    pub links: u32,
    pub is_directory: bool,
}

impl From<Statx> for Node {
    fn from(status: Statx) -> Self {
        Self {
            inode: status.stx_ino,
            bytes: status.stx_blocks * 512,
            size: status.stx_size,
            links: status.stx_nlink,
            is_directory: FileType::from_raw_mode(status.stx_mode.into()) == FileType::Directory,
        }
    }
}

/// From cached attributes, so that a file system which the job serves itself is never asked.
pub fn status(at: impl AsFd, path: impl rustix::path::Arg, flags: AtFlags) -> Option<Statx> {
    let flags = flags | AtFlags::STATX_DONT_SYNC | AtFlags::NO_AUTOMOUNT;
    fs::statx(at, path, flags, StatxFlags::BASIC_STATS | StatxFlags::MNT_ID).ok()
}

pub fn measure_self(directory: impl AsFd) -> Option<Node> {
    status(directory, c"", AtFlags::EMPTY_PATH).map(Node::from)
}

pub fn measure(directory: impl AsFd, name: &CStr) -> Option<Node> {
    let status = status(directory, name, AtFlags::SYMLINK_NOFOLLOW)?;
    (!status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)).then(|| status.into())
}

/// Opens the directory at the end of `names`, if it is still the one with that inode.
pub fn open(start: impl AsFd, names: &[&CStr], inode: u64) -> Option<OwnedFd> {
    // This many of the longest names fit in one path.
    const NAMES_IN_A_PATH: usize = 15;

    let mut reached: Option<OwnedFd> = None;
    for part in if names.is_empty() { &[c"."] } else { names }.chunks(NAMES_IN_A_PATH) {
        let path = part.iter().map(|name| name.to_bytes()).collect::<Vec<_>>().join(&b'/');
        let from = reached.as_ref().map_or(start.as_fd(), AsFd::as_fd);
        reached = Some(fs::openat2(from, path, FOR_LISTING, Mode::empty(), CONFINED).ok()?);
    }
    reached.filter(|directory| measure_self(directory).is_some_and(|node| node.inode == inode))
}

pub fn open_file(directory: impl AsFd, name: &CStr) -> Option<File> {
    open_if_regular(fs::openat2(directory, name, WITHOUT_OPENING, Mode::empty(), CONFINED).ok()?)
}

/// `place` is from `O_PATH`, so the job cannot put something else there between the look and the opening.
pub fn open_if_regular(place: OwnedFd) -> Option<File> {
    let kind = FileType::from_raw_mode(status(&place, c"", AtFlags::EMPTY_PATH)?.stx_mode.into());
    let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOATIME | OFlags::CLOEXEC;
    let open = || fs::open(format!("/proc/self/fd/{}", place.as_raw_fd()), flags, Mode::empty()).ok();
    (kind == FileType::RegularFile).then(open)?.map(File::from)
}

/// Opens the parent, if it is still the one with that inode.
pub fn open_parent(directory: impl AsFd, inode: u64) -> Option<OwnedFd> {
    let parent = fs::openat2(directory, c"..", FOR_LISTING, Mode::empty(), ResolveFlags::NO_XDEV).ok()?;
    (measure_self(&parent)?.inode == inode).then_some(parent)
}

/// The probes report a change just before it is made, with the directory locked. A listing waits for that lock.
pub fn await_changes(directory: impl AsFd) {
    RawDir::new(directory, &mut [MaybeUninit::uninit(); 64]).next();
}

/// Gives each name, after waiting for that lock. False if the listing broke off, or had more names than `most`.
pub fn list(directory: impl AsFd, most: usize, mut each: impl FnMut(&CStr)) -> bool {
    let mut buffer = [MaybeUninit::uninit(); 16 << 10];
    let mut listing = RawDir::new(directory, &mut buffer);
    for _ in 0..most {
        match listing.next() {
            Some(Ok(entry)) if [c".", c".."].contains(&entry.file_name()) => {}
            Some(Ok(entry)) => each(entry.file_name()),
            // A directory that has just been deleted is empty.
            None | Some(Err(Errno::NOENT)) => return true,
            Some(Err(_)) => break,
        }
    }
    false
}
