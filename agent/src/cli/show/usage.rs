//! The table of `slotguard usage`. A dash is an unknown value.

use std::collections::BTreeMap;

use super::{
    document::{Block, Section},
    prose::hours,
    table, terminal, time_use,
};
use crate::{
    advice,
    model::{Grouping, UsageRow},
};

/// The idle time of all the rows together, by cause and by peer.
fn idle_time(rows: &[UsageRow]) -> String {
    let mut by_cause = BTreeMap::<&str, f64>::new();
    for (cause, hours) in rows.iter().flat_map(|row| &row.idle.idle_core_hours) {
        *by_cause.entry(cause).or_default() += hours;
    }
    let all: f64 = by_cause.values().sum();
    let mut causes: Vec<_> = by_cause.into_iter().filter(|(_, hours)| *hours >= all / 200.0).collect();
    causes.sort_by(|a, b| b.1.total_cmp(&a.1));
    let row = |(cause, amount)| [time_use::label(cause).into(), hours(amount), format!("{:.0}%", 100.0 * amount / all)];
    let causes = Section::of([Block::table(["Not computing", "Core-hours", "Share"], causes.into_iter().map(row))]);
    let peers = time_use::main_peers(&advice::main_peers(rows.iter().map(|row| &row.idle)));
    [causes, peers].into_iter().flatten().map(|section| format!("\n{}", terminal::text(&[section]))).collect()
}

pub fn text(by: Grouping, rows: &[UsageRow]) -> String {
    if rows.is_empty() {
        return "No jobs.\n".into();
    }

    let waste = |wasted: Option<f64>, held: Option<f64>| {
        held.map(|held| format!("{} of {}", wasted.map_or("-".into(), hours), hours(held)))
    };
    let row = |row: &UsageRow| {
        let mut topics: Vec<_> = row.advice.iter().collect();
        topics.sort_by_key(|(_, jobs)| std::cmp::Reverse(**jobs));
        let topics: Vec<_> = topics.iter().map(|&(&topic, jobs)| format!("{} {jobs}", <&str>::from(topic))).collect();
        [
            row.key.clone(),
            Some(row.jobs.to_string()),
            waste(row.wasted_core_hours, row.core_hours),
            waste(row.wasted_memory_gib_hours, row.memory_gib_hours),
            waste(row.wasted_gpu_hours, row.gpu_hours),
            row.mount_wait_hours.map(hours),
            row.oom_kills.map(|kills| kills.to_string()),
            Some(topics.join(", ")),
        ]
        .map(|cell| cell.unwrap_or("-".into()))
    };
    let header = [
        by.into(),
        "JOBS",
        "WASTED\nCORE-HOURS",
        "WASTED\nGiB-HOURS",
        "WASTED\nGPU-HOURS",
        "HOURS WAITING\nFOR MOUNTS",
        "OOM\nKILLS",
        "JOBS WITH\nADVICE ON",
    ];
    let mut text = table::plain(header, rows.iter().map(row)) + &idle_time(rows);
    let sum = |count: fn(&UsageRow) -> u64| rows.iter().map(count).sum::<u64>();
    let (jobs, measured, with_their_end) =
        (sum(|row| row.jobs), sum(|row| row.measured_jobs), sum(|row| row.final_jobs));
    if measured < jobs {
        text += &format!(
            "\n{} of the {jobs} jobs lack slotguard's figures: their memory may take in page cache, and their waits are unknown.\n",
            jobs - measured
        );
    }
    if with_their_end < jobs {
        text += &format!(
            "\n{} of the {jobs} jobs lack final figures, and may have wasted less memory.\n",
            jobs - with_their_end
        );
    }
    text
}
