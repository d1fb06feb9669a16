//! Which cgroups are jobs, who those jobs are, and how one is ended.

pub mod htcondor;
mod local;
mod pattern;

use std::time::Instant;

pub use local::{Local, RUN_PARENT};
pub use pattern::Patterns;

use crate::{
    model::{Identity, JobSpec},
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

    /// Every job that the scheduler has run for a while, with or without a cgroup.
    fn roster(&self) -> Vec<JobSpec> {
        Vec::new()
    }
}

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

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    Running,
    /// Its slot is empty.
    Gone,
    /// Its slot runs another job.
    Replaced,
}
