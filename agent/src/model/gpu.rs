//! GPUs: what a job has used of its own, and what the devices say.

use serde::{Deserialize, Serialize};

/// A job's use of its GPUs, as the devices give it, or else the scheduler's monitor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuUse {
    pub count: u32,
    /// The share of the job's time in which a GPU of its was busy, on average.
    pub utilization: Option<f64>,
    /// The most on any one of its GPUs.
    pub peak_memory_bytes: Option<u64>,
    /// Unknown once the job has shared a GPU.
    pub energy_joules: Option<f64>,
    /// A running total over its GPUs, from any start.
    #[serde(skip)]
    pub busy_seconds: Option<f64>,
}

/// One device at one moment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuReading {
    /// Its UUID and its PCI address, in lower case.
    pub names: Vec<String>,
    /// The device is split by MIG, so neither it nor its processes have a utilization.
    pub is_split: bool,
    pub utilization: Option<f64>,
    /// Since the driver was loaded.
    pub energy_joules: Option<f64>,
    pub processes: Option<Vec<GpuProcess>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GpuProcess {
    /// `None` for a process that has just exited.
    pub cgroup: Option<String>,
    pub memory_bytes: Option<u64>,
    /// Read only where several processes use the device.
    pub utilization: Option<f64>,
}

/// Whether a scheduler means the GPU with these lower-case `names`. HTCondor names a GPU by the start of its UUID. Older
/// drivers name a MIG slice `MIG-<its GPU>/1/0`.
pub fn is_gpu_called(names: &[String], name: &str) -> bool {
    let name = name.to_lowercase();
    let name = name.strip_prefix("mig-").and_then(|slice| slice.split('/').next()).unwrap_or(&name);
    names.iter().any(|own| own == name || (name.starts_with("gpu-") && own.starts_with(name)))
}
