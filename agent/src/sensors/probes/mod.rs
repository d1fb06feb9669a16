//! The probes, as the rest of the agent sees them. Where the kernel refuses them, every reading is unknown.

mod btf;
mod cpu_changes;
mod cpu_totals;
mod exits;
mod file_maps;
mod fresh_trees;
mod hooks;
mod interfaces;
mod io_functions;
mod io_hooks;
mod kinds;
mod layout;
mod linker;
mod loader;
mod maps;
mod own_hooks;
mod pins;
mod sizes;
mod starts;
mod statistics;
mod thread_lister;
mod traffic;
mod trap_events;
mod traps;
mod trial;
mod upgrade;
mod watched_mounts;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, anyhow};
use aya::{Ebpf, maps::Map, programs::Iter};
use aya_log::EbpfLogger;
use slotguard_common::{FileKey, Gate, JobCounters, MAX_NUMA_NODES, PayloadCounters, ProgramTable, VolumeBytes, lost};

use self::{
    cpu_changes::CpuChanges,
    file_maps::FileMaps,
    io_hooks::{IoHooks, Kernel},
    loader::{Links, Outcome},
    maps::Maps,
    pins::Pins,
    statistics::{Programs, Timer},
    watched_mounts::WatchedMounts,
};

pub use self::{
    exits::MainExits,
    file_maps::Change,
    fresh_trees::FreshTrees,
    hooks::SAMPLES_PER_SECOND,
    maps::{JobEvent, Volume},
    pins::{detach_all, exist as are_pinned},
    starts::{HeldStarts, StartHook},
    thread_lister::{Thread, ThreadLister},
    traffic::Counts as TrafficCounts,
};
use crate::{
    config,
    model::{CgroupId, IdSet, Probe, ProbeStatus, Watch},
    sensors::Cgroup,
};

pub struct Probes {
    loaded: Option<Loaded>,
    pins: Option<Pins>,
    has_replaced_other_builds: bool,
    pub statuses: Vec<ProbeStatus>,
    pub max_jobs: u32,
    /// One more than the highest node number.
    pub numa_nodes: usize,
    /// The volumes on which growth is counted now: their devices by name.
    pub shared_volumes: BTreeMap<String, u32>,
}

struct Loaded {
    maps: Maps,
    files: FileMaps,
    mounts: WatchedMounts,
    /// `None` while the `io` probe is down.
    io: Option<IoHooks>,
    /// `None` while the `sockets` probe is down.
    traffic: Option<traffic::Counters>,
    counted: Programs,
    timer: Timer,
    io_lapses: u64,
    cpus: CpuChanges,
    /// The links of the perf events that are not pinned, by probe.
    clocks: BTreeMap<&'static str, Links>,
    log: aya_log::EbpfLogger<&'static dyn log::Log>,
    /// By probe.
    unpinned: BTreeMap<&'static str, Links>,
    programs: Ebpf,
}

impl Loaded {
    fn start(wanted: &[Probe], config: &config::Probes, pins: Option<&Pins>) -> Result<(Self, Vec<ProbeStatus>)> {
        let Outcome { mut ebpf, layout, unpinned, mut statuses } = loader::load(wanted, config, pins)?;
        let linked = io_hooks::link(&ebpf, &layout, config);
        let (mut maps, log) = (Maps::take(&mut ebpf)?, EbpfLogger::init(&mut ebpf)?);
        let io = is_up(&statuses, Probe::Io)
            .then(|| IoHooks::start(linked, &mut Kernel { ebpf: &mut ebpf, maps: &mut maps, pins }));
        let io = io.and_then(|io| io.inspect_err(|error| note_failure(&mut statuses, Probe::Io, error)).ok());
        pins.filter(|_| io.is_none()).map(io_hooks::unpin);
        let mut own_maps = maps.common_ids()?;
        if let Some(Map::Array(interfaces)) = ebpf.map("INTERFACES") {
            own_maps.push(interfaces.info()?.id());
        }
        let (files, counted) = (FileMaps::take(&mut ebpf)?, Programs::using(own_maps));
        let mounts = WatchedMounts::take(&mut ebpf, pins)?;
        let traffic =
            is_up(&statuses, Probe::Sockets).then(|| traffic::Counters::take(&mut ebpf, &layout, pins)).transpose()?;
        pins.filter(|_| traffic.is_none()).map(traffic::unpin);
        Ok((
            Self {
                maps,
                files,
                mounts,
                io,
                traffic,
                counted,
                timer: Timer::default(),
                io_lapses: 0,
                cpus: CpuChanges::default(),
                clocks: BTreeMap::new(),
                log,
                unpinned,
                programs: ebpf,
            },
            statuses,
        ))
    }
}

