//! The driver's part: carries out the core's effects on the model, late or not at all if the faults say so.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::{
    kernel::{Event, Kernel, MOUNT},
    pool::{Health, Pool, abilities},
    workload::Stage,
};
use crate::{
    config::Config,
    core::{
        Effect, Input, Level, State, Ticket,
        record::{Record, RecordName, Records},
    },
    model::{
        Answer, CgroupId, Control, Core, Depth, Disk, DiskMethod, Domain, Entry, Found, IdSet, JobKey, KernelEvent,
        Load, Losses, Machine, NodeReadings, Occupancy, Originals, Probe, ProbeStatus, ProblemKind, Reading, Setting,
        Snapshot, Space, Topology, Watch, WatchedMount,
    },
};

pub const NODE_MEMORY: u64 = 8 << 30;

/// The faults to inject. Each number is a chance.
#[derive(Clone, Debug, Default)]
pub struct Faults {
    pub late: f64,
    pub lost: f64,
    pub failed: f64,
    pub failed_saves: f64,
    /// These writes fail, or hang, every time.
    pub failing: Option<(CgroupId, Control)>,
    pub hanging: Option<(CgroupId, Control)>,
    pub probe_down: Option<Probe>,
}

/// What outlasts an agent.
#[derive(Default)]
pub struct World {
    pub kernel: Kernel,
    pub pool: Pool,
    pub records: BTreeMap<RecordName, Record>,
    pub journal: Vec<Entry>,
    pub snapshot: Arc<Snapshot>,
    pub answers: BTreeMap<Ticket, Result<Answer, String>>,
    /// The runs that a signal of the agent's has ended, for the simulation to check and to stop.
    pub signalled: Vec<usize>,
    pub faults: Faults,
    /// Scratch is on a file system that counts holes as used.
    pub overstates_disk: bool,
    /// The size of the one volume that holds every job's scratch, if it can fill.
    pub scratch_size_bytes: Option<u64>,
    /// How often the agent has scanned for cgroups, and has read one's files.
    pub scans: u64,
    pub file_readings: usize,
    /// The warnings in the agent's log.
    pub warnings: Vec<String>,
    /// The memory nodes to which each migration has gone.
    pub migrations: Vec<IdSet>,
    pub random: fastrand::Rng,
    pub now: Duration,
}

#[expect(clippy::large_enum_variant, reason = "a simulation holds few at once")]
enum Work {
    Tell(Input),
    Write { cgroup: CgroupId, setting: Setting, originals: Originals },
    Ask,
    Answer { asked: Duration },
}

#[derive(Default)]
struct Open {
    reading: Reading,
    is_registered: bool,
    openings: u32,
}

pub struct Agent {
    pub state: State,
    /// The work to do, by its time and then in the order queued.
    work: BTreeMap<(Duration, u64), Work>,
    count: u64,
    /// When the last input of each kind is due, so that those inputs keep their order.
    last_due: BTreeMap<&'static str, Duration>,
    open: BTreeMap<CgroupId, Open>,
    writing: BTreeSet<(CgroupId, Control)>,
    /// The run whose scratch is measured for each job.
    scratches: BTreeMap<JobKey, usize>,
    poll_interval: Duration,
    is_asking: bool,
    /// A question that waits, and whether it is for history too.
    next_question: Option<bool>,
}

/// Two NUMA nodes, each with half of the CPUs.
fn topology(cpus: u32) -> Topology {
    let half = cpus / 2;
    let core = |cpu: u32| {
        let node = (cpu / half) as usize;
        Core { cpus: [cpu].into_iter().collect(), chiplet: node, domain: node, socket: node }
    };
    let domain =
        |node: u32| Domain { cpus: (half * node..half * (node + 1)).collect(), mems: [node].into_iter().collect() };
    Topology {
        cores: (0..cpus).map(core).collect(),
        domains: vec![domain(0), domain(1)],
        memory: memory(),
        gpus: Vec::new(),
    }
}

fn memory() -> BTreeMap<u32, u64> {
    [(0, NODE_MEMORY), (1, NODE_MEMORY)].into()
}

impl World {
    pub fn happens(&mut self, chance: f64) -> bool {
        chance > 0.0 && self.random.f64() < chance
    }

