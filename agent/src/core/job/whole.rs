//! One run of a scheduler's job, with any number of cgroups, at once and in turn.

use std::{cell::OnceCell, collections::BTreeMap, sync::Arc, time::Duration};

use super::{
    assessment::Assessment,
    cpus::{JobCpus, Loan},
    eviction::JobEviction,
    gpu_monitor::GpuMonitor,
    last_look::{LastDisk, LastLook},
    member::Member,
    mount_loads::MountLoad,
    phase::Phase,
    pilot::Pilot,
    profile::Profile,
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
    /// The turns in which the job last had each depth of reading, the deepest first.
    pub last_turns: Option<[usize; 3]>,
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
    pub profile: Box<Profile>,
    pub scratch: Option<FollowedScratch>,
    pub last_look: Option<LastLook>,
    /// The job's recent load on each watched mount, by mount point.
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
            last_turns: None,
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
            profile: Box::default(),
            scratch: None,
            last_look: None,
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

    pub fn awaits_its_last_disk_reading(&self) -> bool {
        self.last_look.is_some_and(|look| look.disk == LastDisk::Awaited)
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
        // Nearly every job has one cgroup, and a plain push would make room for four.
        self.members.reserve_exact(1);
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
        if self.abilities.has_steps {
            let limits = self.members.iter().filter_map(|member| member.reading()?.sample.details.memory_max);
            sample.details.memory_max = limits.max();
        }
        if let Some(totals) = &self.past.totals {
            sample.merge_totals(totals, Sign::Plus);
            sample.keep_peaks(totals);
        }
        sample.keep_peaks(&self.sample);
        sample.forks.peak = sample.forks.peak.max(sample.forks.live);
        let memory = &mut sample.memory;
        let used_bytes = memory.used_bytes.map(|bytes| bytes.saturating_add(memory.swap_bytes.unwrap_or(0)));
        memory.peak_used_bytes = memory.peak_used_bytes.max(used_bytes);
        memory.peak_possible_bytes =
            memory.peak_possible_bytes.map(|bytes| bytes.max(memory.peak_used_bytes.unwrap_or(0)));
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

    /// Takes what the scheduler says of the job's GPUs.
    pub fn take_gpu_use(&mut self, gpu: Option<GpuUse>, at: Duration) {
        gpu.into_iter().for_each(|gpu| self.gpu_monitor.take(gpu, at));
        self.show_gpu_use(self.profile.record.seconds());
    }

    /// The devices' own figures count, and the scheduler's only where those are lacking.
    pub fn show_gpu_use(&mut self, run_seconds: f64) {
        let given =
            (!self.spec.gpus.is_empty()).then(|| GpuUse { count: self.spec.gpus.len() as u32, ..GpuUse::default() });
        let Some(listed) = self.gpu_monitor.latest.or(given) else { return };
        let (own, at) = (&self.profile.record.gpus, self.read_at.unwrap_or_default());
        // The two totals have different starts, so a job's is always the same one.
        let (busy_seconds, read_at) = match own.read_at {
            Some(_) => (own.busy_seconds(at).map(|seconds| seconds * f64::from(listed.count)), own.read_at),
            None => (listed.busy_seconds, self.gpu_monitor.listed_at),
        };
        self.gpu_read_at = read_at;
        self.sample.gpu = Some(GpuUse {
            count: listed.count,
            utilization: own.utilization(run_seconds).or(listed.utilization),
            peak_memory_bytes: own.peak_memory_bytes,
            energy_joules: own.energy_joules(at),
            busy_seconds,
        });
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
            swap_bytes: last.memory.swap_bytes.and(Some(0)),
            limit_bytes: last.memory.limit_bytes,
            ..Memory::default()
        },
        numa: Numa { cpu_seconds: None, ..last.numa.clone() },
        shape: last.shape,
        ..Sample::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    fn using(forks: u64, bytes: u64) -> impl FnOnce(&mut Reading) {
        move |Reading { sample, .. }| {
            sample.forks = Forks { processes: Some(forks), live: Some(forks), limit: Some(100), ..Forks::default() };
            sample.memory_bytes = Some(2 * bytes);
            sample.memory = Memory {
                used_bytes: Some(bytes),
                cache_bytes: Some(bytes),
                peak_bytes: Some(1),
                limit_bytes: Some(999),
                ..Memory::default()
            };
            sample.numa = Numa { cpus: Some(ids("0")), cpu_seconds: Some(vec![1.0]), ..Numa::default() };
            sample.shape = Some(Shape::default());
        }
    }

    #[test]
    fn each_phase_says_what_may_be_done_with_the_job() {
        let since = at(START);
        for (phase, expected) in [
            (Phase::Starting, "known"),
            (Phase::Running, "known"),
            (Phase::Unnamed { since }, ""),
            (Phase::Empty { since }, ""),
            (Phase::Recovered { since }, "recovered"),
            (Phase::Confirming { since }, "known doubted"),
            (Phase::Over { since }, "ended"),
            (Phase::Ended { at: since }, "ended journalled"),
        ] {
            let job = job_in(1, phase);
            let facts = [
                (job.is_known(), "known"),
                (job.is_recovered(), "recovered"),
                (job.is_in_doubt(), "doubted"),
                (job.has_ended(), "ended"),
                (job.is_journalled(), "journalled"),
            ];
            assert_eq!(facts.iter().filter(|fact| fact.0).map(|fact| fact.1).collect::<Vec<_>>().join(" "), expected);
        }
        assert!(!job_with(1, |job| job.past.named_at = None).is_known());
        assert_eq!([job(1).name(), unnamed(2).name()], ["1.0", &path(2)]);
    }

    #[test]
    fn a_job_comes_back_from_its_record_with_all_that_was_decided_and_its_peaks() {
        let mut job = placed(1, "0");
        job.spec.identity.source = Source::Pattern;
        job.assessment.impose(verdict("hung", Action::Hold));
        job.eviction.since = Some(at(12));
        job.sample.disk.peak_bytes = Some(5);
        job.sample.memory.peak_used_bytes = Some(6);
        job.members.clear();
        assert_eq!(Job::new(job.key, job.phase, job.record()).record(), job.record());
        let unnamed = JobRecord { source: Source::Pattern, ..JobRecord::default() };
        assert_eq!(Job::new(job.key, job.phase, unnamed).source(), Source::Pattern);
    }

    #[test]
    fn a_job_is_the_sum_of_its_cgroups_and_its_past_and_waits_for_one_that_is_unread() {
        let mut job = job(1);
        read(&mut job, 11, using(5, 50));
        job.attach(unread_member(2));
        read(&mut job, 12, using(3, 30));
        assert_eq!((job.is_read(), job.sample.forks.processes, job.read_at), (false, Some(5), Some(at(11))));

        let mut second = reading(13, Occupancy::Populated);
        using(1, 10)(&mut second);
        job.add_to_its_past(&second.sample);
        job.member_mut(CgroupId(2)).unwrap().take_reading(second.into());
        job.sum_up();
        let Sample { forks, memory, .. } = &*job.sample;
        assert_eq!([forks.processes, forks.live, forks.peak], [5, 4, 5].map(Some));
        assert_eq!(
            ([memory.used_bytes, memory.peak_used_bytes, memory.peak_bytes], job.read_at),
            ([40, 50, 50].map(Some), Some(at(13)))
        );

        assert_eq!((job.cgroups(), &job.past.path), (vec![CgroupId(1), CgroupId(2)], &path(1)));
        assert_eq!((job.detach(CgroupId(1)).map(|member| member.id()), &job.past.path), (Some(CgroupId(1)), &path(2)));
    }

    #[test]
    fn steps_share_one_memory_limit_and_may_have_peaked_together() {
        let summed = |has_steps| {
            let mut job = job_with(1, |job| job.abilities.has_steps = has_steps);
            job.members = vec![unread_member(1), unread_member(2)];
            for (member, bytes) in job.members.iter_mut().zip([30, 50]) {
                let mut reading = reading(11, Occupancy::Populated);
                reading.sample.details.memory_max = Some(2 * bytes);
                reading.sample.memory.peak_possible_bytes = Some(bytes);
                member.take_reading(reading.into());
            }
            job.sum_up();
            [job.sample.details.memory_max, job.sample.memory.peak_possible_bytes]
        };
        assert_eq!([true, false].map(summed), [[Some(100), Some(80)], [Some(160), Some(80)]]);
    }

    #[test]
    fn a_job_with_no_cgroup_has_levels_of_zero_and_keeps_its_last_limits() {
        let mut job = job(1);
        read(&mut job, 11, using(5, 50));
        job.members.clear();
        job.sum_up();
        let Sample { forks, memory, memory_bytes, numa, shape, .. } = &*job.sample;
        assert_eq!([forks.live, *memory_bytes, memory.used_bytes, memory.cache_bytes], [Some(0); 4]);
        assert_eq!((forks.limit, memory.limit_bytes, shape.is_some()), (Some(100), Some(999), true));
        assert_eq!(*numa, Numa { cpus: Some(ids("0")), ..Numa::default() });
    }

    #[test]
    fn a_job_that_has_ended_while_no_agent_ran_has_no_time_of_reading() {
        let read_at = |phase, occupancy| {
            let mut job = job_in(1, phase);
            read(&mut job, 20, |reading| reading.occupancy = occupancy);
            job.read_at.is_some()
        };
        let recovered = Phase::Recovered { since: at(19) };
        assert!(read_at(recovered, Occupancy::Populated) && read_at(Phase::Running, Occupancy::Empty));
        assert!(!read_at(recovered, Occupancy::Empty));
    }

    #[test]
    fn a_write_to_another_of_the_hosts_file_systems_is_outside_scratch() {
        let is_outside = |write_bytes, host_device| {
            let mut job = job(1);
            job.sample.disk.space = Some(Space { device: 1, size_bytes: 9, free_bytes: 9 });
            let volume = VolumeIo { read_bytes: 1, write_bytes, host_device, ..VolumeIo::default() };
            read(&mut job, 11, |reading| reading.sample.io.volumes = Some(vec![volume]));
            job.sample.io.volumes.as_ref().unwrap()[0].outside_scratch.unwrap()
        };
        assert!(is_outside(1, Some(2)));
        assert_eq!([is_outside(0, Some(2)), is_outside(1, Some(1)), is_outside(1, None)], [false; 3]);
    }

    #[test]
    fn a_job_is_a_pilot_by_its_schedulers_word_or_the_sites_and_only_the_site_can_take_its_own_back() {
        let (naming_it, plain) = (enforcing("pilots.slots = ['slot1']"), enforcing(""));
        for is_called_a_pilot in [false, true] {
            let mut job = job(1);
            job.set_spec(JobSpec { pilot: is_called_a_pilot, ..spec(1) }, &naming_it);
            assert!(job.spec.pilot);
            job.reconfigure(&plain);
            assert_eq!(job.spec.pilot, is_called_a_pilot);
        }
    }

    #[test]
    fn a_job_is_tied_exited_or_unprobed_only_on_evidence() {
        let ties: [fn(&mut Job); 3] = [
            |job| job.cpus.record.is_immovable = true,
            |job| job.sample.details.has_set_affinity = true,
            |job| job.spec.gpus = vec!["gpu0".into()],
        ];
        assert_eq!((ties.map(|tie| job_with(1, tie).is_immovable()), job(1).is_immovable()), ([true; 3], false));

        let mut job = job_with(1, |job| job.members[0].exited_at = Some(at(11)));
        assert_eq!([job.has_exited(), job.is_unprobed(), job.has_arrivals()], [false; 3]);
        job.members[0].note_arrival(7, at(11));
        read(&mut job, 11, |reading| reading.is_registered = false);
        assert_eq!([job.has_exited(), job.is_unprobed(), job.has_arrivals()], [true; 3]);
    }

    #[test]
    fn the_busy_time_of_gpus_is_unknown_once_their_monitor_has_fallen_silent() {
        let mut job = job(1);
        let busy = [10, 69, 70].map(|second| {
            job.take_gpu_use(
                Some(GpuUse { count: 1, utilization: Some(0.5), busy_seconds: Some(5.0), ..GpuUse::default() }),
                at(second),
            );
            job.sample.gpu.unwrap().busy_seconds
        });
        assert_eq!((busy, job.gpu_read_at), ([Some(5.0), Some(5.0), None], Some(at(70))));
    }
}
