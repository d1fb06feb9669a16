//! When a snapshot is due, and what of the last one can be used again.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use crate::model::{JobKey, JobView};

/// A burst of events makes one snapshot, not one each.
const AT_MOST_EVERY: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Publisher {
    views: BTreeMap<JobKey, Arc<JobView>>,
    published_at: Option<Duration>,
    is_stale: bool,
    is_urgent: bool,
    changes: u64,
}

impl Publisher {
    pub fn note_change(&mut self, key: JobKey) {
        self.views.remove(&key);
        self.is_stale = true;
    }

    /// For what a scheduler should hear of at once.
    pub fn note_news(&mut self) {
        (self.is_stale, self.changes) = (true, self.changes + 1);
    }

    pub fn changes(&self) -> u64 {
        self.changes
    }

    /// At the end of this step.
    pub fn publish_now(&mut self) {
        self.is_urgent = true;
    }

    pub fn due_at(&self) -> Option<Duration> {
        self.is_stale.then(|| self.published_at.map_or(Duration::ZERO, |then| then + AT_MOST_EVERY))
    }

    /// Gives the views that still hold, if a snapshot is to be made now.
    pub fn begin(&mut self, now: Duration) -> Option<BTreeMap<JobKey, Arc<JobView>>> {
        std::mem::take(&mut self.is_urgent).then(|| {
            (self.is_stale, self.published_at) = (false, Some(now));
            std::mem::take(&mut self.views)
        })
    }

    pub fn keep(&mut self, views: BTreeMap<JobKey, Arc<JobView>>) {
        self.views = views;
    }
}