    pub fn milliseconds(&mut self, range: std::ops::Range<u64>) -> Duration {
        Duration::from_millis(self.random.u64(range))
    }

    fn probes(&self) -> Vec<ProbeStatus> {
        let down = self.faults.probe_down.map(|probe| ProbeStatus { probe, failure: Some("injected".into()) });
        [ProbeStatus { probe: Probe::Jobs, failure: None }].into_iter().chain(down).collect()
    }

    /// Through JSON, as the next agent gets them.
    fn load_records(&self) -> Records {
        let mut records = Records::default();
        for (name, record) in &self.records {
            let text = serde_json::to_string(record).unwrap();
            match *name {
                RecordName::Job(key) => _ = records.jobs.insert(key, serde_json::from_str(&text).unwrap()),
                RecordName::Profile(key) => _ = records.profiles.insert(key, serde_json::from_str(&text).unwrap()),
                RecordName::Cgroup(id) => _ = records.cgroups.insert(id, serde_json::from_str(&text).unwrap()),
                RecordName::Node => records.node = serde_json::from_str(&text).unwrap(),
            }
        }
        records
    }

    fn found(&self, cgroup: CgroupId, path: String) -> Input {
        let (own, counters, occupancy) =
            (self.kernel.cgroups.get(&cgroup), self.kernel.counters.get(&cgroup), self.kernel.occupancy(cgroup));
        Input::Found(Found {
            cgroup,
            description: self.pool.describe(&path, own.map(|own| own.weight)),
            path,
            occupancy,
            has_run: occupancy != Occupancy::Empty || own.is_some_and(|own| own.peak > 0 || own.cpu_seconds > 0.0),
            is_registered: counters.is_some(),
            first_pid: counters.and_then(|counters| counters.first_pid),
        })
    }
}

impl Agent {
    pub fn start(config: Arc<Config>, world: &mut World) -> Self {
        let mut agent = Self {
            poll_interval: config.htcondor.poll_interval,
            state: State::new(config, abilities(), topology(world.kernel.cpus), world.probes()),
            work: BTreeMap::new(),
            count: 0,
            last_due: BTreeMap::new(),
            open: BTreeMap::new(),
            writing: BTreeSet::new(),
            scratches: BTreeMap::new(),
            is_asking: false,
            next_question: None,
        };
        let watch =
            |(prefix, only_jobs): (&str, bool)| Watch { prefix: prefix.into(), level: 2, name: None, only_jobs };
        let watches =
            [("/batch/", true), ("/steps/", true), ("/containers/", false), ("/units/", false)].map(watch).into();
        world.pool.inspected.clear();
        world.pool.orders.clear();
        agent.schedule(Duration::ZERO, Work::Tell(Input::Start { records: world.load_records(), watches }));
        agent.tell(Input::Mounts(vec![WatchedMount { mount: MOUNT.into(), ..WatchedMount::default() }]), world);
        agent.schedule(world.now, Work::Ask);
        agent
    }

    fn schedule(&mut self, at: Duration, work: Work) {
        self.count += 1;
        self.work.insert((at, self.count), work);
    }

    pub fn tell(&mut self, input: Input, world: &World) {
        self.schedule(world.now, Work::Tell(input));
    }

    /// Tells the core of a cgroup, as a call from inside that cgroup does.
    pub fn tell_of_cgroup(&mut self, cgroup: CgroupId, world: &mut World) {
        self.take_kernel_events(world);
        self.tell(world.found(cgroup, world.kernel.cgroups[&cgroup].path.clone()), world);
    }

    /// For a reading or a result, which the faults may hold up or lose.
    fn send(&mut self, kind: &'static str, input: Input, world: &mut World) {
        let delay = if world.happens(world.faults.late) { world.milliseconds(1..3000) } else { Duration::ZERO };
        let due = self.last_due.entry(kind).or_default();
        *due = (world.now + delay).max(*due);
        let due = *due;
        if !world.happens(world.faults.lost) {
            self.schedule(due, Work::Tell(input));
        }
    }

