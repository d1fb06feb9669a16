//! Cgroups, the processes in them, and the probes.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use super::workload::{DISK_REQUEST, Program, Run};
use crate::model::{
    Assignment, Bomb, BombLimit, CgroupId, Control, CpuLimits, Depth, ForkGate, IdSet, KernelEvent, Occupancy,
    Originals, Payload, PayloadGate, Reading, Setting, Shape, VolumeIo, Watch,
};

/// The one shared file system.
pub const MOUNT: &str = "/shared";
const STORM_OPERATIONS_PER_CPU_SECOND: f64 = 20_000.0;

/// A process and its descendants.
#[derive(Debug)]
pub struct Family {
    pub run: usize,
    pub pid: u32,
    pub started: Duration,
    pub tasks: u64,
    pub role: Role,
    /// The fork gate has stopped the family.
    pub is_stopped: bool,
    pub barred_forks: u32,
    /// The family's start is held until this time.
    pub waits_until: Duration,
    /// When the family goes, having been killed as a payload.
    pub dies_at: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Main,
    /// A login or a container, until then.
    Helper {
        until: Duration,
    },
    /// In a sub-cgroup of its pilot's, whose id is its process id.
    Payload(Program),
    /// It has been killed, and does nothing, but stays until then.
    Remnant {
        until: Duration,
    },
}

#[derive(Debug, Default)]
pub struct Cgroup {
    pub path: String,
    pub families: Vec<Family>,
    pub weight: u64,
    pub memory_max: Option<u64>,
    pub cpu_seconds: f64,
    pub stalled_seconds: f64,
    pub peak: u64,
    pub is_frozen: bool,
    /// The last write of each kind that took effect.
    pub written: BTreeMap<Control, Setting>,
    /// The cgroup goes once it is empty.
    pub is_to_be_removed: bool,
}

/// The probes' entry for a cgroup, which outlasts the cgroup and the agent.
#[derive(Debug, Default)]
pub struct Counters {
    pub from_birth: bool,
    pub first_pid: Option<u32>,
    pub first_came_at: Option<Duration>,
    pub forks: u64,
    pub crashes: u64,
    pub written_bytes: u64,
    pub mount_operations: u64,
    pub mount_wait_seconds: f64,
    pub gate: ForkGate,
    pub closure: Option<Bomb>,
    pub is_closed_by_a_payload: bool,
}

impl Counters {
    pub fn has_stopped(&self) -> bool {
        let is_armed =
            if self.is_closed_by_a_payload { self.gate.payloads == PayloadGate::Stop } else { self.gate.is_armed };
        is_armed && self.closure.is_some()
    }
}

impl Family {
    fn new(run: usize, pid: u32, role: Role, now: Duration) -> Self {
        let (is_stopped, dies_at) = (false, None);
        Self { run, pid, started: now, tasks: 1, role, is_stopped, barred_forks: 0, waits_until: now, dies_at }
    }

    fn program(&self, runs: &[Run]) -> Program {
        match self.role {
            Role::Main => runs[self.run].program,
            Role::Payload(program) => program,
            Role::Helper { .. } | Role::Remnant { .. } => Program::Computes,
        }
    }
}

#[derive(Debug)]
pub enum Event {
    Registered { path: String },
    Other(KernelEvent),
}

#[derive(Default)]
pub struct Kernel {
    pub cpus: u32,
    /// The time from SIGKILL until a process has gone.
    pub kills_take: Duration,
    pub mount_stalls: bool,
    pub cgroups: BTreeMap<CgroupId, Cgroup>,
    pub counters: BTreeMap<CgroupId, Counters>,
    pub watches: Vec<(Watch, ForkGate)>,
    pub events: VecDeque<(CgroupId, Event)>,
    /// The ring buffer is full.
    pub loses_events: bool,
    pub events_lost: u64,
    last_id: u64,
    last_pid: u32,
}

impl Cgroup {
    pub fn tasks(&self) -> u64 {
        self.families.iter().map(|family| family.tasks).sum()
    }

