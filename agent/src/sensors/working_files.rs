//! The size of the files that a job works on, for the estimate of what a thrashing job needs.

use std::{collections::BTreeMap, fs, os::unix::fs::MetadataExt, sync::Arc, time::Duration};

use procfs::process::Process;

use super::{Cgroup, background::Background};
use crate::model::Sample;

/// The time between two looks at the files of a job that reads back what it has lost.
const LOOK_EVERY: Duration = Duration::from_secs(30);
const MOST_PROCESSES: usize = 64;

#[derive(Default)]
pub struct WorkingFiles {
    bytes: Background<u64>,
    next_look: Duration,
}

impl WorkingFiles {
    /// Off the loop, since a job's files can hang.
    pub fn follow(&mut self, cgroup: &Arc<Cgroup>, is_refaulting: bool, sample: &mut Sample, now: Duration) {
        sample.details.file_bytes = self.bytes.collect().or(sample.details.file_bytes);
        if is_refaulting && now >= self.next_look {
            let cgroup = cgroup.clone();
            self.bytes.start(move || file_bytes(&cgroup));
            self.next_look = now + LOOK_EVERY;
        }
    }
}

/// The job's open files, and the parts of files that it has mapped. Each file counts once.
fn file_bytes(cgroup: &Cgroup) -> u64 {
    let mut sizes = BTreeMap::<u64, u64>::new();
    let mut note =
        |inode, bytes: u64| _ = sizes.entry(inode).and_modify(|size| *size = bytes.max(*size)).or_insert(bytes);
    for thread in cgroup.living_threads().into_iter().take(MOST_PROCESSES) {
        for map in
            Process::new(thread).and_then(|process| process.maps()).into_iter().flatten().filter(|map| map.inode != 0)
        {
            note(map.inode, map.address.1 - map.address.0);
        }
        let links = fs::read_dir(format!("/proc/{thread}/fd")).into_iter().flatten().flatten();
        let files = links.filter_map(|link| fs::metadata(link.path()).ok()).filter(|file| file.is_file());
        files.for_each(|file| note(file.ino(), file.len()));
    }
    sizes.values().fold(0, |sum, size| sum.saturating_add(*size))
}