fn is_up(statuses: &[ProbeStatus], probe: Probe) -> bool {
    statuses.iter().any(|status| status.probe == probe && status.failure.is_none())
}

/// Marks the probe as down from now on, with those that need it.
fn note_failure(statuses: &mut [ProbeStatus], probe: Probe, error: &anyhow::Error) {
    tracing::warn!("{}: {error:#}", probe.loss());
    let needs_it =
        |own| std::iter::successors(Some(own), |&own| hooks::prerequisite(own)).any(|needed| needed == probe);
    statuses
        .iter_mut()
        .filter(|status| needs_it(status.probe))
        .for_each(|status| status.failure = Some(format!("{error:#}")));
}

impl Probes {
    /// A probe that is not `wanted` has no status. Those that are `lasting` outlive this process.
    pub fn load(wanted: &[Probe], config: &config::Probes, lasting: bool) -> Self {
        let warn = |error: &anyhow::Error| tracing::warn!("the probes will end with the agent: {error:#}");
        let pins = lasting.then(|| loader::pins(wanted, config).inspect_err(warn).ok()).flatten();
        let attempt = Loaded::start(wanted, config, pins.as_ref()).map(|(loaded, statuses)| (Some(loaded), statuses));
        let (loaded, statuses) = attempt.unwrap_or_else(|error| {
            (None, wanted.iter().map(|&probe| ProbeStatus { probe, failure: Some(format!("{error:#}")) }).collect())
        });
        let online = std::fs::read_to_string("/sys/devices/system/node/online").unwrap_or_default();
        let last_node = online.parse::<IdSet>().ok().and_then(|nodes| nodes.last().copied()).unwrap_or(0);
        let mut probes = Self {
            loaded,
            pins,
            has_replaced_other_builds: false,
            statuses,
            max_jobs: config.max_jobs.get(),
            numa_nodes: (last_node as usize + 1).min(MAX_NUMA_NODES),
            shared_volumes: BTreeMap::new(),
        };
        probes.review_clocks();
        probes
    }

    pub fn is_up(&self, probe: Probe) -> bool {
        is_up(&self.statuses, probe)
    }

    fn maps(&self) -> Option<&Maps> {
        self.loaded.as_ref().map(|loaded| &loaded.maps)
    }

    fn traffic_counters(&self) -> Option<&traffic::Counters> {
        self.loaded.as_ref()?.traffic.as_ref()
    }

    fn change<T: Default>(&mut self, change: impl FnOnce(&mut Maps) -> Result<T>) -> Result<T> {
        self.loaded.as_mut().map_or(Ok(T::default()), |loaded| change(&mut loaded.maps))
    }

    pub fn watch(&mut self, watches: &[(Watch, Gate)]) -> Result<()> {
        self.change(|maps| maps.watch(watches))
    }

    /// Takes over the jobs of an earlier agent's probes, and detaches those. The watches must be set first.
    /// Only the first call does anything.
    pub fn replace_other_builds(&mut self) {
        let is_first = !std::mem::replace(&mut self.has_replaced_other_builds, true);
        let Some(pins) = self.pins.as_ref().filter(|_| is_first) else { return };
        for old in pins.other_builds() {
            if let Some(counters) = self.traffic_counters() {
                upgrade::traffic_of(&old).into_iter().for_each(|(cgroup, counts)| counters.inherit(cgroup, counts));
            }
            if let Err(error) = upgrade::carry_over(&old, pins).and(old.remove()) {
                tracing::warn!("the counts of the earlier probes may start again from zero: {error:#}");
            }
        }
        let _ = self.change(Maps::start_generation);
    }

