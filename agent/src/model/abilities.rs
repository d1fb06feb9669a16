/// How far the cgroup of a step lies below that of its whole job.
pub const STEP_DEPTH: u16 = 2;

/// What a scheduler does for its jobs. The core goes by this alone, and never by which scheduler it is.
///
/// The default does nothing but make cgroups. Each field says what the scheduler promises by declaring it, and what slotguard
/// does otherwise.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Abilities {
    /// The scheduler answers each question with a [`Listing`](super::Listing) of all its jobs, and sends one now and then
    /// unasked. A job can then have several cgroups, at once or in turn, and lasts until it is no longer listed. Otherwise
    /// the scheduler must name each cgroup as it describes it, and the job ends with that cgroup.
    pub lists_jobs: bool,
    /// A slot's next job can enter the cgroup of its last, so a process that comes from outside raises a doubt until the
    /// next listing. This needs `lists_jobs`. Otherwise such a process is the same job's.
    pub reuses_cgroups: bool,
    /// A job runs in steps, each in a cgroup that the scheduler makes for it, divides further, and removes afterwards. The
    /// steps share the memory limit of the cgroup [`STEP_DEPTH`] levels above theirs. This needs `lists_jobs`.
    pub has_steps: bool,
    /// The scheduler can usually tell that a run is over without asking a daemon, so an end seldom needs a listing.
    pub sees_ends: bool,
    /// The scheduler ends a job when asked, and gives its owner the reason. Otherwise slotguard sends the signals.
    pub evicts: bool,
    /// The scheduler passes snapshots on to its jobs or its pool.
    pub advertises: bool,
    pub starts: Starts,
    /// The scheduler gives its jobs their cpusets, so placement leaves those jobs alone.
    pub owns_cpusets: bool,
    /// The scheduler may write a task limit of its own just after it has made a cgroup, so slotguard's waits for that.
    pub sets_task_limits: bool,
    /// The pool has concurrency limits, which the scheduler can count. This needs `advertises`, which publishes the claims.
    pub has_pool_limits: bool,
    /// A job's disk request is its submitter's estimate, and gets a margin. Otherwise it is meant as written.
    pub takes_estimates: bool,
}

/// How a scheduler's jobs start.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Starts {
    /// A job starts at once, perhaps before its limits are in force.
    #[default]
    Free,
    /// Where `wrapper.enabled` is set, a job waits for its limits, and gets slotguard's environment if it is placed.
    Held,
    /// slotguard starts the job itself, with its limits and its environment.
    Launched,
}

impl Abilities {
    /// Whether each ability comes with those that it needs.
    pub fn is_consistent(self) -> bool {
        (self.lists_jobs || !(self.reuses_cgroups || self.has_steps)) && (self.advertises || !self.has_pool_limits)
    }
}
