//! What is still free on the machine while jobs are being arranged.

use super::Placement;
use crate::model::{IdSet, Topology};

#[derive(Clone)]
pub struct Supply<'a> {
    pub topology: &'a Topology,
    /// Indexed by CPU, as `domain_of` is.
    is_free: Vec<bool>,
    domain_of: Vec<usize>,
    /// Indexed by domain, as the rest are.
    pub usable_cpus: Vec<usize>,
    pub free_cpus: Vec<usize>,
    /// Less what its jobs have requested, so it can be negative.
    pub free_memory: Vec<i64>,
}

impl<'a> Supply<'a> {
    pub fn new(topology: &'a Topology, usable: IdSet) -> Self {
        let size = topology.cores.iter().filter_map(|core| core.cpus.last()).max().map_or(0, |&last| last as usize + 1);
        let (mut is_free, mut domain_of) = (vec![false; size], vec![0; size]);
        let mut usable_cpus = vec![0; topology.domains.len()];
        for core in &topology.cores {
            for &cpu in core.cpus.iter().filter(|cpu| usable.contains(cpu)) {
                is_free[cpu as usize] = true;
                domain_of[cpu as usize] = core.domain;
                usable_cpus[core.domain] += 1;
            }
        }
        let bytes = |mems: &IdSet| mems.iter().filter_map(|node| topology.memory.get(node)).sum::<u64>() as i64;
        let free_memory = topology.domains.iter().map(|domain| bytes(&domain.mems)).collect();
        Self { topology, is_free, domain_of, free_cpus: usable_cpus.clone(), usable_cpus, free_memory }
    }

    pub fn is_free(&self, cpu: u32) -> bool {
        self.is_free.get(cpu as usize) == Some(&true)
    }

    pub fn free_among(&self, cpus: &IdSet) -> IdSet {
        cpus.iter().copied().filter(|&cpu| self.is_free(cpu)).collect()
    }

    pub fn domain_of(&self, cpu: u32) -> usize {
        self.domain_of[cpu as usize]
    }

    /// `None` if the job is unbound, or lies on several.
    pub fn sole_domain(&self, job: &Placement) -> Option<usize> {
        let first = self.domain_of(*job.held.first()?);
        job.held.iter().all(|&cpu| self.domain_of(cpu) == first).then_some(first)
    }

    pub fn take(&mut self, job: &Placement) {
        self.mark(job, false);
    }

    pub fn give_back(&mut self, job: &Placement) {
        self.mark(job, true);
    }

    fn mark(&mut self, job: &Placement, is_free: bool) {
        let sign = if is_free { 1 } else { -1 };
        for &cpu in job.held.iter() {
            let domain = self.domain_of(cpu);
            self.is_free[cpu as usize] = is_free;
            self.free_cpus[domain] = self.free_cpus[domain].strict_add_signed(sign);
            self.free_memory[domain] += sign as i64 * (job.memory() / job.held.len() as i64);
        }
    }
}
