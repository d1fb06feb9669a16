use super::IdSet;

/// The CPUs and memory that jobs may use.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Topology {
    pub domains: Vec<Domain>,
    /// Every memory node, also those with no CPUs.
    pub mems: IdSet,
}

/// The CPUs that share the same local memory: a NUMA node, or several where memory comes in tiers.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Domain {
    pub cpus: IdSet,
    /// The hardware threads of each core.
    pub cores: Vec<IdSet>,
}

impl Topology {
    pub fn cpus(&self) -> IdSet {
        self.domains.iter().map(|domain| &domain.cpus).collect()
    }
}
