//! Puts a name to each file system that a job uses.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use slotguard_common::OTHER_DEVICES;

use super::{
    Cgroup,
    background::Background,
    mounts::{self, Mount},
};

const NAMED_WITHIN: Duration = Duration::from_secs(5);
/// Each may have a mount namespace of its own.
const PROCESSES_TRIED: usize = 8;

#[derive(Default)]
pub struct MountNames {
    names: BTreeMap<u32, String>,
    /// Those that the host has mounted, and that are no overlays.
    of_host: BTreeSet<u32>,
    /// Since when, for each device that the host has not mounted.
    sought: BTreeMap<u32, Instant>,
    /// A job decides how long its mount tables take to read.
    search: Background<Vec<(u32, Option<String>)>>,
}

impl MountNames {
    /// The host's name, or else the job's, or else the device number. `None` while the job's is sought, which it is
    /// only in a `cgroup` that has processes.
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

    pub fn is_of_host(&self, device: u32) -> bool {
        self.of_host.contains(&device)
    }

    fn find(&mut self, device: u32, cgroup: Option<&Arc<Cgroup>>) -> Option<String> {
        let since = match self.sought.get(&device) {
            _ if device == OTHER_DEVICES => return Some("other".into()),
            Some(since) => *since,
            None => {
                let table = mounts::of("self");
                if let Some(name) = name_in(&table, device) {
                    let is_plain = table.iter().any(|mount| mount.device == device && mount.kind != "overlay");
                    self.of_host.extend(is_plain.then_some(device));
                    return Some(name);
                }
                *self.sought.entry(device).or_insert_with(Instant::now)
            }
        };
        let Some(cgroup) = cgroup.filter(|_| since.elapsed() < NAMED_WITHIN).cloned() else {
            return Some(by_number(device));
        };
        let mut names: Vec<_> = self.sought.keys().map(|&device| (device, None)).collect();
        self.search.start(move || {
            for table in cgroup.living_threads().into_iter().take(PROCESSES_TRIED).map(mounts::of) {
                names.iter_mut().for_each(|(device, name)| *name = name.take().or_else(|| name_in(&table, *device)));
            }
            names
        });
        None
    }
}

fn by_number(device: u32) -> String {
    format!("device {}", mounts::device_label(device))
}

fn name_in(table: &[Mount], device: u32) -> Option<String> {
    mounts::point_of(table, device).map(|point| point.to_string_lossy().into_owned())
}
