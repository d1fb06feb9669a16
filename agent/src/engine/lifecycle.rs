//! Follows a job from its first process, through learning who it is, to its last scrape.

use std::time::{Duration, Instant};

use tracing::info;

use super::{Engine, decide::OURSELVES, job::Job};
use crate::{
    enforce::records::Record,
    model::{Entry, Event, JobSpec},
    scheduler::{Eviction, Identification, Standing},
    sensors::{Depth, DiskMeter, clock},
};

/// A systemd unit is empty for a moment between its commands.
const EMPTY_FOR: Duration = Duration::from_millis(1500);
/// How long the scheduler is asked about a job that ended before it was known.
const IDENTIFY_WITHIN: Duration = Duration::from_secs(60);

impl Engine {
    pub(super) fn follow(&mut self, id: u64, depth: Option<Depth>, now: Instant) {
        let Some(mut job) = self.jobs.remove(&id) else { return };
        let depth = if job.started.is_none() { Some(Depth::Everything) } else { depth };
        let is_measured = depth.is_some();
        job.published = None;
        if let Some(depth) = depth {
            self.measure(&mut job, depth, now);
            self.check_standing(&mut job);
        }
        if job.ended.is_some() || job.standing == Standing::Replaced {
            return self.end(*job, now);
        }
        let was_known = job.known_since.is_some();
        if !self.identify(&mut job, now) {
            info!(cgroup = job.path, "not a job: its scheduler does not list it");
            self.let_go(&job);
            return self.disowned.extend(job.cgroup.map(|cgroup| (id, cgroup)));
        }
        if is_measured {
            self.observe(&mut job, now);
        }
        if is_measured || was_known != job.known_since.is_some() {
            self.review(&mut job);
        }
        self.jobs.insert(id, job);
    }

    pub(super) fn measure(&mut self, job: &mut Job, depth: Depth, now: Instant) {
        (job.due, job.has_new_walls, job.look_again) = (false, false, job.look_again.filter(|&at| at > now));
        job.meter.read(&self.probes, job.id, job.cgroup.as_deref(), depth, now);
        let populated = job.meter.is_populated;
        if job.started.is_none() && (populated == Some(true) || job.meter.first_pid.is_some()) {
            job.started = Some(now);
            self.outbox.note_change();
        }
        if populated == Some(true) {
            (job.last_alive, job.empty_since) = (Some(now), None);
        } else if job.started.is_some() {
            job.empty_since.get_or_insert(now);
        }
        // A scheduler's slot may get its next job at once.
        let is_final = job.last_alive.is_some()
            && (job.eviction().is_some() || self.schedulers[job.scheduler].eviction() == Eviction::ByScheduler);
        if populated.is_none() || job.empty_since.is_some_and(|since| is_final || now - since >= EMPTY_FOR) {
            job.ended = Some(now);
        }
    }

    fn check_standing(&mut self, job: &mut Job) {
        let Some(since) = job.known_since else { return };
        job.standing = self.schedulers[job.scheduler].standing(&job.spec.identity, since);
        if let (Standing::Gone | Standing::Replaced, Some(cgroup), Some(frozen_at)) =
            (job.standing, &job.cgroup, job.record.frozen_at)
        {
            self.enforcer.sweep(cgroup, frozen_at);
        }
    }

    /// False if the cgroup is no job after all.
    fn identify(&mut self, job: &mut Job, now: Instant) -> bool {
        if job.known_since.is_some() {
            return true;
        }
        let answer = match (self.schedulers[job.scheduler].identify(&job.sighting()), &job.record.identity) {
            (Identification::Pending(_), Some(identity)) if job.ended.is_some() => {
                Identification::Known(JobSpec { identity: identity.clone(), ..JobSpec::default() })
            }
            (answer, _) => answer,
        };
        match answer {
            Identification::NotAJob => return false,
            Identification::Pending(guess) if job.spec.identity.id.is_none() => job.spec = guess,
            Identification::Pending(_) => {}
            Identification::Known(spec) => self.recognise(job, spec, now),
        }
        true
    }

