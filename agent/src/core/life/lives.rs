//! What it takes to move cgroups between jobs.

use super::listings::Listings;
use crate::{
    config::Config,
    core::{
        job::{Job, Jobs, Phase},
        limits::cgroups::Cgroups,
        messages::{Need, Outbox},
        record::{JobRecord, Judgement, Past},
    },
    model::{JobKey, Source},
};

pub struct Lives<'a> {
    /// During a [change](Self::change), all jobs but the one that is being changed.
    pub jobs: &'a mut Jobs,
    pub cgroups: &'a mut Cgroups,
    pub listings: &'a Listings,
    pub config: &'a Config,
    pub out: &'a mut Outbox,
}

impl Lives<'_> {
    /// Lets `change` give the job other cgroups, turn it into another job, or have it forgotten. Returns `None` if there
    /// is no such job.
    pub fn change<T>(&mut self, key: JobKey, change: impl FnOnce(&mut Job, &mut Self) -> T) -> Option<T> {
        let mut job = self.jobs.take(key)?;
        let outcome = change(&mut job, self);
        self.jobs.put_back(job);
        Some(outcome)
    }

    /// Makes a job that has no name yet, and adds it once `prepare` has given it its cgroup or its totals.
    pub fn add_job(&mut self, source: Source, phase: Phase, past: Past, prepare: impl FnOnce(&mut Job)) -> JobKey {
        let key = self.jobs.new_key(self.out.now.uptime);
        let judgement = Judgement { mode: self.config.mode, ..Judgement::default() };
        let mut job = Job::new(key, phase, JobRecord { source, past, judgement, ..JobRecord::default() });
        prepare(&mut job);
        self.jobs.add(job);
        self.out.need(key, Need::Review);
        key
    }
}

/// Moves the job to a phase that its scheduler should hear of.
pub fn enter(job: &mut Job, phase: Phase, out: &mut Outbox) {
    job.phase = phase;
    out.need(job.key, Need::Review);
    out.has_news = true;
}
