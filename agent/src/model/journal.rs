use serde::{Deserialize, Serialize};

use super::{Check, JobView, Memory, Mode, Verdict};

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

/// A record or a journal entry, as it is written.
#[derive(Serialize, Deserialize)]
pub struct Stored<T> {
    pub version: u32,
    #[serde(flatten)]
    pub content: T,
}
