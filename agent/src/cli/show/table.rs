//! The jobs as `status` shows them to a person. A dash is an unknown value.

use bytesize::ByteSize;
use comfy_table::{CellAlignment, Table, presets};

use crate::model::{Gap, JobView, NodeView, Payload, SlowPeer, VolumeIo, in_one_line, printable};

const HEADER: [&str; 13] = [
    "JOB", "SLOT", "OWNER", "STATE", "FORKS", "TASKS", "PEAK", "READ", "WRITTEN", "DISK", "CPUS", "LOCALITY", "VERDICT",
];
const NUMBER_COLUMNS: std::ops::Range<usize> = 4..12;

pub fn text(jobs: &[JobView]) -> String {
    if jobs.is_empty() {
        return "No jobs are running.\n".into();
    }
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(HEADER).add_rows(jobs.iter().map(row));
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if NUMBER_COLUMNS.contains(&index) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    let reason = |job: &JobView| {
        let (id, verdict) = (job.identity.id.as_ref()?, job.verdict.as_ref()?);
        let only_watching = verdict.action.evicts() && job.eviction.is_none();
        let action = format!("{}{}", if only_watching { "watch mode, would " } else { "" }, verdict.action.name());
        Some(format!("\n{}\n", printable(&format!("{id} ({action}) {}", verdict.reason))))
    };
    let of_job = |job: &JobView| {
        let name = job.identity.id.as_deref().or(job.cgroup.as_deref()).unwrap_or("-");
        let gaps: String =
            job.gaps.iter().map(|gap| format!("\n{}\n", printable(&format!("{name}: {}", of_gap(gap))))).collect();
        let payloads = payloads(job).map(|table| format!("\n{}: {table}", printable(name)));
        [reason(job), Some(gaps), payloads].into_iter().flatten().collect::<String>()
    };
    format!("{}\n{}", table.trim_fmt(), jobs.iter().map(of_job).collect::<String>())
}

pub fn of_gap(Gap { kind, cause, fix }: &Gap) -> String {
    format!("The job is not fully guarded: {cause}, so {}. Fix: {fix}.", kind.effect())
}

/// The table of a pilot's payloads, with a line that says how many there are.
pub fn payloads(job: &JobView) -> Option<String> {
    let size = |bytes: Option<u64>| bytes.map(|bytes| ByteSize(bytes).to_string());
    let row = |payload: &Payload| {
        [
            Some(format!("{}{}", payload.name, if payload.is_pilot { " (the pilot)" } else { "" })),
            payload.forks.map(|forks| forks.to_string()),
            Some(payload.tasks.to_string()),
            payload.cpu_seconds.map(|seconds| format!("{seconds:.1} s")),
            size(payload.memory_bytes),
            size(payload.read_bytes),
            size(payload.write_bytes),
        ]
        .map(|cell| cell.unwrap_or("-".into()))
    };
    let header = ["PAYLOAD", "FORKS", "TASKS", "CPU", "MEMORY", "READ", "WRITTEN"];
    let (shown, all) = (job.payloads.len(), job.payload_count);
    (shown > 0).then(|| {
        format!("{shown} of its {all} sub-cgroups, busiest first\n{}", plain(header, job.payloads.iter().map(row)))
    })
}

pub fn plain<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    of_rows([header.map(String::from)].into_iter().chain(rows))
}

/// The first row is the header, which may have several lines.
pub fn of_rows(mut rows: impl Iterator<Item = impl AsRef<[String]>>) -> String {
    let mut table = Table::new();
    table
        .load_preset(presets::NOTHING)
        .set_header(rows.next().map(|header| header.as_ref().to_vec()).unwrap_or_default());
    table.add_rows(rows.map(|row| row.as_ref().iter().map(|cell| printable(cell)).collect::<Vec<_>>()));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt() + "\n"
}

