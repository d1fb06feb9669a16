//! Makes shared blocks count once, on a file system with reflinks.
//!
//! A file does not change when it is cloned, so no event names it, and only a walk can tell what is shared. Walks are
//! rare while the job is within its limit. Past it, nothing is held against the job that two walks have not found.

use std::time::{Duration, Instant};

use super::{extents::Extents, root::Root, tally::Tally, unlinked::Unlinked};

/// Within the limit. It makes the walks a few thousandths of a CPU.
const REST_PER_ENTRY: Duration = Duration::from_millis(10);
/// Less growth than this, and than a hundredth, is not worth a walk.
const SMALL_GROWTH: u64 = 1 << 20;

/// What a round has found, with each file counted in full.
#[derive(Clone, Copy)]
pub struct Usage {
    pub bytes: u64,
    pub is_over_the_limit: bool,
    pub has_changed: bool,
    /// The job has ended.
    pub is_last: bool,
}

#[derive(Default)]
pub struct Sharing {
    tally: Tally,
    is_wanted: bool,
    bytes_at_last_walk: u64,
    rests_until: Option<Instant>,
    /// Counted more than once, as of the last walk.
    pub repeated_bytes: u64,
    /// What the last two walks found the job to hold, since it passed its limit. A clone made in mid-walk can count twice.
    found: [Option<u64>; 2],
    is_urgent: bool,
}

impl Sharing {
    pub fn round(&mut self, root: &Root, unlinked: &Unlinked, usage: Usage, now: Instant) {
        let has_grown = usage.bytes > self.bytes_at_last_walk + SMALL_GROWTH.max(self.bytes_at_last_walk / 100);
        self.bytes_at_last_walk = self.bytes_at_last_walk.min(usage.bytes);
        self.is_urgent = usage.is_over_the_limit;
        self.is_wanted |= has_grown || (usage.has_changed && (self.repeated_bytes > 0 || self.is_urgent));
        if !self.is_urgent {
            self.found = [None; 2];
        }
        let has_rested = self.is_urgent || usage.is_last || self.rests_until.is_none_or(|until| now >= until);
        let is_due = self.tally.is_walking() || (self.has_work() && has_rested);
        if !is_due {
            return;
        }
        if usage.is_last || (self.is_urgent && self.found[1].is_none()) {
            self.tally.hurry();
        }
        if self.tally.start(root, now, Some(Extents::default())) {
            self.is_wanted = false;
            self.bytes_at_last_walk = usage.bytes;
        }
        if let Some((total, Some(mut extents))) = self.tally.advance(root, now) {
            unlinked.open_files().for_each(|file| extents.add_file(file));
            let nameless: u64 = unlinked.files().map(|file| file.bytes).sum();
            self.repeated_bytes = extents.repeated_bytes;
            let held = (total.bytes + nameless).saturating_sub(total.speculative_bytes + self.repeated_bytes);
            self.found = [self.is_urgent.then_some(held), self.found[0]];
            self.rests_until = Some(now + REST_PER_ENTRY.saturating_mul(total.entries.try_into().unwrap_or(u32::MAX)));
        }
    }

    /// The most that may be held against the job.
    pub fn confirm(&self, bytes: u64) -> u64 {
        match self.found {
            _ if !self.is_urgent => bytes.saturating_sub(self.repeated_bytes),
            [Some(last), Some(earlier)] => bytes.min(last).min(earlier),
            _ => 0,
        }
    }

    pub fn has_work(&self) -> bool {
        let has_risen = self.found[1].is_none() || self.found[0] > self.found[1];
        self.is_wanted || self.tally.is_walking() || (self.is_urgent && has_risen)
    }
}
