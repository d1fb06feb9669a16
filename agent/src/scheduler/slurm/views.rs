//! A run of a job as its accounting record tells of it: with slotguard's figures if every node that ran a step has stored
//! its part, and otherwise with Slurm's own.

use std::collections::BTreeSet;

use super::{
    identity::Names,
    parts::{Measured, Part},
    record::{Record, Step},
};
use crate::model::{
    AdFacts, Extremes, Failed, GpuUse, Hold, Identity, Idle, JobState, JobView, Layout, Mode, NodeUse, QueueStatus,
    Request, Sample, Sign,
};

/// An extern step that has used more CPU time than this on each node has had logins, which may have done the job's work.
const IDLE_EXTERN_SECONDS: f64 = 2.0;

/// The status, and the cause where Slurm ended the run.
fn status(record: &Record) -> (QueueStatus, Option<&'static str>) {
    let has = |state: &str| record.has_state(state);
    let stopped = [
        ("TIMEOUT", "it reached its time limit"),
        ("DEADLINE", "it reached its deadline"),
        ("PREEMPTED", "it was preempted"),
        ("NODE_FAIL", "one of its nodes failed"),
        ("BOOT_FAIL", "one of its nodes failed to boot"),
        ("REQUEUED", "it was requeued"),
        ("RESIZING", "it was resized, and has a further record"),
    ];
    match stopped.into_iter().find(|(state, _)| has(state)) {
        Some((_, cause)) => (QueueStatus::Evicted, Some(cause)),
        None if has("COMPLETED") => (QueueStatus::Completed, None),
        None if has("CANCELLED") || has("REVOKED") => (QueueStatus::Removed, None),
        None if has("RUNNING") => (QueueStatus::Running, None),
        None if has("SUSPENDED") => (QueueStatus::Suspended, None),
        None if has("PENDING") && record.state.reason.starts_with("JobHeld") => {
            (QueueStatus::Held, (record.restart_cnt > 0).then_some("`sacct --duplicates` has its earlier runs"))
        }
        None if has("PENDING") => (QueueStatus::Idle, None),
        None => (QueueStatus::Failed, None),
    }
}

fn request(record: &Record) -> Request {
    let given = |what| record.tres.allocated.of(what).or(record.tres.requested.of(what)).filter(|&amount| amount > 0);
    let count = |amount: u64| u32::try_from(amount).ok();
    let cpus = given("cpu").and_then(count);
    // A record does not say how many tasks were asked for, but `srun` starts that many.
    let of_srun = record.steps.iter().filter(|step| !step.is("batch") && !step.is("extern"));
    let layout = cpus.map(|cpus| Layout {
        nodes: given("node").and_then(count).unwrap_or(1),
        ranks: of_srun.map(|step| step.tasks.count).max().filter(|&ranks| ranks > 1),
        asked_cpus: record.tres.requested.of("cpu").and_then(count).unwrap_or(cpus).min(cpus),
        memory_is_per_cpu: record.required.memory_per_cpu.positive().is_some(),
    });
    Request {
        cpus,
        memory_bytes: given("mem").map(|mebibytes| mebibytes.saturating_mul(1 << 20)),
        layout,
        ..Request::default()
    }
}

fn identity(record: &Record) -> Identity {
    let started_at = Some(record.time.start).filter(|&start| start > 0);
    Identity::from(Names {
        id: record.id(),
        cluster: &record.cluster,
        number: record.job_id,
        partition: &record.partition,
        nodes: started_at.map(|_| record.nodes.as_str()),
        user: &record.user,
        account: &record.account,
        started_at,
    })
}

