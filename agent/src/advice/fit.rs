//! One request that fits many jobs.

use super::needs::{Basis, Need, Resource};
use crate::model::Change;

/// Jobs that were not measured to their end may need more than they have shown. A request is lowered only if they are few.
const LEAST_WHOLE_SHARE: f64 = 0.95;

/// The needs of some jobs for one resource.
#[derive(Clone, Copy, Debug, Default)]
pub struct Fit {
    jobs: u32,
    lacking_jobs: u32,
    whole_jobs: u32,
    asked_together: u64,
    most_asked: u64,
    most_needed: u64,
}

impl Fit {
    pub fn add(&mut self, need: Need) {
        self.jobs = self.jobs.saturating_add(1);
        self.lacking_jobs = self.lacking_jobs.saturating_add((need.basis == Basis::Lack).into());
        self.whole_jobs = self.whole_jobs.saturating_add((need.basis == Basis::WholeRun).into());
        self.asked_together = self.asked_together.saturating_add(need.asked);
        self.most_asked = self.most_asked.max(need.asked);
        self.most_needed = self.most_needed.max(need.enough);
    }

    /// Whether enough of the jobs have shown their whole need.
    pub fn is_known(&self) -> bool {
        f64::from(self.whole_jobs) + f64::from(self.lacking_jobs) >= LEAST_WHOLE_SHARE * f64::from(self.jobs)
    }

    /// The least that is safe for all the jobs. `None` without a job.
    pub fn enough(&self) -> Option<u64> {
        (self.jobs > 0).then(|| if self.is_known() { self.most_needed } else { self.most_needed.max(self.most_asked) })
    }

    /// `longest_seconds` is the longest time for which one of the jobs ran.
    pub fn change(&self, resource: Resource, longest_seconds: f64) -> Option<Change> {
        let enough = self.enough()?;
        let saves_much = resource.is_worth_lowering(self.asked_together / u64::from(self.jobs), enough);
        (self.lacking_jobs > 0 || (saves_much && longest_seconds >= resource.shortest_seconds()))
            .then(|| resource.request(enough))
    }
}
