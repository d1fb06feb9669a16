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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    fn keys<'a>(jobs: impl Iterator<Item = &'a Job>) -> Vec<u64> {
        jobs.map(|job| job.key.0).collect()
    }

    #[test]
    fn keys_never_repeat_and_numbers_have_no_gaps() {
        let jobs = table([job(5), job(9)]);
        assert_eq!([0, 10, 50].map(|micros| jobs.new_key(Duration::from_micros(micros)).0), [10, 10, 50]);
        assert_eq!(jobs.iter().map(|job| job.number).collect::<Vec<_>>(), [1, 2]);
    }

    #[test]
    fn a_cgroup_has_an_owner_only_while_its_job_is_in_the_table() {
        let mut jobs = table([job(1), job_in(2, Phase::Empty { since: at(11) }), job(3)]);
        assert_eq!(
            (keys(jobs.with_cgroups()), jobs.with_cgroups_mut().count(), jobs.cgroup_count()),
            (vec![1, 3], 2, 2)
        );
        let mut job = jobs.take(JobKey(1)).unwrap();
        job.phase = Phase::Forgotten;
        jobs.put_back(job);
        assert_eq!(
            (keys(jobs.iter()), keys([1, 3].into_iter().filter_map(|id| jobs.owner(CgroupId(id))))),
            (vec![2, 3], vec![3])
        );
    }

    #[test]
    fn a_run_is_found_from_its_naming_until_its_end_is_journalled() {
        let since = at(11);
        let jobs = table([
            job(1),
            job_in(2, Phase::Over { since }),
            job_in(3, Phase::Ended { at: since }),
            job_with(4, |job| job.past.named_at = None),
        ]);
        assert_eq!(keys((1..=5).filter_map(|number| jobs.of_run(&spec(number).identity))), [1, 2]);
    }

    #[test]
    fn paths_are_compared_by_whole_names() {
        let jobs = table([job(1), job(2)]);
        let paths = ["/jobs/slot1", "/jobs/slot1/payload", "/jobs/slot10", "/jobs"];
        assert_eq!(paths.map(|path| jobs.cgroup_around(path).map(|id| id.0)), [Some(1), Some(1), None, None]);
        assert_eq!(paths.map(|path| jobs.overlap(path)), [false, true, false, true]);
    }
}