/// The busiest and the idlest task of the step on several nodes that has computed most.
fn extremes_of_ranks(steps: &[Step]) -> Option<Extremes> {
    let wide = steps.iter().filter(|step| step.nodes.list.len() > 1 && !step.is("extern"));
    let used = &wide.max_by(|a, b| a.time.total.seconds().total_cmp(&b.time.total.seconds()))?.tres.requested;
    let [busiest, idlest] = [&used.max, &used.min].map(|amounts| {
        amounts.with_its_node("cpu").map(|(node, milliseconds)| (node.to_owned(), milliseconds as f64 / 1e3))
    });
    Some(Extremes { busiest: busiest?, idlest: idlest?, are_of_ranks: true }).filter(|it| it.busiest.0 != it.idlest.0)
}

fn extremes_of_nodes(nodes: &[NodeUse]) -> Option<Extremes> {
    let each = || nodes.iter().filter_map(|node| Some((node.name.clone(), node.cpu_seconds? / f64::from(node.cpus))));
    let [busiest, idlest] = [each().max_by(|a, b| a.1.total_cmp(&b.1)), each().min_by(|a, b| a.1.total_cmp(&b.1))];
    Some(Extremes { busiest: busiest?, idlest: idlest?, are_of_ranks: false }).filter(|it| it.busiest.0 != it.idlest.0)
}

pub fn of(record: &Record) -> JobView {
    let (status, cause) = status(record);
    let (time, request) = (&record.time, request(record));
    let state = match status {
        QueueStatus::Running | QueueStatus::Suspended => JobState::Running,
        QueueStatus::Idle | QueueStatus::Held => JobState::Starting,
        _ => JobState::Ended,
    };
    let (nodes, has_run) =
        (request.layout.map_or(1, |layout| layout.nodes), time.start > 0 && state != JobState::Starting);
    // Slurm has numbers of its own beyond the real signals, such as one for running out of memory.
    let by_signal =
        record.exit_code.signal.id.positive().filter(|&signal| signal <= 64).map(|signal| Failed::Signal(Some(signal)));
    let failed = by_signal.or(record.exit_code.return_code.positive().map(Failed::Code));
    let mut job = JobView {
        identity: identity(record),
        state,
        program: Some(record.name.clone()).filter(|name| !name.is_empty()),
        run_seconds: has_run.then(|| time.elapsed.saturating_add(time.suspended) as f64),
        suspended_seconds: has_run.then_some(time.suspended as f64),
        failed: failed.filter(|_| status == QueueStatus::Failed),
        interrupted: matches!(status, QueueStatus::Removed | QueueStatus::Evicted),
        request,
        ..JobView::default()
    };

    let working = record.steps.iter().filter(|step| !step.is("extern"));
    let used_nodes: BTreeSet<&str> = working.flat_map(|step| &step.nodes.list).map(String::as_str).collect();
    let extern_seconds: f64 =
        record.steps.iter().filter(|step| step.is("extern")).map(|step| step.time.total.seconds()).sum();
    let had_logins = extern_seconds > IDLE_EXTERN_SECONDS * f64::from(nodes);
    let mut ad = AdFacts {
        status,
        // Each task's peak as it was sampled, with page cache under jobacct_gather/cgroup. Steps can run side by side.
        peak_memory_bytes: record
            .steps
            .iter()
            .filter_map(|step| step.tres.requested.total.of("mem"))
            .max()
            .filter(|&bytes| bytes > 0),
        cut_short: job.interrupted || status == QueueStatus::Failed,
        hold: cause.map(|cause| Hold { reason: Some(cause.into()), ..Hold::default() }),
        runs: record.restart_cnt + u64::from(has_run),
        is_of_one_run: true,
        ended_at: Some(time.end).filter(|&end| end > 0 && state == JobState::Ended),
        unused_nodes: (nodes > 1 && !used_nodes.is_empty() && !had_logins)
            .then(|| nodes.saturating_sub(used_nodes.len() as u32)),
        extremes: extremes_of_ranks(&record.steps),
        ..AdFacts::default()
    };

    let parts = Part::all_in(&record.comment.system).filter(|part| part.restarts == record.restart_cnt);
    let parts: Vec<_> = parts.filter_map(Part::measured).collect();
    let has_each_used_node =
        !used_nodes.is_empty() && used_nodes.iter().all(|&node| parts.iter().any(|part| part.node == node));
    if parts.len() == nodes as usize || has_each_used_node {
        take_figures(&parts, &mut job, &mut ad);
    }
    take_verdicts(&parts, &mut job);
    take_slurms_figures(record, &mut job, &ad);
    JobView { from_ad: Some(ad.into()), ..job }
}

