//! The series of one job.

use std::collections::BTreeSet;

use strum::VariantArray;

use super::families::Labels;
use crate::model::{GapKind, JobState, JobView, NodeView};

/// The families that the alerts about verdicts read.
const OF_A_VERDICT: [&str; 4] = ["job_info", "job_verdict", "job_disk_usage_bytes", "job_disk_limit_bytes"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Detail {
    All,
    OnlyItsVerdicts,
}

/// Passes on each series of the job whose value is known.
pub fn each_series(job: &JobView, node: &NodeView, detail: Detail, mut visit: impl FnMut(&'static str, Labels, f64)) {
    let (identity, sample) = (&job.identity, &job.sample);
    let (Some(id), Some(slot)) = (identity.id.as_deref(), identity.slot.as_deref()) else { return };
    let mut add = |name, labels: Labels, value: Option<f64>| {
        if let Some(value) = value.filter(|_| detail == Detail::All || OF_A_VERDICT.contains(&name)) {
            visit(name, &[&[("job_id", id), ("slot", slot)], labels].concat(), value);
        }
    };
    let count = |count: Option<u64>| count.map(|count| count as f64);

    let [global_id, owner, group] =
        [&identity.global_id, &identity.owner, &identity.group].map(|text| text.as_deref().unwrap_or(""));
    let started = identity.started_at.map(|start| start.to_string()).unwrap_or_default();
    add("job_info", &[("global_id", global_id), ("owner", owner), ("group", group), ("started", &started)], Some(1.0));
    add("job_cpus", &[("kind", "requested")], job.request.cpus.map(f64::from));
    add("job_cpus", &[("kind", "borrowed")], job.own_cpus.as_ref().map(|_| job.borrowed_cpus.len() as f64));
    for (domain, own) in node.domains.iter().zip(job.own_cpus.iter().cycle()).filter(|_| job.state != JobState::Ended) {
        add(
            "job_numa_cpus",
            &[("node", &domain.name())],
            Some(own.intersection(&domain.cpus).count() as f64).filter(|&cpus| cpus > 0.0),
        );
    }
    add("job_disk_request_bytes", &[], count(job.request.disk_bytes));
    add("job_memory_request_bytes", &[], count(job.request.memory_bytes));
    add("job_eviction_overdue", &[], job.eviction.map(|_| job.eviction_overdue.into()));
    add("job_guarded", &[], Some((job.state != JobState::Unguarded).into()));
    for kind in GapKind::VARIANTS.iter().filter(|&&kind| has_gap(job, kind)) {
        add("job_gap", &[("kind", kind.name())], Some(1.0));
    }
    add("job_payloads", &[], job.pilot.then_some(job.payload_count as f64));
    add("job_payload_bombs_total", &[], job.pilot.then_some(job.payload_bombs as f64));
    add("job_forks_total", &[("kind", "process")], count(sample.forks.processes));
    add("job_forks_total", &[("kind", "thread")], count(sample.forks.threads));
    add("job_forks_refused_total", &[], count(sample.forks.refused));
    add("job_tasks", &[], count(sample.forks.live));
    add("job_tasks_peak", &[], count(sample.forks.peak));
    add("job_tasks_limit", &[], count(sample.forks.limit));
    for volume in sample.io.volumes.iter().flatten() {
        for (direction, bytes) in [("read", volume.read_bytes), ("write", volume.write_bytes)] {
            add("job_io_bytes_total", &[("direction", direction), ("mount", &volume.mount)], Some(bytes as f64));
        }
        add("job_io_operations_total", &[("mount", &volume.mount)], count(volume.operations));
        add("job_io_wait_seconds_total", &[("mount", &volume.mount)], volume.wait_seconds);
    }
    add("job_io_lower_bound", &[], sample.io.lower_bound.then_some(1.0));
    add("job_block_io_bytes_total", &[("direction", "read")], count(sample.block.read_bytes));
    add("job_block_io_bytes_total", &[("direction", "write")], count(sample.block.write_bytes));
    add("job_network_bytes_total", &[("direction", "received")], count(sample.network.received_bytes));
    add("job_network_bytes_total", &[("direction", "sent")], count(sample.network.sent_bytes));
    add("job_disk_usage_bytes", &[], count(sample.disk.bytes));
    add("job_disk_limit_bytes", &[], count(sample.disk.limit_bytes));
    add("job_disk_files", &[], count(sample.disk.files));
    add("job_disk_drift_bytes_total", &[], count(sample.disk.drift_bytes));
    add("job_disk_walks_total", &[], count(sample.disk.walks));
    if let Some(method) = sample.disk.method {
        add("job_disk_method", &[("method", method.name())], Some(1.0));
    }
    for (volume, &bytes) in &sample.growth {
        add("job_volume_growth_bytes", &[("volume", volume)], Some(bytes as f64));
    }
    add("job_numa_locality_ratio", &[], sample.numa.locality);
    for (node, &seconds) in sample.numa.cpu_seconds.iter().flatten().enumerate().filter(|(_, seconds)| **seconds > 0.0)
    {
        add("job_numa_cpu_seconds_total", &[("node", &node.to_string())], Some(seconds));
    }
    add("job_cpu_seconds_total", &[], sample.cpu_seconds);
    add("job_memory_bytes", &[], count(sample.memory_bytes));
    add("job_memory_used_bytes", &[], count(sample.memory.used_bytes));
    add("job_memory_cache_bytes", &[], count(sample.memory.cache_bytes));
    add("job_memory_peak_used_bytes", &[], count(sample.memory.peak_used_bytes));
    add("job_memory_swap_bytes", &[], count(sample.memory.swap_bytes.filter(|&bytes| bytes > 0)));
    add("job_oom_kills_total", &[], count(sample.memory.oom_kills));
    add("job_gpus", &[], sample.gpu.map(|gpu| gpu.count.into()));
    add("job_gpu_utilization_ratio", &[], sample.gpu.and_then(|gpu| gpu.utilization));
    add("job_gpu_memory_peak_bytes", &[], count(sample.gpu.and_then(|gpu| gpu.peak_memory_bytes)));
    add("job_gpu_energy_joules_total", &[], sample.gpu.and_then(|gpu| gpu.energy_joules));
    for (cause, &seconds) in job.idle.iter().flat_map(|idle| &idle.seconds).filter(|(_, seconds)| **seconds >= 1.0) {
        add("job_idle_seconds_total", &[("cause", cause.name())], Some(seconds));
    }
    let stalls = &sample.pressure;
    for (resource, seconds) in
        [("cpu", stalls.cpu_seconds), ("memory", stalls.memory_seconds), ("io", stalls.io_seconds)]
    {
        add("job_pressure_stalled_seconds_total", &[("resource", resource)], seconds);
    }
    for change in job.failures.iter().map(|failure| &failure.change).collect::<BTreeSet<_>>() {
        add("job_failed_change", &[("change", change)], Some(1.0));
    }
    for verdict in &job.verdicts {
        add("job_verdict", &[("rule", verdict.rule.name())], Some(1.0));
    }
}

pub fn has_gap(job: &JobView, kind: GapKind) -> bool {
    job.gaps.iter().any(|gap| gap.kind == kind)
}

#[cfg(test)]
mod tests {
    use slotguard_common::{MAX_SHARED_VOLUMES, MAX_VOLUMES_PER_JOB};
    use strum::EnumCount;

    use super::*;
    use crate::{
        export::metrics::help::HELP,
        model::{Cause, Control},
        policy::RULES,
    };

    #[test]
    fn the_manual_states_a_bound_on_a_jobs_series() {
        let labelled = [
            4 * (MAX_VOLUMES_PER_JOB as usize + 1),
            MAX_SHARED_VOLUMES,
            RULES.len(),
            Cause::COUNT,
            GapKind::VARIANTS.len(),
            // The changes that can fail, with an eviction.
            Control::COUNT + 1,
        ];
        // Forks, CPUs, block I/O and the network have two series, and pressure has three.
        let others = HELP.iter().filter(|(name, _)| name.starts_with("job_")).count() + 6;
        assert!(labelled.iter().sum::<usize>() + others <= 375, "{labelled:?} {others}");
        assert!(include_str!("../../../../docs/reference/metrics.md").contains("more than 375 series"));
    }
}
