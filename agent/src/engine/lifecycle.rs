//! Follows a job from its first process, through learning who it is, to its last scrape.

use std::time::{Duration, Instant};

use tracing::info;

use super::{Engine, job::Job};
use crate::{
    enforce::{Walls, records::Record},
    scheduler::{Identification, Standing},
    sensors::DiskMeter,
};

/// A systemd unit is empty for a moment between its commands.
const EMPTY_FOR: Duration = Duration::from_millis(1500);
/// How long the scheduler is asked about a job that ended before it was known.
const IDENTIFY_WITHIN: Duration = Duration::from_secs(60);

impl Engine {
    pub(super) fn measure(&mut self, job: &mut Job, now: Instant) {
        job.due = false;
        let populated = job.cgroup.as_ref().and_then(|cgroup| cgroup.is_populated());
        job.meter.read(&self.probes, job.id, job.cgroup.as_deref(), now);
        if populated == Some(true) {
            job.last_alive = Some(now);
        }
        if populated == Some(true) || job.meter.first_pid.is_some() {
            job.started.get_or_insert(now);
        }
        let emptied = job
            .last_alive
            .or(job.started)
            .is_some_and(|alive| now > alive && (job.eviction().is_some() || now - alive >= EMPTY_FOR));
        if populated.is_none() || emptied {
            job.ended = Some(now);
        }
    }

    /// Gives the job back if it goes on running.
    pub(super) fn follow(&mut self, mut job: Job, now: Instant) -> Option<Job> {
        let standing = job.known_since.map(|since| self.schedulers[job.scheduler].standing(&job.spec.identity, since));
        if let (Some(Standing::Gone | Standing::Replaced), Some(cgroup), Some(frozen_at)) =
            (standing, &job.cgroup, job.record.frozen_at)
        {
            self.enforcer.sweep(cgroup, frozen_at);
        }
        if job.ended.is_some() || standing == Some(Standing::Replaced) {
            self.end(job, now);
            return None;
        }
        if !self.identify(&mut job, now) {
            info!(cgroup = job.path, "not a job: its scheduler does not list it");
            self.let_go(&mut job);
            self.disowned.extend(job.cgroup.map(|cgroup| (job.id, cgroup)));
            return None;
        }
        Some(job)
    }

    /// False if the cgroup is no job after all.
    fn identify(&mut self, job: &mut Job, now: Instant) -> bool {
        if job.known_since.is_some() {
            return true;
        }
        match self.schedulers[job.scheduler].identify(&job.sighting()) {
            Identification::NotAJob => return false,
            Identification::Pending(guess) => job.spec = guess,
            Identification::Known(mut spec) => {
                spec.pilot |= self.config.pilots.include(&spec.identity);
                if job.record.identity.as_ref().is_some_and(|recorded| !recorded.is_same_run(&spec.identity)) {
                    job.record = Record { frozen_at: job.record.frozen_at, ..Record::default() };
                    job.announced.clear();
                }
                job.record.identity = Some(spec.identity.clone());
                (job.spec, job.known_since) = (spec, Some(now));
                let place = job.spec.scratch.clone().zip(job.cgroup.clone());
                job.disk = place.map(|(scratch, cgroup)| DiskMeter::open(scratch, cgroup));
                let identity = &job.spec.identity;
                info!(job = job.name(), slot = identity.slot, owner = identity.owner, cgroup = job.path, "job found");
            }
        }
        true
    }

    fn end(&mut self, mut job: Job, now: Instant) {
        job.ended = Some(now);
        job.meter.close();
        job.disk = None;
        self.let_go(&mut job);
        if let Some(cgroup) = job.cgroup.take() {
            self.leftovers.insert(job.id, (cgroup, job.meter.successor()));
        }
        if job.started.is_some() {
            if job.known_since.is_some() {
                self.sum_up(&mut job);
            }
            self.ended.push(job);
        }
    }

    /// Leaves nothing of ours behind, for the cgroup may pass to another job.
    fn let_go(&mut self, job: &mut Job) {
        if let Some(cgroup) = job.cgroup.as_ref().filter(|cgroup| cgroup.is_populated().is_some()) {
            self.enforcer.apply(&mut self.probes, cgroup, &mut job.walls.clone(), Walls::default());
        }
        self.probes.forget(job.id);
        self.records.remove(job.id);
    }

    fn sum_up(&mut self, job: &mut Job) {
        let sample = &job.meter.sample;
        info!(
            job = job.name(),
            slot = job.spec.identity.slot,
            processes = sample.forks.processes,
            peak_tasks = sample.forks.peak,
            read_bytes = sample.io.read_bytes,
            write_bytes = sample.io.write_bytes,
            peak_disk_bytes = sample.disk.peak_bytes,
            verdict = job.verdict().map(|verdict| verdict.rule.name()),
            "job ended"
        );
    }

    /// Names the jobs that ended unknown, and drops those that have had their last scrape.
    pub(super) fn retire(&mut self, now: Instant) {
        for mut job in std::mem::take(&mut self.ended) {
            let ended = job.ended.unwrap_or(now);
            if job.known_since.is_none() {
                let is_job = self.identify(&mut job, now);
                if job.known_since.is_some() || !is_job || now - ended > IDENTIFY_WITHIN {
                    self.sum_up(&mut job);
                    if job.known_since.is_none() {
                        continue;
                    }
                }
            }
            if job.known_since.is_none_or(|known| now - known.max(ended) <= self.config.scrape_interval) {
                self.ended.push(job);
            }
        }
    }
}