/// Fills in what slotguard's figures lack.
fn take_slurms_figures(record: &Record, job: &mut JobView, ad: &AdFacts) {
    let sample = &mut job.sample;
    if !ad.is_final {
        // A step's CPU time is recorded as it ends. `sacct --allocations` leaves the steps out, and their time with them.
        sample.cpu_seconds =
            (job.state == JobState::Ended && !record.steps.is_empty()).then(|| record.time.total.seconds());
    }
    let mut states = record.steps.iter().flat_map(|step| &step.state).chain(&record.state.current);
    if states.any(|state| state == "OUT_OF_MEMORY") {
        sample.memory.oom_kills = sample.memory.oom_kills.max(Some(1));
    }
    let gpus = record.tres.allocated.of("gres/gpu").and_then(|count| count.try_into().ok()).filter(|&count| count > 0);
    sample.gpu = sample.gpu.or(gpus.map(|count| GpuUse { count, ..GpuUse::default() }));
}

/// One node's verdict is the job's, whatever the others have stored.
fn take_verdicts(parts: &[Measured], job: &mut JobView) {
    job.verdicts = parts.iter().filter_map(|part| part.job.verdict.clone()).collect();
    job.verdicts.sort_by(|a, b| (b.action, &a.rule).cmp(&(a.action, &b.rule)));
    job.verdicts.dedup_by(|a, b| a.rule == b.rule);
    job.verdict = job.verdicts.first().cloned();
    job.verdicts_given = parts.iter().flat_map(|part| part.job.verdicts_given.clone()).collect();
    let carried_out = job.verdicts_given.iter().filter(|given| given.mode == Mode::Enforce && job.interrupted);
    job.eviction = carried_out.map(|given| given.verdict.action).filter(|action| action.evicts()).max();
}

fn take_figures(parts: &[Measured], job: &mut JobView, ad: &mut AdFacts) {
    ad.is_final = parts.iter().all(|part| part.is_final) && job.state == JobState::Ended;
    // A node's clock starts with the job's first step there.
    ad.measured_seconds =
        if ad.is_final { job.run_seconds } else { parts.iter().map(|part| part.seconds).reduce(f64::min) };
    job.slow_mounts = parts.iter().flat_map(|part| part.job.slow_mounts.clone()).collect();
    if let Some(layout) = &mut job.request.layout {
        let ranks =
            parts.iter().map(|part| part.job.request.layout?.ranks).try_fold(0, |sum, ranks| ranks?.checked_add(sum));
        layout.ranks = ranks.filter(|_| parts.len() == layout.nodes as usize).or(layout.ranks);
    }
    if let ([only], Some(Layout { nodes: 1, .. })) = (parts, job.request.layout) {
        let JobView { sample, idle, timeline, busy_cpus, request, .. } = only.job.clone();
        let request =
            Request { disk_bytes: request.disk_bytes, disk_stated: request.disk_stated, ..job.request.clone() };
        *job = JobView { sample, idle, timeline, busy_cpus, request, ..job.clone() };
        return;
    }
    job.sample = sum(parts, job.request.cpus);
    job.idle = mean_idle_time(parts, job.request.cpus);
    job.busy_cpus = parts.iter().map(|part| part.job.busy_cpus).sum();
    let node = |Measured { node, job, .. }: &Measured| {
        let memory = &job.sample.memory;
        let most = memory.peak_possible_bytes.max(memory.peak_used_bytes);
        NodeUse {
            name: node.clone(),
            cpus: job.request.cpus.unwrap_or(1).max(1),
            cpu_seconds: job.sample.cpu_seconds,
            peak_used_bytes: memory.peak_used_bytes,
            most_needed_bytes: most.map(|bytes| bytes.saturating_add(memory.peak_reused_cache_bytes.unwrap_or(0))),
        }
    };
    ad.nodes = parts.iter().map(node).collect();
    ad.nodes.sort_by(|a, b| a.name.cmp(&b.name));
    if ad.is_final {
        ad.extremes = extremes_of_nodes(&ad.nodes);
    }
}

