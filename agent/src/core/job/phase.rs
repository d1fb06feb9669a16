//! Where a job is in its life. Only `life` changes that. docs/contributing/architecture.md draws the ways through.

use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// The job's cgroup has had no process yet.
    Starting,
    /// The job runs under limits for a guessed request, until its scheduler names it.
    Unnamed {
        since: Duration,
    },
    /// An earlier agent knew the job. What that agent decided stands until the scheduler confirms who the job is.
    Recovered {
        since: Duration,
    },
    Running,
    /// A process has come from outside, and may be the slot's next job. Nothing is judged until the scheduler has said.
    Confirming {
        since: Duration,
    },
    /// The job has no cgroup, but its scheduler may start it again, as after a checkpoint.
    Empty {
        since: Duration,
    },
    /// The job's cgroup went before the job was named. The scheduler's history may yet name it.
    EmptyUnnamed {
        since: Duration,
    },
    /// The scheduler is done with the job. Its end waits for any unnamed cgroup that could be its last.
    Over {
        since: Duration,
    },
    /// The job's end is in the journal. It is kept for one last scrape.
    Ended {
        at: Duration,
    },
    /// The job is dropped as soon as the change that gave it this phase is over.
    Forgotten,
}
