use std::collections::BTreeMap;

use super::{IdSet, is_gpu_called};

/// The CPUs, memory and GPUs that jobs may use.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Topology {
    /// Ordered by domain, then chiplet.
    pub cores: Vec<Core>,
    pub domains: Vec<Domain>,
    /// Bytes on each memory node, also those with no CPUs.
    pub memory: BTreeMap<u32, u64>,
    pub gpus: Vec<Gpu>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Core {
    /// The core's hardware threads.
    pub cpus: IdSet,
    /// The cores of one domain that share an L3 cache.
    pub chiplet: usize,
    pub domain: usize,
    pub socket: usize,
}

/// The CPUs that share the same local memory: a NUMA node, or several where memory comes in tiers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Domain {
    pub cpus: IdSet,
    /// Empty for a node without memory.
    pub mems: IdSet,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gpu {
    /// The GPU's PCI address, its UUID and a name like `cuda0`, in lower case.
    pub names: Vec<String>,
    pub near: IdSet,
}

impl Topology {
    pub fn cpus(&self) -> IdSet {
        self.domains.iter().map(|domain| &domain.cpus).collect()
    }

    pub fn mems(&self) -> IdSet {
        self.memory.keys().copied().collect()
    }

    pub fn most_cores_in_a_domain(&self) -> usize {
        self.cores.chunk_by(|a, b| a.domain == b.domain).map(<[Core]>::len).max().unwrap_or(0)
    }

    pub fn domains_of<'a>(&'a self, cpus: &'a IdSet) -> impl Iterator<Item = &'a Domain> {
        self.domains.iter().filter(|domain| !domain.cpus.is_disjoint(cpus))
    }

    /// Every node, if some of the CPUs have no memory of their own.
    pub fn mems_near(&self, cpus: &IdSet) -> IdSet {
        if self.domains_of(cpus).any(|domain| domain.mems.is_empty()) {
            return self.mems();
        }
        self.domains_of(cpus).map(|domain| &domain.mems).collect()
    }

    pub fn cpus_near(&self, gpus: &[String]) -> IdSet {
        let assigned = |gpu: &&Gpu| gpus.iter().any(|name| is_gpu_called(&gpu.names, name));
        self.gpus.iter().filter(assigned).map(|gpu| &gpu.near).collect()
    }
}
