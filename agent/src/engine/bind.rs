//! Binds each job to its local memory for as long as that cannot get it killed.

use super::{Engine, job::Job};
use crate::{
    model::IdSet,
    placement::memory::{self, Tenant},
    sensors::node,
};

/// Narrowing `cpuset.mems` moves what lies outside at once, so it waits until that is no more than this.
pub const MOVES_AT_ONCE: u64 = 64 << 20;

impl Engine {
    /// Gives the jobs whose nodes have changed.
    pub(super) fn bind_memory(&mut self) -> Vec<u64> {
        let all = self.floor.topology.mems();
        if all.len() < 2 || self.jobs.values().all(|job| job.record.cpuset.is_none()) {
            return Vec::new();
        }
        // Measured, because the system and other engines' jobs take memory too.
        let mut capacity = node::available_memory(&all);
        for (node, bytes) in
            self.jobs.values().flat_map(|job| job.meter.sample.signs.anonymous_by_node.iter().enumerate())
        {
            capacity.entry(node as u32).and_modify(|room| *room += bytes);
        }
        let visitors = self.visitors.running().map(|job| Tenant {
            local: None,
            limit_bytes: job.request.memory_bytes,
            is_bound: false,
        });
        let tenants: Vec<Tenant> = self.jobs.values().map(|job| self.tenant(job, &all)).chain(visitors).collect();
        let verdicts = memory::bindable(&capacity, &tenants);
        let mut changed = Vec::new();
        for ((job, tenant), is_bindable) in self.jobs.values_mut().zip(&tenants).zip(verdicts) {
            let mems = tenant.local.as_ref().filter(|_| is_bindable).unwrap_or(&all);
            if let Some(cpuset) = job.record.cpuset.as_mut().filter(|cpuset| cpuset.mems != *mems) {
                cpuset.mems = mems.clone();
                changed.push(job.id);
            }
        }
        changed
    }

    fn tenant(&self, job: &Job, all: &IdSet) -> Tenant {
        let (signs, cpuset) = (&job.meter.sample.signs, job.record.cpuset.as_ref());
        let is_bound = cpuset.is_some_and(|cpuset| cpuset.mems != *all);
        // Without a hard limit of its own, a job could outgrow any node.
        let bindable = cpuset.filter(|_| self.config.placement.bind_memory && signs.memory_max.is_some());
        let local = bindable.map(|cpuset| {
            let fixed = self.config.fixed_slot(&job.spec.identity).and_then(|slot| slot.mems.as_ref());
            fixed.map_or_else(|| self.floor.topology.mems_near(&cpuset.cpus), |mems| mems.within(all))
        });
        let is_at_home = |local: &IdSet| {
            let nodes = signs.anonymous_by_node.iter().enumerate();
            nodes.filter(|(node, _)| !local.contains(&(*node as u32))).map(|(_, bytes)| bytes).sum::<u64>()
                <= MOVES_AT_ONCE
        };
        // A job that has run unbound and set its affinity may have placed its memory too.
        let may_narrow = |local: &IdSet| is_at_home(local) && !job.record.anchored && !signs.has_set_affinity;
        Tenant {
            local: local.filter(|local| !local.is_empty() && (is_bound || may_narrow(local))),
            // A cgroup that nobody has entered may stay so for good.
            limit_bytes: signs.memory_max.or(job.spec.request.memory_bytes).or(job.started.is_none().then_some(0)),
            is_bound,
        }
    }
}
