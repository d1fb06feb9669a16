//! Attaches the `sockets` probe to each job's cgroup, and reads its counts.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, btree_map::Entry},
    fs::File,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Result, ensure};
use aya::{
    Ebpf,
    maps::{Array, MapData},
};
use aya_obj::generated::bpf_attach_type::{self, BPF_CGROUP_INET_EGRESS, BPF_CGROUP_INET_INGRESS};
use procfs::process::{Process, StatFlags};
use slotguard_common::{Interface, Layout, MAX_INTERFACES, Traffic};

use super::{
    hooks, interfaces,
    linker::{self, Link, Linked},
    maps::take,
    pins::Pins,
};
use crate::{
    model::{CgroupId, Occupancy, Probe},
    sensors::{Cgroup, clock},
};

/// In the order of the probe's programs.
const DIRECTIONS: [bpf_attach_type; 2] = [BPF_CGROUP_INET_INGRESS, BPF_CGROUP_INET_EGRESS];
const GROUP_PREFIX: &str = "sockets-";
const LATE_GROUP_SUFFIX: &str = "-late";
const INTERFACES_LAST: Duration = Duration::from_secs(60);
/// No program gets as far as the network in less CPU time than the first, and no launcher takes more than the second.
const STARTING_CPU_SECONDS: [f64; 2] = [0.005, 1.0];

pub type Storage = aya::maps::HashMap<MapData, u64, [Traffic; 2]>;

/// Received and sent.
#[derive(Clone, Copy)]
pub struct Counts {
    pub directions: [Traffic; 2],
    /// The job may have had traffic before the probe was attached.
    pub is_late: bool,
}

/// Loading takes the verifier's time, and attaching the kernel's lock on all cgroups, so a worker does both, with a
/// clone of this.
#[derive(Clone)]
pub struct Counters {
    linked: Arc<Linked>,
    /// By the depth of the cgroups that they count for. Only workers take this lock.
    programs: Arc<Mutex<BTreeMap<usize, Arc<[OwnedFd]>>>>,
    pins: Option<Pins>,
    shared: Arc<Mutex<Shared>>,
}

struct Shared {
    storage: Storage,
    interfaces: Array<MapData, Interface>,
    known_interfaces: BTreeSet<u32>,
    interfaces_read_at: Option<Duration>,
    cgroups: HashMap<CgroupId, Stage>,
    has_new_programs: bool,
}

enum Stage {
    /// With the counts of another build's probes, if it has any.
    Wanted(Option<Box<Counts>>),
    /// The links are here unless they are pinned.
    Attached { is_late: bool, _links: Vec<Link> },
}

fn depth_of(cgroup: &Cgroup) -> usize {
    cgroup.path.matches('/').count()
}

fn group(cgroup: CgroupId, is_late: bool) -> String {
    format!("{GROUP_PREFIX}{}{}", cgroup.0, if is_late { LATE_GROUP_SUFFIX } else { "" })
}

/// The cgroups whose links are pinned, and whether each came late.
pub fn pinned(pins: &Pins) -> impl Iterator<Item = (CgroupId, bool)> + use<> {
    pins.groups().into_iter().filter_map(|group| {
        let id = group.strip_prefix(GROUP_PREFIX)?;
        Some((CgroupId(id.trim_end_matches(LATE_GROUP_SUFFIX).parse().ok()?), id.ends_with(LATE_GROUP_SUFFIX)))
    })
}

pub fn counts_in(storage: &Storage, cgroup: CgroupId, is_late: bool) -> Option<Counts> {
    Some(Counts { directions: storage.get(&cgroup.0, 0).ok()?, is_late })
}

/// For an agent without the probe.
pub fn unpin(pins: &Pins) {
    pinned(pins).for_each(|(cgroup, is_late)| pins.detach(&group(cgroup, is_late)));
}

impl Counters {
    pub fn take(ebpf: &mut Ebpf, layout: &Layout, pins: Option<&Pins>) -> Result<Self> {
        let linked = Linked::to(ebpf, layout, &hooks::program_names(Probe::Sockets).collect::<Vec<_>>())?.into();
        let attached = |(cgroup, is_late)| (cgroup, Stage::Attached { is_late, _links: Vec::new() });
        let mut shared = Shared {
            storage: take(ebpf, "TRAFFIC")?,
            interfaces: take(ebpf, "INTERFACES")?,
            known_interfaces: BTreeSet::new(),
            interfaces_read_at: None,
            has_new_programs: false,
            cgroups: pins.into_iter().flat_map(pinned).map(attached).collect(),
        };
        // An earlier agent may have ended halfway through attaching, or have run without the probe.
        let is_stale = |id: &u64| !shared.cgroups.contains_key(&CgroupId(*id));
        for id in shared.storage.keys().flatten().filter(is_stale).collect::<Vec<_>>() {
            shared.storage.remove(&id)?;
        }
        Ok(Self { linked, programs: Arc::default(), pins: pins.cloned(), shared: Arc::new(shared.into()) })
    }

    /// It is never held over a call that can block.
    fn shared(&self) -> MutexGuard<'_, Shared> {
        self.shared.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn inherit(&self, cgroup: CgroupId, counts: Counts) {
        self.shared().cgroups.entry(cgroup).or_insert(Stage::Wanted(Some(counts.into())));
    }

