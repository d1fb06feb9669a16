//! The runs that the node has, by the paths of their jobs' cgroups. slurmctld says once who a run is, and its cgroup
//! says for how long it lasts.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use super::{
    allocation::Allocation,
    cgroups::{Step, StepKind},
};
use crate::{
    config,
    model::{Activity, CgroupId, Identity, JobSpec, Listed, Occupancy},
    sensors::CgroupTree,
};

/// slurmstepd makes a job's cgroup a moment before it enters it.
const ENTERED_WITHIN: Duration = Duration::from_secs(5);
/// Without `PrologFlags=Contain`, a job has no cgroup between its steps, and nothing on the node says that it is over.
const NEXT_STEP_WITHIN: Duration = Duration::from_secs(30);
/// The core may still ask about a run that is over.
const KEPT_FOR: Duration = Duration::from_secs(90);
/// Far more than a usual `KillWait`. A job that is still there then is overdue, and is no longer just being ended.
const ENDED_WITHIN: Duration = Duration::from_secs(300);

#[derive(Debug, Default)]
pub enum Name {
    #[default]
    Awaited,
    /// slurmctld has no such job, so the cgroup is what one has left behind.
    Unknown,
    Known(Box<Allocation>),
}

#[derive(Debug, Default)]
pub struct Run {
    pub name: Name,
    pub scratch: Option<PathBuf>,
    /// The steps that were described before the run had its name.
    pub guessed_steps: BTreeSet<String>,
    pub eviction: Eviction,
    /// An eviction has been withdrawn, and the job may be thawed only if Slurm has not suspended it meanwhile.
    pub must_ask_again: bool,
    pub has_a_batch_step: bool,
    pub has_had_a_login: bool,
    /// The extern step's cgroup and its CPU seconds, when that was last found to hold no login.
    pub extern_without_login: Option<(CgroupId, f64)>,
    has_had_a_step: bool,
    /// The run has a step that lasts as long as it does: its batch step, or its extern step.
    is_anchored: bool,
    cgroup: Option<CgroupId>,
    made_at: Duration,
    gone_since: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Eviction {
    #[default]
    None,
    Ordered,
    /// The job's owner has been sent the reason.
    Announced,
    /// Slurm took the order at this time.
    Taken(Duration),
}

/// A job's cgroup as it is now. `None` if it has been removed.
pub type Sighting = Option<(CgroupId, Occupancy)>;

pub fn sight(tree: &CgroupTree, job: &str) -> Sighting {
    tree.open(job).ok().map(|cgroup| (cgroup.id, cgroup.occupancy())).filter(|(_, state)| *state != Occupancy::Removed)
}

impl Run {
    pub fn allocation(&self) -> Option<&Allocation> {
        if let Name::Known(allocation) = &self.name { Some(allocation) } else { None }
    }

    pub fn is_over(&self, now: Duration) -> bool {
        self.gone_since.is_some_and(|since| self.is_anchored || now >= since + NEXT_STEP_WITHIN)
    }

    /// Whether the cgroup is that of the job's next run. Before 26.05, that has the same path.
    fn is_followed_in(&self, sighting: Sighting, now: Duration) -> bool {
        sighting.is_some_and(|(id, occupancy)| {
            let is_another = self.cgroup.is_some_and(|own| own != id);
            (is_another && self.is_anchored) || (self.is_over(now) && (is_another || occupancy == Occupancy::Populated))
        })
    }

    fn take(&mut self, sighting: Sighting, now: Duration) {
        if let Some((id, _)) = sighting
            && self.cgroup.replace(id) != Some(id)
        {
            self.made_at = now;
        }
        let is_there =
            sighting.is_some_and(|(_, state)| state == Occupancy::Populated || now < self.made_at + ENTERED_WITHIN);
        self.gone_since = (!is_there).then(|| self.gone_since.unwrap_or(now));
    }

    pub fn spec(&self, config: &config::Slurm) -> Option<JobSpec> {
        let spec = self.allocation()?.spec(config, self.scratch.is_some());
        Some(JobSpec { interactive: spec.interactive || self.has_had_a_login, ..spec })
    }

    pub fn listed(&self, config: &config::Slurm, now: Duration) -> Option<Listed> {
        let activity = match self.eviction {
            Eviction::Taken(at) if now < at + ENDED_WITHIN => Activity::Retiring,
            _ if self.allocation()?.is_suspended => Activity::Suspended,
            _ if self.has_had_a_step || self.has_had_a_login => Activity::Running,
            _ => Activity::Starting,
        };
        let cgroup_endings = self.guessed_steps.iter().cloned().collect();
        Some(Listed { spec: self.spec(config)?, activity, cgroup_endings, gaps: Vec::new(), gpu: None })
    }
}

#[derive(Default)]
pub struct Runs {
    pub current: BTreeMap<String, Run>,
    /// Those whose paths have passed to the next runs of their jobs.
    earlier: Vec<Run>,
}

impl Runs {
    /// Takes a look at a job's cgroup. Returns the run that has it now.
    pub fn see(&mut self, job: &str, sighting: Sighting, now: Duration) -> &mut Run {
        let run = self.current.entry(job.into()).or_default();
        if run.is_followed_in(sighting, now) {
            let last = std::mem::take(run);
            self.earlier.push(Run { gone_since: Some(now), is_anchored: true, ..last });
        }
        run.take(sighting, now);
        run
    }

