//! What the driver needs of a scheduler.

use std::{path::PathBuf, pin::Pin};

use anyhow::{Result, anyhow};

use crate::{
    config::Config,
    control::Link,
    model::{Description, Eviction, Finished, Identity, Listing, PoolCount, Problem, Source, Watch},
    sensors::{Cgroup, Location, Probes},
};

/// No method blocks. Those with a default are needed only of a [batch system](Source::is_batch_system).
pub trait Scheduler {
    fn source(&self) -> Source;

    /// Where its jobs' cgroups appear.
    fn watches(&self) -> Vec<Watch>;

    /// With no `cgroup`, it has been removed.
    fn describe(&self, path: &str, cgroup: Option<&Cgroup>) -> Description;

    /// It sends [`News`] soon, as it does now and then unasked.
    fn ask(&self, _with_history: bool) {}

    /// Done once the scheduler has the request. Ending the job is then its business.
    fn evict(&self, _job: Identity, _eviction: Eviction) -> Call<()> {
        Box::pin(async { Err(anyhow!("this scheduler ends no job")) })
    }

    /// Called once. From then on it may tell its jobs, or its pool, what each snapshot holds.
    fn advertise(&mut self, _link: &Link) {}

    fn cause_of_end(&self, _job: &Identity) -> Inquiry {
        Box::new(|| None)
    }

    fn scratch_finder(&self) -> ScratchFinder {
        Box::new(|_, _| Vec::new())
    }

    /// The directories whose free space the jobs' scratch directories share.
    fn scratch_roots(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    fn count_permits(&self, _limit: &str) -> Call<PoolCount> {
        Box::pin(async { Err(anyhow!("this scheduler has no concurrency limits")) })
    }

    /// Called before the agent is ready, and then once a second. The scheduler may have the probes hold its jobs' starts.
    fn hold_starts(&mut self, _probes: &mut Probes) {}

    /// What keeps the agent from hearing of its jobs, or from having one evicted.
    fn problems(&self) -> Vec<Problem> {
        Vec::new()
    }

    /// Whether it starts no job without the agent. The probes must then go on finding jobs after the agent has stopped.
    fn fails_closed(&self) -> bool {
        false
    }

    fn reconfigure(&mut self, _config: &Config) {}
}

pub enum News {
    Listing(Listing),
    History(Vec<Finished>),
    /// It can now describe the cgroup at this path.
    Cgroup(String),
}

pub type Call<T> = Pin<Box<dyn Future<Output = Result<T>> + Send>>;

/// From a job's cgroup and its first process. It may block.
pub type ScratchFinder = Box<dyn FnOnce(&Cgroup, Option<u32>) -> Vec<Location> + Send>;

/// Gives a cause only if the scheduler ended the job. It may block.
pub type Inquiry = Box<dyn FnOnce() -> Option<Cause> + Send>;

pub struct Cause {
    pub actor: &'static str,
    pub text: &'static str,
}
