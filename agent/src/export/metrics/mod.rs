//! The Prometheus series. An unknown value has none.

mod choice;
mod families;
mod growth;
mod help;
mod idle;
mod job;
mod node;
mod owners;

use std::{collections::BTreeSet, time::Duration};

pub use families::Families;

use self::{choice::Choice, growth::Runs, idle::IdleCounters, owners::Owners};
use crate::{
    config::{self, Config},
    model::{Action, JobState, Mode, Rule, Snapshot},
};

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";
/// The encoder's input takes ten times the memory of its text, so it is built for this many jobs at a time.
const JOBS_AT_A_TIME: usize = 32;

/// Turns snapshots into series. Its caller must show it a snapshot within each [`Self::pause`], whether or not anyone
/// scrapes, and give the time since the agent's start.
#[derive(Default)]
pub struct Exporter {
    settings: config::Metrics,
    expected_verdicts: BTreeSet<(Rule, Action, Mode)>,
    /// How long an ended job stays in the snapshots.
    ended_jobs_stay: Duration,
    runs: Runs,
    owners: Owners,
    idle: IdleCounters,
    choice: Choice,
}

impl Exporter {
    pub fn configure(&mut self, config: &Config) {
        self.settings = config.metrics.clone();
        self.expected_verdicts = config.expected_verdicts();
        self.ended_jobs_stay = config.scrape_interval;
    }

    pub fn pause(&self) -> Duration {
        (self.ended_jobs_stay / 2).min(Duration::from_secs(30))
    }

    pub fn observe(&mut self, snapshot: &Snapshot, now: Duration) {
        self.runs.observe(snapshot, now, |job, growths| {
            self.owners.add(job, growths, now);
            self.idle.add(job, growths, &self.settings);
        });
        self.owners.drop_idle_counters(now);
    }

    pub fn text(&mut self, snapshot: &Snapshot, now: Duration) -> String {
        self.observe(snapshot, now);
        let (mut families, chosen) =
            (Families::default(), self.choice.choose(snapshot, &self.runs, &self.settings, self.owners.series(), now));
        node::add(&mut families, snapshot, &self.expected_verdicts);
        self.owners.add_series(&mut families);
        self.idle.add_series(&mut families);
        let running = snapshot.jobs.iter().filter(|job| job.state != JobState::Ended).count();
        let with_series = chosen.iter().filter(|(job, _)| job.state != JobState::Ended).count();
        families.add("jobs_without_series", &[], Some((running - with_series) as f64));
        for jobs in chosen.chunks(JOBS_AT_A_TIME) {
            for &(job, detail) in jobs {
                job::each_series(job, &snapshot.node, detail, |name, labels, value| {
                    families.add(name, labels, Some(value))
                });
            }
            families.encode_added();
        }
        families.into_text()
    }
}

#[cfg(test)]
mod tests;