    /// Gives the work of attaching the probe, unless an earlier agent has done that.
    pub fn want(&self, cgroup: Arc<Cgroup>) -> Option<impl FnOnce() -> Result<()> + use<>> {
        let is_wanted =
            matches!(self.shared().cgroups.entry(cgroup.id).or_insert(Stage::Wanted(None)), Stage::Wanted(_));
        let counters = self.clone();
        is_wanted.then_some(move || counters.attach(&cgroup))
    }

    /// Whether programs have been loaded since the last call.
    pub fn has_new_programs(&self) -> bool {
        std::mem::take(&mut self.shared().has_new_programs)
    }

    fn programs_for(&self, depth: usize) -> Result<Arc<[OwnedFd]>> {
        let mut by_depth = self.programs.lock().unwrap_or_else(PoisonError::into_inner);
        if let Entry::Vacant(place) = by_depth.entry(depth) {
            let programs = hooks::program_names(Probe::Sockets).map(|name| self.linked.load_for_depth(name, depth));
            place.insert(programs.collect::<Result<_>>()?);
            self.shared().has_new_programs = true;
        }
        Ok(by_depth[&depth].clone())
    }

    fn attach(&self, cgroup: &Cgroup) -> Result<()> {
        let programs = self.programs_for(depth_of(cgroup))?;
        refuse_to_override(cgroup)?;
        let link =
            |(program, direction): (&OwnedFd, _)| linker::link_to_cgroup(program.as_fd(), direction, cgroup.as_fd());
        let mut links: Vec<_> = programs.iter().zip(DIRECTIONS).map(link).collect::<Result<_, _>>()?;
        let inherited = {
            let mut shared = self.shared();
            let Some(Stage::Wanted(inherited)) = shared.cgroups.get(&cgroup.id) else { return Ok(()) };
            let inherited = inherited.as_deref().copied();
            shared.storage.insert(cgroup.id.0, inherited.map(|counts| counts.directions).unwrap_or_default(), 0)?;
            inherited
        };
        let is_late = inherited.map_or_else(|| may_have_had_traffic(cgroup), |counts| counts.is_late);
        if let Some(stage) = self.shared().cgroups.get_mut(&cgroup.id) {
            if let Some(pins) = &self.pins {
                pins.detach(&group(cgroup.id, is_late));
                pins.keep(&group(cgroup.id, is_late), std::mem::take(&mut links))?;
            }
            *stage = Stage::Attached { is_late, _links: std::mem::take(&mut links) };
        }
        self.read_interfaces()
    }

    pub fn detach(&self, cgroup: CgroupId) {
        let stage = {
            let mut shared = self.shared();
            // A job that has ended before the probe was attached has no entry.
            let _ = shared.storage.remove(&cgroup.0);
            shared.cgroups.remove(&cgroup)
        };
        if let Some((Stage::Attached { is_late, .. }, pins)) = stage.zip(self.pins.as_ref()) {
            pins.detach(&group(cgroup, is_late));
        }
    }

    pub fn counts(&self, cgroup: CgroupId) -> Option<Counts> {
        let shared = self.shared();
        let &Stage::Attached { is_late, .. } = shared.cgroups.get(&cgroup)? else { return None };
        counts_in(&shared.storage, cgroup, is_late)
    }

    fn read_interfaces(&self) -> Result<()> {
        let now = clock::uptime();
        if self.shared().interfaces_read_at.is_some_and(|then| now < then + INTERFACES_LAST) {
            return Ok(());
        }
        let (found, mut shared) = (interfaces::list("/sys/class/net".as_ref()), self.shared());
        shared.interfaces_read_at = Some(now);
        let earlier = std::mem::replace(&mut shared.known_interfaces, found.keys().copied().collect());
        for &index in earlier.iter().chain(found.keys()).filter(|&&index| index < MAX_INTERFACES) {
            shared.interfaces.set(index, found.get(&index).copied().unwrap_or_default(), 0)?;
        }
        Ok(())
    }
}

/// A job has had none while its only process has yet to exec, or is held at its start.
fn may_have_had_traffic(cgroup: &Cgroup) -> bool {
    let is_starting = |pid: &str| {
        let stat = pid.trim().parse().ok().and_then(|pid| Process::new(pid).and_then(|process| process.stat()).ok());
        stat.is_some_and(|stat| stat.state == 'T' || stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0)
    };
    let ([least, most], used) = (STARTING_CPU_SECONDS, cgroup.cpu_seconds().unwrap_or(0.0));
    let is_in_use = cgroup.occupancy() == Occupancy::Populated;
    is_in_use && used > least && (used > most || !cgroup.read("cgroup.procs").is_some_and(|pids| is_starting(&pids)))
}

/// A site's firewall above the job may have been attached so that any program below it takes its place.
fn refuse_to_override(cgroup: &Cgroup) -> Result<()> {
    for levels in 1..=depth_of(cgroup) {
        let above = File::open(cgroup.held_path().join("../".repeat(levels)))?;
        for direction in DIRECTIONS {
            ensure!(
                !linker::has_an_overridable_program(above.as_fd(), direction)?,
                "the probe would override the packet filter of a cgroup above the job; attach that filter with BPF_F_ALLOW_MULTI"
            );
        }
    }
    Ok(())
}
