//! The one job of `slotguard run`.

use super::{Identification, Scheduler, Sighting};
use crate::{model::JobSpec, sensors::Watch};

/// The cgroup that holds one cgroup for each `slotguard run`.
pub const RUN_PARENT: &str = "/slotguard";

pub struct Local {
    pub path: String,
    pub job: JobSpec,
}

impl Scheduler for Local {
    fn watches(&self) -> Vec<Watch> {
        vec![Watch { prefix: self.path.clone(), level: self.path.matches('/').count(), only_jobs: false }]
    }

    fn owns(&self, path: &str) -> bool {
        path == self.path
    }

    fn identify(&self, _: &Sighting) -> Identification {
        Identification::Known(self.job.clone())
    }
}
