//! One run of a scheduler's job, with any number of cgroups, at once and in turn.

use std::{cell::OnceCell, collections::BTreeMap, sync::Arc, time::Duration};

use super::{
    assessment::Assessment,
    cpus::{JobCpus, Loan},
    eviction::JobEviction,
    gpu_monitor::GpuMonitor,
    member::Member,
    mount_loads::MountLoad,
    phase::Phase,
    pilot::Pilot,
    scratch::FollowedScratch,
};
use crate::{
    config::Config,
    core::record::{JobRecord, Past},
    model::{
        Abilities, CgroupId, Forks, GpuUse, IdSet, Identity, JobKey, JobSpec, JobView, Memory, Numa, Occupancy, Permit,
        Sample, Sign, Source,
    },
};

pub struct Job {
    pub key: JobKey,
    /// Counts the jobs in the order found, with no gaps, to spread their readings evenly.
    pub number: usize,
    pub phase: Phase,
    /// A guess until the job is named.
    pub spec: JobSpec,
    /// What the job's scheduler does for it.
    pub abilities: Abilities,
    /// The scheduler calls the job a pilot, whatever the config's `[pilots]` say.
    is_called_a_pilot: bool,
    /// The time of the last question to which the scheduler answered with this job.
    pub confirmed_at: Option<Duration>,
    pub past: Past,
    /// The job's cgroups, the oldest first.
    pub members: Vec<Member>,

    /// The sum of the job's past and its members.
    pub sample: Box<Sample>,
    /// The time of that sample. `None` if the job ended unseen while no agent ran.
    pub read_at: Option<Duration>,
    pub gpu_read_at: Option<Duration>,
    gpu_monitor: GpuMonitor,
    pub scratch: Option<FollowedScratch>,
    /// By mount.
    pub mount_loads: BTreeMap<String, MountLoad>,

    pub cpus: JobCpus,
    pub loan: Loan,
    /// The job's own CPUs when it last had a cgroup, for its final report.
    pub last_cpus: Option<IdSet>,
    pub permits: Vec<Permit>,

    pub assessment: Assessment,
    /// The job is the one that must go from its nearly full volume.
    pub must_make_room: bool,
    pub pilot: Option<Box<Pilot>>,
    pub eviction: JobEviction,

    /// What was last published, until something about the job changes.
    pub view: OnceCell<Arc<JobView>>,
}

impl Job {
    /// Makes a job from the record of an earlier agent, or from an empty one. The caller attaches its cgroups.
    pub fn new(key: JobKey, phase: Phase, record: JobRecord) -> Box<Self> {
        let identity = record.identity.unwrap_or(Identity { source: record.source, ..Identity::default() });
        let mut sample = Box::new(Sample { memory: record.memory_peaks, ..Sample::default() });
        sample.disk.peak_bytes = record.peak_disk_bytes;
        Box::new(Self {
            key,
            number: 0,
            phase,
            spec: JobSpec { identity, ..JobSpec::default() },
            abilities: Abilities::default(),
            is_called_a_pilot: false,
            confirmed_at: None,
            past: record.past,
            members: Vec::new(),
            sample,
            read_at: None,
            gpu_read_at: None,
            gpu_monitor: GpuMonitor::default(),
            scratch: None,
            mount_loads: BTreeMap::new(),
            cpus: JobCpus { record: record.placement, ..JobCpus::default() },
            loan: Loan::default(),
            last_cpus: None,
            permits: record.permits,
            assessment: Assessment::new(record.judgement),
            must_make_room: false,
            pilot: None,
            eviction: JobEviction { since: record.evicting_since, ..JobEviction::default() },
            view: OnceCell::new(),
        })
    }

    pub fn record(&self) -> JobRecord {
        JobRecord {
            source: self.source(),
            identity: self.is_named().then(|| self.spec.identity.clone()),
            past: self.past.clone(),
            members: self.members.iter().map(|member| member.record().clone()).collect(),
            judgement: self.assessment.judgement.clone(),
            evicting_since: self.eviction.since,
            placement: self.cpus.record.clone(),
            permits: self.permits.clone(),
            peak_disk_bytes: self.sample.disk.peak_bytes,
            memory_peaks: self.sample.memory.peaks(),
        }
    }

    pub fn source(&self) -> Source {
        self.spec.identity.source
    }

    /// The job's id, or else its cgroup, for messages.
    pub fn name(&self) -> &str {
        self.spec.identity.id.as_deref().unwrap_or(&self.past.path)
    }

    pub fn is_named(&self) -> bool {
        self.past.named_at.is_some()
    }

    /// Whether the job has cgroups, and this agent has been told who it is and what it was given.
    pub fn is_known(&self) -> bool {
        self.is_named() && matches!(self.phase, Phase::Starting | Phase::Running | Phase::Confirming { .. })
    }

    pub fn is_recovered(&self) -> bool {
        matches!(self.phase, Phase::Recovered { .. })
    }

