//! Carries out each effect, and queues its result as an input.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    convert::identity,
    fs::File,
    io::Write,
    sync::Arc,
};

use anyhow::{Result, anyhow};
use tokio::sync::oneshot;
use tracing::warn;

use super::{
    cgroups::Cgroups,
    log,
    machine::MachineMeter,
    mount_table::MountTable,
    records::RecordFiles,
    schedulers::Schedulers,
    scratches::Scratches,
    workers::{Task, Workers},
};
use crate::{
    config::Config,
    control::Link,
    core::{Effect, Input, Ticket, record::RecordName},
    enforce::{
        self, Reprieves, gate,
        migration::{self, Migration, Pace},
    },
    export::journal::Journal,
    model::{
        Answer, CgroupId, Depth, Entry, JobKey, JobView, KernelEvent, Occupancy, Originals, Pinning, Scratch, Setting,
        Watch,
    },
    scheduler,
    sensors::{DiskMeter, JobEvent, Location, Probes, census, clock, gpus::GpuMeter, payloads},
};

/// Everything outside the core that an effect can reach.
pub struct Outside {
    pub config: Arc<Config>,
    pub cgroups: Cgroups,
    pub probes: Probes,
    pub schedulers: Schedulers,
    pub scratches: Scratches,
    pub machine: MachineMeter,
    pub gpus: GpuMeter,
    pub mount_table: MountTable,
    pub workers: Workers,
    pub migrations: Migrations,
    pub reprieves: Reprieves,
    pub journal: Journal,
    /// With `None`, no record is kept.
    pub records: Option<RecordFiles>,
    pub trace: Option<File>,
    pub link: Link,
    pub queue: Queue,
    /// The watches as the core knows them.
    pub watches: BTreeSet<Watch>,
    pub replies: BTreeMap<Ticket, oneshot::Sender<Result<Answer, String>>>,
    pub last_ended: Option<JobView>,
}

#[derive(Default)]
pub struct Migrations {
    by_job: BTreeMap<JobKey, Migration>,
    pace: Pace,
}

/// Readings wait until no other input does, so that a burst of events costs one of each.
#[derive(Default)]
pub struct Queue {
    inputs: VecDeque<Input>,
    reads: BTreeMap<CgroupId, Depth>,
    /// Whether with memory.
    machine: Option<bool>,
    node: bool,
}

impl Queue {
    pub fn push(&mut self, input: Input) {
        self.inputs.push_back(input);
    }
}

fn with_advice(entry: Entry) -> Box<Entry> {
    Entry { job: scheduler::with_advice(entry.job), ..entry }.into()
}

fn in_words<T>(result: Result<T>) -> Result<T, String> {
    result.map_err(|error| format!("{error:#}"))
}

impl Outside {
    pub fn next_input(&mut self) -> Option<Input> {
        if let Some(input) = self.queue.inputs.pop_front() {
            return Some(input);
        }
        if !self.queue.reads.is_empty() {
            self.probes.read_io_lapses();
            let (reads, host) = (std::mem::take(&mut self.queue.reads).into_iter(), &self.mount_table.names);
            let read = |(id, depth)| Some((id, self.cgroups.read(id, depth, &self.probes, host, clock::uptime())?));
            let readings = Input::Readings(reads.filter_map(read).collect());
            // A reading can find a cgroup empty, and the core must first hear how its processes ended.
            self.take_kernel_events();
            self.queue.push(readings);
            return self.queue.inputs.pop_front();
        }
        if let Some(with_memory) = self.queue.machine.take() {
            return Some(self.machine.machine(with_memory, &self.cgroups));
        }
        std::mem::take(&mut self.queue.node).then(|| {
            self.probes.detach_if_needless();
            self.probes.review_clocks();
            self.probes.review_io_hooks();
            self.probes.review_timing(self.config.probes.timed_every, clock::uptime());
            let watches = self.schedulers.watches();
            self.schedulers.hold_starts(&mut self.probes);
            if watches != self.watches {
                self.queue.push(Input::Watches(watches));
            }
            self.machine.node(&self.probes, &self.schedulers, self.journal.errors(), clock::uptime())
        })
    }

    /// Adds what a worker cannot read: the probes' maps.
    pub fn take_result(&mut self, mut input: Input) {
        if let Input::Payloads { payloads, .. } = &mut input {
            payloads.iter_mut().for_each(|payload| payloads::add_counts(payload, &self.probes));
        }
        self.queue.push(input);
    }

