use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{
    Action, AdFacts, Advice, EvictionOrder, Failed, Failure, Gap, IdSet, Identity, Idle, Mode, NodeView, Payload,
    Permit, ProbeStatus, Request, Rule, Sample, Source, Timeline, Verdict,
};

/// Everything that the agent publishes, at one moment.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub node: NodeView,
    pub jobs: Vec<Arc<JobView>>,
    pub probes: Vec<ProbeStatus>,
    pub events_lost: BTreeMap<&'static str, u64>,
    pub events_skipped: BTreeMap<&'static str, u64>,
    pub actions: Vec<ActionCount>,
}

/// How many verdicts of one kind the node has given.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ActionCount {
    pub rule: Rule,
    pub action: Action,
    pub mode: Mode,
    pub count: u64,
}

/// A verdict as it was first given to a job, whether or not it still stands.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GivenVerdict {
    /// Seconds since the epoch.
    pub time: u64,
    /// A person's order counts as given in enforce mode, since it is carried out in either.
    pub mode: Mode,
    #[serde(flatten)]
    pub verdict: Verdict,
}

/// The job object of `status --json` and `run --report`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobView {
    #[serde(flatten)]
    pub identity: Identity,
    pub state: JobState,
    pub program: Option<String>,
    /// The time from the job's first process to its last reading.
    pub run_seconds: Option<f64>,
    /// The part of that time in which the job was suspended.
    pub suspended_seconds: Option<f64>,
    /// How many CPUs the job used at once, on average over its CPU time.
    pub busy_cpus: Option<f64>,
    /// Where the job's scheduler counts a whole core as one CPU.
    pub threads_per_cpu: Option<u32>,
    /// The job has ended, and the node has measured all of it.
    #[serde(rename = "final", skip_serializing_if = "std::ops::Not::not")]
    pub is_final: bool,
    /// The same for this node's part, which is all of a job that has no other.
    #[serde(skip)]
    pub is_final_here: bool,
    /// How the job's first process ended, if it is known to have failed.
    pub failed: Option<Failed>,
    /// The job's scheduler ended the run.
    pub interrupted: bool,
    pub cgroup: Option<String>,
    pub pilot: bool,
    /// A pilot's busiest.
    pub payloads: Vec<Payload>,
    /// How many payloads there are, including those that are not listed.
    pub payload_count: u64,
    /// Payloads that were fork bombs.
    pub payload_bombs: u64,
    /// The job ran before the probes knew of it, so their counts start late.
    pub adopted: bool,
    /// The job has CPUs of its own.
    pub placed: bool,
    pub own_cpus: Option<IdSet>,
    pub borrowed_cpus: IdSet,
    pub gang: Option<String>,
    /// Many copies of one program are multiplying in it, as in a fork bomb or a large recursive script.
    pub swarming: bool,
    pub request: Request,
    #[serde(flatten)]
    pub sample: Sample,
    /// The hardest of `verdicts`.
    pub verdict: Option<Verdict>,
    pub verdicts: Vec<Verdict>,
    /// The first of each rule, action and mode in this run, oldest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub verdicts_given: Vec<GivenVerdict>,
    /// How the job is being ended. In watch mode, only by an admin.
    pub eviction: Option<Action>,
    /// The job gets no retirement time and no soft kill.
    pub eviction_at_once: bool,
    /// The job has had `eviction.max_retirement`. It still gets the soft kill.
    pub eviction_retired: bool,
    pub eviction_overdue: bool,
    /// The job's scheduler has begun to end it.
    pub retiring: bool,
    pub pardoned: bool,
    /// The job can fail when its scheduler is made to update the pool's view of the node.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub at_risk_from_updates: bool,
    #[serde(rename = "claims")]
    pub permits: Vec<Permit>,
    /// What slotguard has tried to do to it, and is still trying.
    pub failures: Vec<Failure>,
    /// Empty for a job that is fully guarded.
    pub gaps: Vec<Gap>,
    /// The mounts that were slow for most of the node's jobs at some time when this job waited for them.
    pub slow_mounts: BTreeSet<String>,
    pub idle: Option<Idle>,
    /// Only in a report, and at the job's end.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeline: Option<Box<Timeline>>,
    /// The most valuable first.
    pub advice: Vec<Advice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from_ad: Option<Box<AdFacts>>,
}

/// The part of a running HTCondor job's view that its slot must hear of soonest.
#[derive(Serialize, Deserialize)]
pub struct DiskUsage {
    pub slot: String,
    pub bytes: Option<u64>,
    pub peak_bytes: Option<u64>,
}

impl DiskUsage {
    pub fn of(job: &JobView) -> Option<Self> {
        Some(Self {
            slot: job.busy_slot()?.into(),
            bytes: job.sample.disk.bytes,
            peak_bytes: job.sample.disk.peak_bytes,
        })
    }
}

impl JobView {
    pub fn has_final_figures(&self) -> bool {
        self.from_ad.as_ref().map_or(self.is_final, |ad| ad.is_final)
    }

    /// The time in which the job could run.
    pub fn runnable_seconds(&self) -> Option<f64> {
        Some((self.run_seconds? - self.suspended_seconds.unwrap_or(0.0)).max(0.0))
    }

    /// The runnable time that the job's CPU time is of.
    pub fn cpu_measured_seconds(&self) -> Option<f64> {
        let part = self.from_ad.as_ref().and_then(|ad| ad.cpu_measured_seconds);
        part.or(self.runnable_seconds()).filter(|&seconds| seconds > 0.0)
    }

    /// How many CPUs the job used on average.
    pub fn average_cpus(&self) -> Option<f64> {
        // A cgroup can go before its last seconds have been read, and the probes' samples have those.
        let sampled = self.sample.numa.cpu_seconds.iter().flatten().sum::<f64>();
        let cpu_seconds = self.sample.cpu_seconds?;
        Some(if sampled > 1.1 * cpu_seconds { sampled } else { cpu_seconds } / self.cpu_measured_seconds()?)
    }
    /// Makes the view show this order, or no eviction, whatever its snapshot said.
    pub fn take_order(&mut self, order: Option<&EvictionOrder>) {
        self.eviction = order.map(|order| order.verdict.action);
        self.eviction_at_once = order.is_some_and(|order| order.at_once);
        self.eviction_retired = order.is_some_and(|order| order.is_retired);
        self.verdict = order.map(|order| order.verdict.clone()).or(self.verdict.take());
    }

    /// The job's HTCondor slot, until the job has ended.
    pub fn busy_slot(&self) -> Option<&str> {
        self.identity
            .slot
            .as_deref()
            .filter(|_| self.identity.source == Source::Htcondor && self.state != JobState::Ended)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum JobState {
    /// The job's scheduler has started no process for it yet.
    Starting,
    #[default]
    Running,
    Frozen,
    Unguarded,
    Ended,
}

impl JobState {
    pub fn name(self) -> &'static str {
        self.into()
    }
}
