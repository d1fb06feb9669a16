//! Finds jobs' cgroups: from the kernel's events, and by a scan for whatever those missed.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use slotguard_common::Gate;
use tracing::warn;

use super::{Engine, job::Job};
use crate::{
    enforce::records::Record,
    model::{JobSpec, Probe, Source},
    policy,
    sensors::{Cgroup, KernelEvent, Meter, Watch},
};

const SCAN_INTERVAL: Duration = Duration::from_secs(5);
/// It takes a file for each program.
const SKIPS_INTERVAL: Duration = Duration::from_secs(60);
/// The probes see the last task go a moment before its cgroup is empty.
const EMPTY_WITHIN: Duration = Duration::from_millis(20);

impl Engine {
    pub(super) fn discover(&mut self, now: Instant, is_tick: bool) {
        for event in self.probes.take_events() {
            match event {
                KernelEvent::Registered { job, path } => self.sight(job, &path, true),
                KernelEvent::Removed { job } | KernelEvent::GateClosed { job } => {
                    self.jobs.entry(job).and_modify(|job| job.due = true);
                }
                KernelEvent::Emptied { job } => {
                    self.jobs.entry(job).and_modify(|job| job.look_again = Some(now + EMPTY_WITHIN));
                }
            }
        }
        if !is_tick {
            return;
        }
        if self.wanted_watches() != self.watches {
            self.write_watches(now);
        }
        let lost = self.probes.lost();
        let missed_events = lost.get(Probe::Jobs.name()) != self.events_lost.get(Probe::Jobs.name());
        self.events_lost = lost;
        if self.skips_read_at.is_none_or(|then| now - then >= SKIPS_INTERVAL) {
            (self.events_skipped, self.skips_read_at) = (self.probes.skipped(), Some(now));
        }
        if now >= self.next_scan || missed_events || !self.probes.is_up(Probe::Jobs) {
            self.next_scan = now + SCAN_INTERVAL;
            self.scan(missed_events);
        }
    }

    /// Takes up the jobs that ended while no agent ran. A scan finds the others.
    pub(super) fn resume(&mut self) {
        for id in self.records.jobs() {
            let path = self.records.load::<Record>(id).cgroup;
            if self.tree.reopen(&path, id).is_none_or(|cgroup| cgroup.is_populated() != Some(true)) {
                self.sight(id, &path, true);
            }
        }
    }

    fn wanted_watches(&self) -> BTreeSet<Watch> {
        self.schedulers.iter().flat_map(|scheduler| scheduler.watches()).collect()
    }

    pub(super) fn write_watches(&mut self, now: Instant) {
        (self.watches, self.next_scan) = (self.wanted_watches(), now);
        // Until its scheduler says more, a job is taken for the smallest there is.
        let first_gate = self.gate(&policy::limits(&self.config, &JobSpec::default(), 1, false), true);
        self.set_watches(first_gate);
    }

    /// With no agent, nobody would widen the gate of a large job.
    pub(super) fn disarm_watches(&mut self) {
        self.set_watches(Gate::default());
    }

    fn set_watches(&mut self, first_gate: Gate) {
        let with_gate = |watch: &Watch| (watch.clone(), if watch.only_jobs { first_gate } else { Gate::default() });
        let watches: Vec<_> = self.watches.iter().map(with_gate).collect();
        if let Err(error) = self.probes.watch(&watches) {
            warn!("some jobs will be found by polling: {error:#}");
        }
    }

    fn scan(&mut self, missed_events: bool) {
        // Listed first: whatever the kernel registers after this has an event on its way.
        let registered = if missed_events { self.probes.registered() } else { Vec::new() };
        let found: Vec<_> = self.watches.iter().flat_map(|watch| self.tree.list(watch)).collect();
        for (path, id) in found {
            self.sight(id, &path, false);
        }
        for id in registered.into_iter().filter(|id| !self.jobs.contains_key(id)) {
            self.probes.forget(id);
        }
        for id in self.records.jobs().into_iter().filter(|id| !self.jobs.contains_key(id)).collect::<Vec<_>>() {
            self.drop_record(id);
        }
        self.leftovers.retain(|_, (cgroup, _)| cgroup.is_populated().is_some());
        self.disowned.retain(|_, cgroup| cgroup.is_populated() == Some(true));
    }

