//! Reads the GPUs through NVIDIA's library. A sick driver can block any call, so only the helper process runs this.

use std::{collections::HashMap, io::Write, thread, time::Duration};

use anyhow::{Context, Result};
use nvml_wrapper::{Device, Nvml, enums::device::UsedGpuMemory, error::NvmlError};
use procfs::process::Process;

use crate::{
    model::{GpuProcess, GpuReading},
    sensors::CgroupTree,
};

const READ_EVERY: Duration = Duration::from_secs(2);

/// Prints a line of JSON for each reading, until nobody reads them.
pub fn print_readings() -> Result<()> {
    // The name without a number comes only with the development package.
    let nvml = Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init().context("cannot use NVIDIA's library")?;
    let mut last_samples = HashMap::<u32, u64>::new();
    loop {
        // A device that has fallen off its bus is left out, so that nothing is known of it.
        let devices = (0..nvml.device_count()?).filter_map(|index| Some((index, nvml.device_by_index(index).ok()?)));
        let readings: Vec<_> =
            devices.map(|(index, device)| read(&device, last_samples.entry(index).or_default())).collect();
        writeln!(std::io::stdout(), "{}", serde_json::to_string(&readings)?)?;
        thread::sleep(READ_EVERY);
    }
}

fn read(device: &Device, last_sample: &mut u64) -> GpuReading {
    let address = device.pci_info().ok().map(|pci| format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device));
    let is_split = device.mig_mode().is_ok_and(|mode| mode.current != 0);
    let processes = device.running_compute_processes().ok().map(|processes| {
        let shares = (processes.len() > 1 && !is_split).then(|| shares_by_process(device, last_sample)).flatten();
        let describe = |process: nvml_wrapper::struct_wrappers::device::ProcessInfo| GpuProcess {
            cgroup: Process::new(process.pid as i32).ok().as_ref().and_then(CgroupTree::path_of),
            memory_bytes: match process.used_gpu_memory {
                UsedGpuMemory::Used(bytes) => Some(bytes),
                UsedGpuMemory::Unavailable => None,
            },
            utilization: shares.as_ref().map(|shares| shares.get(&process.pid).copied().unwrap_or(0.0)),
        };
        processes.into_iter().map(describe).collect()
    });
    GpuReading {
        names: device.uuid().ok().map(|uuid| uuid.to_lowercase()).into_iter().chain(address).collect(),
        is_split,
        utilization: device.utilization_rates().ok().filter(|_| !is_split).map(|rates| f64::from(rates.gpu) / 100.0),
        energy_joules: device.total_energy_consumption().ok().map(|millijoules| millijoules as f64 / 1000.0),
        processes,
    }
}

/// The latest share of each process that has been busy since `last_sample`.
fn shares_by_process(device: &Device, last_sample: &mut u64) -> Option<HashMap<u32, f64>> {
    let mut samples = match device.process_utilization_stats(*last_sample) {
        // An idle process has no sample, and having none at all is an error.
        Err(NvmlError::NotFound) => Vec::new(),
        other => other.ok()?,
    };
    samples.sort_by_key(|sample| sample.timestamp);
    *last_sample = samples.last().map_or(*last_sample, |sample| sample.timestamp);
    Some(samples.iter().map(|sample| (sample.pid, f64::from(sample.sm_util) / 100.0)).collect())
}