    fn take_kernel_events(&mut self, world: &mut World) {
        while let Some((cgroup, event)) = world.kernel.events.pop_front() {
            let input = match event {
                Event::Registered { path } => {
                    if path.starts_with("/containers/") {
                        self.ask(false, world);
                    }
                    world.found(cgroup, path)
                }
                Event::Other(event) => Input::Kernel { cgroup, event },
            };
            // Ahead of whatever else is due, but for the start.
            self.schedule(Duration::ZERO, Work::Tell(input));
        }
    }

    pub fn wake_at(&self, world: &World) -> Duration {
        let work = self.work.first_key_value().map(|((at, _), _)| *at);
        work.into_iter().chain(world.kernel.events.front().map(|_| world.now)).fold(self.state.wake_at(), Duration::min)
    }

    /// Does the work that is due, up to the next input.
    pub fn next_input(&mut self, world: &mut World) -> Option<Input> {
        self.take_kernel_events(world);
        while let Some(due) = self.work.first_entry().filter(|due| due.key().0 <= world.now) {
            match due.remove() {
                Work::Tell(input) => return Some(input),
                Work::Write { cgroup, setting, originals } => {
                    self.writing.remove(&(cgroup, setting.control()));
                    let fails =
                        world.faults.failing == Some((cgroup, setting.control())) || world.happens(world.faults.failed);
                    if !fails {
                        world.signalled.extend(world.kernel.write(cgroup, setting.clone(), &originals, world.now));
                    }
                    self.send("write", Input::Written { cgroup, setting, result: outcome(fails) }, world);
                }
                Work::Ask if self.is_asking => {}
                Work::Ask => {
                    self.is_asking = true;
                    self.work.retain(|_, work| !matches!(work, Work::Ask));
                    let answered_at = world.now + world.milliseconds(20..300);
                    self.schedule(answered_at, Work::Answer { asked: world.now });
                }
                Work::Answer { asked } => self.answer(asked, world),
            }
        }
        (world.now >= self.state.wake_at()).then_some(Input::Timer)
    }

    fn ask(&mut self, with_history: bool, world: &World) {
        if self.next_question.replace(with_history || self.next_question == Some(true)).is_none() || !self.is_asking {
            self.schedule(world.now + Duration::from_millis(if self.is_asking { 320 } else { 50 }), Work::Ask);
        }
    }

    fn answer(&mut self, asked: Duration, world: &mut World) {
        self.is_asking = false;
        let with_history = self.next_question.take() == Some(true);
        if with_history {
            self.send("scheduler", Input::History(world.pool.history()), world);
        }
        for listing in world.pool.listings(asked, world.now) {
            self.send("scheduler", Input::Listing(listing), world);
        }
        world.pool.inspect_containers();
        for number in world.pool.inspected.clone() {
            let run = &world.pool.runs[number];
            self.tell(world.found(run.cgroup.unwrap(), run.path(false)), world);
        }
        self.schedule(world.now + self.poll_interval, Work::Ask);
    }

