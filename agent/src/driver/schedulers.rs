//! The schedulers of one agent, taken together.

use std::{collections::BTreeSet, path::PathBuf};

use crate::{
    config::Config,
    model::{Description, Problem, Source, Starts, Watch},
    scheduler::{Scheduler, starts::KeeperProcess},
    sensors::{Cgroup, Probes},
};

pub struct Schedulers {
    all: Vec<Box<dyn Scheduler>>,
    /// `None` if no scheduler's starts are held.
    keeper: Option<KeeperProcess>,
}

impl Schedulers {
    pub fn new(all: Vec<Box<dyn Scheduler>>, config: &Config) -> Self {
        let holds_starts = all.iter().any(|scheduler| scheduler.abilities().starts == Starts::Held);
        Self { all, keeper: holds_starts.then(|| KeeperProcess::new(config)) }
    }

    pub fn reconfigure(&mut self, config: &Config) {
        self.all.iter_mut().for_each(|scheduler| scheduler.reconfigure(config));
        self.keeper.iter_mut().for_each(|keeper| keeper.reconfigure(config));
    }

    /// `None` for a recovered job whose scheduler the config has turned off.
    pub fn of(&self, source: Source) -> Option<&dyn Scheduler> {
        self.all.iter().map(Box::as_ref).find(|scheduler| scheduler.source() == source)
    }

    pub fn watches(&self) -> BTreeSet<Watch> {
        self.all.iter().flat_map(|scheduler| scheduler.watches()).collect()
    }

    pub fn hold_starts(&mut self, probes: &mut Probes) {
        self.keeper.iter_mut().for_each(|keeper| keeper.review(probes));
    }

    pub fn fail_closed(&self) -> bool {
        self.keeper.as_ref().is_some_and(KeeperProcess::fails_closed)
    }

    pub fn problems(&self) -> Vec<Problem> {
        let own = self.all.iter().flat_map(|scheduler| scheduler.problems());
        own.chain(self.keeper.as_ref().and_then(KeeperProcess::problem)).collect()
    }

    /// Those of the first scheduler that has any, since one scheduler's jobs have no room in the scratch of another's.
    pub fn scratch_roots(&self) -> Vec<PathBuf> {
        self.all.iter().map(|scheduler| scheduler.scratch_roots()).find(|roots| !roots.is_empty()).unwrap_or_default()
    }

    pub fn tell_the_outcome(&self, path: &str) -> bool {
        self.all.iter().all(|scheduler| scheduler.tells_the_outcome(path))
    }

    /// The description by the first scheduler that takes the cgroup for a job.
    pub fn describe(&self, path: &str, cgroup: Option<&Cgroup>) -> Description {
        let mut otherwise = Description::NotAJob;
        for scheduler in &self.all {
            match scheduler.describe(path, cgroup) {
                Description::NotAJob => {}
                Description::Undecided => otherwise = Description::Undecided,
                job => return job,
            }
        }
        otherwise
    }
}
