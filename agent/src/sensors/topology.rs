//! Reads the machine's CPUs and memory nodes through hwloc.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use hwlocality::object::{TopologyObject, types::ObjectType};

use crate::model::{Domain, IdSet, Topology};

pub fn of_this_machine() -> Result<Topology> {
    Ok(convert(&hwlocality::Topology::new().context("hwloc cannot read this machine's topology")?))
}

fn convert(hwloc: &hwlocality::Topology) -> Topology {
    let mut domains = BTreeMap::<IdSet, BTreeMap<_, IdSet>>::new();
    for thread in hwloc.objects_with_type(ObjectType::PU) {
        let core = thread.first_ancestor_with_type(ObjectType::Core).unwrap_or(thread);
        let local_memory =
            thread.nodeset().map(|nodes| nodes.iter_set().map(|node| usize::from(node) as u32).collect());
        let cores = domains.entry(local_memory.unwrap_or_default()).or_default();
        cores.entry(core.logical_index()).or_default().add(&number(thread).into_iter().collect());
    }
    let domain =
        |cores: BTreeMap<_, IdSet>| Domain { cpus: cores.values().collect(), cores: cores.into_values().collect() };
    Topology {
        domains: domains.into_values().map(domain).collect(),
        mems: hwloc
            .objects_with_type(ObjectType::NUMANode)
            .filter(|node| node.total_memory() > 0)
            .filter_map(number)
            .collect(),
    }
}

fn number(object: &TopologyObject) -> Option<u32> {
    object.os_index()?.try_into().ok()
}
