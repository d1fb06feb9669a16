//! Sums jobs up as they stream by, in bounded memory.

use std::{collections::BTreeMap, hash::BuildHasher};

use foldhash::{HashSet, quality::FixedState};

use super::{digest::Digest, idle_tally::add_idle_time, recommendation::Recommendation, waste};
use crate::model::{Grouping, JobView, Sign, UsageRow};

/// The jobs of any further key share one row.
const MOST_ROWS: usize = 20_000;
const LONGEST_KEY: usize = 256;
const OTHERS: &str = "(others)";
const CLUSTERS_IN_A_DIGEST: usize = 5;
/// A job's runs are close together in a list, so the earliest jobs can be forgotten.
const MOST_JOBS_REMEMBERED: usize = 900_000;

pub struct Tally {
    by: Grouping,
    rows: BTreeMap<Option<String>, UsageRow>,
    /// Hashes of the jobs that have an ad for each run.
    counted: HashSet<u64>,
    digest: Option<Digest>,
}

impl Tally {
    pub fn new(by: Grouping) -> Self {
        Self { by, rows: BTreeMap::new(), counted: HashSet::default(), digest: None }
    }

    /// Gives each row the clusters whose requests should change.
    pub fn with_digest(self, is_wanted: bool) -> Self {
        Self { digest: is_wanted.then(Digest::default), ..self }
    }

    fn is_a_new_job(&mut self, job: &JobView) -> bool {
        if !job.from_ad.as_ref().is_some_and(|ad| ad.is_of_one_run) {
            return true;
        }
        if self.counted.len() >= MOST_JOBS_REMEMBERED {
            self.counted.clear();
        }
        self.counted.insert(FixedState::default().hash_one((&job.identity.global_id, &job.identity.id)))
    }

    pub fn add(&mut self, job: &JobView, advice: &[Recommendation]) {
        let key = match self.by {
            Grouping::Owner => &job.identity.owner,
            Grouping::Group => &job.identity.group,
            Grouping::Program => &job.program,
        };
        let mut key = key.as_ref().map(|key| key.chars().take(LONGEST_KEY).collect());
        if self.rows.len() >= MOST_ROWS && !self.rows.contains_key(&key) {
            key = Some(OTHERS.into());
        }
        let (hours, is_new) = (waste::hours(job), self.is_a_new_job(job));
        self.digest.iter_mut().for_each(|digest| digest.add(&key, job, hours));
        let (row, sample) = (self.rows.entry(key).or_default(), &job.sample);
        row.jobs += u64::from(is_new);
        row.measured_jobs = row.jobs.min(row.measured_jobs + u64::from(sample.memory.peak_used_bytes.is_some()));
        row.final_jobs = row.jobs.min(row.final_jobs + u64::from(job.has_final_figures()));
        advice.iter().for_each(|piece| *row.advice.entry(piece.finding.topic()).or_default() += 1);
        add_idle_time(&mut row.idle, job);
        Sign::Plus.merge(&mut row.oom_kills, sample.memory.oom_kills);
        for volume in sample.io.volumes.iter().flatten() {
            Sign::Plus.merge(&mut row.mount_operations, volume.operations);
            Sign::Plus.merge(&mut row.mount_wait_hours, volume.wait_seconds.map(|seconds| seconds / 3600.0));
        }

        let sums = [
            (&mut row.core_hours, &mut row.wasted_core_hours),
            (&mut row.memory_gib_hours, &mut row.wasted_memory_gib_hours),
            (&mut row.gpu_hours, &mut row.wasted_gpu_hours),
        ];
        for ((held, wasted), hours) in sums.into_iter().zip(hours) {
            Sign::Plus.merge(held, hours.held);
            Sign::Plus.merge(wasted, hours.wasted);
        }
    }

    pub fn rows(self) -> Vec<UsageRow> {
        let mut clusters = self.digest.map(|digest| digest.by_row(CLUSTERS_IN_A_DIGEST)).unwrap_or_default();
        let complete = |(key, row)| UsageRow { clusters: clusters.remove(&key).unwrap_or_default(), key, ..row };
        self.rows.into_iter().map(complete).collect()
    }
}

/// A row's three kinds of waste as one figure, in core-hours.
pub fn wasted_cores(row: &UsageRow) -> f64 {
    waste::in_cores(
        [row.wasted_core_hours, row.wasted_memory_gib_hours, row.wasted_gpu_hours].map(Option::unwrap_or_default),
    )
}
