//! The schedulers' side. There are three, with different [abilities]:
//!
//! - Two startds with slots, whose relay fetches the evictions.
//! - One shaped like Slurm. Its hooks name each job and keep a list of them, it sets the cpusets, it ends a job by a command,
//!   it advertises nothing, and each of a job's steps has a cgroup of its own.
//! - A service manager, which only starts a pattern's jobs.

use std::{collections::BTreeMap, time::Duration};

use super::{
    kernel::{Kernel, Role},
    workload::{HOOKS, Program, Run, STARTDS, Stage},
};
use crate::{
    core::BATCH,
    model::{
        Abilities, Activity, CgroupId, Description, EvictionOrder, Finished, Identity, JobSpec, Listed, Listing,
        PermitState, PoolCount, Request, Snapshot, Source, Starts,
    },
};

const RETIREMENT: Duration = Duration::from_secs(4);

/// The one concurrency limit, and how many jobs may hold it.
pub const LICENCE: &str = "licence";
pub const LICENCES: usize = 2;

pub fn abilities() -> BTreeMap<Source, Abilities> {
    let of_hooks = Abilities {
        lists_jobs: true,
        has_steps: true,
        sees_ends: true,
        evicts: true,
        starts: Starts::Held,
        owns_cpusets: true,
        takes_estimates: true,
        ..Abilities::default()
    };
    let of_units = Abilities { sets_task_limits: true, ..Abilities::default() };
    [(Source::Htcondor, BATCH), (Source::Hooked, of_hooks), (Source::Pattern, of_units)].into()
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
    /// The hooks' controller is down, so it starts and ends nothing. The hooks' own list can still be read.
    pub is_controller_down: bool,
    /// The orders that the agent keeps for the relay, by run.
    pub orders: BTreeMap<usize, EvictionOrder>,
    /// The claims that the collector has heard of, by slot.
    collected_claims: BTreeMap<String, f64>,
    /// The time that a job's output takes, after its processes have gone.
    pub transfer: Duration,
    pub remnants_stay: Duration,
    /// The retirement that jobs get, in place of the usual short one.
    pub retirement: Option<Duration>,
    /// The runs whose containers the agent's last question has shown.
    pub inspected: Vec<usize>,
}

impl Pool {
    /// Whether the run's scheduler is at work.
    pub fn attends(&self, run: &Run) -> bool {
        if run.is_hooked() {
            return !self.is_controller_down;
        }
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
            gpu: run.gpu,
            spec: run.spec.clone(),
            activity,
            cgroup_endings: match &run.spec.identity.slot {
                Some(slot) => vec![format!("_{slot}"), run.path(false)],
                None => {
                    (1..=run.steps).map(|step| format!("/{}/{step}", run.spec.identity.id.as_ref().unwrap())).collect()
                }
            },
            gaps: Vec::new(),
        }
    }

    /// The listing of each daemon that answers.
    pub fn listings(&self, asked: Duration, received: Duration) -> Vec<Listing> {
        let listing = |source, daemon: &str, daemons: &[&str]| {
            let running = self.runs.iter().filter(|run| run.is_under(daemon) && run.stage != Stage::Done);
            let (daemon, daemons) = (daemon.into(), daemons.iter().map(|&name| name.into()).collect());
            Listing { source, daemon, daemons, asked, received, running: running.map(Self::listed).collect() }
        };
        let answering = STARTDS.into_iter().zip(self.startds).filter(|(_, health)| *health == Health::Well);
        let of_startds = answering.map(|(startd, _)| listing(Source::Htcondor, startd, &STARTDS));
        of_startds.chain([listing(Source::Hooked, HOOKS, &[HOOKS])]).collect()
    }

    /// The end of every fourth run shows only in the listings.
    pub fn is_seen_to_be_over(&self, identity: &Identity) -> bool {
        let mut runs = self.runs.iter().enumerate().filter(|(number, _)| number % 4 != 3);
        runs.any(|(_, run)| run.stage == Stage::Done && run.spec.identity.is_same_run(identity))
    }

    pub fn history(&self) -> Vec<Finished> {
        let done = self.runs.iter().filter(|run| self.answers_for(run) && run.stage == Stage::Done);
        done.map(|run| Finished { first_pid: Some(run.last_pid), job: Self::listed(run) }).collect()
    }

    pub fn describe(&self, path: &str, weight: Option<u64>) -> Description {
        if let Some((id, _)) = path.strip_prefix("/steps/").and_then(|rest| rest.split_once('/')) {
            // The hook that ends a job takes it off the list.
            let run =
                self.runs.iter().find(|run| run.spec.identity.id.as_deref() == Some(id) && run.stage != Stage::Done);
            return run.map_or(Description::Undecided, |run| Description::Known(run.spec.clone()));
        }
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
                    run.steps += 1;
                    run.main_step = run.steps;
                    let cgroup = kernel.make(run.path(false));
                    let own = kernel.cgroups.get_mut(&cgroup).unwrap();
                    own.weight = 100 * u64::from(run.cpus());
                    own.memory_max = run.spec.request.memory_bytes;
                    run.last_pid = kernel.enter(cgroup, number, Role::Main, now);
                    run.stage = Stage::Running;
                    run.cgroup = Some(cgroup);
                    run.since = now;
                    run.has_started = true;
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

    /// Ends the run's processes, as by an exit or a kill.
    pub fn stop(&mut self, number: usize, kernel: &mut Kernel, now: Duration) {
        let run = &mut self.runs[number];
        if run.leaves_a_child && run.is_batch() {
            let families = kernel.cgroups.values_mut().flat_map(|cgroup| &mut cgroup.families);
            for family in families.filter(|family| family.run == number && family.role == Role::Main) {
                family.role = Role::Remnant { until: now + self.remnants_stay };
                family.tasks = 1;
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
        self.runs[number].steps += u32::from(beside);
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

    /// Takes an order as its scheduler does. Returns false if the scheduler is not at work.
    pub fn evict(&mut self, order: EvictionOrder, now: Duration) -> bool {
        let number = self.runs.iter().position(|run| run.spec.identity == order.job).expect("the order is about a run");
        if self.runs[number].is_hooked() {
            self.carry_out(number, order.at_once, now);
        } else {
            self.orders.insert(number, order);
        }
        self.attends(&self.runs[number])
    }

    /// The relay and the drop-in's policy.
    pub fn relay_evictions(&mut self, now: Duration) {
        for (number, order) in self.orders.clone() {
            self.carry_out(number, order.at_once, now);
        }
    }

    fn carry_out(&mut self, number: usize, at_once: bool, now: Duration) {
        if self.attends(&self.runs[number]) {
            let time = now + if at_once { Duration::from_secs(1) } else { self.retirement.unwrap_or(RETIREMENT) };
            let killed_at = &mut self.runs[number].killed_at;
            *killed_at = Some(killed_at.map_or(time, |earlier| earlier.min(time)));
        }
    }
}