    pub fn task_limit(&self) -> Option<u64> {
        if let Setting::Tasks(limit) = self.written.get(&Control::Tasks)? { *limit } else { None }
    }

    pub fn cpuset(&self) -> Option<&Assignment> {
        if let Setting::Cpuset(cpuset) = self.written.get(&Control::Cpuset)? { cpuset.as_ref() } else { None }
    }

    pub fn cpu_cap(&self) -> Option<f64> {
        if let Setting::Cpu(CpuLimits { cap, .. }) = self.written.get(&Control::Cpu)? { *cap } else { None }
    }

    pub fn has_limits(&self) -> bool {
        let is_a_limit =
            |setting: &&Setting| Setting::LIFTED.iter().any(|lifted| lifted.control() == setting.control());
        self.written.values().filter(is_a_limit).any(|limit| !Setting::LIFTED.contains(limit))
    }

    pub fn living(&self) -> impl Iterator<Item = &Family> {
        self.families.iter().filter(|family| !matches!(family.role, Role::Remnant { .. }))
    }

    fn copies(&self, runs: &[Run]) -> u64 {
        let multiplies = |family: &&Family| matches!(family.program(runs), Program::Tree | Program::Bomb);
        self.families.iter().filter(multiplies).map(|family| family.tasks - 1).sum()
    }
}

impl Kernel {
    pub fn with_cpus(cpus: u32) -> Self {
        Self { cpus, ..Self::default() }
    }

    fn tell(&mut self, id: CgroupId, event: Event) {
        if self.loses_events { self.events_lost += 1 } else { self.events.push_back((id, event)) }
    }

    fn tell_of(&mut self, id: CgroupId, event: KernelEvent) {
        if self.counters.contains_key(&id) {
            self.tell(id, Event::Other(event));
        }
    }

    /// Whether the run's main cgroup is neither frozen nor stopped by its fork gate.
    pub fn can_run(&self, run: &Run) -> bool {
        let cgroup = run.cgroup.and_then(|id| self.cgroups.get(&id));
        cgroup.is_some_and(|cgroup| !cgroup.is_frozen && cgroup.living().all(|family| !family.is_stopped))
    }

    pub fn is_watched(&self, path: &str) -> Option<ForkGate> {
        self.watches.iter().find(|(watch, _)| path.starts_with(&watch.prefix)).map(|(_, gate)| *gate)
    }

    fn register(&mut self, id: CgroupId) {
        let path = self.cgroups[&id].path.clone();
        if let Some(gate) = self.is_watched(&path).filter(|_| !self.counters.contains_key(&id)) {
            self.counters.insert(id, Counters { from_birth: true, gate, ..Counters::default() });
            self.tell(id, Event::Registered { path });
        }
    }

    /// Makes a cgroup, or returns the one that is at the path already.
    pub fn make(&mut self, path: String) -> CgroupId {
        if let Some((&id, cgroup)) = self.cgroups.iter_mut().find(|(_, cgroup)| cgroup.path == path) {
            cgroup.is_to_be_removed = false;
            return id;
        }
        self.last_id += 1;
        let id = CgroupId(self.last_id);
        self.cgroups.insert(id, Cgroup { path, weight: 100, ..Cgroup::default() });
        self.register(id);
        id
    }

    /// Brings a process into the cgroup from outside, and returns its id.
    pub fn enter(&mut self, id: CgroupId, run: usize, role: Role, now: Duration) -> u32 {
        self.last_pid += 1;
        let pid = self.last_pid;
        self.cgroups.get_mut(&id).unwrap().families.push(Family::new(run, pid, role, now));
        self.register(id);
        match self.counters.get_mut(&id) {
            Some(counters) if counters.first_pid.is_none() => {
                counters.first_pid = Some(pid);
                counters.first_came_at = Some(now);
            }
            _ => self.tell_of(id, KernelEvent::Entered { pid }),
        }
        pid
    }

