//! The schedulers of one agent, taken together.

use std::collections::BTreeSet;

use crate::{
    model::{Description, Source, Starts, Watch},
    scheduler::Scheduler,
    sensors::{Cgroup, Probes},
};

pub struct Schedulers(pub Vec<Box<dyn Scheduler>>);

impl Schedulers {
    /// `None` for a recovered job whose scheduler the config has turned off.
    pub fn of(&self, source: Source) -> Option<&dyn Scheduler> {
        self.0.iter().map(Box::as_ref).find(|scheduler| scheduler.source() == source)
    }

    pub fn watches(&self) -> BTreeSet<Watch> {
        self.0.iter().flat_map(|scheduler| scheduler.watches()).collect()
    }

    pub fn hold_starts(&mut self, probes: &mut Probes) {
        for scheduler in self.0.iter_mut().filter(|scheduler| scheduler.abilities().starts == Starts::Held) {
            scheduler.hold_starts(probes);
        }
    }

    /// The description by the first scheduler that takes the cgroup for a job.
    pub fn describe(&self, path: &str, cgroup: Option<&Cgroup>) -> Description {
        let mut otherwise = Description::NotAJob;
        for scheduler in &self.0 {
            match scheduler.describe(path, cgroup) {
                Description::NotAJob => {}
                Description::Undecided => otherwise = Description::Undecided,
                job => return job,
            }
        }
        otherwise
    }
}
