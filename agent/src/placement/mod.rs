//! Chooses each job's CPUs. Pure: no I/O.

use std::cmp::Reverse;

use crate::model::{Cpuset, IdSet, Topology};

/// The tightest NUMA node with room, or else the fewest nodes. `None` leaves the job unbound.
pub fn place(topology: &Topology, taken: &IdSet, wanted: usize) -> Option<Cpuset> {
    let all = topology.cpus();
    if wanted >= all.len() || all.without(taken).len() < wanted {
        return None;
    }
    let mut free: Vec<Vec<u32>> = topology
        .domains
        .iter()
        .map(|domain| domain.cores.iter().flat_map(|core| core.difference(taken).copied()).collect())
        .collect();
    free.sort_by_key(|cpus| {
        if cpus.len() >= wanted { (0, Reverse(usize::MAX - cpus.len())) } else { (1, Reverse(cpus.len())) }
    });
    Some(Cpuset { cpus: free.into_iter().flatten().take(wanted).collect(), mems: topology.mems.clone() })
}