    /// Adds a payload. Its pilot starts it, so it is no arrival.
    pub fn add_payload(&mut self, id: CgroupId, run: usize, program: Program, now: Duration) {
        self.last_pid += 1;
        let (pid, role) = (self.last_pid, Role::Payload(program));
        self.cgroups.get_mut(&id).unwrap().families.push(Family::new(run, pid, role, now));
    }

    pub fn payloads(&self, holder: CgroupId) -> impl Iterator<Item = Payload> {
        let families = self.cgroups.get(&holder).into_iter().flat_map(|cgroup| &cgroup.families);
        families.filter(|family| matches!(family.role, Role::Payload(_))).map(move |family| Payload {
            name: format!("payload{}", family.pid),
            tasks: family.tasks,
            cgroup: CgroupId(family.pid.into()),
            holder,
            barred_forks: family.barred_forks,
            ..Payload::default()
        })
    }

    /// Ends the families that `ends` chooses, and removes the cgroups that are then due.
    pub fn end(&mut self, ends: impl Fn(CgroupId, &Family) -> bool) {
        for id in self.cgroups.keys().copied().collect::<Vec<_>>() {
            let cgroup = self.cgroups.get_mut(&id).unwrap();
            let had_any = !cgroup.families.is_empty();
            cgroup.families.retain(|family| !ends(id, family));
            let (is_empty, is_to_be_removed) = (cgroup.families.is_empty(), cgroup.is_to_be_removed);
            if had_any && is_empty {
                self.tell_of(id, KernelEvent::Emptied);
            }
            if is_empty && is_to_be_removed {
                self.cgroups.remove(&id);
                self.tell_of(id, KernelEvent::Removed);
            }
        }
    }

    /// Lets every process that can run do so for `seconds`.
    pub fn run(&mut self, runs: &mut [Run], seconds: f64, now: Duration) {
        let mut closed = Vec::new();
        for (&id, cgroup) in self.cgroups.iter_mut().filter(|(_, cgroup)| !cgroup.is_frozen) {
            let mut unregistered = Counters::default();
            let counters = self.counters.get_mut(&id).unwrap_or(&mut unregistered);
            let was_closed = counters.closure.is_some();
            for index in 0..cgroup.families.len() {
                let family = &cgroup.families[index];
                let run = &runs[family.run];
                let is_killed = family.dies_at.or(run.dies_at).is_some() || matches!(family.role, Role::Remnant { .. });
                if family.is_stopped || now <= family.waits_until || is_killed || run.awaits_a_claim() {
                    continue;
                }
                if self.mount_stalls && family.program(runs).uses_the_mount() {
                    counters.mount_wait_seconds += seconds;
                } else {
                    run_family(cgroup, index, counters, runs, self.cpus, seconds);
                }
            }
            cgroup.peak = cgroup.peak.max(cgroup.tasks());
            closed.extend((!was_closed && counters.closure.is_some()).then_some(id));
        }
        closed.into_iter().for_each(|id| self.tell_of(id, KernelEvent::GateClosed));
    }

    /// True if the gate that it replaces had stopped processes.
    pub fn set_gate(&mut self, id: CgroupId, gate: ForkGate, must_open: bool) -> bool {
        let Some(counters) = self.counters.get_mut(&id).filter(|counters| counters.gate != gate || must_open) else {
            return false;
        };
        let had_stopped = counters.has_stopped();
        counters.gate = gate;
        counters.closure = None;
        self.cgroups
            .get_mut(&id)
            .into_iter()
            .flat_map(|cgroup| &mut cgroup.families)
            .for_each(|family| family.barred_forks = 0);
        had_stopped
    }

