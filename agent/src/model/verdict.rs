use std::{borrow::Cow, time::Duration};

use serde::{Deserialize, Serialize};

use super::Identity;

/// The name of one of `policy`'s rules, or of a verdict that no rule gives.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Rule(Cow<'static, str>);

impl Rule {
    /// Another job of its gang was evicted.
    pub const GANG: Self = Self::named("gang");
    pub const ADMIN: Self = Self::named("admin");

    pub const fn named(name: &'static str) -> Self {
        Self(Cow::Borrowed(name))
    }

    pub fn name(&self) -> &str {
        &self.0
    }
}

/// Ordered from mildest to hardest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Action {
    Off,
    Report,
    Throttle,
    Requeue,
    Hold,
}

impl Action {
    pub const TAKEN: [Self; 4] = [Self::Report, Self::Throttle, Self::Requeue, Self::Hold];

    pub fn evicts(self) -> bool {
        self >= Self::Requeue
    }

    /// Turns an eviction into a report, for readings that an honest job could give too.
    pub fn short_of_eviction(self) -> Self {
        if self.evicts() { Self::Report } else { self }
    }

    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    pub rule: Rule,
    pub action: Action,
    /// Tells the job's owner what was seen, what the limit is, and what to do.
    pub reason: String,
}

/// One rule's reading of a job against its threshold, in words.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Check {
    pub rule: Rule,
    pub action: Action,
    pub reading: String,
    pub threshold: String,
}

/// How a job is being ended.
#[derive(Clone, Debug, PartialEq)]
pub struct Eviction {
    pub verdict: Verdict,
    /// Frozen, with no retirement time and no soft kill.
    pub at_once: bool,
    /// The scheduler may let the job run on for this long at most.
    pub max_retirement: Option<Duration>,
}

/// What a scheduler is asked to do in order to end one run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EvictionOrder {
    pub job: Identity,
    /// Its action says whether to hold or to requeue the job, and its reason is for the owner.
    pub verdict: Verdict,
    /// The job is frozen, so it gets no retirement time and no soft kill.
    pub at_once: bool,
    /// The job has had all the retirement that it gets. It still gets the soft kill.
    pub is_retired: bool,
}
