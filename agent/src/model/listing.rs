use std::{collections::BTreeSet, time::Duration};

use super::{Gap, GpuUse, JobSpec, Source};

/// The jobs that one of a scheduler's daemons ran at some moment between `asked` and `received`.
#[derive(Clone, Debug)]
pub struct Listing {
    pub source: Source,
    /// The daemon that has answered, by a name that outlasts its restarts.
    pub daemon: String,
    /// All daemons that the scheduler has on the node, whether or not they answer.
    pub daemons: BTreeSet<String>,
    pub asked: Duration,
    pub received: Duration,
    pub running: Vec<Listed>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Listed {
    pub spec: JobSpec,
    pub activity: Activity,
    /// The path of each of the job's cgroups ends with one of these.
    pub cgroup_endings: Vec<String>,
    /// What the scheduler knows that keeps the job from being guarded.
    pub gaps: Vec<Gap>,
    pub gpu: Option<GpuUse>,
}

impl Listed {
    pub fn has_cgroup(&self, path: &str) -> bool {
        self.cgroup_endings.iter().any(|ending| path.ends_with(ending))
    }
}

/// A job in a scheduler's history.
#[derive(Clone, Debug, PartialEq)]
pub struct Finished {
    /// `None` where the path of a cgroup is enough to tell whose it was.
    pub first_pid: Option<u32>,
    pub job: Listed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Activity {
    /// The job has had no process yet, as while its input is transferred.
    Starting,
    #[default]
    Running,
    Suspended,
    /// The job is in its retirement time, or has had the soft kill.
    Retiring,
}
