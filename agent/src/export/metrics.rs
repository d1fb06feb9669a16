//! The Prometheus series. An unknown value has none.

use std::collections::{BTreeMap, BTreeSet};

use prometheus::{
    TextEncoder,
    proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType},
};
use strum::VariantArray;

use crate::{
    model::{Action, GapKind, JobState, JobView, MountView, NodeView, Snapshot},
    policy::RULES,
};

type Labels<'a> = &'a [(&'a str, &'a str)];

/// Names less their prefix. Those that end in `_total` are counters.
const HELP: &[(&str, &str)] = &[
    ("actions_total", "Verdicts given."),
    ("agent_cpu_seconds_total", "CPU time that the agent has used."),
    ("agent_memory_bytes", "The agent's resident memory."),
    ("agent_info", "The agent's version and mode."),
    ("breaker_open", "1 while evictions for lack of progress are only reported."),
    ("events_lost_total", "Events and map entries that a probe had to drop."),
    ("events_skipped_total", "Calls that the kernel withheld from a probe while it was preempted."),
    ("healthy", "1 while the agent hears from its scheduler, has its probes, and could have a job evicted."),
    ("job_block_io_bytes_total", "Bytes that reached block devices."),
    ("job_cpu_seconds_total", "CPU time used."),
    ("job_cpus", "CPUs that the job requested, and that it borrows."),
    ("job_disk_request_bytes", "The disk space that the job was given."),
    ("job_eviction_overdue", "1 while the job is still here long after its eviction began."),
    ("job_memory_request_bytes", "The memory that the job was given."),
    ("job_numa_cpus", "The job's own CPUs on each NUMA node."),
    ("job_disk_drift_bytes_total", "Bytes by which the slow check had to correct the job's disk usage."),
    ("job_disk_files", "Files in scratch, each inode once."),
    ("job_disk_limit_bytes", "The disk usage past which the job gets a verdict."),
    ("job_disk_method", "1 for the means by which disk usage is measured."),
    ("job_disk_usage_bytes", "Space allocated in scratch, deleted open files included."),
    ("job_disk_walks_total", "Full walks of scratch, not counting the slow check."),
    ("job_failed_change", "1 while a change to the job has failed and is being tried again."),
    ("job_forks_refused_total", "Forks refused at a task limit or turned back by the fork gate."),
    ("job_forks_total", "Processes and threads created."),
    ("job_gap", "1 while the job lacks this part of its guard."),
    ("job_gpu_utilization_ratio", "The share of the job's time in which a GPU of its was busy, on average."),
    ("job_gpus", "GPUs that the job holds."),
    ("job_guarded", "0 if the job has no cgroup that slotguard can guard."),
    ("job_info", "Who the job is."),
    ("job_io_bytes_total", "Bytes moved to and from regular files, page cache included."),
    (
        "job_io_lower_bound",
        "1 if the probes may have missed some of the job's calls, so that its bytes may be too low.",
    ),
    ("job_io_operations_total", "Opens, stats, creations, removals, renames and folder listings on a watched mount."),
    (
        "job_io_wait_seconds_total",
        "A lower bound on the time for which the job's threads slept in calls to a watched mount.",
    ),
    ("job_memory_cache_bytes", "The job's memory that the kernel can drop."),
    ("job_memory_peak_used_bytes", "The most memory that the job has used, cache aside."),
    ("job_memory_used_bytes", "The job's memory that the kernel cannot drop."),
    ("job_memory_swap_bytes", "The job's memory that is swapped out, or compressed by zswap."),
    ("job_memory_bytes", "Memory charged to the job, page cache included."),
    ("job_numa_cpu_seconds_total", "Sampled CPU time on each NUMA node."),
    ("job_numa_locality_ratio", "Overlap of the job's recent CPU time and its resident memory across NUMA nodes."),
    ("job_oom_kills_total", "Processes that the OOM killer ended."),
    ("job_payload_bombs_total", "A pilot's payloads that were fork bombs."),
    ("job_payloads", "A pilot's sub-cgroups that have processes."),
    ("job_pressure_stalled_seconds_total", "Time in which some task waited for the resource."),
    ("job_tasks", "Processes and threads now."),
    ("job_tasks_limit", "The task limit in force."),
    ("job_tasks_peak", "The most tasks at once."),
    ("job_verdict", "1 while the job has this verdict."),
    ("job_volume_growth_bytes", "Net bytes that the job has added to a shared volume."),
    ("jobs_unprobed", "Jobs beyond probes.max_jobs, which have limits but no probes."),
    ("jobs_with_gap", "Running jobs that lack this part of their guard."),
    ("journal_errors_total", "Entries that could not be written to the journal."),
    ("mount_slow", "1 while most of the jobs that use a watched mount mostly wait for it."),
    ("moves_total", "Jobs moved to other CPUs."),
    ("node_closed", "1 while no job may start, because job after job has hung."),
    ("node_free_cpus", "CPUs that no job owns, on each NUMA node."),
    ("node_pressure_ratio", "The share of the last minute in which some task waited for the resource."),
    ("node_restart_pending", "1 while only short jobs may start."),
    ("node_scratch_bytes", "The scratch volume's size, its free space, and what of that no job has requested."),
    ("probe_up", "1 if the probe is attached."),
    ("problem", "1 for each kind of cause that keeps the node from being healthy."),
];