/// What an admin should know of the node before reading about its jobs.
pub fn notices(node: &NodeView) -> Vec<String> {
    let notices = [
        (node.readings.restart_pending, "A restart is pending: only short jobs may start."),
        (node.closed, "The node is closed, because job after job has hung."),
        (node.breaker_open, "The breaker is open: jobs that make no progress are only reported."),
        (!node.failures.is_empty(), "A change has failed, and is tried again: run `slotguard doctor`."),
    ];
    let problems = in_one_line(&node.problems).map(|causes| printable(&format!("The node is not healthy: {causes}.")));
    let slow_mounts = node.mounts.iter().filter(|mount| mount.slow).map(|mount| printable(&mount.slowness()));
    notices
        .into_iter()
        .filter(|(holds, _)| *holds)
        .map(|(_, notice)| notice.into())
        .chain(problems)
        .chain(slow_mounts)
        .chain(node.slow_peers.iter().map(SlowPeer::slowness))
        .collect()
}

pub fn oom_kills(job: &JobView) -> Option<String> {
    let memory = &job.sample.memory;
    let victim = memory.oom_victim.as_ref().map(|victim| format!("{} (process {})", victim.name, victim.pid));
    Some(match (memory.oom_kills.filter(|&kills| kills > 0)?, victim) {
        (1, Some(victim)) => format!("It ran out of memory, and the kernel killed {victim}."),
        (kills, Some(victim)) => {
            format!("It ran out of memory, and the kernel killed {victim} and {} more.", kills - 1)
        }
        (_, None) => "It ran out of memory, and the kernel killed a process of it.".into(),
    })
}

/// The watched mounts that it has used.
pub fn mounts(job: &JobView) -> Option<String> {
    let row = |volume: &VolumeIo| {
        let wait = format!(
            "{:.1} s{}",
            volume.wait_seconds?,
            if job.slow_mounts.contains(&volume.mount) { ", slow for all" } else { "" }
        );
        let [read, written] = [volume.read_bytes, volume.write_bytes].map(|bytes| ByteSize(bytes).to_string());
        Some([volume.mount.clone(), volume.operations?.to_string(), read, written, wait])
    };
    let rows: Vec<_> = job.sample.io.volumes.iter().flatten().filter_map(row).collect();
    (!rows.is_empty()).then(|| plain(["MOUNT", "OPERATIONS", "READ", "WRITTEN", "WAITED"], rows.into_iter()))
}

pub fn totals(job: &JobView) -> String {
    let [_, _, _, _, forks, _, peak, read, written, ..] = row(job);
    let peaks = [job.sample.disk.peak_bytes, job.sample.memory.peak_used_bytes];
    let [disk, memory] = peaks.map(|peak| peak.map_or("-".into(), |bytes| ByteSize(bytes).to_string()));
    format!("forks {forks}, peak tasks {peak}, read {read}, written {written}, peak disk {disk}, peak memory {memory}")
}

fn row(job: &JobView) -> [String; 13] {
    let (identity, sample) = (&job.identity, &job.sample);
    let count = |count: Option<u64>| count.map(|count| count.to_string());
    let size = |bytes: Option<u64>| bytes.map(|bytes| ByteSize(bytes).to_string());
    let moved = |bytes| size(bytes).map(|text| if sample.io.lower_bound { text + "+" } else { text });
    [
        identity.id.clone(),
        identity.slot.as_ref().and_then(|slot| slot.split('@').next()).map(String::from),
        identity.owner.clone(),
        Some(job.state.name().into()),
        count(sample.forks.processes),
        count(sample.forks.live),
        count(sample.forks.peak),
        moved(sample.io.read_bytes),
        moved(sample.io.write_bytes),
        size(sample.disk.bytes),
        sample.numa.cpus.as_ref().map(ToString::to_string),
        sample.numa.locality.map(|locality| format!("{locality:.2}")),
        job.verdict.as_ref().map(|verdict| verdict.rule.name().into()),
    ]
    .map(|cell| cell.as_deref().map_or("-".into(), printable))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_steer_the_terminal() {
        let mut job = JobView::default();
        job.identity.id = Some("a\x1b[2J\nb".into());
        job.sample.io.read_bytes = Some(1 << 20);
        let text = text(&[job]);
        let cells: Vec<_> = text.lines().nth(1).unwrap().split_whitespace().collect();
        assert_eq!(cells[..10], ["a?[2J?b", "-", "-", "running", "-", "-", "-", "1.0", "MiB", "-"]);
    }
}
