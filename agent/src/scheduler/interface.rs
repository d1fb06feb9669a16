//! What the driver needs of a scheduler.

use std::{path::PathBuf, pin::Pin};

use anyhow::{Result, anyhow};

use crate::{
    config::Config,
    control::Link,
    model::{
        Abilities, Description, EvictionOrder, Finished, Identity, JobView, Listing, PoolCount, Problem, Source, Watch,
    },
    sensors::{Cgroup, Location, Probes},
};

/// A source of jobs.
///
/// # Contract
///
/// - No method blocks. Slow work goes into the future or the closure that the method returns.
/// - The [abilities](Abilities) never change. A method that names an ability is called only if the scheduler has declared
///   it, and the scheduler must then implement it.
/// - A job's identity and requests come from the scheduler, never from anything that the job can write.
/// - A listing holds every job that its daemon ran throughout the time from `asked` to `received`. A daemon that has not
///   answered sends no listing, and never an empty one.
/// - The scheduler's own processes are in none of the cgroups that it describes as a job's.
pub trait Scheduler {
    fn source(&self) -> Source;

    fn abilities(&self) -> Abilities;

    /// Where the scheduler's jobs' cgroups appear.
    fn watches(&self) -> Vec<Watch>;

    /// Tells what the cgroup at `path` is, without asking a daemon. `cgroup` is `None` if it has been removed.
    fn describe(&self, path: &str, cgroup: Option<&Cgroup>) -> Description;

    /// For `lists_jobs`: sends [`News`] soon. Without the history, an answer that is on its way will do, since the core
    /// asks again if that is too old.
    fn ask(&self, _with_history: bool) {}

    /// For `sees_ends`: true only if the run is surely over.
    fn is_over(&self, _run: &Identity) -> bool {
        false
    }

    /// For `evicts`: completes once the scheduler has the order, which replaces any earlier one about that run. Ending
    /// the job is then the scheduler's business. The same order can come twice.
    fn evict(&self, _order: EvictionOrder) -> Call<()> {
        Box::pin(async { Err(anyhow!("this scheduler ends no job")) })
    }

    /// For `evicts`: forgets the order about this run. A scheduler that has begun to end the job may go on.
    fn withdraw_eviction(&self, _run: &Identity) {}

    /// For `advertises`: called once. From then on the scheduler may tell its jobs, or its pool, what each snapshot holds,
    /// and each job's last figures.
    fn advertise(&mut self, _link: &Link, _probes: &mut Probes) {}

    /// For `advertises`: called once for each run, as its end goes into the journal.
    fn take_end(&self, _job: &JobView) {}

    /// Whether the job has failed if the first process of the cgroup at `path` has.
    fn tells_the_outcome(&self, _path: &str) -> bool {
        true
    }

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

    /// For `has_pool_limits`: counts the limit's use in the whole pool.
    fn count_permits(&self, _limit: &str) -> Call<PoolCount> {
        Box::pin(async { Err(anyhow!("this scheduler has no concurrency limits")) })
    }

    /// What keeps the agent from hearing of its jobs, or from having one evicted.
    fn problems(&self) -> Vec<Problem> {
        Vec::new()
    }

    fn reconfigure(&mut self, _config: &Config) {}
}

pub enum News {
    Listing(Listing),
    History(Vec<Finished>),
    /// The scheduler can now describe the cgroup at this path.
    Cgroup(String),
}

pub type Call<T> = Pin<Box<dyn Future<Output = Result<T>> + Send>>;

/// Finds a job's scratch directories from its cgroup and its first process. It may block.
pub type ScratchFinder = Box<dyn FnOnce(&Cgroup, Option<u32>) -> Vec<Location> + Send>;

/// Returns the cause of a job's end, if the scheduler ended it. It may block.
pub type Inquiry = Box<dyn FnOnce() -> Option<Cause> + Send>;

pub struct Cause {
    pub actor: &'static str,
    pub text: &'static str,
}