    pub fn carry_out(&mut self, effect: Effect, world: &mut World) {
        match effect {
            Effect::Watch(watches) => world.kernel.watches = watches,
            Effect::Scan { with_registered } => {
                world.scans += 1;
                let registered = with_registered.then(|| world.kernel.counters.keys().copied().collect());
                self.take_kernel_events(world);
                let is_new = |id: &CgroupId| self.open.get(id).is_none_or(|open| !open.is_registered);
                let found = world
                    .kernel
                    .cgroups
                    .iter()
                    .filter(|(id, own)| is_new(id) && !own.path.starts_with("/elsewhere/"))
                    .map(|(&id, own)| world.found(id, own.path.clone()));
                let inputs: Vec<_> = found.chain(registered.map(Input::Registered)).collect();
                inputs.into_iter().for_each(|input| self.tell(input, world));
            }
            Effect::Describe { cgroup, path } => self.tell(world.found(cgroup, path), world),
            Effect::Open { cgroup, .. } => _ = self.open.insert(cgroup, Open::default()),
            Effect::Close(cgroup) => _ = self.open.remove(&cgroup),
            Effect::Register { cgroup, from_birth } => {
                self.open.insert(cgroup, Open { is_registered: true, ..Open::default() });
                world
                    .kernel
                    .counters
                    .entry(cgroup)
                    .or_insert_with(|| super::kernel::Counters { from_birth, ..Default::default() });
            }
            Effect::Unregister(cgroup) => {
                self.open.entry(cgroup).and_modify(|open| *open = Open::default());
                if world.kernel.counters.remove(&cgroup).is_some_and(|counters| counters.has_stopped()) {
                    self.tell(Input::Kernel { cgroup, event: KernelEvent::GateOpened }, world);
                }
            }
            Effect::Read(reads) => {
                world.file_readings += reads.iter().filter(|(_, depth)| *depth >= Depth::Usage).count();
                let read = |(id, depth)| {
                    let reading = &mut self.open.get_mut(&id)?.reading;
                    world.kernel.read(id, reading, depth, &world.pool.runs, world.now);
                    Some((id, reading.clone().into()))
                };
                let readings = reads.into_iter().filter_map(read).collect();
                self.send("reading", Input::Readings(readings), world);
            }
            Effect::ReadLoads(jobs) => {
                let load = |(job, cgroups): (JobKey, Vec<CgroupId>)| {
                    let own = world.kernel.cgroups.get(cgroups.first()?)?;
                    Some((
                        job,
                        Load { at: world.now, cpu_seconds: own.cpu_seconds, stalled_seconds: own.stalled_seconds },
                    ))
                };
                self.send("load", Input::Loads(jobs.into_iter().filter_map(load).collect()), world);
            }
            Effect::ReadMachine { .. } => self.send(
                "reading",
                Input::Machine(Machine { available_memory: memory(), ..Machine::default() }),
                world,
            ),
            Effect::ReadNode => {
                let losses =
                    Losses { events: [(Probe::Jobs.name(), world.kernel.events_lost)].into(), ..Losses::default() };
                let is_unheard = world.pool.startds != [Health::Well; 2];
                let problems = is_unheard.then(|| ProblemKind::Scheduler.because("injected")).into_iter().collect();
                let (at, readings, probes) = (world.now, NodeReadings::default(), world.probes());
                self.send("reading", Input::Node { at, readings, losses, probes, problems }, world);
            }
            Effect::TakeCensus { job, cgroups } => {
                let cgroups = cgroups.iter().filter_map(|id| world.kernel.cgroups.get(id));
                let run = cgroups.flat_map(|own| own.living()).next().map(|family| family.run);
                let waits =
                    run.map(|run| world.pool.runs[run].program.waits(world.kernel.mount_stalls)).unwrap_or_default();
                self.send("census", Input::Census { job, waits }, world);
            }
            Effect::Inspect { job, cgroups } => {
                let mut runs = world.pool.runs.iter().filter(|run| run.cgroup.is_some_and(|id| cgroups.contains(&id)));
                let pinning = runs.next_back().map(|run| run.pinning).unwrap_or_default();
                self.send("inspection", Input::Inspected { job, pinning }, world);
            }
            Effect::ReadPayloads { job, cgroups, .. } => {
                let payloads = cgroups.iter().flat_map(|&id| world.kernel.payloads(id)).collect();
                self.send("payloads", Input::Payloads { job, at: world.now, payloads }, world);
            }
            Effect::FollowScratch { job, cgroup, .. } => {
                let family = world.kernel.cgroups.get(&cgroup).and_then(|own| own.living().next());
                self.scratches.extend(family.map(|family| (job, family.run)));
                let of_a_unit = world.pool.runs.iter().position(|run| !run.is_batch() && run.cgroup == Some(cgroup));
                self.scratches.extend(of_a_unit.map(|run| (job, run)));
            }
            Effect::ForgetScratch(job) => _ = self.scratches.remove(&job),
            Effect::SampleThreads { .. } | Effect::ReadGpus(_) => {}
            Effect::MeasureScratchLast(job) => self.send("disk", Input::LastDisk(job), world),
            Effect::MeasureScratch(_) => {
                let on_the_node = world.pool.runs.iter().filter(|run| run.stage != Stage::Done);
                let used: u64 = on_the_node.map(|run| run.disk_bytes).sum();
                let space =
                    |size_bytes: u64| Space { device: 1, size_bytes, free_bytes: size_bytes.saturating_sub(used) };
                let disk = |bytes| Disk {
                    space: world.scratch_size_bytes.map(space),
                    bytes,
                    sure_bytes: bytes,
                    peak_bytes: bytes,
                    method: Some(DiskMethod::Events),
                    upper_bound: world.overstates_disk,
                    ..Disk::default()
                };
                let readings =
                    self.scratches.iter().map(|(&job, &run)| (job, disk(Some(world.pool.runs[run].disk_bytes))));
                self.send("disk", Input::Disks(readings.collect()), world);
            }
            Effect::Ask { with_history: false, .. } if self.is_asking => {}
            Effect::Ask { with_history, .. } => self.ask(with_history, world),
            Effect::LookForEnd { job, run } => {
                if world.pool.is_seen_to_be_over(&run) {
                    self.tell(Input::Over(job), world);
                }
            }
            Effect::Evict { job, order } => {
                let fails = !world.pool.evict(order.clone(), world.now);
                self.send("eviction", Input::Evicted { job, order, result: outcome(fails) }, world);
            }
            Effect::WithdrawEviction(run) => world.pool.orders.retain(|_, order| order.job != run),
            Effect::CheckHolders { job, mut permits } => {
                let claims = || world.pool.runs.iter().filter_map(|run| run.claim.as_ref());
                permits.retain(|permit| claims().all(|claim| claim.pid != permit.pid));
                if !permits.is_empty() {
                    self.send("holders", Input::PermitsReturned { job, permits }, world);
                }
            }
            Effect::CountPermits { name, .. } => {
                let count = outcome(world.happens(world.faults.failed)).map(|()| world.pool.count_claims());
                self.send("count", Input::Counted { name, count }, world);
            }
            Effect::Write { cgroup, setting, originals } => self.write(cgroup, setting, originals, world),
            Effect::Save { name, record } => {
                let fails = world.happens(world.faults.failed_saves);
                match record {
                    _ if fails => {}
                    Some(record) => _ = world.records.insert(name, record),
                    None => _ = world.records.remove(&name),
                }
                self.tell(Input::Saved { name, result: outcome(fails) }, world);
            }
            Effect::Journal(entry) => world.journal.push(*entry),
            Effect::End { job, entry, .. } => {
                world.records.remove(&RecordName::Job(job));
                world.journal.push(*entry);
            }
            Effect::Publish(snapshot) => world.snapshot = snapshot,
            Effect::Answer { ticket, answer } => _ = world.answers.insert(ticket, answer),
            Effect::Migrate { nodes, .. } => world.migrations.push(nodes),
            Effect::Log { level: Level::Warning, text, .. } => world.warnings.push(text),
            Effect::SetDiskLimit { .. } | Effect::StopMigration(_) | Effect::Trace(_) | Effect::Log { .. } => {}
        }
    }

