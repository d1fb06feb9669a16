//! Puts a name to each file system that a job uses.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use slotguard_common::OTHER_DEVICES;

use super::{Cgroup, background::Background, mounts};
use crate::model::OTHER_MOUNTS;

const NAMED_WITHIN: Duration = Duration::from_secs(5);
/// Each of a job's processes may have a mount namespace of its own.
const PROCESSES_TRIED: usize = 8;

/// The names of the file systems that the host has not mounted.
#[derive(Default)]
pub struct MountNames {
    names: BTreeMap<u32, String>,
    /// Since when each device that has no name yet has been sought.
    sought: BTreeMap<u32, Instant>,
    /// A job decides how long its mount tables take to read.
    search: Background<Vec<(u32, Option<String>)>>,
}

impl MountNames {
    /// The job's name for it, or else the device number. `None` while the job's is sought, which it is only in a `cgroup`
    /// that has processes.
    pub fn of(&mut self, device: u32, cgroup: Option<&Arc<Cgroup>>) -> Option<&str> {
        for (found, name) in self.search.collect().into_iter().flatten() {
            if self.sought.remove(&found).is_some() {
                self.names.insert(found, name.unwrap_or_else(|| by_number(found)));
            }
        }
        if !self.names.contains_key(&device) {
            let name = self.find(device, cgroup)?;
            self.sought.remove(&device);
            self.names.insert(device, name);
        }
        self.names.get(&device).map(String::as_str)
    }

    /// Forgets a file system that has gone.
    pub fn forget(&mut self, device: u32) {
        self.names.remove(&device);
        self.sought.remove(&device);
    }

    fn find(&mut self, device: u32, cgroup: Option<&Arc<Cgroup>>) -> Option<String> {
        if device == OTHER_DEVICES {
            return Some(OTHER_MOUNTS.into());
        }
        let since = *self.sought.entry(device).or_insert_with(Instant::now);
        let Some(cgroup) = cgroup.filter(|_| since.elapsed() < NAMED_WITHIN).cloned() else {
            return Some(by_number(device));
        };
        let mut names: Vec<_> = self.sought.keys().map(|&device| (device, None)).collect();
        self.search.start(move || {
            for table in cgroup.living_threads().into_iter().take(PROCESSES_TRIED).map(mounts::of) {
                names
                    .iter_mut()
                    .for_each(|(device, name)| *name = name.take().or_else(|| mounts::name_of(&table, *device)));
            }
            names
        });
        None
    }
}

fn by_number(device: u32) -> String {
    format!("device {}", mounts::device_label(device))
}
