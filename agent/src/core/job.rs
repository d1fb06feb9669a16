//! One run of a scheduler's job, with any number of cgroups, at once and in turn.

use std::time::Duration;

use super::gpu_monitor::GpuMonitor;
use super::{input::Now, member::Member, record::Past, turns::TICK};
use crate::{
    config::Config,
    model::{CgroupId, Forks, GpuUse, IdSet, JobKey, JobSpec, Memory, Numa, Occupancy, Sample, Sign, Source},
};

/// Where a job is in its life. Only `lifecycle` changes it. docs/contributing/architecture.md draws the ways through.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// Its cgroup has had no process yet.
    Starting,
    /// It runs under the limits of a guess, until its scheduler names it.
    Unnamed {
        since: Duration,
    },
    /// An earlier agent knew it. What that one decided stands until the scheduler confirms who it is.
    Recovered {
        since: Duration,
    },
    Running,
    /// A process has come from outside, and may be the slot's next job. It is not judged until its scheduler has said.
    Confirming {
        since: Duration,
    },
    /// It has no cgroup, but its scheduler may start it again, as after a checkpoint.
    Empty {
        since: Duration,
    },
    /// Its cgroup went before it was named. Its scheduler's history may yet name it.
    EmptyUnnamed {
        since: Duration,
    },
    /// Its scheduler is done with it. Its end waits for any unnamed cgroup that could be its last.
    Over {
        since: Duration,
    },
    /// It is in the journal, and kept for one last scrape.
    Ended {
        at: Duration,
    },
}

pub struct Job {
    pub key: JobKey,
    /// In the order found, with no gaps.
    pub number: usize,
    pub phase: Phase,
    /// A guess until it is named.
    pub spec: JobSpec,
    /// By its scheduler, whatever the config's `[pilots]` say.
    pub is_called_a_pilot: bool,
    /// When its scheduler was last asked and listed it.
    pub confirmed_at: Option<Duration>,
    /// Its own CPUs when it last had a cgroup, for its final report.
    pub last_cpus: Option<IdSet>,
    pub past: Past,
    /// Oldest first.
    pub members: Vec<Member>,
    /// The sum of its past and its members.
    pub sample: Box<Sample>,
    /// The time of that sample, unless the job ended unseen while no agent ran.
    pub read_at: Option<Duration>,
    pub gpu_read_at: Option<Duration>,
    pub gpu_monitor: GpuMonitor,
}

impl Job {
    pub fn source(&self) -> Source {
        self.spec.identity.source
    }

    pub fn is_named(&self) -> bool {
        self.past.named_at.is_some()
    }

    /// It is known who is in its cgroups, and what they were given.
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

    /// It has cgroups, and each has been read.
    pub fn is_read(&self) -> bool {
        !self.members.is_empty() && self.members.iter().all(|member| member.reading().is_some())
    }

    pub fn cgroups(&self) -> Vec<CgroupId> {
        self.members.iter().map(Member::id).collect()
    }

    /// For messages.
    pub fn name(&self) -> &str {
        self.spec.identity.id.as_deref().unwrap_or(&self.past.path)
    }

    pub fn set_spec(&mut self, spec: JobSpec, config: &Config) {
        (self.is_called_a_pilot, self.spec) = (spec.pilot, spec);
        self.reconfigure(config);
    }

    pub fn reconfigure(&mut self, config: &Config) {
        self.spec.pilot = self.is_called_a_pilot || config.pilots.include(&self.spec.identity);
    }

    /// Of a cgroup that it leaves, or of another job that has turned out to be this one.
    pub fn add_to_its_past(&mut self, sample: &Sample) {
        let totals = self.past.totals.get_or_insert_default();
        totals.merge_totals(sample, Sign::Plus);
        totals.keep_peaks(sample);
    }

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
        sample.memory.peak_used_bytes = sample.memory.peak_used_bytes.max(sample.memory.used_bytes);
        // The peak with the cache is read less often than the one without, and is never less.
        sample.memory.peak_bytes =
            sample.memory.peak_bytes.map(|bytes| bytes.max(sample.memory.peak_used_bytes.unwrap_or(0)));
        (sample.disk, sample.gpu) = (std::mem::take(&mut self.sample.disk), self.sample.gpu);
        mark_writes_outside_scratch(&mut sample);
        self.sample = sample;
        if !self.is_recovered() || self.members.iter().any(|member| member.is(Occupancy::Populated)) {
            self.read_at = self.members.iter().map(Member::read_at).fold(self.read_at, Option::max);
        }
    }

    /// The monitor's figures go as the job ends, so its last stay.
    pub fn take_gpu_use(&mut self, gpu: Option<GpuUse>, at: Duration) {
        let Some(gpu) = gpu else { return };
        let utilization = gpu.utilization.or(self.sample.gpu.and_then(|last| last.utilization));
        let is_alive = self.gpu_monitor.is_alive(gpu.utilization, at);
        let busy_seconds = gpu.busy_seconds.filter(|_| is_alive);
        (self.sample.gpu, self.gpu_read_at) = (Some(GpuUse { utilization, busy_seconds, ..gpu }), Some(at));
    }

    /// For as long as its totals have added up.
    pub fn run_seconds(&self, now: Now) -> Option<f64> {
        let start = match self.past.is_adopted {
            true => now
                .uptime
                .saturating_sub(Duration::from_secs(now.epoch_seconds.saturating_sub(self.spec.identity.started_at?))),
            // Its first process is seen up to a tick late.
            false => self.past.began?.saturating_sub(TICK).max(self.past.found_at),
        };
        Some(self.read_at?.saturating_sub(start).as_millis() as f64 / 1000.0)
    }
}

/// The probes tell that for the file system which holds scratch. Any other of the host's is outside as a whole.
fn mark_writes_outside_scratch(sample: &mut Sample) {
    let Some(scratch) = sample.disk.space.map(|space| space.device) else { return };

    for volume in sample.io.volumes.iter_mut().flatten() {
        let is_elsewhere = volume.write_bytes > 0 && volume.host_device.is_some_and(|device| device != scratch);
        volume.outside_scratch = volume.outside_scratch.max(Some(is_elsewhere));
    }
}

/// Levels fall to zero, and its last limits stay. The caller adds the totals.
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
