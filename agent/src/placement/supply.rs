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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_takes_its_cpus_and_an_even_share_of_its_memory_from_each_domain() {
        let topology = crate::sensors::topology::synthetic("numa:2 core:4 pu:1").unwrap();
        let mut supply = Supply::new(&topology, "1-7".parse().unwrap());
        let job = Placement { held: "3-6".parse().unwrap(), memory_bytes: 400 << 20, ..Placement::default() };
        let free = |supply: &Supply| {
            (supply.free_cpus.clone(), supply.free_memory.iter().map(|bytes| bytes >> 20).collect::<Vec<_>>())
        };
        supply.take(&job);
        assert_eq!((free(&supply), supply.sole_domain(&job)), ((vec![2, 1], vec![924, 724]), None));
        supply.give_back(&job);
        assert_eq!(free(&supply), (vec![3, 4], vec![1024, 1024]));
    }
}
