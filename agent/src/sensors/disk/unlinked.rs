//! Files of scratch that have no name, but that a process of the job still has open or mapped.

use std::{
    cell::LazyCell,
    collections::HashMap,
    fs::{self, File},
    io::ErrorKind,
    path::{Path, PathBuf},
    time::Instant,
};

use rustix::fs::{AtFlags, CWD, Mode, Statx};

use super::{
    directory::{self, Node},
    root::Root,
};
use crate::sensors::{Cgroup, mounts};

/// A search reads every descriptor of the job, so the next waits this many times as long as it took.
const REST_FACTOR: u32 = 20;
const MAX_FILES: usize = 16_384;

struct Held {
    /// The file's link in `/proc`.
    link: PathBuf,
    /// An overlay's, for a file that was opened through one.
    device: u32,
    node: Node,
}

impl Held {
    fn is(&self, status: &Statx) -> bool {
        is_unlinked(status) && (mounts::device_of(status), status.stx_ino) == (self.device, self.node.inode)
    }
}

#[derive(Default)]
pub struct Unlinked {
    /// The deleted files that are held open, by inode.
    files: HashMap<u64, Held>,
    pub needs_search: bool,
    rests_until: Option<Instant>,
}

impl Unlinked {
    pub fn has(&self, inode: u64) -> bool {
        self.files.contains_key(&inode)
    }

    pub fn has_work(&self) -> bool {
        self.needs_search || !self.files.is_empty()
    }

    pub fn files(&self) -> impl Iterator<Item = Node> {
        self.files.values().map(|held| held.node)
    }

    pub fn open_files(&self) -> impl Iterator<Item = File> {
        self.files.values().filter_map(|held| {
            let place = rustix::fs::open(&held.link, directory::WITHOUT_OPENING, Mode::empty()).ok()?;
            let status = directory::status(&place, c"", AtFlags::EMPTY_PATH)?;
            held.is(&status).then(|| directory::open_if_regular(place))?
        })
    }

    pub fn round(&mut self, root: &Root, job: &Cgroup) {
        let known = self.files.len();
        self.files.retain(|_, held| {
            let status = status_of(&held.link).filter(|status| held.is(status));
            status.map(|status| held.node = status.into()).is_some()
        });
        // Another descriptor may hold what this one let go.
        self.needs_search |= self.files.len() < known;

        let start = Instant::now();
        if self.needs_search && self.rests_until.is_none_or(|until| start >= until) {
            job.living_threads().into_iter().for_each(|thread| self.search(root, thread));
            self.needs_search = false;
            self.rests_until = Some(start + start.elapsed() * REST_FACTOR);
        }
    }

    fn search(&mut self, root: &Root, pid: i32) {
        let mounts = LazyCell::new(|| mounts::of(pid));
        let listings = ["fd", "map_files"].map(|kind| fs::read_dir(format!("/proc/{pid}/{kind}")));
        for link in listings.into_iter().flatten().flatten().flatten().map(|entry| entry.path()) {
            let path = match fs::read_link(&link) {
                Ok(path) if path.as_os_str().as_encoded_bytes().ends_with(b" (deleted)") => Some(path),
                // Too long to print is no place to hide.
                Err(error) if error.kind() == ErrorKind::InvalidFilename => None,
                _ => continue,
            };
            let Some(status) = status_of(&link).filter(is_unlinked) else { continue };
            let was_inside = |path: PathBuf| {
                mounts::inner_path(&mounts, status.stx_mnt_id, &path).is_some_and(|path| root.holds(&path))
            };
            let device = mounts::device_of(&status);
            let takes_space = match device == root.device {
                true => path.is_none_or(was_inside),
                // A deleted file of a lower layer keeps its link.
                false => mounts.iter().any(|mount| mount.id == status.stx_mnt_id && root.backs(mount)),
            };
            if takes_space && self.files.len() < MAX_FILES {
                self.files.insert(status.stx_ino, Held { link, device, node: status.into() });
            }
        }
    }
}

fn status_of(link: &Path) -> Option<Statx> {
    directory::status(CWD, link, AtFlags::empty())
}

fn is_unlinked(status: &Statx) -> bool {
    status.stx_nlink == 0 && !Node::from(*status).is_directory
}
