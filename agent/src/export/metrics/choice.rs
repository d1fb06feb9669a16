//! Which jobs get series of their own.

use std::time::Duration;

use foldhash::HashMap;

use super::{
    growth::{self, Run, RunKey, Runs, Total},
    job::{self, Detail},
};
use crate::{
    config::Metrics,
    model::{Action, JobState, JobView, Snapshot},
};

/// Until then only a verdict takes a job's series away, which bounds the churn.
const KEPT_AT_LEAST: Duration = Duration::from_secs(900);
/// After this many jobs that did not fit, no smaller one is looked for.
const MOST_MISSES: usize = 4;

/// The jobs that have all their series, and since when.
#[derive(Default)]
pub struct Choice(HashMap<RunKey, Duration>);

/// How far the job stands out, in whichever way it does most. Below 1 it is an ordinary job.
fn prominence(job: &JobView, run: &Run) -> f64 {
    let cpus = run.pace(|total| *total == Total::CpuSeconds);
    let is_far_from_its_memory = cpus > 0.5 && job.sample.numa.locality.is_some_and(|locality| locality < 0.5);
    let disk = job.sample.disk.bytes.zip(job.sample.disk.limit_bytes);
    let measures = [
        run.pace(|total| *total == Total::IoBytes) / 50e6,
        run.pace(|total| matches!(total, Total::MountOperations(_))) / 100.0,
        run.pace(|total| *total == Total::Forks) / 20.0,
        (f64::from(job.request.cpus.unwrap_or(0)) - cpus) / 4.0,
        disk.map_or(0.0, |(used, limit)| used as f64 / limit.max(1) as f64),
        if is_far_from_its_memory || !job.failures.is_empty() || !job.gaps.is_empty() { 1.5 } else { 0.0 },
    ];
    measures.into_iter().fold(0.0, f64::max)
}

struct Candidate<'a> {
    job: &'a JobView,
    key: RunKey,
    hardest: Option<Action>,
    rank: f64,
    /// It has no verdict, does not stand out, and is owed no more time.
    is_ordinary: bool,
}

impl Choice {
    /// A verdict that does more than report gives a job all its series, whatever the bound. The others fill the bound: first
    /// those with a verdict, then those that stand out most. One with a verdict that finds no room gets a few.
    pub fn choose<'a>(
        &mut self,
        snapshot: &'a Snapshot,
        runs: &Runs,
        settings: &Metrics,
        owners_series: usize,
        now: Duration,
    ) -> Vec<(&'a JobView, Detail)> {
        let candidate = |job| self.candidate(job, runs, settings, now);
        let mut candidates: Vec<_> = snapshot.jobs.iter().map(AsRef::as_ref).filter_map(candidate).collect();
        candidates.sort_by(|a, b| b.hardest.cmp(&a.hardest).then(b.rank.total_cmp(&a.rank)));

        let (earlier, mut chosen) = (std::mem::take(&mut self.0), Vec::new());
        let (mut room, mut misses) = (settings.job_series, 0);
        for Candidate { job, key, hardest, is_ordinary, .. } in candidates {
            let (is_owed_all, mut size) = (hardest > Some(Action::Report), 0);
            if misses < MOST_MISSES {
                job::each_series(job, &snapshot.node, Detail::All, |_, _, _| size += 1);
            }
            let kept = if is_ordinary { owners_series } else { 0 };
            if is_owed_all || (misses < MOST_MISSES && size + kept <= room) {
                room = room.saturating_sub(size);
                let since = earlier.get(&key).copied().unwrap_or(now);
                self.0.insert(key, since);
                chosen.push((job, Detail::All));
            } else {
                misses += 1;
                chosen.extend(hardest.map(|_| (job, Detail::OnlyItsVerdicts)));
            }
        }
        chosen
    }

    fn candidate<'a>(&self, job: &'a JobView, runs: &Runs, settings: &Metrics, now: Duration) -> Option<Candidate<'a>> {
        let key = growth::key(&job.identity);
        let (run, hardest) = (runs.get(&key)?, job.verdicts.iter().map(|verdict| verdict.action).max());
        let age = job.run_seconds.unwrap_or(0.0).max(now.saturating_sub(run.first_seen).as_secs_f64());
        let is_old_enough = job.state != JobState::Ended && age >= settings.min_job_age.as_secs_f64();
        let (since, prominence) = (self.0.get(&key), prominence(job, run));
        let is_owed_time = since.is_some_and(|&since| now < since + KEPT_AT_LEAST);
        let rank = match since {
            Some(_) if is_owed_time => f64::INFINITY,
            // Only a job that stands out twice as far takes its place.
            Some(_) => (2.0 * prominence).max(1.0),
            None if hardest.is_some() || is_old_enough || settings.min_job_age.is_zero() => prominence,
            None => return None,
        };
        let stands_out = prominence >= if since.is_some() { 0.5 } else { 1.0 };
        Some(Candidate { job, key, hardest, rank, is_ordinary: hardest.is_none() && !is_owed_time && !stands_out })
    }
}
