//! Notices CPUs that have come online, even if they went offline only a moment before.

use std::{fs, os::unix::fs::MetadataExt};

#[derive(Default)]
pub struct CpuChanges {
    /// The kernel's count of its events about devices. No CPU comes or goes without one.
    events: Option<Vec<u8>>,
    /// The inode of each online CPU's `topology` folder, which the kernel makes anew each time.
    folders: Option<Vec<u64>>,
}

impl CpuChanges {
    /// Whether the CPUs have changed since the last call. True at the first call.
    pub fn have_changed(&mut self) -> bool {
        let events = fs::read("/sys/kernel/uevent_seqnum").ok();
        if events.is_some() && std::mem::replace(&mut self.events, events) == self.events {
            return false;
        }
        let folder = |cpu| Some(fs::metadata(format!("/sys/devices/system/cpu/cpu{cpu}/topology")).ok()?.ino());
        let folders = aya::util::online_cpus().unwrap_or_default().into_iter().filter_map(folder).collect();
        self.folders.replace(folders) != self.folders
    }
}
