use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    #[default]
    Htcondor,
    Pattern,
    Run,
}

/// Who a job is. Everything here comes from its scheduler, never from the job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub id: Option<String>,
    pub global_id: Option<String>,
    pub slot: Option<String>,
    pub owner: Option<String>,
    pub group: Option<String>,
    pub source: Source,
    /// Seconds since the epoch. With `global_id`, this tells one run of a job from the next.
    pub started_at: Option<u64>,
}

impl Identity {
    pub fn is_same_run(&self, other: &Self) -> bool {
        self.global_id == other.global_id && self.started_at == other.started_at
    }

    /// The slot without its `@host`.
    pub fn short_slot(&self) -> Option<&str> {
        self.slot.as_deref().and_then(|slot| slot.split('@').next())
    }

    /// Whether `name` is this job's id, global id or slot. The slot's `@host` may be left out.
    pub fn answers_to(&self, name: &str) -> bool {
        [self.id.as_deref(), self.global_id.as_deref(), self.slot.as_deref(), self.short_slot()].contains(&Some(name))
    }
}

/// What the scheduler gave a job.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub cpus: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub tasks: Option<u64>,
    pub disk_bytes: Option<u64>,
    /// Someone chose `disk_bytes`; it is not the scheduler's default.
    #[serde(default)]
    pub disk_stated: bool,
}

/// Where a job keeps its files.
#[derive(Clone, Debug, PartialEq)]
pub enum Scratch {
    /// With no symbolic link in it.
    Path(PathBuf),
    /// Of a process of the scheduler's, which may have a mount namespace of its own.
    WorkingDirectoryOf(i32),
}

/// What a job asks of placement.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wish {
    Numa,
    Socket,
    Chiplet,
    Spread,
    SelfManaged,
}

impl Wish {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name.trim().to_lowercase().as_str() {
            "numa" => Self::Numa,
            "socket" => Self::Socket,
            "chiplet" => Self::Chiplet,
            "spread" => Self::Spread,
            "self" => Self::SelfManaged,
            _ => return None,
        })
    }
}

/// Jobs that can be at work with nothing for the probes to see.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Interactive,
    Gpu,
    Parallel,
    Pilot,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct JobSpec {
    pub identity: Identity,
    pub request: Request,
    pub scratch: Option<Scratch>,
    pub wish: Option<Wish>,
    pub gpus: Vec<String>,
    pub interactive: bool,
    pub parallel: bool,
    /// It runs other people's jobs inside its own.
    pub pilot: bool,
    /// Its scheduler chooses its CPUs, so a cpuset would leave it only the overlap.
    pub pinned_by_scheduler: bool,
}

impl JobSpec {
    pub fn is(&self, kind: Kind) -> bool {
        match kind {
            Kind::Interactive => self.interactive,
            Kind::Gpu => !self.gpus.is_empty(),
            Kind::Parallel => self.parallel,
            Kind::Pilot => self.pilot,
        }
    }
}

/// A concurrency limit that a process takes in the middle of its job, and holds until it exits.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub name: String,
    pub state: ClaimState,
    pub pid: i32,
    /// When that process started, in clock ticks since boot.
    pub since: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClaimState {
    Waiting,
    /// Published, but not yet seen in the collector.
    Reserved,
    Held,
}