    pub fn read_mounts(&mut self) {
        self.queue.push(self.mount_table.read(&self.config, &mut self.probes));
    }

    pub fn take_kernel_events(&mut self) {
        let (mut gone, events) = (BTreeSet::new(), self.probes.take_events());
        // Calls that were missed before a job was born are none of its own.
        if events.iter().any(|event| matches!(event, JobEvent::Registered { .. })) {
            self.probes.read_io_lapses();
        }
        for event in events {
            match event {
                JobEvent::Registered { cgroup, path } => self.describe(cgroup, path),
                JobEvent::Other { cgroup, event: KernelEvent::FirstExited(_) } if !self.tells_the_outcome(cgroup) => {}
                JobEvent::Other { cgroup, event } => self.queue.push(Input::Kernel { cgroup, event }),
                JobEvent::NewKind => self.probes.review_io_hooks(),
                JobEvent::DeviceGone(device) => _ = gone.insert(device),
            }
        }
        for &device in &gone {
            self.cgroups.retire_volumes(device, &mut self.probes, &self.mount_table.names);
            self.mount_table.names.forget(device);
        }
        if !gone.is_empty() {
            // A new file system may have one of those numbers already.
            self.read_mounts();
        }
    }

    /// Whether the exit of the cgroup's first process says how its job has ended.
    fn tells_the_outcome(&self, cgroup: CgroupId) -> bool {
        self.cgroups.handle(cgroup).is_none_or(|cgroup| self.schedulers.tell_the_outcome(&cgroup.path))
    }

    pub fn describe(&mut self, cgroup: CgroupId, path: String) {
        self.queue.push(Input::Found(self.cgroups.describe(cgroup, path, &self.probes, &self.schedulers)));
    }

    pub fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::Watch(watches) => {
                self.watches = watches.iter().map(|(watch, _)| watch.clone()).collect();
                if let Err(error) = gate::set_first(&mut self.probes, watches) {
                    warn!("some jobs will be found by polling: {error:#}");
                }
                self.probes.replace_other_builds();
            }
            Effect::Scan { with_registered } => self.scan(with_registered),
            Effect::Describe { cgroup, path } => self.describe(cgroup, path),
            Effect::Open { cgroup, path } => self.cgroups.open(cgroup, &path),
            Effect::Close(cgroup) => self.cgroups.close(cgroup),
            Effect::Register { cgroup, from_birth } => self.register(cgroup, from_birth),
            Effect::Unregister(cgroup) => {
                self.cgroups.set_registered(cgroup, false, &self.probes);
                if self.probes.unregister(cgroup) {
                    self.queue.push(Input::Kernel { cgroup, event: KernelEvent::GateOpened });
                }
            }

