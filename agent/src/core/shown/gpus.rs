//! Shares the GPUs' readings out among the jobs.

use std::{collections::BTreeSet, time::Duration};

use crate::{
    core::job::{GpuPart, Job, Jobs},
    model::{GpuProcess, GpuReading, JobKey, is_gpu_called},
};

pub fn are_wanted(jobs: &Jobs) -> bool {
    jobs.with_cgroups().any(|job| !job.spec.gpus.is_empty())
}

pub fn take_readings(devices: &[GpuReading], at: Duration, jobs: &mut Jobs) {
    let holders = || jobs.with_cgroups().filter(|job| !job.spec.gpus.is_empty());
    let parts: Vec<(JobKey, GpuPart)> = holders().map(|job| (job.key, part_of(job, devices, jobs))).collect();
    for (key, part) in parts {
        jobs.get_mut(key).into_iter().for_each(|job| job.profile.record.gpus.take(part, at));
    }
}

fn is_assigned(job: &Job, device: &GpuReading) -> bool {
    job.spec.gpus.iter().any(|name| is_gpu_called(&device.names, name))
}

fn owner(process: &GpuProcess, jobs: &Jobs) -> Option<JobKey> {
    Some(jobs.owner(jobs.cgroup_around(process.cgroup.as_ref()?)?)?.key)
}

/// A job's GPUs are those that it was given by a name that the driver knows, and those on which it has a process.
fn part_of(job: &Job, devices: &[GpuReading], jobs: &Jobs) -> GpuPart {
    let uses =
        |device: &GpuReading| device.processes.iter().flatten().any(|process| owner(process, jobs) == Some(job.key));
    let own = devices.iter().filter(|device| is_assigned(job, device) || uses(device));
    let mut parts: Vec<_> = own.map(|device| part_on(device, job, jobs)).collect();

    // A name such as CUDA0 counts in an order of its own. Such a GPU is idle if the job has a process on no further device.
    let names: BTreeSet<_> = job.spec.gpus.iter().collect();
    let is_unmatched = |name: &&&String| devices.iter().all(|device| !is_gpu_called(&device.names, name));
    let lists_all =
        devices.len() >= names.len() && devices.iter().all(|device| device.processes.is_some() && !device.is_split);
    let is_idle = lists_all && names.iter().filter(is_unmatched).all(|name| name.to_lowercase().starts_with("cuda"));
    let missing = if is_idle {
        GpuPart { utilization: Some(0.0), memory_bytes: Some(0), energy_joules: None }
    } else {
        GpuPart::default()
    };
    parts.resize(parts.len().max(names.len()), missing);

    let utilization: Option<f64> = parts.iter().map(|part| part.utilization).sum();
    GpuPart {
        utilization: utilization.map(|sum| sum / parts.len() as f64),
        memory_bytes: parts.iter().filter_map(|part| part.memory_bytes).max(),
        energy_joules: parts.iter().map(|part| part.energy_joules).sum(),
    }
}

