//! Finds jobs' cgroups: from the kernel's events, and by a scan for whatever those missed.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use slotguard_common::Gate;
use tracing::warn;

use super::{Engine, job::Job};
use crate::{
    model::{Action, JobSpec, Probe},
    policy,
    sensors::{Cgroup, KernelEvent},
};

const SCAN_INTERVAL: Duration = Duration::from_secs(5);

impl Engine {
    pub(super) fn discover(&mut self, now: Instant, is_tick: bool) {
        for event in self.probes.take_events() {
            match event {
                KernelEvent::Registered { job, path } => self.sight(job, &path, true),
                KernelEvent::Removed { job } | KernelEvent::GateClosed { job } => {
                    self.jobs.entry(job).and_modify(|job| job.due = true);
                }
            }
        }
        if !is_tick {
            return;
        }
        self.update_watches(now);
        let lost = self.probes.lost();
        let missed_events = lost.get(Probe::Jobs.name()) != self.events_lost.get(Probe::Jobs.name());
        self.events_lost = lost;
        if now >= self.next_scan || missed_events || !self.probes.is_up(Probe::Jobs) {
            self.next_scan = now + SCAN_INTERVAL;
            self.scan(missed_events);
        }
    }

    pub(super) fn update_watches(&mut self, now: Instant) {
        // Until its scheduler says more, a job is taken for the smallest there is.
        let limits = policy::limits(&self.config, &JobSpec::default(), 1);
        for watch in self.schedulers.iter().flat_map(|scheduler| scheduler.watches()) {
            if self.watches.contains(&watch) {
                continue;
            }
            let guarded = watch.only_jobs && limits.on_fork_bomb != Action::Off;
            let gate =
                if guarded { self.enforcer.gate(limits.swarm, limits.on_fork_bomb.evicts()) } else { Gate::default() };
            if let Err(error) = self.probes.watch(&watch, gate) {
                warn!(prefix = watch.prefix, "the probes cannot follow these jobs: {error:#}");
            }
            self.watches.insert(watch);
            self.next_scan = now;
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
        for id in self.records.jobs().into_iter().filter(|id| !self.jobs.contains_key(id)) {
            self.records.remove(id);
        }
        self.leftovers.retain(|_, (cgroup, _)| cgroup.is_populated().is_some());
        self.disowned.retain(|_, cgroup| cgroup.is_populated() == Some(true));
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
        let cgroup = self.tree.open(path).ok().filter(|cgroup| cgroup.id == id).map(Arc::new);
        if !by_kernel {
            let Some(cgroup) = &cgroup else { return };
            let unused = !has_run(cgroup);
            if !unused && cgroup.is_populated() != Some(true) {
                return;
            }
            if let Err(error) = self.probes.register(id, unused) {
                warn!(cgroup = path, "the probes cannot follow this job: {error:#}");
            }
        }
        let meter = self.leftovers.remove(&id).map(|(_, meter)| meter).unwrap_or_default();
        self.jobs.insert(id, Job::new(id, path.to_owned(), cgroup, scheduler, meter, self.records.load(id)));
    }

    /// A process belongs to one job only.
    fn overlaps_a_job(&self, id: u64, path: &str) -> bool {
        let holds = |outer: &str, inner: &str| inner.strip_prefix(outer).is_some_and(|rest| rest.starts_with('/'));
        self.jobs.values().any(|job| job.id != id && (holds(&job.path, path) || holds(path, &job.path)))
    }
}

fn has_run(cgroup: &Cgroup) -> bool {
    cgroup.is_populated() == Some(true) || cgroup.cpu_seconds() > Some(0.0)
}