            Effect::Read(reads) => {
                for (cgroup, depth) in reads {
                    let known = self.queue.reads.entry(cgroup).or_insert(depth);
                    *known = depth.max(*known);
                }
            }
            Effect::ReadLoads(jobs) => {
                let load =
                    |(job, cgroups): (JobKey, Vec<_>)| Some((job, self.cgroups.load(&cgroups, clock::uptime())?));
                self.queue.push(Input::Loads(jobs.into_iter().filter_map(load).collect()));
            }
            Effect::ReadMachine { with_memory } => self.queue.machine = Some(with_memory),
            Effect::ReadNode => self.queue.node = true,
            Effect::TakeCensus { job, .. } if self.workers.is_outstanding(&Task::Census(job)) => {}
            Effect::TakeCensus { job, cgroups } => {
                let (cgroups, alarms) = (self.cgroups.handles(&cgroups), self.probes.list_alarms());
                self.workers.start(Task::Census(job), move || {
                    Some(Input::Census { job, waits: census::take(&cgroups, alarms) })
                });
            }
            Effect::SampleThreads { job, cgroups, cpus } => {
                self.cgroups.sampler.as_ref().inspect(|sampler| sampler.follow(job, cgroups, cpus));
            }
            Effect::ReadGpus(is_wanted) => {
                self.queue.inputs.extend(self.gpus.read(is_wanted).map(|(at, devices)| Input::Gpus { at, devices }));
            }
            Effect::Inspect { job, cgroups } => {
                let has_called = cgroups
                    .iter()
                    .filter_map(|&id| self.probes.counters(id))
                    .any(|counters| counters.has_set_affinity == 1);
                let cgroups = self.cgroups.handles(&cgroups);
                self.workers.start(Task::Inspect(job), move || {
                    let found = census::pinning(&cgroups);
                    Some(Input::Inspected {
                        job,
                        pinning: Pinning { has_set_affinity: found.has_set_affinity || has_called, ..found },
                    })
                });
            }
            Effect::ReadPayloads { job, cgroups, first_pid } => {
                let (cgroups, at) = (self.cgroups.handles(&cgroups), clock::uptime());
                self.workers.start(Task::Payloads(job), move || {
                    Some(Input::Payloads { job, at, payloads: payloads::list(&cgroups, first_pid) })
                });
            }
            Effect::FollowScratch { job, source, cgroup, first_pid, scratch } => {
                let Some(handle) = self.cgroups.handle(cgroup).cloned() else { return };
                let finder = self.schedulers.of(source).map(|scheduler| scheduler.scratch_finder());
                let meter = DiskMeter::open(handle, move |cgroup| match scratch {
                    Scratch::Path(path) => vec![Location::Path(path)],
                    Scratch::AskScheduler => finder.map(|finder| finder(cgroup, first_pid)).unwrap_or_default(),
                });
                self.scratches.follow(job, cgroup, meter, &mut self.probes);
            }
            Effect::SetDiskLimit { job, bytes } => self.scratches.set_limit(job, bytes),
            Effect::ForgetScratch(job) => self.scratches.forget(job, &mut self.probes),
            Effect::MeasureScratch(config) => self.scratches.start_rounds(config, &mut self.probes, false),
            Effect::MeasureScratchLast(job) => self.scratches.hurry(job),
            Effect::CheckHolders { job, mut permits } => self.workers.start(Task::CheckHolders(job), move || {
                permits.retain(|permit| census::start_time(permit.pid) != Some(permit.since));
                (!permits.is_empty()).then_some(Input::PermitsReturned { job, permits })
            }),

            Effect::Ask { source, with_history } => {
                self.schedulers.of(source).iter().for_each(|scheduler| scheduler.ask(with_history))
            }
            Effect::LookForEnd { job, run } => {
                if self.schedulers.of(run.source).is_some_and(|scheduler| scheduler.is_over(&run)) {
                    self.queue.push(Input::Over(job));
                }
            }
            Effect::Evict { job, order } => {
                let Some(scheduler) = self.schedulers.of(order.job.source) else { return };
                let call = scheduler.evict(order.clone());
                self.workers.start_call(Task::Evict(job), async move {
                    Some(Input::Evicted { job, order, result: in_words(call.await) })
                });
            }
            Effect::WithdrawEviction(run) => {
                self.schedulers.of(run.source).iter().for_each(|scheduler| scheduler.withdraw_eviction(&run));
            }
            Effect::CountPermits { source, name } => {
                let Some(call) = self.schedulers.of(source).map(|scheduler| scheduler.count_permits(&name)) else {
                    return;
                };
                let task = Task::CountPermits(name.clone());
                self.workers
                    .start_call(task, async move { Some(Input::Counted { name, count: in_words(call.await) }) });
            }

            Effect::Write { cgroup, setting, originals } => self.write(cgroup, setting, originals),
            Effect::Migrate { job, cgroups, nodes, bytes_per_second } => {
                match migration::start(
                    self.cgroups.handles(&cgroups),
                    &nodes,
                    bytes_per_second,
                    self.migrations.pace.clone(),
                ) {
                    Ok(migration) => drop(self.migrations.by_job.insert(job, migration)),
                    Err(error) => warn!("a job's memory stays where it is: {error}"),
                }
            }
            Effect::StopMigration(job) => drop(self.migrations.by_job.remove(&job)),

