//! The schedulers' side: a startd with slots, and a service manager that starts a pattern's jobs.

use std::{collections::BTreeMap, time::Duration};

use super::{
    kernel::{Kernel, Role},
    workload::{Program, Run, STARTDS, Stage},
};
use crate::model::{
    Abilities, Activity, CgroupId, Description, Finished, Identity, JobSpec, Listed, Listing, PermitState, PoolCount,
    Request, Snapshot, Source, Starts,
};

const RETIREMENT: Duration = Duration::from_secs(4);

/// The one concurrency limit, and how many jobs may hold it.
pub const LICENCE: &str = "licence";
pub const LICENCES: usize = 2;

pub fn abilities() -> BTreeMap<Source, Abilities> {
    let of_startds = Abilities {
        lists_jobs: true,
        reuses_cgroups: true,
        evicts: true,
        advertises: true,
        starts: Starts::Held,
        has_pool_limits: true,
        takes_estimates: true,
        ..Abilities::default()
    };
    let of_units = Abilities { sets_task_limits: true, ..Abilities::default() };
    [(Source::Htcondor, of_startds), (Source::Pattern, of_units)].into()
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Health {
    #[default]
    Well,
    /// The startd goes on working, and refuses the agent's questions.
    Refuses,
    /// The startd answers nobody, and starts, frees, suspends and evicts nothing.
    Silent,
}

#[derive(Default)]
pub struct Pool {
    pub runs: Vec<Run>,
    /// In the order of [`STARTDS`].
    pub startds: [Health; 2],
    /// The claims that the collector has heard of, by slot.
    collected_claims: BTreeMap<String, f64>,
    /// For its output, after its processes have gone.
    pub transfer: Duration,
    pub remnants_stay: Duration,
    /// In place of the usual short one.
    pub retirement: Option<Duration>,
    /// The runs whose containers the agent's last question has shown.
    pub inspected: Vec<usize>,
}

impl Pool {
    /// Whether the run's scheduler is at work.
    pub fn attends(&self, run: &Run) -> bool {
        STARTDS.iter().zip(self.startds).all(|(startd, health)| health != Health::Silent || !run.is_under(startd))
    }

    fn answers_for(&self, run: &Run) -> bool {
        STARTDS.iter().zip(self.startds).any(|(startd, health)| health == Health::Well && run.is_under(startd))
    }

    /// Finds whose each container is, where the startd answers.
    pub fn inspect_containers(&mut self) {
        let is_seen = |run: &Run| run.spec.starts_unprepared && run.stage == Stage::Running && self.answers_for(run);
        self.inspected = (0..self.runs.len()).filter(|&number| is_seen(&self.runs[number])).collect();
    }

    /// An update of the collector.
    pub fn collect_claims(&mut self, snapshot: &Snapshot) {
        self.collected_claims.clear();
        for job in &snapshot.jobs {
            let published = job.permits.iter().filter(|permit| permit.state != PermitState::Waiting).count();
            self.collected_claims.extend(job.busy_slot().map(|slot| (slot.into(), published as f64)));
        }
    }

    pub fn count_claims(&self) -> PoolCount {
        PoolCount { limit: LICENCES as f64, submitted: 0.0, taken_by_slot: self.collected_claims.clone() }
    }

    pub fn add_payload(&mut self, number: usize, kernel: &mut Kernel, program: Program, now: Duration) {
        let run = &mut self.runs[number];
        run.payload_bombs += u64::from(program == Program::Bomb);
        kernel.add_payload(run.cgroup.unwrap(), number, program, now);
    }

    pub fn listed(run: &Run) -> Listed {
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
        let answering = STARTDS.into_iter().zip(self.startds).filter(|(_, health)| *health == Health::Well);
        answering.map(|(startd, _)| listing(startd)).collect()
    }

    pub fn history(&self) -> Vec<Finished> {
        let done = self.runs.iter().filter(|run| self.answers_for(run) && run.stage == Stage::Done);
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
        kernel.end(|_, family| match family.role {
            Role::Helper { until } | Role::Remnant { until } => now >= until,
            Role::Main | Role::Payload(_) => family.dies_at.is_some_and(|time| now >= time),
        });
        let mut started = Vec::new();
        for number in 0..self.runs.len() {
            if self.runs[number].stage == Stage::Done {
                continue;
            }
            let is_attended = self.attends(&self.runs[number]);
            let run = &mut self.runs[number];
            let is_due = |time: Option<Duration>| time.is_some_and(|time| now >= time);
            let is_killed = is_due(run.killed_at) && is_attended;
            if is_killed && run.stage == Stage::Running {
                run.dies_at.get_or_insert(now + kernel.kills_take);
            }
            match run.stage {
                Stage::Waiting { .. } if is_killed => self.stop(number, kernel, now),
                Stage::Waiting { until } if now >= until && (is_attended || run.has_started) => {
                    let cgroup = kernel.make(run.path(false));
                    let own = kernel.cgroups.get_mut(&cgroup).unwrap();
                    (own.weight, own.memory_max) = (100 * u64::from(run.cpus()), run.spec.request.memory_bytes);
                    run.last_pid = kernel.enter(cgroup, number, Role::Main, now);
                    (run.stage, run.cgroup, run.since, run.has_started) = (Stage::Running, Some(cgroup), now, true);
                    run.cgroups.insert(cgroup);
                    started.push((number, cgroup));
                }
                Stage::Running if is_due(run.dies_at) || (is_due(run.ends_at) && kernel.can_run(run)) => {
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
        self.runs[number].claim = None;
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
        self.runs[number].cgroups.insert(cgroup);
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
        for job in snapshot.jobs.iter().filter(|job| job.eviction.is_some()) {
            let is_it = |run: &Run| run.is_batch() && run.spec.identity == job.identity && self.attends(run);
            if let Some(number) = self.runs.iter().position(is_it) {
                let run = &mut self.runs[number];
                let time = now
                    + if job.eviction_at_once { Duration::from_secs(1) } else { self.retirement.unwrap_or(RETIREMENT) };
                run.killed_at = Some(run.killed_at.map_or(time, |earlier| earlier.min(time)));
            }
        }
    }
}