/// The part's share of the job's CPUs.
fn weight(part: &Measured, cpus: Option<u32>) -> f64 {
    f64::from(part.job.request.cpus.unwrap_or(1)) / f64::from(cpus.unwrap_or(1).max(1))
}

/// A figure that one node lacks is unknown for the job. Times in which the whole of a node waited are averaged.
fn sum(parts: &[Measured], cpus: Option<u32>) -> Sample {
    let (mut sum, samples) = (Sample::default(), || parts.iter().map(|part| &part.job.sample));
    samples().for_each(|sample| sum.merge_totals(sample, Sign::Plus));
    let total = |of: fn(&Sample) -> Option<u64>| {
        samples().try_fold(0, |sum: u64, sample| Some(sum.saturating_add(of(sample)?)))
    };
    let mean = |of: fn(&Sample) -> Option<f64>| {
        parts.iter().map(|part| Some(of(&part.job.sample)? * weight(part, cpus))).sum()
    };
    sum.cpu_seconds = samples().map(|sample| sample.cpu_seconds).sum();
    sum.pressure.cpu_seconds = mean(|sample| sample.pressure.cpu_seconds);
    sum.pressure.memory_seconds = mean(|sample| sample.pressure.memory_seconds);
    sum.pressure.io_seconds = mean(|sample| sample.pressure.io_seconds);
    sum.disk.peak_bytes = total(|sample| sample.disk.peak_bytes);
    let memory = &mut sum.memory;
    memory.peak_bytes = total(|sample| sample.memory.peak_bytes);
    memory.peak_used_bytes = total(|sample| sample.memory.peak_used_bytes);
    memory.peak_possible_bytes = total(|sample| sample.memory.peak_possible_bytes);
    memory.peak_reused_cache_bytes = total(|sample| sample.memory.peak_reused_cache_bytes);
    memory.oom_victim = samples().find_map(|sample| sample.memory.oom_victim.clone());
    let neediest = samples().filter_map(|sample| sample.memory.needed_bytes).max();
    memory.needed_bytes = neediest.map(|bytes| bytes.saturating_mul(parts.len() as u64));
    sum.gpu = samples().map(|sample| sample.gpu).collect::<Option<Vec<_>>>().map(|gpus| {
        let count = gpus.iter().fold(0, |count: u32, gpu| count.saturating_add(gpu.count));
        let busy: Option<f64> = gpus.iter().map(|gpu| Some(gpu.utilization? * f64::from(gpu.count))).sum();
        let peak_memory_bytes = gpus.iter().filter_map(|gpu| gpu.peak_memory_bytes).max();
        GpuUse {
            count,
            utilization: busy.map(|busy| busy / f64::from(count.max(1))),
            peak_memory_bytes,
            ..GpuUse::default()
        }
    });
    sum
}

fn mean_idle_time(parts: &[Measured], cpus: Option<u32>) -> Option<Idle> {
    let mut mean = Idle::default();
    for part in parts {
        let (idle, weight) = (part.job.idle.as_ref()?, weight(part, cpus));
        mean.sampled_seconds += weight * idle.sampled_seconds;
        idle.seconds.iter().for_each(|(&cause, seconds)| *mean.seconds.entry(cause).or_default() += weight * seconds);
    }
    Some(mean)
}

#[cfg(test)]
mod tests;
