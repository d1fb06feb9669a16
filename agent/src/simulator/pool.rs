//! The schedulers' side: a startd with slots, and a service manager that starts a pattern's jobs.

use std::time::Duration;

use super::{
    kernel::{Kernel, Role},
    workload::{Run, STARTDS, Stage},
};
use crate::model::{
    Activity, CgroupId, Description, Finished, Identity, JobSpec, Listed, Listing, Request, Snapshot, Source,
};

const RETIREMENT: Duration = Duration::from_secs(4);

#[derive(Default)]
pub struct Pool {
    pub runs: Vec<Run>,
    /// While it is, it answers nobody and starts, frees, suspends and evicts nothing.
    pub is_silent: bool,
    /// The second startd goes on working and refuses the agent.
    pub second_refuses: bool,
    /// For its output, after its processes have gone.
    pub transfer: Duration,
    pub remnants_stay: Duration,
    /// In place of the usual short one.
    pub retirement: Option<Duration>,
    /// The runs whose containers the agent's last question has shown.
    pub inspected: Vec<usize>,
}

impl Pool {
    fn listed(run: &Run) -> Listed {
        let activity = match (run.suspended_since, run.killed_at) {
            (Some(_), _) => Activity::Suspended,
            (_, Some(_)) => Activity::Retiring,
            _ if !run.has_started => Activity::Starting,
            _ => Activity::Running,
        };
        Listed {
            gpu: None,
            spec: run.spec.clone(),
            activity,
            cgroup_endings: vec![format!("_{}", run.spec.identity.slot.as_ref().unwrap()), run.path(false)],
            gaps: Vec::new(),
        }
    }

    /// Of each startd that answers.
    pub fn listings(&self, asked: Duration, received: Duration) -> Vec<Listing> {
        let listing = |daemon: &str| {
            let running = self
                .runs
                .iter()
                .filter(|run| run.is_under(daemon) && run.stage != Stage::Done)
                .map(Self::listed)
                .collect();
            Listing {
                source: Source::Htcondor,
                daemon: daemon.into(),
                daemons: STARTDS.map(String::from).into(),
                asked,
                received,
                running,
            }
        };
        STARTDS.into_iter().take(if self.second_refuses { 1 } else { 2 }).map(listing).collect()
    }

    pub fn history(&self) -> Vec<Finished> {
        let done = self.runs.iter().filter(|run| run.is_batch() && run.stage == Stage::Done);
        done.map(|run| Finished { first_pid: run.last_pid, job: Self::listed(run) }).collect()
    }

    pub fn describe(&self, path: &str, weight: Option<u64>) -> Description {
        let is_known = |(number, run): &(usize, &Run)| {
            (!run.is_batch() || self.inspected.contains(number)) && run.path(false) == path
        };
        match self.runs.iter().enumerate().find(is_known) {
            Some((_, run)) => Description::Known(run.spec.clone()),
            None if path.starts_with("/containers/") => Description::Undecided,
            None if path.starts_with("/units/") => {
                let identity = Identity { id: Some(path.into()), source: Source::Pattern, ..Identity::default() };
                Description::Known(JobSpec { identity, ..JobSpec::default() })
            }
            None => {
                let request =
                    Request { cpus: Some(weight.map_or(1, |weight| weight as u32 / 100)), ..Request::default() };
                Description::Guess(JobSpec { request, ..JobSpec::default() })
            }
        }
    }

