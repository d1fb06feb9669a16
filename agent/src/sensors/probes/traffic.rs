//! Attaches the `sockets` probe to each job's cgroup, and reads its counts.
#![expect(deprecated, reason = "the probe uses the storage that needs no look-up")]

use std::{
    collections::{BTreeMap, HashMap},
    fs::File,
    os::fd::AsFd,
    time::Duration,
};

use anyhow::{Result, ensure};
use aya::{
    Ebpf,
    maps::{Array, CgroupStorage, CgroupStorageKey, MapData},
    programs::{CgroupAttachMode, CgroupSkb, CgroupSkbAttachType, links::FdLink},
};
use aya_obj::generated::bpf_attach_type;
use slotguard_common::{Interface, MAX_INTERFACES, Traffic};

use super::{
    hooks, interfaces, linker,
    loader::{Links, built_in},
    maps::take,
    pins::Pins,
};
use crate::{
    model::{CgroupId, Occupancy, Probe},
    sensors::{Cgroup, clock},
};

/// In the order of the probe's programs.
const DIRECTIONS: [CgroupSkbAttachType; 2] = [CgroupSkbAttachType::Ingress, CgroupSkbAttachType::Egress];
const GROUP_PREFIX: &str = "sockets-";
const LATE_GROUP_SUFFIX: &str = "-late";
const INTERFACES_LAST: Duration = Duration::from_secs(60);
/// No program gets as far as the network in less CPU time.
const LATE_FROM_CPU_SECONDS: f64 = 0.005;

pub type Storage = CgroupStorage<MapData, Traffic>;

/// Received and sent.
#[derive(Clone, Copy)]
pub struct Counts {
    pub directions: [Traffic; 2],
    /// The job may have had traffic before the probe was attached.
    pub is_late: bool,
}

pub struct Counters {
    storage: Storage,
    interfaces: Array<MapData, Interface>,
    known_interfaces: BTreeMap<u32, Interface>,
    interfaces_read_at: Option<Duration>,
    /// Whether each came late, and its links unless they are pinned.
    attached: HashMap<CgroupId, (bool, Links)>,
    /// The counts of another build's probes, until their cgroups have this build's.
    pub inherited: HashMap<CgroupId, Counts>,
}

fn key(cgroup: CgroupId, direction: CgroupSkbAttachType) -> CgroupStorageKey {
    CgroupStorageKey::new(cgroup.0, bpf_attach_type::from(direction) as u32)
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
    let [received, sent] = DIRECTIONS.map(|direction| storage.get(key(cgroup, direction), 0).ok());
    Some(Counts { directions: [received?, sent?], is_late })
}

impl Counters {
    pub fn take(ebpf: &mut Ebpf, pins: Option<&Pins>) -> Result<Self> {
        Ok(Self {
            storage: take(ebpf, "TRAFFIC")?,
            interfaces: take(ebpf, "INTERFACES")?,
            known_interfaces: BTreeMap::new(),
            interfaces_read_at: None,
            attached: pins.into_iter().flat_map(pinned).map(|(id, is_late)| (id, (is_late, Vec::new()))).collect(),
            inherited: HashMap::new(),
        })
    }

    /// Does nothing if an earlier agent has attached the probe.
    pub fn attach(&mut self, cgroup: &Cgroup, ebpf: &mut Ebpf, pins: Option<&Pins>) -> Result<()> {
        self.read_interfaces()?;
        if self.attached.contains_key(&cgroup.id) {
            return Ok(());
        }
        refuse_to_override(cgroup)?;
        let (inherited, mut links) = (self.inherited.remove(&cgroup.id), Vec::<FdLink>::new());
        for (index, (name, _)) in hooks::programs(Probe::Sockets).iter().enumerate() {
            let program: &mut CgroupSkb = built_in(ebpf, name)?.try_into()?;
            // A link never takes the place of another program, whatever its mode.
            let link = program.attach(cgroup, DIRECTIONS[index], CgroupAttachMode::Single)?;
            links.push(program.take_link(link)?.try_into()?);
            // The storage outlasts its link, and may hold an earlier job's counts.
            let start = inherited.map(|counts| counts.directions[index]).unwrap_or_default();
            self.storage.insert(key(cgroup.id, DIRECTIONS[index]), start, 0)?;
        }
        let has_begun =
            || cgroup.occupancy() == Occupancy::Populated && cgroup.cpu_seconds() > Some(LATE_FROM_CPU_SECONDS);
        let is_late = inherited.map_or_else(has_begun, |counts| counts.is_late);
        if let Some(pins) = pins {
            pins.detach(&group(cgroup.id, is_late));
            pins.keep(&group(cgroup.id, is_late), std::mem::take(&mut links))?;
        }
        self.attached.insert(cgroup.id, (is_late, links));
        Ok(())
    }

    pub fn detach(&mut self, cgroup: CgroupId, pins: Option<&Pins>) {
        self.inherited.remove(&cgroup);
        if let Some(((is_late, _), pins)) = self.attached.remove(&cgroup).zip(pins) {
            pins.detach(&group(cgroup, is_late));
        }
    }

    pub fn detach_all(&mut self, pins: Option<&Pins>) {
        self.attached.keys().copied().collect::<Vec<_>>().into_iter().for_each(|cgroup| self.detach(cgroup, pins));
    }

    pub fn counts(&self, cgroup: CgroupId) -> Option<Counts> {
        counts_in(&self.storage, cgroup, self.attached.get(&cgroup)?.0)
    }

    fn read_interfaces(&mut self) -> Result<()> {
        let now = clock::uptime();
        if self.interfaces_read_at.is_some_and(|then| now < then + INTERFACES_LAST) {
            return Ok(());
        }
        self.interfaces_read_at = Some(now);
        let gone = std::mem::replace(&mut self.known_interfaces, interfaces::list("/sys/class/net".as_ref()));
        for &index in gone.keys().chain(self.known_interfaces.keys()).filter(|&&index| index < MAX_INTERFACES) {
            self.interfaces.set(index, self.known_interfaces.get(&index).copied().unwrap_or_default(), 0)?;
        }
        Ok(())
    }
}

/// A site's firewall above the job may have been attached so that any program below it takes its place.
fn refuse_to_override(cgroup: &Cgroup) -> Result<()> {
    for levels in 1..=cgroup.path.matches('/').count() {
        let above = File::open(cgroup.held_path().join("../".repeat(levels)))?;
        for direction in DIRECTIONS {
            ensure!(
                !linker::has_an_overridable_program(above.as_fd(), direction.into())?,
                "the probe would override the packet filter of a cgroup above the job; attach that filter with BPF_F_ALLOW_MULTI"
            );
        }
    }
    Ok(())
}