/// The encoder's input takes ten times the memory of its text, so it is built for this many jobs at a time.
const JOBS_AT_A_TIME: usize = 32;

#[derive(Default)]
struct Families {
    added: BTreeMap<&'static str, Vec<Metric>>,
    /// Each family's pieces, in the order of `HELP`.
    encoded: BTreeMap<usize, Vec<String>>,
}

impl Families {
    fn encode_added(&mut self) {
        for (position, &(name, help)) in HELP.iter().enumerate() {
            let Some(series) = self.added.remove(name) else { continue };
            let mut family = MetricFamily::default();
            family.set_metric(series);
            family.set_name(format!("slotguard_{name}"));
            family.set_help(help.into());
            family.set_field_type(if name.ends_with("_total") { MetricType::COUNTER } else { MetricType::GAUGE });
            let text = TextEncoder::new().encode_to_string(&[family]).expect("the family has a name and a series");
            let pieces = self.encoded.entry(position).or_default();
            // Only its first piece keeps the lines of help and type.
            let lines_to_skip = if pieces.is_empty() { 0 } else { 2 };
            pieces.extend(text.splitn(lines_to_skip + 1, '\n').last().map(String::from));
        }
        debug_assert!(self.added.is_empty(), "no help for {:?}", self.added.keys());
    }