    fn recognise(&mut self, job: &mut Job, mut spec: JobSpec, now: Instant) {
        spec.pilot |= self.config.pilots.include(&spec.identity);
        let record = &mut job.record;
        if record.identity.as_ref().is_some_and(|recorded| !recorded.is_same_run(&spec.identity)) {
            let Record { cgroup, frozen_at, marks, .. } = std::mem::take(record);
            *record = Record { cgroup, frozen_at, marks, ..Record::default() };
            job.announced.clear();
        }
        // It was placed on a guess, which knew nothing of these.
        if record.identity.is_none() && (spec.wish.is_some() || !spec.gpus.is_empty()) {
            record.cpuset = None;
        }
        record.identity = Some(spec.identity.clone());
        record.first_seen.get_or_insert_with(clock::seconds_since_epoch);
        if spec.scratch != job.spec.scratch && job.ended.is_none() {
            job.disk =
                spec.scratch.clone().zip(job.cgroup.clone()).map(|(scratch, cgroup)| DiskMeter::open(scratch, cgroup));
        }
        (job.config, job.spec, job.known_since) = (self.config.for_job(&spec.identity), spec, Some(now));
        self.floor.has_changed = true;
        self.outbox.note_change();
        let identity = &job.spec.identity;
        info!(job = job.name(), slot = identity.slot, owner = identity.owner, cgroup = job.path, "job found");
    }

    fn end(&mut self, mut job: Job, now: Instant) {
        job.ended = Some(now);
        job.meter.close();
        (job.disk, job.seating, job.is_overdue) = (None, Default::default(), false);
        job.record.claims.clear();
        self.identify(&mut job, now);
        if job.started.is_some() && job.known_since.is_some() {
            self.sum_up(&job);
        }
        self.let_go(&job);
        if let Some(cgroup) = job.cgroup.take().filter(|cgroup| cgroup.is_populated().is_some()) {
            // The slot's next job may be in it already.
            self.next_scan =
                self.next_scan.min(now + Duration::from_secs((cgroup.is_populated() != Some(true)).into()));
            self.leftovers.insert(job.id, (cgroup, job.meter.successor()));
        }
        if job.started.is_some() {
            self.ended.push(job);
        }
    }

    /// Leaves nothing of ours behind, for the cgroup may pass to another job.
    fn let_go(&mut self, job: &Job) {
        self.enforcer.take_back(&self.tree, job.id, &job.record);
        self.probes.forget(job.id);
        self.records.remove(job.id);
        self.floor.has_changed = true;
        self.outbox.note_change();
    }

    pub(super) fn sum_up(&mut self, job: &Job) {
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
        if job.verdict().is_none() {
            self.node.hangs.note_completion();
        }
        if let Some(verdict) = job.eviction() {
            let detail =
                format!("it ended under slotguard's eviction ({}, {})", verdict.rule.name(), verdict.action.name());
            return self.note(job, Event::Ended, OURSELVES, detail);
        }
        let entry = self.entry(job, Event::Ended, "job", "slotguard did not end it".into());
        let inquiry = self.schedulers[job.scheduler].cause_of_end(&job.spec.identity);
        self.journal.write_amended(entry, move |entry| match inquiry() {
            Some((actor, cause)) => {
                Entry { actor: actor.into(), detail: format!("{}: {cause}", entry.detail), ..entry }
            }
            None => entry,
        });
    }

    /// Names the jobs that ended unknown, and drops those that have had their last scrape.
    pub(super) fn retire(&mut self, now: Instant) {
        let mut ended = std::mem::take(&mut self.ended);
        ended.retain_mut(|job| {
            let ended = job.ended.unwrap_or(now);
            if job.known_since.is_none() {
                let is_job = self.identify(job, now);
                if job.known_since.is_some() || !is_job || now - ended > IDENTIFY_WITHIN {
                    self.sum_up(job);
                    return job.known_since.is_some();
                }
            }
            job.known_since.is_none_or(|known| now - known.max(ended) <= self.config.scrape_interval)
        });
        if ended.capacity() > 4 * ended.len() {
            ended.shrink_to_fit();
        }
        self.ended = ended;
    }
}
