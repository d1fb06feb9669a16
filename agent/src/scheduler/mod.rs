//! Which cgroups are jobs, who those jobs are, and how one is ended.

pub mod htcondor;
mod local;
mod pattern;

use std::{path::PathBuf, pin::Pin, time::Instant};

use anyhow::{Result, anyhow};
pub use local::{Local, RUN_PARENT};
pub use pattern::Patterns;

use crate::{
    config::Config,
    model::{Identity, JobSpec},
    policy::claims::PoolCount,
    sensors::{Cgroup, Watch},
};

/// A source of jobs. No method blocks: a scheduler that has to ask a daemon does so in the background.
pub trait Scheduler {
    fn watches(&self) -> Vec<Watch>;

    /// Whether a watched cgroup may be one of this scheduler's jobs.
    fn owns(&self, path: &str) -> bool;

    fn identify(&self, sighting: &Sighting) -> Identification;

    fn eviction(&self) -> Eviction {
        Eviction::Kill
    }

    /// What the scheduler has said of a job since `known_since`.
    fn standing(&self, _job: &Identity, _known_since: Instant) -> Standing {
        Standing::Running
    }

    /// The `wanted` among the jobs that the scheduler has run for a while, with or without a cgroup.
    fn roster(&self, _wanted: &dyn Fn(&Identity) -> bool) -> Vec<JobSpec> {
        Vec::new()
    }

    fn cause_of_end(&self, _job: &Identity) -> Inquiry {
        Box::new(|| None)
    }

    /// The directory that holds the jobs' scratch directories.
    fn scratch_root(&self) -> Option<PathBuf> {
        None
    }

    fn count(&self, _limit: &str) -> Pin<Box<dyn Future<Output = Result<PoolCount>> + Send>> {
        Box::pin(async { Err(anyhow!("this scheduler has no concurrency limits")) })
    }

    fn reconfigure(&mut self, _config: &Config) {}
}

/// Finds the scheduler's name and its cause, if it ended the job. It may block.
pub type Inquiry = Box<dyn FnOnce() -> Option<(&'static str, &'static str)> + Send>;

/// A cgroup whose job is not known yet.
pub struct Sighting<'a> {
    pub path: &'a str,
    pub cgroup: Option<&'a Cgroup>,
    /// When it was first seen with a process in it.
    pub started: Option<Instant>,
    /// When it was last seen with one, if it has ended.
    pub last_alive: Option<Instant>,
    pub first_pid: Option<u32>,
}

#[derive(Debug, PartialEq)]
pub enum Identification {
    Known(JobSpec),
    /// The best guess until the scheduler answers.
    Pending(JobSpec),
    NotAJob,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Eviction {
    /// The scheduler reads the published verdict and ends the job itself.
    ByScheduler,
    Kill,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Standing {
    #[default]
    Running,
    Suspended,
    /// It is in its retirement time, or has had the soft kill.
    Retiring,
    /// Its slot is empty.
    Gone,
    /// Its slot runs another job.
    Replaced,
}
