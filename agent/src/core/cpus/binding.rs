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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    const GIB: u64 = 1 << 30;

    /// A job on the first NUMA node, with a limit of 1 GiB.
    fn limited(change: impl FnOnce(&mut Job)) -> Job {
        let mut job = placed(1, "0");
        job.sample.details.memory_max = Some(GIB);
        change(&mut job);
        job
    }

    fn bind(job: &mut Job) {
        job.cpus.record.cpuset.as_mut().unwrap().mems = ids("0");
    }

    fn is_bound(keys: &str, available: u64, jobs: Vec<Job>) -> bool {
        let State { mut jobs, mut arrangement, config, mut out, .. } = node_with(keys, 20, jobs);
        arrangement.available_memory = [(0, available), (1, available)].into();
        bind_memory(&mut jobs, std::iter::empty(), &arrangement, &config, &mut out);
        jobs.get(JobKey(1)).unwrap().cpus.record.cpuset.as_ref().unwrap().mems == ids("0")
    }

    #[test]
    fn a_job_is_bound_only_if_that_moves_little_memory_and_overrules_nobody() {
        let elsewhere = |bytes| limited(|job| job.sample.details.anonymous_by_node = vec![GIB, bytes]);
        assert!(is_bound("", 9 * GIB, vec![elsewhere(MOVES_AT_ONCE)]));
        let reasons: [fn(&mut Job); 6] = [
            |job| job.sample.details.anonymous_by_node = vec![0, MOVES_AT_ONCE + 1],
            |job| job.cpus.record.is_immovable = true,
            |job| job.sample.details.has_set_affinity = true,
            |job| job.phase = Phase::Recovered { since: at(20) },
            |job| job.members = vec![unread_member(1)],
            |job| {
                job.sample.details.memory_max = None;
                job.spec.request.memory_bytes = Some(GIB);
            },
        ];
        assert_eq!(reasons.map(|reason| is_bound("", 9 * GIB, vec![limited(reason)])), [false; 6]);
        let switches = ["placement.bind_memory = false", "placement.enabled = false"];
        assert_eq!(switches.map(|keys| is_bound(keys, 9 * GIB, vec![limited(|_| {})])), [false; 2]);

        let mut pinned_since = limited(bind);
        pinned_since.sample.details.has_set_affinity = true;
        assert!(is_bound("", 9 * GIB, vec![pinned_since]));
    }

    #[test]
    fn what_a_job_uses_counts_as_room_and_an_unused_cgroup_needs_none() {
        let using = |bytes| {
            let mut job = limited(bind);
            job.sample.details.anonymous_by_node = vec![bytes];
            is_bound("", GIB / 2, vec![job])
        };
        assert_eq!([GIB / 2, GIB / 2 - 1].map(using), [true, false]);
        let beside = |began| is_bound("", 9 * GIB, vec![limited(|_| {}), job_with(2, |job| job.past.began = began)]);
        assert_eq!([None, Some(at(10))].map(beside), [true, false]);
    }
}