    fn add(&mut self, name: &'static str, labels: Labels, value: Option<f64>) {
        let Some(value) = value else { return };
        let pair = |&(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value.into());
            pair
        };
        let mut metric = Metric::from_label(labels.iter().map(pair).collect());
        if name.ends_with("_total") {
            let mut counter = Counter::default();
            counter.set_value(value);
            metric.set_counter(counter);
        } else {
            let mut gauge = Gauge::default();
            gauge.set_value(value);
            metric.set_gauge(gauge);
        }
        self.added.entry(name).or_default().push(metric);
    }

    fn add_node(&mut self, node: &NodeView) {
        let (readings, count) = (&node.readings, |count: Option<u64>| count.map(|count| count as f64));
        self.add("agent_cpu_seconds_total", &[], readings.agent_cpu_seconds);
        self.add("agent_memory_bytes", &[], count(readings.agent_memory_bytes));
        self.add("breaker_open", &[], Some(node.breaker_open.into()));
        self.add("healthy", &[], Some(node.healthy.into()));
        for kind in node.problems.iter().map(|problem| problem.kind).collect::<BTreeSet<_>>() {
            self.add("problem", &[("kind", kind.name())], Some(1.0));
        }
        self.add("jobs_unprobed", &[], Some(node.unprobed_jobs as f64));
        self.add("journal_errors_total", &[], Some(node.journal_errors as f64));
        self.add("moves_total", &[], Some(node.moves as f64));
        self.add("node_closed", &[], Some(node.closed.into()));
        self.add("node_restart_pending", &[], Some(readings.restart_pending.into()));
        for MountView { watched, slow, .. } in &node.mounts {
            let labels = [("mount", &*watched.mount), ("source", &watched.source), ("type", &watched.kind)];
            self.add("mount_slow", &labels, Some((*slow).into()));
        }
        for domain in &node.domains {
            self.add("node_free_cpus", &[("node", &domain.name())], domain.free_cpus.map(|cpus| cpus as f64));
        }
        for (resource, share) in ["cpu", "memory", "io"].into_iter().zip(readings.pressure) {
            self.add("node_pressure_ratio", &[("resource", resource)], share);
        }
        let scratch = [readings.scratch_size_bytes, readings.scratch_free_bytes, node.unreserved_scratch_bytes];
        for (kind, bytes) in ["size", "free", "unreserved"].into_iter().zip(scratch) {
            self.add("node_scratch_bytes", &[("kind", kind)], count(bytes));
        }
    }

    fn add_job(&mut self, job: &JobView, node: &NodeView) {
        let (identity, sample) = (&job.identity, &job.sample);
        let (Some(id), Some(slot)) = (identity.id.as_deref(), identity.slot.as_deref()) else { return };
        let mut add =
            |name, labels: Labels, value| self.add(name, &[&[("job_id", id), ("slot", slot)], labels].concat(), value);
        let count = |count: Option<u64>| count.map(|count| count as f64);

        let [global_id, owner, group] =
            [&identity.global_id, &identity.owner, &identity.group].map(|text| text.as_deref().unwrap_or(""));
        let started = identity.started_at.map(|start| start.to_string()).unwrap_or_default();
        add(
            "job_info",
            &[("global_id", global_id), ("owner", owner), ("group", group), ("started", &started)],
            Some(1.0),
        );
        add("job_cpus", &[("kind", "requested")], job.request.cpus.map(f64::from));
        add("job_cpus", &[("kind", "borrowed")], job.own_cpus.as_ref().map(|_| job.borrowed_cpus.len() as f64));
        for (domain, own) in
            node.domains.iter().zip(job.own_cpus.iter().cycle()).filter(|_| job.state != JobState::Ended)
        {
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
        for (node, &seconds) in
            sample.numa.cpu_seconds.iter().flatten().enumerate().filter(|(_, seconds)| **seconds > 0.0)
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
}

fn has_gap(job: &JobView, kind: GapKind) -> bool {
    job.gaps.iter().any(|gap| gap.kind == kind)
}

pub fn text(snapshot: &Snapshot) -> String {
    let mut families = Families::default();
    let mode = snapshot.node.mode.name();
    families.add_node(&snapshot.node);
    families.add("agent_info", &[("version", env!("CARGO_PKG_VERSION")), ("mode", mode)], Some(1.0));
    for &kind in GapKind::VARIANTS {
        let jobs = snapshot.jobs.iter().filter(|job| has_gap(job, kind)).count();
        families.add("jobs_with_gap", &[("kind", kind.name())], Some(jobs as f64));
    }
    for status in &snapshot.probes {
        families.add("probe_up", &[("probe", status.probe.name())], Some(status.failure.is_none().into()));
    }
    for (probe, &lost) in &snapshot.events_lost {
        families.add("events_lost_total", &[("probe", probe)], Some(lost as f64));
    }
    for (probe, &skipped) in &snapshot.events_skipped {
        families.add("events_skipped_total", &[("probe", probe)], Some(skipped as f64));
    }
    // Zeros too, or `increase()` would miss the first verdict.
    let zeros = RULES.iter().flat_map(|rule| Action::TAKEN.map(|action| ((rule, action, snapshot.node.mode), 0)));
    let counted = snapshot.actions.iter().map(|kind| ((&kind.rule, kind.action, kind.mode), kind.count));
    for ((rule, action, mode), count) in zeros.chain(counted).collect::<BTreeMap<_, _>>() {
        families.add(
            "actions_total",
            &[("rule", rule.name()), ("action", action.name()), ("mode", mode.name())],
            Some(count as f64),
        );
    }
    families.encode_added();
    for jobs in snapshot.jobs.chunks(JOBS_AT_A_TIME) {
        jobs.iter().for_each(|job| families.add_job(job, &snapshot.node));
        families.encode_added();
    }
    families.encoded.into_values().flatten().collect::<Vec<_>>().concat()
}

#[cfg(test)]
mod tests {
    use slotguard_common::{MAX_SHARED_VOLUMES, MAX_VOLUMES_PER_JOB};
    use strum::EnumCount;

    use super::*;
    use crate::model::Control;

    #[test]
    fn unknown_values_have_no_series_and_names_stay_text() {
        let mut job = JobView::default();
        job.identity.id = Some("a\"}\nb".into());
        job.identity.slot = Some("slot1".into());
        job.sample.forks.live = Some(3);
        let text = text(&Snapshot { jobs: vec![job.into()], ..Snapshot::default() });
        assert!(text.contains("slotguard_job_tasks{job_id=\"a\\\"}\\nb\",slot=\"slot1\"} 3\n"), "{text}");
        assert!(!text.contains("job_forks_total") && !text.contains("locality"), "{text}");
    }

    #[test]
    fn a_family_stays_together_under_one_heading_however_many_jobs_there_are() {
        let job = |number: usize| {
            let mut job = JobView::default();
            job.identity.id = Some(number.to_string());
            job.identity.slot = Some("s".into());
            job.sample.forks.live = Some(3);
            job.into()
        };
        let numbers = 0..2 * JOBS_AT_A_TIME + 1;
        let text = text(&Snapshot { jobs: numbers.clone().map(job).collect(), ..Snapshot::default() });
        let series: String =
            numbers.map(|id| format!("slotguard_job_tasks{{job_id=\"{id}\",slot=\"s\"}} 3\n")).collect();
        let heading = "# HELP slotguard_job_tasks Processes and threads now.\n# TYPE slotguard_job_tasks gauge\n";
        assert!(text.contains(&format!("{heading}{series}")), "{text}");
    }

    #[test]
    fn the_manual_states_a_bound_on_a_jobs_series() {
        let labelled = [
            4 * (MAX_VOLUMES_PER_JOB as usize + 1),
            MAX_SHARED_VOLUMES,
            RULES.len(),
            GapKind::VARIANTS.len(),
            // The changes that can fail, with an eviction.
            Control::COUNT + 1,
        ];
        // Forks, CPUs and block I/O have two series, and pressure has three.
        let others = HELP.iter().filter(|(name, _)| name.starts_with("job_")).count() + 5;
        assert!(labelled.iter().sum::<usize>() + others <= 360, "{labelled:?} {others}");
        assert!(include_str!("../../../docs/reference/metrics.md").contains("more than 360 series"));
    }

    #[test]
    fn the_manual_lists_every_metric() {
        let manual = include_str!("../../../docs/reference/metrics.md");
        for (name, _) in HELP {
            assert!(manual.contains(&format!("`{name}`")), "{name}");
        }
        let rows =
            manual.split("## The job object").next().unwrap().lines().filter_map(|line| line.strip_prefix("| `"));
        for name in rows.flat_map(|row| row.split("` |").next().unwrap().split("`, `")) {
            assert!(HELP.iter().any(|(known, _)| *known == name), "{name}");
        }
    }
}
