//! The cgroups that the core has opened, and finding those that it has not.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::schedulers::Schedulers;
use crate::{
    model::{CgroupId, Depth, Found, Load, Occupancy, Reading, Watch},
    sensors::{Cgroup, CgroupTree, HostMounts, IdleSampler, Meter, Probes},
};

pub struct Cgroups {
    pub tree: CgroupTree,
    /// `None` while the `waits` probe is down.
    pub sampler: Option<IdleSampler>,
    open: BTreeMap<CgroupId, Box<Open>>,
}

#[derive(Default)]
struct Open {
    /// `None` if it was removed before it could be opened.
    handle: Option<Arc<Cgroup>>,
    meter: Meter,
    is_registered: bool,
    /// The count of openings in the last fork gate that was written.
    openings: u32,
}

impl Cgroups {
    pub fn new(tree: CgroupTree, sampler: Option<IdleSampler>) -> Self {
        Self { tree, sampler, open: BTreeMap::new() }
    }

    pub fn open(&mut self, id: CgroupId, path: &str) {
        self.open.insert(id, Open { handle: self.tree.reopen(path, id).map(Arc::new), ..Open::default() }.into());
    }

    pub fn close(&mut self, id: CgroupId) {
        self.open.remove(&id);
    }

    pub fn handle(&self, id: CgroupId) -> Option<&Arc<Cgroup>> {
        self.open.get(&id)?.handle.as_ref()
    }

    pub fn handles(&self, ids: &[CgroupId]) -> Vec<Arc<Cgroup>> {
        ids.iter().filter_map(|&id| self.handle(id)).cloned().collect()
    }

    /// Notes whether the probes count for the cgroup. Its readings start afresh either way.
    pub fn set_registered(&mut self, id: CgroupId, is_registered: bool, probes: &Probes) {
        if let Some(open) = self.open.get_mut(&id) {
            **open = Open { handle: open.handle.take(), is_registered, meter: Meter::new(probes), openings: 0 };
        }
    }

    pub fn is_registered(&self, id: CgroupId) -> bool {
        self.open.get(&id).is_some_and(|open| open.is_registered)
    }

    pub fn any_is_registered(&self) -> bool {
        self.open.values().any(|open| open.is_registered)
    }

    pub fn openings(&mut self, id: CgroupId) -> Option<&mut u32> {
        self.open.get_mut(&id).map(|open| &mut open.openings)
    }

    pub fn read(
        &mut self,
        id: CgroupId,
        depth: Depth,
        probes: &Probes,
        host: &HostMounts,
        now: Duration,
    ) -> Option<Box<Reading>> {
        let Open { handle, meter, .. } = &mut **self.open.get_mut(&id)?;
        let news = self.sampler.as_ref().filter(|_| depth >= Depth::Usage).and_then(|sampler| sampler.take_news(id));
        if news.as_ref().is_some_and(|news| news.has_used_a_local_service) {
            meter.note_local_socket_use();
        }
        let mut reading = meter.read(probes, host, id, handle.as_ref(), depth, now);
        reading.holdups = news.map(|news| news.holdups);
        Some(reading)
    }

    /// Sets each job's counts aside for a file system that has gone, since the kernel will reuse its device number.
    pub fn retire_volumes(&mut self, device: u32, probes: &mut Probes, host: &HostMounts) {
        for id in probes.registered() {
            // One that the agent has not opened yet has no meter to keep the name.
            match self.open.get_mut(&id) {
                Some(open) => open.meter.retire_volume(id, device, probes, host),
                None => drop(probes.retire_volume(id, device)),
            }
        }
    }

    pub fn load(&self, ids: &[CgroupId], at: Duration) -> Option<Load> {
        ids.iter().try_fold(Load { at, cpu_seconds: 0.0, stalled_seconds: 0.0 }, |sum, &id| {
            let Load { cpu_seconds, stalled_seconds, .. } = self.handle(id)?.load(at)?;
            Some(Load {
                at,
                cpu_seconds: sum.cpu_seconds + cpu_seconds,
                stalled_seconds: sum.stalled_seconds + stalled_seconds,
            })
        })
    }

    /// The watched cgroups that the agent has not registered.
    pub fn scan(&self, watches: &BTreeSet<Watch>) -> impl Iterator<Item = (String, CgroupId)> {
        watches.iter().flat_map(|watch| self.tree.list(watch)).filter(|(_, id)| !self.is_registered(*id))
    }

    /// The cgroups at a watched depth that are, or hold, the one at `path`.
    pub fn around(&self, path: &str, watches: &BTreeSet<Watch>) -> impl Iterator<Item = (String, CgroupId)> {
        let levels: BTreeSet<usize> = watches.iter().map(|watch| watch.level).collect();
        levels.into_iter().filter_map(move |level| {
            let outer = self.tree.open(&path.split('/').take(level + 1).collect::<Vec<_>>().join("/")).ok()?;
            Some((outer.path, outer.id))
        })
    }

    pub fn describe(&self, id: CgroupId, path: String, probes: &Probes, schedulers: &Schedulers) -> Found {
        let cgroup = self.tree.reopen(&path, id);
        // In this order, a job that starts meanwhile is never taken for one that has come and gone unseen.
        let has_used_cpu = cgroup.as_ref().and_then(Cgroup::cpu_seconds) > Some(0.0);
        let occupancy = cgroup.as_ref().map_or(Occupancy::Removed, Cgroup::occupancy);
        let counters = probes.counters(id);
        Found {
            cgroup: id,
            description: schedulers.describe(&path, cgroup.as_ref()),
            path,
            occupancy,
            has_run: occupancy != Occupancy::Empty || has_used_cpu,
            is_registered: counters.is_some(),
            first_pid: counters.map(|counters| counters.first_pid).filter(|&pid| pid != 0),
        }
    }
}
