//! The tables about which CPUs jobs get.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::glob::{Glob, names_host};
use crate::model::{IdSet, Identity};
use crate::units;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Placement {
    pub enabled: bool,
    pub reserved_cpus: IdSet,
    pub regroup: bool,
    pub bind_memory: bool,
    #[serde(deserialize_with = "units::bandwidth")]
    pub migration_rate: u64,
    pub lending: bool,
    /// A job may ask for no cpuset.
    pub self_managed: bool,
}

impl Default for Placement {
    fn default() -> Self {
        Self {
            enabled: true,
            reserved_cpus: IdSet::default(),
            regroup: true,
            bind_memory: true,
            migration_rate: 256 << 20,
            lending: false,
            self_managed: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FixedSlot {
    pub name: String,
    /// Empty for every host.
    #[serde(default)]
    pub hosts: Vec<Glob>,
    pub cpus: IdSet,
    pub mems: Option<IdSet>,
    #[serde(default, deserialize_with = "units::some_size")]
    pub memory: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gang {
    pub name: String,
    pub slots: Vec<String>,
    #[serde(default)]
    pub on_eviction: OnEviction,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnEviction {
    #[default]
    Shrink,
    Evict,
}

fn is_on(job: &Identity, slot: &str) -> bool {
    [job.slot.as_deref(), job.short_slot()].contains(&Some(slot))
}

impl FixedSlot {
    pub(super) fn is_on_host(&self, host: &str) -> bool {
        self.hosts.is_empty() || names_host(&self.hosts, host)
    }

    pub(super) fn runs(&self, job: &Identity) -> bool {
        is_on(job, &self.name)
    }
}

impl Gang {
    pub(super) fn includes(&self, job: &Identity) -> bool {
        self.slots.iter().any(|slot| is_on(job, slot))
    }
}

pub fn conflict(slots: &[FixedSlot], gangs: &[Gang]) -> Option<(&'static str, String)> {
    for (index, slot) in slots.iter().enumerate() {
        if slot.cpus.is_empty() || slot.mems.as_ref().is_some_and(|mems| mems.is_empty()) {
            return Some(("slots", format!("{:?} has an empty list of cpus or mems", slot.name)));
        }
        let clashes = |other: &&FixedSlot| other.name == slot.name || !other.cpus.is_disjoint(&slot.cpus);
        if let Some(other) = slots[..index].iter().filter(|other| other.hosts == slot.hosts).find(clashes) {
            let names = format!("{:?} and {:?}", other.name, slot.name);
            return Some(("slots", format!("{names} share a name or a CPU; to share CPUs, make them a gang")));
        }
    }
    let mut seen: BTreeSet<_> = slots.iter().map(|slot| &slot.name).collect();
    let twice = gangs.iter().flat_map(|gang| &gang.slots).find(|slot| !seen.insert(slot))?;
    Some(("gangs", format!("{twice:?} is in two gangs, or has fixed CPUs")))
}
