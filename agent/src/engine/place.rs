//! Gives each newly known job its CPUs.

use super::{Engine, job::Job};
use crate::{
    model::{IdSet, Mode},
    placement,
    scheduler::RUN_PARENT,
    sensors::Watch,
};

impl Engine {
    pub(super) fn place(&mut self) {
        if self.config.mode == Mode::Watch || !self.config.placement.enabled {
            return;
        }
        let waiting = |job: &&Job| job.known_since.is_some() && !job.considered_for_placement;
        for id in self.jobs.values().filter(waiting).map(|job| job.id).collect::<Vec<_>>() {
            let Some(mut job) = self.jobs.remove(&id) else { continue };
            job.considered_for_placement = true;
            if let (None, Some(cpus), Some(allowed)) = (&job.record.cpuset, job.spec.request.cpus, allowed_cpus(&job)) {
                let mut taken = self.taken_cpus();
                taken.add(&self.topology.cpus().without(&allowed));
                job.record.cpuset = placement::place(&self.topology, &taken, cpus as usize);
                self.act(&mut job);
            }
            self.jobs.insert(id, job);
        }
    }

    fn taken_cpus(&self) -> IdSet {
        let runs = self.tree.list(&Watch { prefix: format!("{RUN_PARENT}/"), level: 2, only_jobs: false });
        let of_run = |(path, _): &(String, u64)| self.tree.open(path).ok()?.read("cpuset.cpus")?.parse().ok();
        let of_runs: Vec<IdSet> = runs.iter().filter_map(of_run).collect();
        let of_jobs = self.jobs.values().filter_map(|job| Some(&job.record.cpuset.as_ref()?.cpus));
        of_jobs.chain(&of_runs).chain([&self.taken_elsewhere]).collect()
    }
}

/// `None` if a cpuset would cut across CPUs that someone else has chosen for the job.
fn allowed_cpus(job: &Job) -> Option<IdSet> {
    let cgroup = job.cgroup.as_ref()?;
    let allowed = cgroup.effective("cpus")?;
    let pinned_itself = !job.meter.from_birth && cgroup.has_affinity_narrower_than(&allowed);
    (!job.spec.pinned_by_scheduler && !pinned_itself).then_some(allowed)
}