    /// Gives the runs whose living processes it has signalled to end.
    pub fn write(&mut self, id: CgroupId, setting: Setting, originals: &Originals, now: Duration) -> Vec<usize> {
        let Some(cgroup) = self.cgroups.get_mut(&id) else { return Vec::new() };
        let started_by = match setting {
            Setting::Kill | Setting::Terminate => Some(Duration::MAX),
            Setting::KillOlder(time) => Some(time),
            _ => None,
        };
        match (&setting, cgroup.task_limit()) {
            (Setting::Tasks(wanted), Some(found))
                if !originals.own_task_limits.contains(&found) && wanted.is_none_or(|wanted| found <= wanted) =>
            {
                return Vec::new();
            }
            (Setting::KillPayload(payload), _) => {
                for family in cgroup.families.iter_mut().filter(|family| u64::from(family.pid) == payload.0) {
                    assert_eq!(family.role, Role::Payload(Program::Bomb), "an honest payload is killed");
                    family.dies_at.get_or_insert(now + self.kills_take);
                }
            }
            (Setting::Freeze(is_frozen), _) => cgroup.is_frozen = *is_frozen,
            (Setting::Continue, _) => cgroup.families.iter_mut().for_each(|family| family.is_stopped = false),
            _ => {}
        }
        cgroup.written.insert(setting.control(), setting);
        cgroup
            .living()
            .filter(|family| started_by.is_some_and(|time| family.started <= time))
            .map(|family| family.run)
            .collect()
    }

    /// Brings the last reading up to date, as far as `depth` goes.
    pub fn read(&self, id: CgroupId, reading: &mut Reading, depth: Depth, runs: &[Run], now: Duration) {
        let (cgroup, counters) = (self.cgroups.get(&id), self.counters.get(&id));
        reading.at = now;
        reading.depth = depth;
        reading.is_registered = counters.is_some();
        let sample = &mut reading.sample;
        if let Some(counters) = counters {
            reading.first_pid = counters.first_pid;
            reading.first_came_at = counters.first_came_at;
            reading.from_birth = counters.from_birth;
            sample.forks.processes = Some(counters.forks);
            sample.details.socket_mark = Some(0);
            sample.details.failed_exits = Some(counters.crashes);
            sample.details.crashes = Some(counters.crashes);
            sample.io.read_bytes = Some(0);
            sample.io.write_bytes = Some(counters.written_bytes);
            let on_the_mount = VolumeIo {
                mount: MOUNT.into(),
                operations: Some(counters.mount_operations),
                wait_seconds: Some(counters.mount_wait_seconds),
                ..VolumeIo::default()
            };
            let has_used_it = counters.mount_operations > 0 || counters.mount_wait_seconds > 0.0;
            sample.io.volumes = Some(has_used_it.then_some(on_the_mount).into_iter().collect());
            let copies = cgroup.map_or(0, |cgroup| cgroup.copies(runs)) as u32;
            let [bomb, payload_bomb] =
                [false, true].map(|by| counters.closure.filter(|_| counters.is_closed_by_a_payload == by));
            let waiting_forks =
                cgroup.into_iter().flat_map(|cgroup| &cgroup.families).map(|family| family.barred_forks).sum();
            sample.shape =
                Some(Shape { swarm: copies, brood: copies, generations: 5, bomb, payload_bomb, waiting_forks });
        }
        if depth >= Depth::Usage {
            reading.occupancy = self.occupancy(id);
        }
        let Some(cgroup) = cgroup.filter(|_| depth >= Depth::Usage) else { return };
        sample.cpu_seconds = Some(cgroup.cpu_seconds);
        sample.details.system_cpu_seconds = Some(0.0);
        sample.forks.live = Some(cgroup.tasks());
        sample.details.is_frozen = cgroup.is_frozen;
        let main = cgroup.living().find(|family| family.role == Role::Main);
        sample.details.anonymous_by_node =
            main.map(|family| runs[family.run].memory_by_node.clone()).unwrap_or_default();
        if depth >= Depth::Everything {
            sample.forks.limit = cgroup.task_limit();
            sample.details.cgroup_peak = Some(cgroup.peak);
            sample.details.memory_max = cgroup.memory_max;
            let usable = |cpuset: &Assignment| IdSet::from_iter([&cpuset.own, &cpuset.shared]);
            sample.numa.cpus = Some(cgroup.cpuset().map_or((0..self.cpus).collect(), usable));
        }
        if depth == Depth::SetUp {
            reading.allowed_cpus = Some((0..self.cpus).collect());
            reading.cpu_weight = Some(cgroup.weight);
        }
    }

