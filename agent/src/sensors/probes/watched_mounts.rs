//! Tells the `mounts` probe which devices to watch, and keeps it attached only while there are some.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use aya::{
    Ebpf,
    maps::{Array, MapData},
};
use slotguard_common::{MOUNT_SLOTS, mount_slot};

use super::{
    hooks,
    loader::{self, Links},
    maps::take,
    pins::Pins,
};
use crate::model::Probe;

pub struct WatchedMounts {
    map: Array<MapData, u32>,
    by_slot: BTreeMap<u32, u32>,
    /// `None` while it is detached.
    links: Option<Links>,
}

impl WatchedMounts {
    pub fn take(ebpf: &mut Ebpf, pins: Option<&Pins>) -> Result<Self> {
        let map: Array<_, u32> = take(ebpf, "WATCHED_MOUNTS")?;
        let links = pins.is_some_and(|pins| pins.has(Probe::Mounts.name())).then(Vec::new);
        // An earlier agent's go on counting until this one has read the mount table.
        let slots = (0..MOUNT_SLOTS).filter(|_| pins.is_some());
        let by_slot = slots.filter_map(|slot| Some((slot, map.get(&slot, 0).ok().filter(|&device| device != 0)?)));
        Ok(Self { by_slot: by_slot.collect(), map, links })
    }

    pub fn has(&self, device: u32) -> bool {
        self.by_slot.get(&mount_slot(device)) == Some(&device)
    }

    pub fn set(&mut self, devices: &BTreeSet<u32>, ebpf: &mut Ebpf, pins: Option<&Pins>) -> Result<()> {
        let wanted: BTreeMap<u32, u32> = devices.iter().map(|&device| (mount_slot(device), device)).collect();
        for slot in wanted.keys().chain(self.by_slot.keys()).filter(|slot| wanted.get(slot) != self.by_slot.get(slot)) {
            self.map.set(*slot, wanted.get(slot).unwrap_or(&0), 0)?;
        }
        self.by_slot = wanted;
        if self.links.is_none() && !devices.is_empty() {
            self.links = Some(loader::attach_all(ebpf, Probe::Mounts.name(), hooks::programs(Probe::Mounts), pins)?);
        }
        Ok(())
    }

    pub fn is_needless(&self) -> bool {
        self.links.is_some() && self.by_slot.is_empty()
    }

    pub fn detach(&mut self, pins: Option<&Pins>) {
        self.links = None;
        pins.inspect(|pins| pins.detach(Probe::Mounts.name()));
    }
}
