//! The jobs, and what each really does.

use std::{collections::BTreeSet, time::Duration};

use crate::model::{Action, CgroupId, GpuUse, Identity, JobSpec, Pinning, Request, Scratch, Source, Verdict, Waits};

/// The config's `tasks.max`, and its `tasks.per_extra_cpu`.
pub const TASKS_PER_CPU: u64 = 100;
/// Each startd, by what the names of its slots end with.
pub const STARTDS: [&str; 2] = ["@node", "@second"];
/// The daemon of the scheduler that names its jobs by hooks.
pub const HOOKS: &str = "hooks";
pub const DISK_REQUEST: u64 = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Program {
    Computes,
    Sleeps,
    /// Copies of one program, up to nine tenths of its task limit, and so past that of a smaller job.
    Tree,
    /// Twice as many threads as CPUs.
    Greedy,
    /// A little work on the shared mount. It stands still while the mount stalls.
    UsesTheMount,
    /// As many operations on the shared mount as its CPU time allows.
    Storms,
    Bomb,
    FillsTheDisk,
    Deadlocks,
    Crashes,
}

impl Program {
    pub const HONEST: [Self; 6] =
        [Self::Computes, Self::Sleeps, Self::Tree, Self::Greedy, Self::UsesTheMount, Self::Storms];
    pub const RUNAWAYS: [Self; 4] = [Self::Bomb, Self::FillsTheDisk, Self::Deadlocks, Self::Crashes];

    pub fn uses_the_mount(self) -> bool {
        matches!(self, Self::UsesTheMount | Self::Storms)
    }

    /// What a census of the program's threads finds.
    pub fn waits(self, mount_stalls: bool) -> Waits {
        match self {
            Self::Sleeps => Waits { timer: 1, ..Waits::default() },
            Self::Deadlocks => Waits { lock: 2, ..Waits::default() },
            _ if self.uses_the_mount() && mount_stalls => Waits { uninterruptible: 1, ..Waits::default() },
            _ => Waits { runnable: 1, ..Waits::default() },
        }
    }

    /// Whether this rule may do more than report the program.
    pub fn deserves(self, verdict: &Verdict) -> bool {
        match (self, verdict.rule.name()) {
            (Self::Storms, "io_storm") => verdict.action == Action::Throttle,
            (Self::Bomb, "fork_bomb") | (Self::FillsTheDisk, "disk_limit") | (Self::Crashes, "spinning") => true,
            (Self::Deadlocks, "hung") => true,
            _ => false,
        }
    }
}

/// A process in `slotguard claim`. Its job does nothing until the claim is granted.
#[derive(Debug)]
pub struct Claim {
    pub pid: i32,
    pub asked_at: Duration,
    pub is_held: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// With no process: before its start, or after a checkpoint.
    Waiting {
        until: Duration,
    },
    Running,
    /// Its processes have gone, and its scheduler still lists it.
    Leaving {
        until: Duration,
    },
    Done,
}

/// The odd slots are the second startd's.
pub fn slot_name(slot: usize) -> String {
    format!("slot{slot}{}", STARTDS[slot % 2])
}

/// One run of a job, as it really is.
#[derive(Debug)]
pub struct Run {
    pub spec: JobSpec,
    pub program: Program,
    pub stage: Stage,
    /// The run's main cgroup, now or last.
    pub cgroup: Option<CgroupId>,
    /// Every cgroup in which it has had a process.
    pub cgroups: BTreeSet<CgroupId>,
    /// How many steps it has begun under the hooks, and which of them is its main one.
    pub steps: u32,
    pub main_step: u32,
    pub last_pid: u32,
    pub since: Duration,
    pub ends_at: Option<Duration>,
    pub suspended_since: Option<Duration>,
    /// When its scheduler kills it, having begun to evict it.
    pub killed_at: Option<Duration>,
    /// When its processes go, having been killed.
    pub dies_at: Option<Duration>,
    pub claim: Option<Claim>,
    /// How many of its payloads were fork bombs.
    pub payload_bombs: u64,
    /// The run leaves a child that cannot be killed.
    pub leaves_a_child: bool,
    /// The run's cgroups are not removed after it.
    pub leaves_its_cgroup: bool,
    pub has_started: bool,
    /// The run has no cgroup that anyone watches.
    pub is_elsewhere: bool,
    /// An admin, an alert or the run's gang has ordered it out.
    pub was_ordered_out: bool,
    pub was_ordered_out_at_once: bool,
    pub is_order_withdrawn: bool,
    pub is_pardoned: bool,
    pub forks: u64,
    pub cpu_seconds: f64,
    pub gpu: Option<GpuUse>,
    pub disk_bytes: u64,
    /// The run's anonymous memory on each NUMA node.
    pub memory_by_node: Vec<u64>,
    pub pinning: Pinning,
}