    /// Moves each run on. Gives those that have just started a process, with their cgroups.
    pub fn advance(&mut self, kernel: &mut Kernel, now: Duration) -> Vec<(usize, CgroupId)> {
        kernel.end(|_, family| matches!(family.role, Role::Helper { until } | Role::Remnant { until } if now >= until));
        let mut started = Vec::new();
        for number in 0..self.runs.len() {
            let run = &mut self.runs[number];
            let is_attended = !(self.is_silent && run.is_batch());
            let is_due = |time: Option<Duration>| time.is_some_and(|time| now >= time);
            let is_killed = is_due(run.killed_at) && is_attended;
            let can_run = || {
                kernel
                    .cgroups
                    .get(&run.cgroup?)
                    .filter(|cgroup| !cgroup.is_frozen && cgroup.living().all(|family| !family.is_stopped))
            };
            match run.stage {
                Stage::Waiting { .. } if is_killed => self.stop(number, kernel, now),
                Stage::Waiting { until } if now >= until && (is_attended || run.has_started) => {
                    let cgroup = kernel.make(run.path(false));
                    let own = kernel.cgroups.get_mut(&cgroup).unwrap();
                    (own.weight, own.memory_max) = (100 * u64::from(run.cpus()), run.spec.request.memory_bytes);
                    run.last_pid = kernel.enter(cgroup, number, Role::Main, now);
                    (run.stage, run.cgroup, run.since, run.has_started) = (Stage::Running, Some(cgroup), now, true);
                    started.push((number, cgroup));
                }
                Stage::Running if is_killed || (is_due(run.ends_at) && can_run().is_some()) => {
                    self.stop(number, kernel, now)
                }
                Stage::Leaving { until } if now >= until && is_attended => {
                    run.stage = Stage::Done;
                    // With whatever else is left of it.
                    let path = run.path(false);
                    let cgroups = kernel.cgroups.values_mut().filter(|cgroup| cgroup.path == path);
                    cgroups.for_each(|cgroup| cgroup.is_to_be_removed = !run.leaves_its_cgroup);
                }
                _ => {}
            }
        }
        started
    }

    /// Its processes exit, or are killed.
    pub fn stop(&mut self, number: usize, kernel: &mut Kernel, now: Duration) {
        let run = &mut self.runs[number];
        if run.leaves_a_child && run.is_batch() {
            let families = kernel.cgroups.values_mut().flat_map(|cgroup| &mut cgroup.families);
            for family in families.filter(|family| family.run == number && family.role == Role::Main) {
                (family.role, family.tasks) = (Role::Remnant { until: now + self.remnants_stay }, 1);
            }
        }
        self.end_its_processes(number, kernel);
        // A service manager takes a unit for ended only some time after its last process.
        let run = &mut self.runs[number];
        run.stage = Stage::Leaving { until: now + if run.is_batch() { self.transfer } else { Duration::ZERO } };
    }

    fn end_its_processes(&mut self, number: usize, kernel: &mut Kernel) {
        self.resume(number, kernel);
        kernel.end(|_, family| family.run == number && !matches!(family.role, Role::Remnant { .. }));
    }

    pub fn checkpoint(&mut self, number: usize, kernel: &mut Kernel, until: Duration) {
        let run = &mut self.runs[number];
        if let Some(cgroup) = run.cgroup.and_then(|cgroup| kernel.cgroups.get_mut(&cgroup)) {
            cgroup.is_to_be_removed = !run.leaves_its_cgroup;
        }
        run.stage = Stage::Waiting { until };
        self.end_its_processes(number, kernel);
    }

    /// A login into the job's own cgroup, or a container in one `beside` it.
    pub fn add_helper(&mut self, number: usize, kernel: &mut Kernel, beside: bool, until: Duration, now: Duration) {
        let cgroup = kernel.make(self.runs[number].path(beside));
        kernel.enter(cgroup, number, Role::Helper { until }, now);
        kernel.cgroups.get_mut(&cgroup).unwrap().is_to_be_removed = beside;
    }

    pub fn suspend(&mut self, number: usize, kernel: &mut Kernel, now: Duration) {
        self.runs[number].suspended_since.get_or_insert(now);
        Self::set_frozen(number, kernel, true);
    }

    pub fn resume(&mut self, number: usize, kernel: &mut Kernel) {
        if self.runs[number].suspended_since.take().is_some() {
            Self::set_frozen(number, kernel, false);
        }
    }

    fn set_frozen(number: usize, kernel: &mut Kernel, is_frozen: bool) {
        let its =
            kernel.cgroups.values_mut().filter(|cgroup| cgroup.families.iter().any(|family| family.run == number));
        its.for_each(|cgroup| cgroup.is_frozen = is_frozen);
    }

    /// The relay and the drop-in's policy.
    pub fn take_evictions(&mut self, snapshot: &Snapshot, now: Duration) {
        for job in snapshot.jobs.iter().filter(|job| job.eviction.is_some() && !self.is_silent) {
            if let Some(run) = self.runs.iter_mut().find(|run| run.is_batch() && run.spec.identity == job.identity) {
                let time = now
                    + if job.eviction_at_once { Duration::from_secs(1) } else { self.retirement.unwrap_or(RETIREMENT) };
                run.killed_at = Some(run.killed_at.map_or(time, |earlier| earlier.min(time)));
            }
        }
    }
}