fn part_on(device: &GpuReading, job: &Job, jobs: &Jobs) -> GpuPart {
    let processes = device.processes.as_deref().unwrap_or_default();
    let (own, foreign): (Vec<_>, Vec<_>) = processes
        .iter()
        .filter(|process| process.cgroup.is_some())
        .partition(|process| owner(process, jobs) == Some(job.key));
    let is_shared =
        !foreign.is_empty() || jobs.with_cgroups().any(|other| other.key != job.key && is_assigned(other, device));
    // NVIDIA's MPS server is in no job, and has the work of all its clients counted as its own.
    let has_a_go_between =
        foreign.iter().any(|process| owner(process, jobs).is_none() && process.utilization != Some(0.0));
    let utilization = match device.utilization {
        whole if !is_shared || whole == Some(0.0) => whole,
        _ if device.processes.is_none() || device.is_split || has_a_go_between => None,
        whole if foreign.is_empty() && !own.is_empty() => whole,
        _ => own.iter().map(|process| process.utilization).sum::<Option<f64>>().map(|sum| sum.clamp(0.0, 1.0).abs()),
    };
    GpuPart {
        utilization,
        memory_bytes: device.processes.as_ref().and_then(|_| own.iter().map(|process| process.memory_bytes).sum()),
        energy_joules: device.energy_joules.filter(|_| !is_shared && !device.is_split),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    /// Each process is of the job with that number, where 9 is none, and has that share of the device.
    fn device(name: &str, utilization: f64, processes: &[(u64, f64)]) -> GpuReading {
        let process = |&(job, share): &(u64, f64)| GpuProcess {
            cgroup: Some(format!("{}/inner", path(job))),
            memory_bytes: Some(100 * job),
            utilization: Some(share).filter(|_| processes.len() > 1),
        };
        GpuReading {
            names: vec![format!("gpu-{name}-0000")],
            utilization: Some(utilization),
            energy_joules: Some(7.0),
            processes: Some(processes.iter().map(process).collect()),
            is_split: false,
        }
    }

    /// The first job's part, where two jobs have been given these GPUs.
    fn part(names: [&str; 2], devices: &[GpuReading]) -> (Option<f64>, Option<u64>, Option<f64>) {
        let given = |number: u64| {
            job_with(number, |job| {
                job.spec.gpus = names[number as usize - 1].split_terminator(',').map(String::from).collect()
            })
        };
        let jobs = table([given(1), given(2)]);
        let part = part_of(jobs.get(JobKey(1)).unwrap(), devices, &jobs);
        (part.utilization, part.memory_bytes, part.energy_joules)
    }

    #[test]
    fn a_job_has_the_whole_of_its_own_gpus() {
        let devices = [device("a", 0.75, &[(1, 0.0)]), device("b", 0.25, &[]), device("c", 1.0, &[(2, 0.0)])];
        assert_eq!(part(["GPU-a", "GPU-c"], &devices), (Some(0.75), Some(100), Some(7.0)));
        assert_eq!(part(["GPU-a,GPU-b", "GPU-c"], &devices), (Some(0.5), Some(100), Some(14.0)));
    }

    #[test]
    fn on_a_shared_gpu_a_job_has_its_processes_part_and_no_energy() {
        let shared = |processes| part(["GPU-a"; 2], &[device("a", 0.875, processes)]);
        assert_eq!(shared(&[(1, 0.25), (1, 0.125), (2, 0.5)]), (Some(0.375), Some(200), None));
        assert_eq!(shared(&[(1, 0.0)]), (Some(0.875), Some(100), None));
        assert_eq!(shared(&[(2, 0.0)]), (Some(0.0), Some(0), None));
        assert_eq!(shared(&[(1, 0.0), (9, 0.875)]).0, None);
        assert_eq!(shared(&[(9, 0.0)]).0, None);
        assert_eq!(part(["GPU-a"; 2], &[GpuReading { processes: None, ..device("a", 0.5, &[]) }]), (None, None, None));
    }

    #[test]
    fn a_mig_slice_has_only_its_memory() {
        let split = GpuReading { is_split: true, utilization: None, ..device("a", 0.0, &[(1, 0.0), (2, 0.0)]) };
        assert_eq!(part(["MIG-GPU-a/1/0", "MIG-GPU-a/2/0"], std::slice::from_ref(&split)), (None, Some(100), None));
        assert_eq!(part(["MIG-1234", ""], &[GpuReading { processes: Some(Vec::new()), ..split }]), (None, None, None));
    }

    #[test]
    fn a_gpu_that_is_named_by_a_number_is_found_by_the_jobs_process_and_another_makers_is_unknown() {
        let (used, unused) =
            ([device("a", 0.5, &[(1, 0.0)]), device("b", 1.0, &[(2, 0.0)])], [device("a", 1.0, &[(2, 0.0)])]);
        assert_eq!(part(["CUDA1", "CUDA0"], &used), (Some(0.5), Some(100), Some(7.0)));
        assert_eq!(part(["CUDA0,CUDA1", ""], &used).0, Some(0.25));
        assert_eq!(part(["CUDA0", ""], &unused), (Some(0.0), Some(0), None));
        assert_eq!(
            [part(["OCL0", ""], &unused), part(["CUDA0", ""], &[]), part(["GPU-z", ""], &unused)],
            [(None, None, None); 3]
        );
    }
}
