//! Gives every job its CPUs.

use super::{fit, job::Placement, regroup, supply::Supply};
use crate::model::{IdSet, Topology};

/// Bounds the time of one decision.
const REPAIRS_AT_ONCE: usize = 4;

/// Gives CPUs to each job that lacks some, earliest first. A job that needs them all, or more than are left, stays
/// unbound.
pub fn arrange(topology: &Topology, reserved: &IdSet, jobs: &mut [Placement], may_regroup: bool) {
    let all = topology.cpus();
    let mut supply = Supply::new(topology, all.without(reserved));
    for job in jobs.iter_mut() {
        job.held = supply.free_among(&job.held).without(&job.barred);
        supply.take(job);
    }
    let mut arrivals = Vec::new();
    for (index, job) in jobs.iter_mut().enumerate().filter(|(_, job)| job.held.len() != job.cpus) {
        supply.give_back(job);
        arrivals.extend(job.held.is_empty().then_some(index));
        job.held = if job.cpus < all.len() { resize_on_any_threads(&supply, job) } else { IdSet::default() };
        supply.take(job);
    }
    if !may_regroup {
        return;
    }
    let mut running: Vec<_> = (0..jobs.len())
        .filter(|index| !arrivals.contains(index) && jobs[*index].move_cost.is_some())
        .filter(|&index| regroup::is_misplaced(&supply, &jobs[index]))
        .collect();
    running.sort_by_key(|&index| jobs[index].cpus);
    for index in arrivals.into_iter().chain(running.into_iter().take(REPAIRS_AT_ONCE)) {
        regroup::gather(&mut supply, jobs, index);
    }
}

/// Where too few cores are left, threads of one core are still better than none.
fn resize_on_any_threads(supply: &Supply, job: &Placement) -> IdSet {
    let on_any_threads = || resize(supply, &Placement { counts_cores: false, ..job.clone() });
    resize(supply, job).or_else(|| job.counts_cores.then(on_any_threads)?).unwrap_or_default()
}

/// Keeps what it can of the CPUs that the job has.
fn resize(supply: &Supply, job: &Placement) -> Option<IdSet> {
    let Some(missing) = job.cpus.checked_sub(job.held.len()) else {
        return fit::best(supply, job, |cpu| job.held.contains(&cpu));
    };
    let beside: IdSet = supply.topology.domains_of(&job.held).map(|domain| &domain.cpus).collect();
    let rest =
        Placement { cpus: missing, near: if beside.is_empty() { job.near.clone() } else { beside }, ..job.clone() };
    let added = fit::best(supply, &rest, |cpu| !job.held.contains(&cpu))?;
    Some([&job.held, &added].into_iter().collect())
}

/// Whether the CPUs lie on several domains, though one domain is large enough.
pub fn is_split(topology: &Topology, cpus: &IdSet) -> bool {
    topology.domains_of(cpus).count() > 1 && topology.domains.iter().any(|domain| domain.cpus.len() >= cpus.len())
}
