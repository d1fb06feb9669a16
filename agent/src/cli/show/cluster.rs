//! What `slotguard report` tells the owner of a cluster.

use serde::Serialize;

use super::{
    document::{Bar, Block, Histogram, Section},
    html,
    prose::{hours, jobs},
    terminal, time_use,
};
use crate::{
    advice::cluster::{Figure, Outlier, Spread, Summary},
    model::{Change, JobView, Source},
    scheduler::{Vocabulary, submit_lines},
    units::{round_size, time_in_words},
};

const LABELS: [&str; 4] = ["Time", "CPUs", "Memory", "Disk"];
const OUTLIERS_SHOWN: usize = 5;
const OUTLIERS_LISTED: usize = 1000;

/// The cluster object.
#[derive(Serialize)]
pub struct Report {
    cluster: String,
    source: Source,
    owner: Option<String>,
    program: Option<String>,
    #[serde(flatten)]
    summary: Summary,
    outlier_count: usize,
    /// The lines that fit every job.
    submit: Vec<String>,
    /// The lines that can take the place of the one for memory.
    submit_with_retry: Vec<String>,
}

fn value(figure: Figure, value: f64) -> String {
    match figure {
        Figure::Seconds => time_in_words(value),
        Figure::Cpus => format!("{value:.1}"),
        Figure::MemoryBytes | Figure::DiskBytes => round_size(value as u64),
    }
}

impl Report {
    /// `job` is any one of the cluster's.
    pub fn new(cluster: &str, job: JobView, mut summary: Summary) -> Self {
        let lines = |changes: &[Change]| submit_lines(job.identity.source, &job.request, changes);
        let retry = summary
            .retry
            .iter()
            .flat_map(|retry| [Change::Memory(retry.usual_bytes), Change::MemoryOnRetry(retry.most_bytes)]);
        let (submit_with_retry, outlier_count) = (lines(&retry.collect::<Vec<_>>()), summary.outliers.len());
        summary.outliers.truncate(OUTLIERS_LISTED);
        let submit = lines(&summary.changes);
        Self {
            cluster: cluster.into(),
            source: job.identity.source,
            owner: job.identity.owner,
            program: job.program,
            summary,
            outlier_count,
            submit,
            submit_with_retry,
        }
    }

    pub fn text(&self) -> String {
        terminal::text(&self.sections())
    }

    pub fn web_page(&self) -> String {
        html::page(&self.name(), &self.sections())
    }

    fn name(&self) -> String {
        format!("{} {}", Vocabulary::of(self.source).cluster_of_several, self.cluster)
    }

    fn sections(&self) -> Vec<Section> {
        let sections = [
            Section::of([Block::Paragraph(self.heading())]),
            self.spread(),
            self.time(),
            time_use::main_peers(&self.summary.idle.peers),
            self.outliers(),
            Section::of(self.doubt().map(|doubt| Block::Paragraph(doubt.into()))),
            Section::titled("One request that fits them all", [Block::Lines(self.submit.clone())]),
            self.retry(),
        ];
        sections.into_iter().flatten().collect()
    }

    fn heading(&self) -> String {
        let (summary, owner) = (&self.summary, self.owner.as_deref().unwrap_or("unknown"));
        let program = self.program.as_ref().map(|program| format!(" ({program})")).unwrap_or_default();
        let statuses: Vec<_> =
            summary.statuses.iter().map(|(status, count)| format!("{count} {}", <&str>::from(status))).collect();
        let partial = match summary.jobs_that_ran.saturating_sub(summary.final_jobs) {
            0 => String::new(),
            count => format!(" The figures of {} are not final.", jobs(count as u64)),
        };
        let count = jobs(summary.jobs as u64);
        format!("{}{program} of {owner} has {count}: {}.{partial}", self.name(), statuses.join(", "))
    }

    fn spread(&self) -> Option<Section> {
        let row = |(&figure, spread): (&Figure, &Spread)| {
            let request = |amount: f64| if figure == Figure::Cpus { amount.to_string() } else { value(figure, amount) };
            let asked = match spread.asked {
                Some([least, most]) if least == most => request(most),
                Some([least, most]) => format!("{} to {}", request(least), request(most)),
                None => "-".into(),
            };
            let [least, median, ninetieth, most] =
                [spread.least, spread.median, spread.ninetieth_percentile, spread.most]
                    .map(|amount| value(figure, amount));
            [LABELS[figure as usize].into(), asked, least, median, ninetieth, most]
        };
        let histogram = |(&figure, spread): (&Figure, &Spread)| Histogram {
            label: LABELS[figure as usize],
            most: value(figure, spread.most),
            counts: spread.histogram.into(),
        };
        Section::of([
            Block::table(
                ["", "Asked for", "Least", "Median", "90% up to", "Most"],
                self.summary.spread.iter().map(row),
            ),
            Block::Histograms(self.summary.spread.iter().map(histogram).collect()),
        ])
    }