    pub fn occupancy(&self, id: CgroupId) -> Occupancy {
        match self.cgroups.get(&id) {
            None => Occupancy::Removed,
            Some(cgroup) if cgroup.families.is_empty() => Occupancy::Empty,
            Some(_) => Occupancy::Populated,
        }
    }
}

fn run_family(cgroup: &mut Cgroup, index: usize, counters: &mut Counters, runs: &mut [Run], cpus: u32, seconds: f64) {
    let (tasks, copies, family) = (cgroup.tasks(), cgroup.copies(runs), &cgroup.families[index]);
    let (program, is_a_payload) = (family.program(runs), matches!(family.role, Role::Payload(_)));
    let run = &mut runs[family.run];
    let wanted_cpus = match program {
        Program::Sleeps | Program::Deadlocks => 0.0,
        Program::Greedy | Program::Tree => 2.0 * f64::from(run.cpus()),
        _ => 1.0,
    };
    let usable = cgroup.cpuset().map_or(f64::from(cpus), |cpuset| (cpuset.own.len() + cpuset.shared.len()) as f64);
    let used = wanted_cpus.min(usable).min(cgroup.cpu_cap().unwrap_or(f64::MAX));
    cgroup.cpu_seconds += used * seconds;
    run.cpu_seconds += used * seconds;
    cgroup.stalled_seconds += if used < wanted_cpus { seconds } else { 0.0 };
    counters.mount_operations += match program {
        Program::UsesTheMount => 1,
        Program::Storms => (STORM_OPERATIONS_PER_CPU_SECOND * used * seconds) as u64,
        _ => 0,
    };

    // Those that stay, and those that exit at once.
    let (lasting, brief) = match program {
        Program::Bomb => (family.tasks, 0),
        Program::Tree if is_a_payload => {
            (family.tasks.min((run.task_limit() * 4 / 10).saturating_sub(family.tasks)), 1)
        }
        Program::Tree => (family.tasks.min((run.task_limit() * 9 / 10).saturating_sub(family.tasks)), 0),
        Program::Computes | Program::Crashes => (0, 1),
        _ => (0, 0),
    };
    let (gate, room) = (counters.gate, cgroup.task_limit().map_or(u64::MAX, |limit| limit.saturating_sub(tasks)));
    let limit = cgroup.task_limit().unwrap_or(u64::MAX).min(gate.task_limit);
    let closes_early = is_a_payload && gate.payloads == PayloadGate::Stop && gate.spared_share != 0;
    let limit = if closes_early { limit - limit / u64::from(gate.spared_share) } else { limit };
    if lasting > 0 && gate.task_limit > 0 && tasks >= limit && copies * 4 >= tasks && counters.closure.is_none() {
        counters.closure = Some(Bomb { limit: BombLimit::Tasks, tasks: tasks as u32, copies: copies as u32 });
        counters.is_closed_by_a_payload = is_a_payload && gate.payloads >= PayloadGate::Tell;
    }
    let family = &mut cgroup.families[index];
    let is_barred =
        !counters.is_closed_by_a_payload || (is_a_payload && matches!(program, Program::Tree | Program::Bomb));
    if lasting + brief > 0 && counters.closure.is_some() && is_barred {
        family.barred_forks += (lasting + brief) as u32;
        if counters.has_stopped() {
            family.is_stopped = true;
            return;
        }
    }
    // The kernel looks at each fork, and so at the one that reaches the limit.
    let room = if closes_early && counters.closure.is_none() && tasks < limit { limit - tasks } else { room };
    // With no limit, a bomb is held back by the machine.
    let lasting = lasting.min(room).min(2000_u64.saturating_sub(tasks));
    family.tasks += lasting;
    run.forks += lasting + brief;
    counters.forks += lasting + brief;
    counters.crashes += u64::from(program == Program::Crashes);
    counters.written_bytes += u64::from(!matches!(program, Program::Sleeps | Program::Deadlocks | Program::Crashes));
    run.disk_bytes += if program == Program::FillsTheDisk { DISK_REQUEST / 16 } else { 0 };
}