    pub fn is_in_doubt(&self) -> bool {
        matches!(self.phase, Phase::Confirming { .. })
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Over { .. } | Phase::Ended { .. })
    }

    pub fn is_journalled(&self) -> bool {
        matches!(self.phase, Phase::Ended { .. })
    }

    /// Whether the job has cgroups, and each has been read.
    pub fn is_read(&self) -> bool {
        !self.members.is_empty() && self.members.iter().all(|member| member.reading().is_some())
    }

    /// Whether a process has come from outside, and the scheduler has not yet said whose it is.
    pub fn has_arrivals(&self) -> bool {
        self.members.iter().any(Member::has_arrivals)
    }

    /// Whether the job's launcher has said that it is over, and it has been read since.
    pub fn has_exited(&self) -> bool {
        self.members.iter().any(|member| member.exited_at.is_some_and(|time| member.is_read_since(time)))
    }

    /// Whether the job has chosen its CPUs or memory itself, or needs to stay beside a GPU.
    pub fn is_immovable(&self) -> bool {
        self.cpus.record.is_immovable || self.sample.details.has_set_affinity || !self.spec.gpus.is_empty()
    }

    /// Whether the probes lack an entry for one of the job's cgroups.
    pub fn is_unprobed(&self) -> bool {
        self.members.iter().filter_map(Member::reading).any(|reading| !reading.is_registered)
    }

    pub fn cgroups(&self) -> Vec<CgroupId> {
        self.members.iter().map(Member::id).collect()
    }

    pub fn member_mut(&mut self, cgroup: CgroupId) -> Option<&mut Member> {
        self.members.iter_mut().find(|member| member.id() == cgroup)
    }

    pub fn attach(&mut self, member: Member) {
        if self.members.is_empty() {
            self.past.path = member.path().into();
        }
        self.members.push(member);
    }

    pub fn detach(&mut self, cgroup: CgroupId) -> Option<Member> {
        let member = self.members.remove(self.members.iter().position(|member| member.id() == cgroup)?);
        self.past.path = self.members.first().unwrap_or(&member).path().into();
        Some(member)
    }

    pub fn set_spec(&mut self, spec: JobSpec, config: &Config) {
        self.is_called_a_pilot = spec.pilot;
        self.spec = spec;
        self.reconfigure(config);
    }

    pub fn reconfigure(&mut self, config: &Config) {
        self.spec.pilot = self.is_called_a_pilot || config.pilots.include(&self.spec.identity);
    }

    /// Keeps the totals of a cgroup that the job leaves, or of another job that has turned out to be this one.
    pub fn add_to_its_past(&mut self, sample: &Sample) {
        let totals = self.past.totals.get_or_insert_default();
        totals.merge_totals(sample, Sign::Plus);
        totals.keep_peaks(sample);
    }

    /// Works out [`Self::sample`] afresh. While some cgroup is unread, the last sum stays, so that no total falls.
    pub fn sum_up(&mut self) {
        if !self.is_read() && !self.members.is_empty() {
            return;
        }
        let mut parts = self.members.iter().filter_map(Member::sample);
        let mut sample = parts.next().unwrap_or_else(|| with_no_process(&self.sample).into());
        for part in parts {
            sample.merge_totals(&part, Sign::Plus);
            sample.add_levels(&part);
            sample.keep_peaks(&part);
        }
        if let Some(totals) = &self.past.totals {
            sample.merge_totals(totals, Sign::Plus);
            sample.keep_peaks(totals);
        }
        sample.keep_peaks(&self.sample);
        sample.forks.peak = sample.forks.peak.max(sample.forks.live);
        let memory = &mut sample.memory;
        memory.peak_used_bytes = memory.peak_used_bytes.max(memory.used_bytes);
        // The peak with the cache is read less often than the one without, and can never be less.
        memory.peak_bytes = memory.peak_bytes.map(|bytes| bytes.max(memory.peak_used_bytes.unwrap_or(0)));
        sample.disk = std::mem::take(&mut self.sample.disk);
        sample.gpu = self.sample.gpu;
        mark_writes_outside_scratch(&mut sample);
        self.sample = sample;
        if !self.is_recovered() || self.members.iter().any(|member| member.is(Occupancy::Populated)) {
            self.read_at = self.members.iter().map(Member::read_at).fold(self.read_at, Option::max);
        }
    }

    /// The scheduler drops the monitor's figures as the job ends, so the last known utilization is kept.
    pub fn take_gpu_use(&mut self, gpu: Option<GpuUse>, at: Duration) {
        let Some(gpu) = gpu else { return };
        self.gpu_monitor.take_average(gpu.utilization, at);
        let utilization = gpu.utilization.or(self.sample.gpu.and_then(|last| last.utilization));
        let busy_seconds = gpu.busy_seconds.filter(|_| self.gpu_monitor.is_alive(at));
        self.sample.gpu = Some(GpuUse { utilization, busy_seconds, ..gpu });
        self.gpu_read_at = Some(at);
    }
}

/// The probes tell writes outside scratch only on the file system that holds scratch. Any other file system of the
/// host's is outside as a whole.
fn mark_writes_outside_scratch(sample: &mut Sample) {
    let Some(scratch) = sample.disk.space.map(|space| space.device) else { return };

    for volume in sample.io.volumes.iter_mut().flatten() {
        let is_elsewhere = volume.write_bytes > 0 && volume.host_device.is_some_and(|device| device != scratch);
        volume.outside_scratch = volume.outside_scratch.max(Some(is_elsewhere));
    }
}

/// The sample of a job with no cgroup: its levels are zero, and its last limits stay. The caller adds the totals.
fn with_no_process(last: &Sample) -> Sample {
    Sample {
        forks: Forks { live: Some(0), limit: last.forks.limit, ..Forks::default() },
        memory_bytes: last.memory_bytes.and(Some(0)),
        memory: Memory {
            used_bytes: last.memory.used_bytes.and(Some(0)),
            cache_bytes: last.memory.cache_bytes.and(Some(0)),
            limit_bytes: last.memory.limit_bytes,
            ..Memory::default()
        },
        numa: Numa { cpu_seconds: None, ..last.numa.clone() },
        shape: last.shape,
        ..Sample::default()
    }
}
