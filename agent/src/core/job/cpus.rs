//! The CPUs that one job owns, and those that it has borrowed.

use std::time::Duration;

use crate::{
    core::record::PlacementRecord,
    model::{Hints, IdSet, Load, Pinning},
    placement::lending::Demand,
};

#[derive(Default)]
pub struct JobCpus {
    /// The part that outlasts the agent.
    pub record: PlacementRecord,
    /// What the job's own files said while its start was held.
    pub hints: Option<Hints>,
    /// The CPUs that the cgroups above the job do not allow. `None` until placement has first considered the job.
    pub barred: Option<IdSet>,
    /// Placement chooses the job's CPUs, which neither the job nor its scheduler has done.
    pub takes_part: bool,
    /// Placement has given the job its CPUs, or has decided to give it none.
    pub is_decided: bool,
    /// The job should have CPUs of its own, and too few are free.
    pub lacks_cpus: bool,
    pub gang: Option<String>,
    /// When the job's threads were last checked for pinning.
    pub inspected_at: Option<Duration>,
    pub awaits_inspection_since: Option<Duration>,
    /// The memory nodes to which the job's pages must move, once its new cpuset is in force.
    pub migration: Option<IdSet>,
}

impl JobCpus {
    pub fn own(&self) -> Option<&IdSet> {
        self.record.cpuset.as_ref().map(|cpuset| &cpuset.cpus)
    }

    pub fn is_inspected(&self, within: Duration, now: Duration) -> bool {
        self.inspected_at.is_some_and(|then| now - then < within)
    }

    /// Returns false if no inspection was awaited.
    pub fn take_inspection(&mut self, pinning: Pinning, now: Duration) -> bool {
        if self.awaits_inspection_since.take().is_none() {
            return false;
        }
        // Pinned memory matters only to a job that has been placed beside it.
        let is_tied_to_its_memory = pinning.has_pinned_memory && self.record.cpuset.is_some();
        self.record.is_immovable |= pinning.has_set_affinity || is_tied_to_its_memory;
        self.inspected_at = Some(now);
        true
    }
}

#[derive(Default)]
pub struct Loan {
    pub borrowed: IdSet,
    /// The job's last load, and the CPUs that its loads so far call for.
    pub measured: Option<(Load, Demand)>,
}

impl Loan {
    /// How many CPUs the job wants. `None` before its second load, and where the kernel keeps no pressure figures.
    pub fn demand(&self) -> Option<usize> {
        self.measured.as_ref()?.1.cpus
    }
}

#[cfg(test)]
mod tests {
    use crate::core::fixtures::*;

    #[test]
    fn an_awaited_inspection_ties_a_job_for_its_affinity_or_for_memory_pinned_beside_its_cpus() {
        let (affinity, memory) = (
            Pinning { has_set_affinity: true, has_pinned_memory: false },
            Pinning { has_set_affinity: false, has_pinned_memory: true },
        );
        let is_tied = |Job { mut cpus, .. }, pinning| {
            assert!(!cpus.take_inspection(affinity, at(10)));
            cpus.awaits_inspection_since = Some(at(10));
            assert!(cpus.take_inspection(pinning, at(11)));
            assert_eq!([13, 14, 15].map(|second| cpus.is_inspected(at(3), at(second))), [true, false, false]);
            cpus.record.is_immovable
        };
        assert!(is_tied(job(1), affinity) && is_tied(placed(1, "0"), memory));
        assert!(!is_tied(job(1), memory) && !is_tied(placed(1, "0"), Pinning::default()));
    }
}
