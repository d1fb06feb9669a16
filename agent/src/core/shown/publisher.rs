//! When the next snapshot is due.

use std::time::Duration;

/// A burst of events makes one snapshot, and not one for each event.
const AT_MOST_EVERY: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Publisher {
    published_at: Option<Duration>,
    is_stale: bool,
    is_urgent: bool,
    changes: u64,
}

impl Publisher {
    pub fn note_change(&mut self) {
        self.is_stale = true;
    }

    /// Notes a change that a scheduler should hear of at once.
    pub fn note_news(&mut self) {
        self.is_stale = true;
        self.changes += 1;
    }

    /// How often there has been news.
    pub fn changes(&self) -> u64 {
        self.changes
    }

    /// Asks for a snapshot at the end of this step.
    pub fn publish_now(&mut self) {
        self.is_urgent = true;
    }

    pub fn due_at(&self) -> Option<Duration> {
        self.is_stale.then(|| self.published_at.map_or(Duration::ZERO, |then| then + AT_MOST_EVERY))
    }

    /// Returns true if the caller must make a snapshot now.
    pub fn begin(&mut self, now: Duration) -> bool {
        if !std::mem::take(&mut self.is_urgent) {
            return false;
        }
        self.is_stale = false;
        self.published_at = Some(now);
        true
    }
}
