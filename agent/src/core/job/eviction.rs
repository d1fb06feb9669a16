//! How far one job's eviction has come.

use std::time::Duration;

use crate::{
    core::messages::Tracked,
    model::{Eviction, EvictionOrder, Failure},
};

#[derive(Default)]
pub struct JobEviction {
    /// `None` while the job is not being evicted.
    pub wanted: Option<Eviction>,
    /// When this agent, or an earlier one, began the eviction.
    pub since: Option<Duration>,
    /// What the job's scheduler is being asked to do, if it evicts.
    pub order: Option<Box<Tracked<EvictionOrder>>>,
    pub is_overdue: bool,
}

impl JobEviction {
    /// Whether the job has had all the retirement that it gets.
    pub fn is_retired(&self) -> bool {
        self.order.as_ref().is_some_and(|order| order.wanted().is_retired)
    }

    pub fn failure(&self) -> Option<Failure> {
        Some(Failure { cause: self.order.as_ref()?.failure()?.into(), change: "eviction".into() })
    }
}
