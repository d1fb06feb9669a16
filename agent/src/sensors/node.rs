//! Readings of the machine as a whole.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::time::{ClockId, clock_gettime};

use super::background::Background;
use crate::{
    config::RESTART_PENDING_FLAG,
    model::{IdSet, NodeReadings},
};

const READ_EVERY: Duration = Duration::from_millis(2900);
/// What the kernel keeps free for itself, as a share of a node.
const WATERMARKS: u64 = 25;

#[derive(Default)]
pub struct NodeMeter {
    readings: NodeReadings,
    next_reading: Duration,
    /// The size and the free bytes of the scratch volumes, which can hang.
    space: Background<Option<(u64, u64)>>,
}

impl NodeMeter {
    pub fn read(&mut self, scratch_roots: impl FnOnce() -> Vec<PathBuf>, now: Duration) -> NodeReadings {
        let known = self.readings.scratch_size_bytes.zip(self.readings.scratch_free_bytes);
        let (scratch_size_bytes, scratch_free_bytes) = self.space.collect().unwrap_or(known).unzip();
        if now >= self.next_reading {
            self.readings = usage();
            self.next_reading = now + READ_EVERY;
            let directories = scratch_roots();
            if !directories.is_empty() || known.is_some() {
                self.space.start(move || space(&directories));
            }
        }
        self.readings = NodeReadings {
            scratch_size_bytes,
            scratch_free_bytes,
            restart_pending: is_restart_pending(),
            ..self.readings.clone()
        };
        self.readings.clone()
    }
}

/// What this process has resident.
pub fn own_memory_bytes() -> Option<u64> {
    Some(procfs::process::Process::myself().and_then(|agent| agent.statm()).ok()?.resident * procfs::page_size())
}

fn usage() -> NodeReadings {
    let pressure = |resource| {
        let text = fs::read_to_string(format!("/proc/pressure/{resource}")).ok()?;
        Some(text.split_whitespace().find_map(|word| word.strip_prefix("avg60="))?.parse::<f64>().ok()? / 100.0)
    };
    let cpu_time = clock_gettime(ClockId::ProcessCPUTime);
    NodeReadings {
        pressure: ["cpu", "memory", "io"].map(pressure),
        agent_cpu_seconds: Some(cpu_time.tv_sec as f64 + cpu_time.tv_nsec as f64 / 1e9),
        agent_memory_bytes: own_memory_bytes(),
        ..NodeReadings::default()
    }
}

pub fn is_restart_pending() -> bool {
    Path::new(RESTART_PENDING_FLAG).exists()
}

/// Each file system counts once.
fn space(directories: &[PathBuf]) -> Option<(u64, u64)> {
    let of_volume = |directory: &PathBuf| {
        let volume = rustix::fs::statvfs(directory).ok()?;
        let usable = volume.f_blocks.saturating_sub(volume.f_bfree) + volume.f_bavail;
        Some((rustix::fs::stat(directory).ok()?.st_dev, (usable * volume.f_frsize, volume.f_bavail * volume.f_frsize)))
    };
    let volumes: BTreeMap<_, _> = directories.iter().filter_map(of_volume).collect();
    volumes.into_values().reduce(|sum, (size, free)| (sum.0 + size, sum.1 + free))
}

/// The bytes on each node that are free, or are cache and can be had.
pub fn available_memory(nodes: &IdSet) -> BTreeMap<u32, u64> {
    let available = |&node: &u32| {
        let text = fs::read_to_string(format!("/sys/devices/system/node/node{node}/meminfo")).ok()?;
        let kibibytes = |key: &str| text.split_once(key)?.1.split_whitespace().next()?.parse::<u64>().ok();
        let parts = ["MemFree:", "Active(file):", "Inactive(file):"].map(kibibytes).into_iter().sum::<Option<u64>>()?;
        Some((node, parts.saturating_sub(kibibytes("MemTotal:")? / WATERMARKS) << 10))
    };
    nodes.iter().filter_map(available).collect()
}
