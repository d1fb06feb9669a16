//! Binds each job to its local memory, for as long as that cannot get it killed.

use super::{arrangement::Arrangement, demands::MOVES_AT_ONCE};
use crate::{
    config::Config,
    core::{
        job::{Job, Jobs},
        messages::{Need, Outbox},
    },
    model::{IdSet, Topology},
    placement::memory::{self, MemoryUser},
};

/// `others` are the memory limits of the jobs that another slotguard process guards.
pub fn bind_memory(
    jobs: &mut Jobs,
    others: impl Iterator<Item = Option<u64>>,
    machine: &Arrangement,
    config: &Config,
    out: &mut Outbox,
) {
    if !machine.binds_memory(config) || jobs.iter().all(|job| job.cpus.own().is_none()) {
        return;
    }
    // What the jobs use now counts as room, since their limits will be counted against it.
    let mut room = machine.available_memory.clone();
    for (node, bytes) in jobs.with_cgroups().flat_map(|job| (0..).zip(&job.sample.details.anonymous_by_node)) {
        room.entry(node).and_modify(|room| *room += bytes);
    }
    let all = machine.topology.mems();
    let own = jobs.with_cgroups().map(|job| user(job, &all, &machine.topology, config));
    let others = others.map(|limit_bytes| MemoryUser { local: None, limit_bytes, is_bound: false });
    let users: Vec<MemoryUser> = own.chain(others).collect();
    let bindable = memory::bindable(&room, &users);

    let nodes = users.iter().zip(bindable).map(|(user, is_bindable)| user.local.as_ref().filter(|_| is_bindable));
    for (job, nodes) in jobs.with_cgroups_mut().zip(nodes).filter(|(job, _)| job.is_read() && !job.is_recovered()) {
        let mems = nodes.unwrap_or(&all);
        if let Some(cpuset) = job.cpus.record.cpuset.as_mut().filter(|cpuset| cpuset.mems != *mems) {
            cpuset.mems = mems.clone();
            out.need(job.key, Need::Review);
        }
    }
}

fn user(job: &Job, all: &IdSet, topology: &Topology, config: &Config) -> MemoryUser {
    let (details, cpuset) = (&job.sample.details, job.cpus.record.cpuset.as_ref());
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
    let may_narrow = |local: &IdSet| is_at_home(local) && !job.cpus.record.is_immovable && !details.has_set_affinity;
    MemoryUser {
        local: local.filter(|local| !local.is_empty() && (is_bound || may_narrow(local))),
        // A cgroup that no process has entered may stay empty for good, so it needs no memory.
        limit_bytes: details.memory_max.or(job.spec.request.memory_bytes).or(job.past.began.is_none().then_some(0)),
        is_bound,
    }
}
