//! One run of a scheduler's job, with any number of cgroups, at once and in turn.

use std::time::Duration;

use super::{member::Member, record::Past};
use crate::{
    config::Config,
    model::{CgroupId, Forks, IdSet, JobKey, JobSpec, Numa, Sample, Sign, Source},
};

/// Where a job is in its life. Only `lifecycle` changes it. docs/architecture.md draws the ways through.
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
        totals.forks.peak = totals.forks.peak.max(sample.forks.peak);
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
            sample.forks.peak = sample.forks.peak.max(part.forks.peak);
        }
        if let Some(totals) = &self.past.totals {
            sample.merge_totals(totals, Sign::Plus);
            sample.forks.peak = sample.forks.peak.max(totals.forks.peak);
        }
        sample.forks.peak = sample.forks.peak.max(self.sample.forks.peak).max(sample.forks.live);
        sample.disk = std::mem::take(&mut self.sample.disk);
        self.sample = sample;
    }
}

/// Levels fall to zero, and its last limits stay. The caller adds the totals.
fn with_no_process(last: &Sample) -> Sample {
    Sample {
        forks: Forks { live: Some(0), limit: last.forks.limit, ..Forks::default() },
        memory_bytes: last.memory_bytes.and(Some(0)),
        numa: Numa { cpu_seconds: None, ..last.numa.clone() },
        shape: last.shape,
        ..Sample::default()
    }
}