    pub fn register(&mut self, cgroup: CgroupId, from_birth: bool) -> Result<()> {
        self.change(|maps| maps.register(cgroup.0, from_birth))
    }

    /// Returns true if the gate that this one replaces had stopped processes.
    pub fn set_gate(&mut self, cgroup: CgroupId, gate: Gate, must_open: bool) -> Result<bool> {
        self.change(|maps| maps.set_gate(cgroup.0, gate, must_open))
    }

    pub fn gate(&self, cgroup: CgroupId) -> Option<Gate> {
        self.maps()?.gate(cgroup.0)
    }

    /// Reading it gives the id of each process on the node whose alarm is set, four bytes each.
    pub fn list_alarms(&mut self) -> Option<File> {
        let lister: &mut Iter = self.loaded.as_mut()?.programs.program_mut(hooks::ALARM_LISTER)?.try_into().ok()?;
        let link = lister.attach().ok()?;
        lister.take_link(link).ok()?.into_file().ok()
    }

    /// Drops the cgroup's counts and its gate. Returns true if the gate had stopped processes.
    pub fn unregister(&mut self, cgroup: CgroupId) -> bool {
        self.traffic_counters().inspect(|counters| counters.detach(cgroup));
        self.loaded.as_mut().is_some_and(|loaded| loaded.maps.forget(cgroup.0))
    }

    pub fn forget_scratch(&mut self, cgroup: CgroupId) {
        self.loaded.iter_mut().for_each(|loaded| loaded.files.forget(cgroup.0));
    }

    pub fn registered(&self) -> Vec<CgroupId> {
        self.maps().into_iter().flat_map(Maps::registered).map(CgroupId).collect()
    }

    pub fn counters(&self, cgroup: CgroupId) -> Option<JobCounters> {
        self.maps()?.counters(cgroup.0)
    }

    pub fn programs(&self, cgroup: CgroupId) -> Option<ProgramTable> {
        self.maps().filter(|_| self.is_up(Probe::Programs))?.programs(cgroup.0)
    }

    pub fn traffic(&self, cgroup: CgroupId) -> Option<TrafficCounts> {
        self.traffic_counters()?.counts(cgroup)
    }

    pub fn volumes(&self, cgroup: CgroupId, count: i32) -> Vec<Volume> {
        self.maps().map(|maps| maps.volumes(cgroup.0, count)).unwrap_or_default()
    }

    /// Gives the job's totals on a file system that has gone. They count among its other devices from now on.
    pub fn retire_volume(&mut self, cgroup: CgroupId, device: u32) -> Option<Volume> {
        let warn = |error: &anyhow::Error| tracing::warn!("a job's I/O may show under the wrong mount: {error:#}");
        self.change(|maps| maps.retire_volume(cgroup.0, device)).inspect_err(warn).ok()?
    }

    pub fn payload(&self, cgroup: CgroupId) -> Option<(PayloadCounters, VolumeBytes)> {
        self.maps()?.payload(cgroup.0)
    }