            Effect::Save { name, record } => {
                let result = self.records.as_ref().map_or(Ok(()), |files| files.save(name, record.as_ref()));
                self.queue.push(Input::Saved { name, result: in_words(result) });
            }
            Effect::Journal(entry) => {
                let entry = with_advice(*entry);
                log::entry(&entry);
                self.journal.write(self.journal.spool(entry, None), identity);
            }
            Effect::End { job, entry, asks_cause } => self.end(job, with_advice(*entry), asks_cause),
            Effect::Publish(snapshot) => drop(self.link.snapshots.send_replace(snapshot)),
            Effect::Answer { ticket, answer } => drop(self.replies.remove(&ticket).map(|reply| reply.send(answer))),
            Effect::Trace(seen) => {
                let line = serde_json::to_string(&seen).expect("an observation is plain data");
                if let Some(Err(error)) = self.trace.as_mut().map(|trace| writeln!(trace, "{line}")) {
                    warn!("the trace stops here: {error}");
                    self.trace = None;
                }
            }
            Effect::Log { level, job, cgroup, text } => log::line(level, job.as_deref(), cgroup.as_deref(), &text),
        }
    }

    fn register(&mut self, id: CgroupId, from_birth: bool) {
        self.cgroups.set_registered(id, true, &self.probes);
        let handle = self.cgroups.handle(id).cloned();
        if let Err(error) = self.probes.register(id, from_birth) {
            let (cgroup, most) = (handle.as_ref().map(|cgroup| &cgroup.path), self.probes.max_jobs);
            warn!(cgroup, "this job gets limits but no probes; they hold {most} jobs (probes.max_jobs): {error:#}");
        } else if let Some(handle) = handle
            && let Some(attach) = self.probes.count_traffic(handle.clone())
        {
            self.workers.start(Task::CountTraffic(id), move || {
                let error = attach().err().filter(|_| handle.occupancy() != Occupancy::Removed)?;
                let cgroup = &handle.path;
                warn!(cgroup, "this job's network bytes are null, and it is never found hung or spinning: {error:#}");
                None
            });
        }
    }

    fn scan(&mut self, with_registered: bool) {
        // Listed first: whatever the kernel registers after this has an event on its way.
        let registered = with_registered.then(|| self.probes.registered());
        self.take_kernel_events();
        for (path, id) in self.cgroups.scan(&self.watches).collect::<Vec<_>>() {
            self.describe(id, path);
        }
        self.queue.inputs.extend(registered.map(Input::Registered));
    }

    fn write(&mut self, cgroup: CgroupId, setting: Setting, originals: Originals) {
        let task = Task::Write(cgroup, setting.control());
        let result = match (&setting, self.cgroups.handle(cgroup).cloned()) {
            (&Setting::ForkGate { terms, openings }, _) => {
                let Some(written) = self.cgroups.openings(cgroup) else { return };
                gate::set(&mut self.probes, cgroup, terms, *written != openings).map(|had_stopped| {
                    *written = openings;
                    self.queue
                        .inputs
                        .extend(had_stopped.then_some(Input::Kernel { cgroup, event: KernelEvent::GateOpened }));
                })
            }
            _ if self.workers.is_outstanding(&task) => Err(anyhow!(
                "an earlier write has not returned; the kernel is holding it, most likely for a process in uninterruptible I/O"
            )),
            (_, None) => Ok(()),
            (_, Some(handle)) => {
                if let Setting::Cpu(limits) = setting {
                    self.reprieves.set(&handle, limits.is_for_a_storm);
                }
                return self.workers.start(task, move || {
                    let result = in_words(enforce::apply(&handle, &setting, &originals));
                    Some(Input::Written { cgroup, setting, result })
                });
            }
        };
        self.queue.push(Input::Written { cgroup, setting, result: in_words(result) });
    }

    /// The spool names the job, so the next agent removes the record if this one dies before it has.
    fn end(&mut self, job: JobKey, entry: Box<Entry>, asks_cause: bool) {
        log::entry(&entry);
        let ended = self.last_ended.insert(entry.job.clone());
        let scheduler = self.schedulers.of(ended.identity.source);
        scheduler.iter().for_each(|scheduler| scheduler.take_end(ended));
        let inquiry = scheduler.filter(|_| asks_cause).map(|scheduler| scheduler.cause_of_end(&ended.identity));
        let spooled = self.journal.spool(entry, Some(job));
        self.carry_out(Effect::Save { name: RecordName::Job(job), record: None });
        self.journal.write(spooled, move |entry| match inquiry.and_then(|inquiry| inquiry()) {
            Some(cause) => {
                let job = scheduler::with_advice(JobView { interrupted: true, ..entry.job });
                Entry { actor: cause.actor.into(), detail: format!("{}: {}", entry.detail, cause.text), job, ..entry }
            }
            None => entry,
        });
    }
}
