//! What `slotguard usage --digest` tells each owner.

use super::prose::{hours, jobs, page, paragraph, submit_lines};
use crate::{
    model::{ClusterRow, UsageRow},
    scheduler::Vocabulary,
};

/// Empty if no request should change, so that cron sends no mail.
pub fn text(rows: &[UsageRow]) -> String {
    page(rows.iter().filter(|row| !row.clusters.is_empty()).map(of_row))
}

/// Names the kinds of hours that are worth a mention.
fn unused(amounts: [Option<String>; 3]) -> Option<String> {
    let parts = amounts.into_iter().zip(["core-hours", "GiB-hours of memory", "GPU-hours"]);
    let parts: Vec<_> = parts.filter_map(|(amount, unit)| Some(format!("{} {unit}", amount?))).collect();
    (!parts.is_empty()).then(|| format!("left {} unused", parts.join(" and ")))
}

fn is_notable(hours: &f64) -> bool {
    *hours >= 0.005
}

fn of_row(row: &UsageRow) -> String {
    let amounts = [
        (row.wasted_core_hours, row.core_hours),
        (row.wasted_memory_gib_hours, row.memory_gib_hours),
        (row.wasted_gpu_hours, row.gpu_hours),
    ];
    let amounts =
        amounts.map(|(wasted, held)| Some(format!("{} of {}", hours(wasted.filter(is_notable)?), hours(held?))));
    let waste = unused(amounts).map(|words| format!(", which {words}")).unwrap_or_default();
    let heading = format!("{}: {}{waste}.", row.key.as_deref().unwrap_or("unknown"), jobs(row.jobs));
    page([paragraph(&heading, "", "")].into_iter().chain(row.clusters.iter().map(of_cluster)))
}

fn of_cluster(row: &ClusterRow) -> String {
    let program = row.program.as_ref().map(|program| format!(" ({program})")).unwrap_or_default();
    let wasted = [row.wasted_core_hours, row.wasted_memory_gib_hours, row.wasted_gpu_hours];
    let waste = unused(wasted.map(|amount| Some(amount).filter(is_notable).map(hours)));
    let waste = waste.map(|words| format!(", which {words}")).unwrap_or_default();
    let lack = match row.lacking_jobs {
        0 => String::new(),
        count => format!(" Of those, {count} asked for too little."),
    };
    let (noun, count) = (Vocabulary::of(row.source).cluster, jobs(row.jobs));
    let sentence = format!("{noun} {}{program} had {count}{waste}.{lack} Change to:", row.cluster);
    paragraph(&sentence, "", "") + &submit_lines(&row.submit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_shows_a_digest_as_it_is_printed_and_a_row_without_changes_has_none() {
        let cluster = |cluster: &str, program: &str, jobs, lacking_jobs, wasted: [f64; 2], lines: &[&str]| ClusterRow {
            cluster: cluster.into(),
            program: Some(program.into()),
            jobs,
            lacking_jobs,
            wasted_core_hours: wasted[0],
            wasted_memory_gib_hours: wasted[1],
            submit: lines.iter().map(|line| line.to_string()).collect(),
            ..ClusterRow::default()
        };
        let row = UsageRow {
            key: Some("ada".into()),
            jobs: 140,
            core_hours: Some(900.0),
            wasted_core_hours: Some(660.0),
            memory_gib_hours: Some(880.0),
            wasted_memory_gib_hours: Some(740.0),
            clusters: vec![
                cluster("815", "merge", 40, 3, [0.0, 0.0], &["request_memory = 4G"]),
                cluster("812", "fit", 100, 0, [660.0, 740.0], &["request_cpus = 1", "request_memory = 2400M"]),
            ],
            ..UsageRow::default()
        };
        let text = text(&[row, UsageRow::default()]);
        assert!(include_str!("../../../../docs/advice.md").contains(&text), "{text}");
        assert_eq!(super::text(&[UsageRow::default()]), "");
    }
}
