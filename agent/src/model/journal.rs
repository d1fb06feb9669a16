use serde::{Deserialize, Serialize};

use super::{Check, Identity, JobView, Memory, Mode, Verdict};

/// One line of the journal.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// Seconds since the epoch.
    pub time: u64,
    pub event: Event,
    pub mode: Mode,
    /// `slotguard`, `htcondor`, `alertmanager`, `job` or an admin's name.
    pub actor: String,
    pub detail: String,
    pub verdict: Option<Verdict>,
    pub job: JobView,
    pub checks: Vec<Check>,
}

impl Entry {
    /// An earlier release left out how long the job had run, which its start tells for some.
    pub fn into_job(self) -> JobView {
        let since_start = self.job.identity.started_at.map(|start| self.time.saturating_sub(start) as f64);
        let is_earlier = self.job.sample.memory == Memory::default();
        JobView { run_seconds: self.job.run_seconds.or(since_start.filter(|_| is_earlier)), ..self.job }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Event {
    Verdict,
    Pardon,
    Moved,
    Overdue,
    /// One of a pilot's payloads was a fork bomb.
    Payload,
    Ended,
}

impl Event {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// Which entries are wanted. The default is all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct EntryFilter {
    /// A job id, a global job id or a slot name.
    pub job: Option<String>,
    /// Seconds since the epoch.
    pub since: u64,
    pub rule: Option<String>,
    pub owner: Option<String>,
}

impl EntryFilter {
    pub fn of_job(name: Option<&str>) -> Self {
        Self { job: name.map(String::from), ..Self::default() }
    }

    pub fn admits(&self, time: u64, job: &Identity, verdict: Option<&Verdict>) -> bool {
        time >= self.since
            && self.job.as_ref().is_none_or(|name| job.answers_to(name))
            && self.owner.as_ref().is_none_or(|owner| job.owner.as_ref() == Some(owner))
            && self.rule.as_ref().is_none_or(|rule| verdict.is_some_and(|verdict| verdict.rule.name() == rule))
    }
}

/// A record or a journal entry, as it is written.
#[derive(Serialize, Deserialize)]
pub struct Stored<T> {
    pub version: u32,
    #[serde(flatten)]
    pub content: T,
}
