//! The table of jobs, and which job each cgroup belongs to.

use std::{collections::BTreeMap, time::Duration};

use super::{member::Member, phase::Phase, whole::Job};
use crate::model::{Abilities, CgroupId, Identity, JobKey, Source};

/// A job's list of cgroups may change only while the job is [taken](Self::take) out, since the table indexes that list.
#[derive(Default)]
pub struct Jobs {
    jobs: BTreeMap<JobKey, Box<Job>>,
    owners: BTreeMap<CgroupId, JobKey>,
    schedulers: BTreeMap<Source, Abilities>,
    last_key: u64,
    added: usize,
}

impl Jobs {
    pub fn new(schedulers: BTreeMap<Source, Abilities>) -> Self {
        Self { schedulers, ..Self::default() }
    }

    /// A scheduler that the config has turned off has no abilities.
    pub fn abilities(&self, source: Source) -> Abilities {
        self.schedulers.get(&source).copied().unwrap_or_default()
    }

    /// Returns a key that no earlier agent can have used.
    pub fn new_key(&self, now: Duration) -> JobKey {
        JobKey((self.last_key + 1).max(now.as_micros() as u64))
    }

    pub fn add(&mut self, mut job: Box<Job>) {
        self.last_key = self.last_key.max(job.key.0);
        self.added += 1;
        job.number = self.added;
        job.abilities = self.abilities(job.source());
        self.put_back(job);
    }

    pub fn take(&mut self, key: JobKey) -> Option<Box<Job>> {
        let job = self.jobs.remove(&key)?;
        job.members.iter().for_each(|member| _ = self.owners.remove(&member.id()));
        Some(job)
    }

    pub fn put_back(&mut self, job: Box<Job>) {
        if job.phase != Phase::Forgotten {
            self.owners.extend(job.members.iter().map(|member| (member.id(), job.key)));
            self.jobs.insert(job.key, job);
        }
    }

    pub fn get(&self, key: JobKey) -> Option<&Job> {
        self.jobs.get(&key).map(Box::as_ref)
    }

    pub fn get_mut(&mut self, key: JobKey) -> Option<&mut Job> {
        self.jobs.get_mut(&key).map(Box::as_mut)
    }

    pub fn owner(&self, cgroup: CgroupId) -> Option<&Job> {
        self.get(*self.owners.get(&cgroup)?)
    }

    pub fn owner_mut(&mut self, cgroup: CgroupId) -> Option<&mut Job> {
        self.get_mut(*self.owners.get(&cgroup)?)
    }

    /// Every job, ended ones too, with the earliest first.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Job> {
        self.jobs.values().map(Box::as_ref)
    }

    pub fn iter_mut(&mut self) -> impl DoubleEndedIterator<Item = &mut Job> {
        self.jobs.values_mut().map(Box::as_mut)
    }

    pub fn with_cgroups(&self) -> impl Iterator<Item = &Job> {
        self.iter().filter(|job| !job.members.is_empty())
    }

    pub fn with_cgroups_mut(&mut self) -> impl Iterator<Item = &mut Job> {
        self.iter_mut().filter(|job| !job.members.is_empty())
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.iter().flat_map(|job| &job.members)
    }

    pub fn cgroup_count(&self) -> usize {
        self.owners.len()
    }

    /// The job that is this run, unless its end is in the journal already.
    pub fn of_run(&self, run: &Identity) -> Option<&Job> {
        self.iter().rfind(|job| job.is_named() && !job.is_journalled() && job.spec.identity.is_same_run(run))
    }

    /// The job's cgroup that is, or holds, the one at `path`. Of two with one path, the older has just been removed.
    pub fn cgroup_around(&self, path: &str) -> Option<CgroupId> {
        self.members().filter(|member| member.path() == path || holds(member.path(), path)).map(Member::id).max()
    }

    /// Whether `path` lies inside a job's cgroup, or around one. A process can belong to one job only.
    pub fn overlap(&self, path: &str) -> bool {
        self.members().any(|member| holds(member.path(), path) || holds(path, member.path()))
    }
}

fn holds(outer: &str, inner: &str) -> bool {
    inner.strip_prefix(outer).is_some_and(|rest| rest.starts_with('/'))
}
