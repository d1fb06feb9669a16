use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The agent's own name for one run of a job. It grows with each arrival, and is never used twice in one boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobKey(pub u64);

/// A job's scheduler.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    #[default]
    Htcondor,
    Slurm,
    Pattern,
    Run,
    /// The simulator's second scheduler.
    #[cfg(test)]
    Hooked,
}

impl Source {
    /// What stands between the number of a cluster and that of one of its jobs.
    pub fn cluster_separator(self) -> char {
        if self == Self::Slurm { '_' } else { '.' }
    }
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
    /// What tells this run from every other. A parallel job has a run on each of its slots.
    pub fn run(&self) -> (Option<&str>, Option<&str>, Option<u64>) {
        (self.slot.as_deref(), self.global_id.as_deref(), self.started_at)
    }

    pub fn is_same_run(&self, other: &Self) -> bool {
        self.run() == other.run()
    }

    /// The number that the job shares with those that were submitted with it, such as `812` for `812.0` or `812_0`.
    pub fn cluster(&self) -> Option<&str> {
        let id = self.id.as_deref()?;
        let number = match id.split_once(self.source.cluster_separator()) {
            None if self.source == Source::Slurm => id,
            parts => parts?.0,
        };
        number.parse::<u64>().is_ok().then_some(number)
    }

    /// The job's number among those that were submitted with it.
    pub fn number_in_cluster(&self) -> Option<u32> {
        self.id.as_deref()?.split_once(self.source.cluster_separator())?.1.parse().ok()
    }

    /// Where the job was submitted. Each such place numbers its own clusters.
    pub fn queue(&self) -> Option<&str> {
        Some(self.global_id.as_deref()?.split_once('#')?.0)
    }

    /// The slot without its `@host`.
    pub fn short_slot(&self) -> Option<&str> {
        self.slot.as_deref().and_then(|slot| slot.split('@').next())
    }

    /// What follows the `@` in the name of its slot. Each of a node's daemons has its own.
    pub fn slot_host(&self) -> Option<&str> {
        Some(self.slot.as_deref()?.split_once('@')?.1)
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
    /// `None` where a job simply asks for some CPUs and some memory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layout: Option<Layout>,
}

/// How a request comes about, where a job asks for nodes and for ranks: copies of its program, which Slurm calls tasks.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    /// The request is the sum over this many nodes.
    pub nodes: u32,
    pub ranks: Option<u32>,
    /// A job that is given whole cores or nodes has more CPUs than these.
    pub asked_cpus: u32,
    /// Fewer CPUs would come with less memory.
    pub memory_is_per_cpu: bool,
}

/// Where a job keeps its files.
#[derive(Clone, Debug, PartialEq)]
pub enum Scratch {
    /// A path with no symbolic link in it.
    Path(PathBuf),
    /// The job's scheduler finds the directory, from the job's processes.
    AskScheduler,
}

/// What a job asks of placement.
#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString)]
#[strum(ascii_case_insensitive)]
pub enum Preference {
    Numa,
    Socket,
    Chiplet,
    Spread,
    #[strum(serialize = "self")]
    SelfManaged,
}

impl Preference {
    pub fn named(name: &str) -> Option<Self> {
        name.trim().parse().ok()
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
    /// The name of its executable.
    pub program: Option<String>,
    pub scratch: Option<Scratch>,
    pub preference: Option<Preference>,
    pub gpus: Vec<String>,
    pub interactive: bool,
    pub parallel: bool,
    /// Other nodes run the rest of the job, so this part may rest for as long as they work.
    pub is_partial: bool,
    /// The job runs other people's jobs inside its own.
    pub pilot: bool,
    /// Its scheduler chooses its CPUs, so a cpuset would leave it only the overlap.
    pub pinned_by_scheduler: bool,
    /// All CPUs of the job's slot are another slot's too.
    pub shares_cpus: bool,
    /// Where its scheduler counts a whole core as one CPU.
    pub threads_per_cpu: Option<u32>,
    /// It may start before its limits are in force, or without slotguard's environment.
    pub starts_unprepared: bool,
    /// The job can fail when its scheduler is made to update the pool's view of the node.
    pub at_risk_from_updates: bool,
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

/// How a process ended, if not with code 0.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Failed {
    Code(u64),
    Signal(Option<u64>),
}

impl Failed {
    /// `status` is as `wait` gives it.
    pub fn with_status(status: u32) -> Option<Self> {
        match (status & 0x7f, status >> 8 & 0xff) {
            (0, 0) => None,
            (0, code) => Some(Self::Code(code.into())),
            (signal, _) => Some(Self::Signal(Some(signal.into()))),
        }
    }
}