    /// Of a cgroup that the config no longer names, or that is gone.
    fn drop_record(&mut self, id: u64) {
        let record: Record = self.records.load(id);
        // HTCondor's cgroups are not watched while its settings cannot be read.
        let may_turn_up =
            self.config.htcondor.enabled && record.identity.as_ref().is_none_or(|job| job.source == Source::Htcondor);
        if !(may_turn_up && self.tree.reopen(&record.cgroup, id).is_some()) {
            self.enforcer.take_back(&self.tree, id, &record);
            self.records.remove(id);
        }
    }

    /// The job that holds this cgroup, even if no event or scan has shown it yet.
    pub(super) fn job_around(&mut self, cgroup: &str) -> Option<u64> {
        let levels: BTreeSet<usize> = self.watches.iter().map(|watch| watch.level).collect();
        levels.into_iter().find_map(|level| {
            let path = cgroup.split('/').take(level + 1).collect::<Vec<_>>().join("/");
            let id = self.tree.open(&path).ok()?.id;
            self.sight(id, &path, false);
            self.jobs.contains_key(&id).then_some(id)
        })
    }

    fn sight(&mut self, id: u64, path: &str, by_kernel: bool) {
        if self.jobs.contains_key(&id) {
            return;
        }
        let owner = self.schedulers.iter().position(|scheduler| scheduler.owns(path));
        let Some(scheduler) = owner.filter(|_| !self.disowned.contains_key(&id) && !self.overlaps_a_job(id, path))
        else {
            if by_kernel {
                self.probes.forget(id);
            }
            return;
        };
        let cgroup = self.tree.reopen(path, id).map(Arc::new);
        let is_unused = cgroup.as_ref().is_some_and(|cgroup| !has_run(cgroup));
        if !by_kernel && !is_unused && cgroup.as_ref().is_none_or(|cgroup| cgroup.is_populated() != Some(true)) {
            return;
        }
        if let Err(error) = self.probes.register(id, is_unused) {
            let most = self.config.probes.max_jobs;
            warn!(
                cgroup = path,
                "this job gets limits but no probes; they hold {most} jobs (probes.max_jobs): {error:#}"
            );
        }
        let saved: Record = self.records.load(id);
        let mut meter: Meter = self.leftovers.remove(&id).map(|(_, meter)| meter).unwrap_or_default();
        meter.inherited = meter.inherited.or(saved.inherited);
        self.jobs_seen += 1;
        let job = Job {
            id,
            number: self.jobs_seen,
            path: path.to_owned(),
            cgroup,
            scheduler,
            config: self.config.clone(),
            started: saved.identity.as_ref().map(|_| Instant::now()),
            due: true,
            announced: saved.verdicts.iter().map(|verdict| (verdict.rule, verdict.action)).collect(),
            record: Record { cgroup: path.to_owned(), inherited: meter.inherited, ..saved.clone() },
            saved,
            meter,
            ..Job::default()
        };
        self.jobs.insert(id, Box::new(job));
    }

    /// A process belongs to one job only.
    fn overlaps_a_job(&self, id: u64, path: &str) -> bool {
        let holds =
            |outer: &str, inner: &str| inner.as_bytes().get(outer.len()) == Some(&b'/') && inner.starts_with(outer);
        self.jobs.values().any(|job| job.id != id && (holds(&job.path, path) || holds(path, &job.path)))
    }
}

fn has_run(cgroup: &Cgroup) -> bool {
    cgroup.is_populated() == Some(true) || cgroup.cpu_seconds() > Some(0.0)
}
