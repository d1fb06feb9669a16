//! Binds each job to its local memory for as long as that cannot get it killed.

use std::collections::BTreeMap;

use super::{job::Job, record::PlacementRecord};
use crate::{
    config::Config,
    model::{IdSet, Topology},
    placement::memory::{self, MemoryUser},
};

/// Narrowing `cpuset.mems` moves what lies outside at once, so it waits until that is no more than this.
pub const MOVES_AT_ONCE: u64 = 64 << 20;

pub struct Candidate<'a> {
    pub job: &'a Job,
    pub record: &'a PlacementRecord,
}

/// The nodes of each candidate, or `None` for all. `available` is what is free on each node, and `others` are the limits of
/// jobs that another slotguard process guards.
pub fn nodes(
    candidates: &[Candidate],
    others: impl Iterator<Item = Option<u64>>,
    mut available: BTreeMap<u32, u64>,
    topology: &Topology,
    config: &Config,
) -> Vec<Option<IdSet>> {
    for Candidate { job, .. } in candidates {
        for (node, bytes) in (0..).zip(&job.sample.details.anonymous_by_node) {
            available.entry(node).and_modify(|room| *room += bytes);
        }
    }
    let all = topology.mems();
    let own = candidates.iter().map(|candidate| user(candidate, &all, topology, config));
    let others = others.map(|limit_bytes| MemoryUser { local: None, limit_bytes, is_bound: false });
    let users: Vec<MemoryUser> = own.chain(others).collect();
    let bindable = memory::bindable(&available, &users);
    users.into_iter().zip(bindable).map(|(user, is_bindable)| user.local.filter(|_| is_bindable)).collect()
}

fn user(&Candidate { job, record }: &Candidate, all: &IdSet, topology: &Topology, config: &Config) -> MemoryUser {
    let (details, cpuset) = (&job.sample.details, record.cpuset.as_ref());
    let is_bound = cpuset.is_some_and(|cpuset| cpuset.mems != *all);
    // Without a hard limit of its own, a job could outgrow any node.
    let bindable = cpuset.filter(|_| config.placement.bind_memory && details.memory_max.is_some());
    let local = bindable.map(|cpuset| {
        let fixed = config.fixed_slot(&job.spec.identity).and_then(|slot| slot.mems.as_ref());
        fixed.map_or_else(|| topology.mems_near(&cpuset.cpus), |mems| mems.within(all))
    });
    let is_at_home = |local: &IdSet| {
        let elsewhere = (0..).zip(&details.anonymous_by_node).filter(|(node, _)| !local.contains(node));
        elsewhere.map(|(_, bytes)| bytes).sum::<u64>() <= MOVES_AT_ONCE
    };
    // A job that has run unbound and set its affinity may have placed its memory too.
    let may_narrow = |local: &IdSet| is_at_home(local) && !record.is_immovable && !details.has_set_affinity;
    MemoryUser {
        local: local.filter(|local| !local.is_empty() && (is_bound || may_narrow(local))),
        // A cgroup that nobody has entered may stay so for good.
        limit_bytes: details.memory_max.or(job.spec.request.memory_bytes).or(job.past.began.is_none().then_some(0)),
        is_bound,
    }
}
