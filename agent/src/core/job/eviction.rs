//! How far one job's eviction has come.

use std::time::Duration;

use crate::{
    core::messages::Tracked,
    model::{Eviction, Failure},
};

#[derive(Default)]
pub struct JobEviction {
    /// `None` while the job is not being evicted.
    pub request: Option<Box<Tracked<Eviction>>>,
    /// When this agent, or an earlier one, began the eviction.
    pub since: Option<Duration>,
    /// The job has had all the retirement that it gets.
    pub is_retired: bool,
    pub is_overdue: bool,
}

impl JobEviction {
    pub fn wanted(&self) -> Option<&Eviction> {
        self.request.as_deref().map(Tracked::wanted)
    }

    pub fn failure(&self) -> Option<Failure> {
        Some(Failure { cause: self.request.as_ref()?.failure()?.into(), change: "eviction".into() })
    }

    /// Begins the eviction, changes it, or with `None` withdraws it.
    pub fn set(&mut self, eviction: Option<Eviction>, now: Duration) {
        match (&mut self.request, eviction) {
            (_, None) => *self = Self::default(),
            (Some(request), Some(eviction)) => request.want(eviction),
            (None, Some(eviction)) => {
                self.request = Some(Tracked::new(eviction).into());
                self.since.get_or_insert(now);
            }
        }
    }

    pub fn finish(&mut self, eviction: Eviction, result: Result<(), String>, now: Duration) {
        if let Some(request) = &mut self.request {
            request.finish(eviction, result, now);
        }
    }
}