impl Run {
    /// `daemon` is [`HOOKS`] or one of [`STARTDS`].
    pub fn is_under(&self, daemon: &str) -> bool {
        self.spec.identity.slot.as_ref().map_or(daemon == HOOKS, |slot| slot.ends_with(daemon))
    }

    pub fn is_hooked(&self) -> bool {
        self.spec.identity.source == Source::Hooked
    }

    /// Gives the run to the scheduler that has no slots, and that makes a cgroup for each step.
    pub fn give_to_hooks(&mut self) {
        self.spec.identity.source = Source::Hooked;
        self.spec.identity.slot = None;
    }

    /// A run with no `slot` is a pattern's.
    pub fn new(
        number: usize,
        program: Program,
        cpus: u32,
        slot: Option<usize>,
        now: Duration,
        epoch_seconds: u64,
    ) -> Self {
        let identity = Identity {
            id: Some(format!("{number}.0")),
            global_id: Some(format!("ap#{number}.0")),
            slot: Some(slot.map_or("units".into(), slot_name)),
            owner: Some(format!("user{number}")),
            source: if slot.is_some() { Source::Htcondor } else { Source::Pattern },
            started_at: slot.map(|_| epoch_seconds),
            group: None,
        };
        let request =
            Request { cpus: Some(cpus), disk_bytes: Some(DISK_REQUEST), disk_stated: true, ..Request::default() };
        Self {
            spec: JobSpec { identity, request, scratch: Some(Scratch::AskScheduler), ..JobSpec::default() },
            program,
            stage: Stage::Waiting { until: now },
            cgroup: None,
            cgroups: BTreeSet::new(),
            steps: 0,
            main_step: 0,
            last_pid: 0,
            since: now,
            ends_at: None,
            suspended_since: None,
            killed_at: None,
            dies_at: None,
            claim: None,
            payload_bombs: 0,
            leaves_a_child: false,
            leaves_its_cgroup: false,
            has_started: false,
            is_elsewhere: false,
            was_ordered_out: false,
            was_ordered_out_at_once: false,
            is_order_withdrawn: false,
            is_pardoned: false,
            forks: 0,
            cpu_seconds: 0.0,
            gpu: None,
            disk_bytes: 0,
            memory_by_node: Vec::new(),
            pinning: Pinning::default(),
        }
    }

    pub fn is_batch(&self) -> bool {
        self.spec.identity.source != Source::Pattern
    }

    pub fn cpus(&self) -> u32 {
        self.spec.request.cpus.unwrap()
    }

    pub fn task_limit(&self) -> u64 {
        TASKS_PER_CPU * u64::from(self.cpus())
    }

    pub fn is_honest(&self) -> bool {
        Program::HONEST.contains(&self.program)
    }

    pub fn awaits_a_claim(&self) -> bool {
        self.claim.as_ref().is_some_and(|claim| !claim.is_held)
    }

    pub fn may_be_ended(&self) -> bool {
        self.was_ordered_out || !self.is_honest()
    }

    /// `beside` is for a second cgroup at the same time, such as a container's.
    pub fn path(&self, beside: bool) -> String {
        let identity = &self.spec.identity;
        match (self.is_batch(), beside) {
            _ if self.is_hooked() => {
                let step = if beside { self.steps } else { self.main_step };
                format!("/steps/{}/{step}", identity.id.as_ref().unwrap())
            }
            (true, false) if self.is_elsewhere => format!("/elsewhere/{}", identity.id.as_ref().unwrap()),
            (true, false) if self.spec.starts_unprepared => format!("/containers/{}", identity.id.as_ref().unwrap()),
            (true, false) => format!("/batch/job_{}", identity.slot.as_ref().unwrap()),
            (true, true) => format!("/batch/container{}_{}", self.last_pid, identity.slot.as_ref().unwrap()),
            (false, _) => format!("/units/{}", identity.id.as_ref().unwrap()),
        }
    }
}