    fn write(&mut self, cgroup: CgroupId, setting: Setting, originals: Originals, world: &mut World) {
        let control = setting.control();
        let result = if let Setting::ForkGate { terms, openings } = setting {
            let (open, fails) = (self.open.get_mut(&cgroup).unwrap(), world.happens(world.faults.failed));
            if !fails
                && world.kernel.set_gate(cgroup, terms, std::mem::replace(&mut open.openings, openings) != openings)
            {
                self.tell(Input::Kernel { cgroup, event: KernelEvent::GateOpened }, world);
            }
            outcome(fails)
        } else if self.writing.insert((cgroup, control)) {
            let delay = match control {
                _ if world.faults.hanging == Some((cgroup, control)) => Duration::from_secs(3600),
                // Nothing could keep a signal that is held up for long from the slot's next job.
                Control::Kill | Control::Terminate => Duration::ZERO,
                _ if world.happens(world.faults.late) => world.milliseconds(1..15_000),
                _ => Duration::from_micros(200),
            };
            return self.schedule(world.now + delay, Work::Write { cgroup, setting, originals });
        } else {
            Err("an earlier write has not returned".into())
        };
        self.send("write", Input::Written { cgroup, setting, result }, world);
    }
}

fn outcome(fails: bool) -> Result<(), String> {
    if fails { Err("injected".into()) } else { Ok(()) }
}
