//! The table of jobs, and which job each cgroup belongs to.

use std::{
    collections::BTreeMap,
    ops::{Index, IndexMut},
    time::Duration,
};

use super::{
    job::{Job, Phase},
    member::Member,
    record::Past,
};
use crate::model::{CgroupId, Identity, JobKey, JobSpec};

#[derive(Default)]
pub struct Jobs {
    jobs: BTreeMap<JobKey, Box<Job>>,
    owners: BTreeMap<CgroupId, JobKey>,
    last_key: u64,
    arrivals: usize,
}

impl Jobs {
    /// No earlier agent can have used it.
    pub fn new_key(&self, now: Duration) -> JobKey {
        JobKey((self.last_key + 1).max(now.as_micros() as u64))
    }

    pub fn add(&mut self, key: JobKey, phase: Phase, spec: JobSpec, past: Past) {
        (self.last_key, self.arrivals) = (self.last_key.max(key.0), self.arrivals + 1);
        let job = Job {
            key,
            number: self.arrivals,
            phase,
            spec,
            is_called_a_pilot: false,
            confirmed_at: None,
            last_cpus: None,
            past,
            members: Vec::new(),
            sample: Box::default(),
            read_at: None,
            gpu_read_at: None,
            gpu_monitor: Default::default(),
        };
        self.jobs.insert(key, job.into());
    }

    /// It must have no cgroup left.
    pub fn remove(&mut self, key: JobKey) -> Option<Box<Job>> {
        self.jobs.remove(&key)
    }

    pub fn attach(&mut self, key: JobKey, member: Member) {
        self.owners.insert(member.id(), key);
        let job = &mut self[key];
        job.members.push(member);
        job.past.path = job.members[0].path().into();
    }

    pub fn detach(&mut self, cgroup: CgroupId) -> Option<Member> {
        let key = self.owners.remove(&cgroup)?;
        let job = &mut self[key];
        let member = job.members.remove(job.members.iter().position(|member| member.id() == cgroup)?);
        job.past.path = job.members.first().unwrap_or(&member).path().into();
        Some(member)
    }

    pub fn get(&self, key: JobKey) -> Option<&Job> {
        self.jobs.get(&key).map(Box::as_ref)
    }

    pub fn owner(&self, cgroup: CgroupId) -> Option<JobKey> {
        self.owners.get(&cgroup).copied()
    }

    pub fn member_mut(&mut self, cgroup: CgroupId) -> Option<(JobKey, &mut Member)> {
        let key = self.owner(cgroup)?;
        Some((key, self[key].members.iter_mut().find(|member| member.id() == cgroup)?))
    }

    /// Earliest first, ended ones too.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Job> {
        self.jobs.values().map(Box::as_ref)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Job> {
        self.jobs.values_mut().map(Box::as_mut)
    }

    pub fn with_cgroups(&self) -> impl Iterator<Item = &Job> {
        self.iter().filter(|job| !job.members.is_empty())
    }

    pub fn cgroup_count(&self) -> usize {
        self.owners.len()
    }

    /// Unless it is in the journal already.
    pub fn of_run(&self, run: &Identity) -> Option<&Job> {
        let mut named = self.iter().filter(|job| job.is_named() && !matches!(job.phase, Phase::Ended { .. }));
        named.rfind(|job| job.spec.identity.is_same_run(run))
    }

    /// The cgroup that is, or holds, the one at `path`. An older one may have had that path until a moment ago.
    pub fn cgroup_around(&self, path: &str) -> Option<CgroupId> {
        let members = self.iter().flat_map(|job| &job.members);
        members.filter(|member| member.path() == path || holds(member.path(), path)).map(Member::id).max()
    }

    /// A process belongs to one job only.
    pub fn overlap(&self, path: &str) -> bool {
        self.iter().flat_map(|job| &job.members).any(|member| holds(member.path(), path) || holds(path, member.path()))
    }
}

fn holds(outer: &str, inner: &str) -> bool {
    inner.as_bytes().get(outer.len()) == Some(&b'/') && inner.starts_with(outer)
}

impl Index<JobKey> for Jobs {
    type Output = Job;

    fn index(&self, key: JobKey) -> &Job {
        &self.jobs[&key]
    }
}

impl IndexMut<JobKey> for Jobs {
    fn index_mut(&mut self, key: JobKey) -> &mut Job {
        self.jobs.get_mut(&key).expect("the key is of a job in the table")
    }
}