    pub fn see_step(&mut self, step: &Step, sighting: Sighting, now: Duration) -> &mut Run {
        let run = self.see(step.job, sighting, now);
        run.is_anchored |= step.kind != StepKind::Other;
        run.has_a_batch_step |= step.kind == StepKind::Batch;
        run.has_had_a_step |= step.kind != StepKind::Extern;
        run
    }

    /// Takes a look at every job's cgroup. A run whose cgroup stays is remembered, so that slurmctld is not asked again.
    pub fn see_all(&mut self, sight: impl Fn(&str) -> Sighting, now: Duration) {
        let is_forgotten = |run: &Run| run.gone_since.is_some_and(|since| now > since + KEPT_FOR);
        for job in self.current.keys().cloned().collect::<Vec<_>>() {
            let sighting = sight(&job);
            if is_forgotten(self.see(&job, sighting, now)) && sighting.is_none() {
                self.current.remove(&job);
            }
        }
        self.earlier.retain(|run| !is_forgotten(run));
    }

    /// The path of the run's cgroup, unless the job's next run has that.
    pub fn path_of(&self, wanted: &Identity) -> Option<&str> {
        self.current.iter().find(|(_, run)| is(run, wanted)).map(|(path, _)| path.as_str())
    }

    pub fn find(&mut self, wanted: &Identity) -> Option<&mut Run> {
        self.current.values_mut().chain(&mut self.earlier).find(|run| is(run, wanted))
    }
}

fn is(run: &Run, wanted: &Identity) -> bool {
    run.allocation().is_some_and(|own| own.identity().is_same_run(wanted))
}

/// The lock is held over no call that can block.
#[derive(Clone, Default)]
pub struct SharedRuns(Arc<Mutex<Runs>>);

impl SharedRuns {
    pub fn lock(&self) -> MutexGuard<'_, Runs> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scheduler::slurm::allocation::tests::allocation;

    use Occupancy::{Empty, Populated};

    const JOB: &str = "/system.slice/slurmstepd.scope/job_7";

    /// For each look, whether the run is the first and whether it is over.
    fn after(kind: StepKind, looks: &[(u64, Option<(u64, Occupancy)>)]) -> Vec<&'static str> {
        let mut runs = Runs::default();
        let first = runs.see_step(&Step { job: JOB, kind }, Some((CgroupId(1), Empty)), Duration::ZERO);
        first.name = Name::Known(allocation(7, serde_json::json!({})).into());
        let outcome = |&(second, sighting): &(u64, Option<(u64, Occupancy)>)| {
            let now = Duration::from_secs(second);
            runs.see_all(|_| sighting.map(|(id, occupancy)| (CgroupId(id), occupancy)), now);
            match runs.current.get(JOB) {
                None => "forgotten",
                Some(run) if run.allocation().is_none() => "next",
                Some(run) if run.is_over(now) => "over",
                Some(_) => "runs",
            }
        };
        looks.iter().map(outcome).collect()
    }

    #[test]
    fn a_run_with_a_lasting_step_ends_with_its_cgroup_and_any_other_waits_for_a_next_step() {
        let looks = [(4, Some((1, Empty))), (9, Some((1, Populated))), (10, None), (39, None), (40, None), (101, None)];
        assert_eq!(after(StepKind::Extern, &looks), ["runs", "runs", "over", "over", "over", "forgotten"]);
        assert_eq!(after(StepKind::Other, &looks), ["runs", "runs", "runs", "runs", "over", "forgotten"]);
        assert_eq!(
            after(StepKind::Other, &[(10, None), (39, Some((2, Empty))), (99, Some((2, Populated)))]),
            ["runs"; 3]
        );
    }

    #[test]
    fn a_requeued_job_at_the_same_path_is_another_run_even_in_a_cgroup_that_was_left_behind() {
        assert_eq!(after(StepKind::Batch, &[(10, Some((2, Empty)))]), ["next"]);
        let left = [(10, Some((1, Empty))), (999, Some((1, Empty))), (1000, Some((1, Populated)))];
        assert_eq!(after(StepKind::Batch, &left), ["over", "over", "next"]);
    }
}
