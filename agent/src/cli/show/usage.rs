//! The table of `slotguard usage`. A dash is an unknown value.

use super::{prose::hours, table};
use crate::model::{Grouping, UsageRow};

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
    let mut text = table::plain(header, rows.iter().map(row));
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