    fn time(&self) -> Option<Section> {
        let (all, idle) = (Some(self.summary.core_hours).filter(|&all| all > 0.0)?, &self.summary.idle.idle_core_hours);
        let computing = ("computing", (all - idle.values().sum::<f64>()).max(0.0));
        let mut idle: Vec<_> =
            idle.iter().map(|(kind, &hours)| (&**kind, hours)).filter(|it| it.1 >= all / 200.0).collect();
        idle.sort_by(|a, b| b.1.total_cmp(&a.1));
        let bar = |(kind, hours): (&str, f64)| Bar {
            kind: kind.into(),
            label: time_use::label(kind).into(),
            share: hours / all,
        };
        let title = format!("Where the {} core-hours with final figures went", hours(all));
        Section::titled(title, [Block::Bars([computing].into_iter().chain(idle).map(bar).collect())])
    }

    fn outliers(&self) -> Option<Section> {
        let line = |&Outlier { process, figure, value: amount }: &Outlier| {
            let amount = amount.map(|amount| value(figure, amount));
            let what = match (figure, amount) {
                (Figure::DiskBytes, None) => "ran out of disk".into(),
                (_, None) => "ran out of memory".into(),
                (Figure::Seconds, Some(time)) => format!("ran for {time}"),
                (Figure::Cpus, Some(cpus)) => format!("used {cpus} CPUs"),
                (Figure::MemoryBytes, Some(size)) => format!("used {size} of memory"),
                (Figure::DiskBytes, Some(size)) => format!("used {size} of disk"),
            };
            format!("{}{}{process} {what}", self.cluster, self.source.cluster_separator())
        };
        let more =
            (self.outlier_count > OUTLIERS_SHOWN).then(|| format!("and {} more", self.outlier_count - OUTLIERS_SHOWN));
        let lines = self.summary.outliers.iter().take(OUTLIERS_SHOWN).map(line).chain(more);
        Section::titled("Outliers", [Block::Lines(lines.collect())])
    }

    fn doubt(&self) -> Option<&'static str> {
        match (self.summary.jobs_that_ran, self.summary.is_memory_known) {
            (0, _) => Some("No job has run yet, so there is no advice."),
            (_, false) => Some("Too few jobs have finished with final figures to tell whether less memory would do."),
            _ => self.submit.is_empty().then_some("Nothing shows that one request for all the jobs should change."),
        }
    }

    fn retry(&self) -> Option<Section> {
        let larger_jobs = self.summary.retry?.larger_jobs;
        let (count, verb) = (jobs(larger_jobs as u64), if larger_jobs == 1 { "needs" } else { "need" });
        let sentence = format!(
            "Only {count} {verb} that much memory. With these lines the rest ask for less, and a job that runs out starts again with more:"
        );
        Section::of([Block::Paragraph(sentence), Block::Lines(self.submit_with_retry.clone())])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{advice::cluster::Cluster, model::AdFacts};

    #[test]
    fn the_manual_shows_a_cluster_as_it_is_printed() {
        let mut cluster = Cluster::default();
        let job = |process: u32| {
            let bytes = u64::from(if process % 50 == 17 { 1800 + process } else { 150 + process }) << 20;
            let text = format!(
                r#"{{"source": "htcondor", "owner": "ada", "program": "fit", "state": "ended", "run_seconds": {seconds},
                "cpu_seconds": {}, "request": {{"cpus": 4, "memory_bytes": 8589934592}},
                "idle": {{"seconds": {{"sleep": 1800, "unused": 4300}}}},
                "memory": {{"peak_used_bytes": {bytes}, "peak_possible_bytes": {bytes}}}}}"#,
                5000 + 12 * process,
                seconds = 7000 + 10 * process,
            );
            let from_ad = Some(AdFacts { is_final: true, can_retry: true, ..AdFacts::default() }.into());
            JobView { from_ad, ..serde_json::from_str(&text).unwrap() }
        };
        (0..100).for_each(|process| cluster.add(process, &job(process)));
        let text = Report::new("812", job(0), cluster.summary()).text();
        assert!(include_str!("../../../../docs/owners.md").contains(&text), "{text}");
    }
}
