//! Keeps a cgroup's record on the cgroup itself while its file cannot be written, as when `/run` is full. Without it, a
//! job that was frozen meanwhile would stay so after a crash.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use rustix::fs::{XattrFlags, getxattr, removexattr, setxattr};

use crate::sensors::{Cgroup, CgroupTree};

/// Only root can read or write a `trusted` attribute.
const ATTRIBUTE: &str = "trusted.slotguard.record";
const LARGEST_BYTES: usize = 64 << 10;

pub fn save(cgroup: &Cgroup, record: &[u8]) -> rustix::io::Result<()> {
    setxattr(cgroup.held_path(), ATTRIBUTE, record, XattrFlags::empty())
}

pub fn remove(cgroup: &Cgroup) {
    // The cgroup may have gone.
    let _ = removexattr(cgroup.held_path(), ATTRIBUTE);
}

/// Each cgroup that has one, with its bytes.
pub fn find(tree: &CgroupTree) -> Vec<(Cgroup, Vec<u8>)> {
    let (mut found, mut paths, mut bytes) = (Vec::new(), vec![String::new()], vec![0; LARGEST_BYTES]);
    while let Some(path) = paths.pop() {
        let directory = tree.directory(&path);
        if let Ok(len) = getxattr(&directory, ATTRIBUTE, &mut bytes) {
            found.extend(tree.open(&path).map(|cgroup| (cgroup, bytes[..len].to_vec())));
        } else if is_roots(&directory) {
            paths.extend(tree.children(&path).into_iter().map(|(path, _)| path));
        }
    }
    found
}

/// Below any other, a job may have made cgroups without end.
fn is_roots(directory: &Path) -> bool {
    fs::metadata(directory).is_ok_and(|status| status.uid() == 0)
}