    /// What each running probe has had to drop.
    pub fn lost(&self) -> BTreeMap<&'static str, u64> {
        let kinds = [
            (Probe::Jobs, lost::JOBS),
            (Probe::Forks, lost::FORKS),
            (Probe::Io, lost::IO),
            (Probe::Files, lost::FILES),
            (Probe::Programs, lost::PROGRAMS),
        ];
        let running = kinds.into_iter().filter(|(probe, _)| self.is_up(*probe));
        running.filter_map(|(probe, kind)| Some((probe.name(), self.maps()?.lost(kind)))).collect()
    }

    /// The calls that the kernel has withheld from each probe.
    pub fn skipped(&self) -> BTreeMap<&'static str, u64> {
        self.loaded.as_ref().map(|loaded| loaded.counted.skipped_calls()).unwrap_or_default()
    }

    /// Once a second. `every` is the mean time between samples, or zero for none.
    pub fn review_timing(&mut self, every: Duration, now: Duration) {
        if let Some(loaded) = &mut self.loaded {
            if loaded.traffic.as_ref().is_some_and(traffic::Counters::has_new_programs) {
                loaded.counted.refresh();
            }
            loaded.timer.advance(&loaded.counted, every, now);
        }
    }

    /// Of each probe that has been seen to run.
    pub fn cpu_seconds(&self) -> BTreeMap<String, f64> {
        let seconds = self.loaded.iter().flat_map(|loaded| &loaded.timer.seconds);
        seconds.map(|(&probe, &seconds)| (probe.into(), seconds)).collect()
    }

    /// This must be called before a round of readings.
    pub fn read_io_lapses(&mut self) {
        if let Some(loaded) = &mut self.loaded {
            loaded.io_lapses =
                loaded.counted.skipped_calls_of_io() + loaded.io.as_mut().map_or(0, IoHooks::read_lapses);
        }
    }

    /// Grows whenever calls may have gone uncounted. It is as last read, and only a change means anything.
    pub fn io_lapses(&self) -> u64 {
        self.loaded.as_ref().map_or(0, |loaded| loaded.io_lapses)
    }

    /// Once a second. A CPU that goes offline loses its clocks, and does not get them back.
    pub fn review_clocks(&mut self) {
        let Some(loaded) = self.loaded.as_mut() else { return };
        if !loaded.cpus.have_changed() {
            return;
        }
        for probe in [Probe::Numa, Probe::MemoryPeak, Probe::Programs] {
            if is_up(&self.statuses, probe) {
                let outcome = match loaded.clocks.contains_key(probe.name()) && !aya::features().bpf_perf_link() {
                    true => {
                        Err(anyhow!("the CPUs have changed, and before Linux 5.15 that needs a restart of the agent"))
                    }
                    false => loader::restart_clocks(&mut loaded.programs, probe, self.pins.as_ref()),
                };
                match outcome {
                    Ok(links) => drop(loaded.clocks.insert(probe.name(), links)),
                    Err(error) => note_failure(&mut self.statuses, probe, &error),
                }
            }
        }
    }

    /// Waits until [`Self::take_events`] may have something.
    pub async fn activity(&self) {
        if let Some(loaded) = &self.loaded
            && let Ok(mut ready) = tokio::select! {
                ready = loaded.maps.events.readable() => ready,
                ready = loaded.files.events.readable() => ready,
            }
        {
            return ready.clear_ready();
        }
        std::future::pending().await
    }

    /// Whether changes below the directory will be reported as this job's.
    pub fn follow_scratch(&mut self, cgroup: CgroupId, directory: FileKey) -> bool {
        self.is_up(Probe::Files) && self.loaded.as_mut().is_some_and(|loaded| loaded.files.follow(cgroup.0, directory))
    }

    /// For a job whose scratch is followed.
    pub fn fresh_trees(&self, cgroup: CgroupId, device: u32) -> Option<FreshTrees> {
        Some(self.loaded.as_ref()?.files.fresh_trees.of(cgroup.0, device))
    }

    /// From now on, each file that changes is reported once more.
    pub fn start_epoch(&mut self, shared_volumes: BTreeMap<String, u32>) -> Result<()> {
        if self.is_up(Probe::Growth) {
            self.shared_volumes = shared_volumes;
        }
        let shared_devices: Vec<u32> = self.shared_volumes.values().copied().collect();
        let Some(loaded) = &mut self.loaded else { return Ok(()) };
        loaded.maps.start_epoch(loaded.files.follows_any(), &shared_devices)
    }

    /// If the probe cannot be attached, it is down from then on.
    pub fn watch_mounts(&mut self, devices: &BTreeSet<u32>) {
        let is_up = self.is_up(Probe::Mounts);
        let Some(loaded) = self.loaded.as_mut().filter(|_| is_up) else { return };
        if let Err(error) = loaded.mounts.set(devices, &mut loaded.programs, self.pins.as_ref()) {
            note_failure(&mut self.statuses, Probe::Mounts, &error);
        }
    }

    /// Gives the work, which can block, if there is any. The cgroup must be registered, so that the next agent finds it.
    pub fn count_traffic(&self, cgroup: Arc<Cgroup>) -> Option<impl FnOnce() -> Result<()> + use<>> {
        self.traffic_counters()?.want(cgroup)
    }

    /// `None` if the `waits` probe is down.
    pub fn thread_lister(&mut self) -> Option<ThreadLister> {
        let is_up = self.is_up(Probe::Waits);
        ThreadLister::link(&mut self.loaded.as_mut().filter(|_| is_up)?.programs)
            .inspect_err(|error| note_failure(&mut self.statuses, Probe::Waits, error))
            .ok()
    }

    /// Whoever keeps the link must continue each process that the probe stops. `None` if the probe is down.
    pub fn hold_starts(&mut self) -> Option<StartHook> {
        let loaded = self.loaded.as_ref().filter(|_| self.is_up(Probe::Starts))?;
        starts::attach(&loaded.programs)
            .inspect_err(|error| note_failure(&mut self.statuses, Probe::Starts, error))
            .ok()
    }

    /// Only the first caller gets them. `None` too if the `forks` probe is down.
    pub fn main_exits(&mut self) -> Option<MainExits> {
        let is_up = self.is_up(Probe::Forks);
        MainExits::take(&mut self.loaded.as_mut().filter(|_| is_up)?.programs).ok()
    }

    fn change_io_hooks(&mut self, change: impl FnOnce(&mut IoHooks, &mut Kernel) -> Result<()>) {
        let Some(Loaded { io: Some(io), programs, maps, counted, .. }) = &mut self.loaded else { return };
        let attachments = io.attachments();
        if let Err(error) = change(io, &mut Kernel { ebpf: programs, maps, pins: self.pins.as_ref() }) {
            tracing::warn!("reads and writes on a new kind of file system may go uncounted: {error:#}");
        }
        if io.attachments() > attachments {
            counted.refresh();
        }
    }

    /// When the probes tell of a new kind of file system, and once a second.
    pub fn review_io_hooks(&mut self) {
        self.change_io_hooks(IoHooks::review);
    }

    /// For the time without an agent, in which nobody would hook a new kind of file system.
    pub fn attach_general_io_hooks(&mut self) {
        self.change_io_hooks(IoHooks::overlap);
    }

    /// Why pipes and sockets pay for the counting of file I/O, if they do.
    pub fn cause_of_general_io_hooks(&self) -> Option<String> {
        self.loaded.as_ref()?.io.as_ref()?.cause_of_general()
    }

    /// A function without which the general hooks miss some calls, if this kernel lacks one.
    pub fn missing_general_io_hook(&self) -> Option<&'static str> {
        self.loaded.as_ref()?.io.as_ref()?.missing_general_hook()
    }

    /// Why a cached read on ext4, XFS, NFS or FUSE passes two hooks, if it does.
    pub fn cause_of_second_io_hook(&self) -> Option<String> {
        self.loaded.as_ref()?.io.as_ref()?.own.as_ref().ok()?.cause_of_second_hook.clone()
    }

    /// Detaches the `mounts` probe once nothing is watched, and no wait is left for it to end.
    pub fn detach_if_needless(&mut self) {
        if let Some(loaded) =
            self.loaded.as_mut().filter(|loaded| loaded.mounts.is_needless() && !loaded.maps.has_waits())
        {
            loaded.mounts.detach(self.pins.as_ref());
        }
    }

    pub fn watches_mount(&self, device: u32) -> bool {
        self.is_up(Probe::Mounts) && self.loaded.as_ref().is_some_and(|loaded| loaded.mounts.has(device))
    }

    pub fn next_change(&mut self) -> Option<Change> {
        self.loaded.as_mut()?.files.next_change()
    }

    pub fn take_events(&mut self) -> Vec<JobEvent> {
        let Some(loaded) = &mut self.loaded else { return Vec::new() };
        loaded.log.flush();
        std::iter::from_fn(|| loaded.maps.next_event()).collect()
    }
}
