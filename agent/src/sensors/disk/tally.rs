//! Adds up a scratch directory by paced walks, in bounded memory, where a ledger cannot be kept.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use super::{
    directory,
    extents::Extents,
    root::Root,
    walker::{Step, Walker},
};

const ENTRIES_PER_ROUND: u64 = 20_000;
const REST_PER_ENTRY: Duration = Duration::from_micros(250);
const LONGEST_REST: Duration = Duration::from_secs(30);
/// Past this many files with several names, each name counts for its share.
const MAX_LINKED_FILES: usize = 1 << 20;

#[derive(Clone, Copy, Default)]
pub struct Total {
    pub bytes: u64,
    pub speculative_bytes: u64,
    pub files: u64,
    pub entries: u64,
}

#[derive(Default)]
pub struct Tally {
    walker: Option<Walker>,
    so_far: Total,
    linked: HashSet<u64>,
    extents: Option<Extents>,
    rests_until: Option<Instant>,
    pub last: Option<Total>,
}

impl Tally {
    pub fn is_walking(&self) -> bool {
        self.walker.is_some()
    }

    pub fn hurry(&mut self) {
        self.rests_until = None;
    }

    /// Does one round's work. Returns true if a walk ended in it.
    pub fn round(&mut self, root: &Root, now: Instant) -> bool {
        self.start(root, now, None);
        self.advance(root, now).is_some()
    }

    /// False while it walks or rests. The walk adds each file to `extents`.
    pub fn start(&mut self, root: &Root, now: Instant, extents: Option<Extents>) -> bool {
        let may_start = self.walker.is_none() && self.rests_until.is_none_or(|until| now >= until);
        if may_start {
            self.walker = root.walker();
            self.extents = extents;
            self.so_far =
                Total { bytes: directory::measure_self(&root.handle).unwrap_or_default().bytes, ..Total::default() };
        }
        may_start
    }

    /// Gives what the walk has found, if it ends in this round.
    pub fn advance(&mut self, root: &Root, now: Instant) -> Option<(Total, Option<Extents>)> {
        let walker = self.walker.as_mut()?;
        for _ in 0..ENTRIES_PER_ROUND {
            match walker.step() {
                Step::Entry { name, node, .. } => {
                    self.so_far.entries += 1;
                    let mut share = 1;
                    if node.is_directory {
                        walker.descend(&name, node.inode);
                    } else if self.linked.contains(&node.inode) {
                        continue;
                    } else if node.links > 1 && self.linked.len() < MAX_LINKED_FILES {
                        self.linked.insert(node.inode);
                    } else {
                        share = node.links.max(1).into();
                    }
                    if let Some(extents) = self.extents.as_mut().filter(|_| !node.is_directory && node.bytes > 0)
                        && let Some(file) = walker.open_file(&name)
                    {
                        extents.add_file(file);
                    }
                    self.so_far.files += u64::from(!node.is_directory);
                    self.so_far.bytes += node.bytes / share;
                    self.so_far.speculative_bytes += root.speculative_bytes(node) / share;
                }
                Step::Listed(_) => {}
                // Part of a tree is still a lower bound.
                Step::Done | Step::Lost => {
                    let rest = REST_PER_ENTRY.saturating_mul(self.so_far.entries.try_into().unwrap_or(u32::MAX));
                    let found = (self.so_far, self.extents.take());
                    *self = Self {
                        last: Some(self.so_far),
                        rests_until: Some(now + rest.min(LONGEST_REST)),
                        ..Self::default()
                    };
                    return Some(found);
                }
            }
        }
        None
    }

    /// Whether the last walk saw the tree at one moment, near enough.
    pub fn is_current(&self) -> bool {
        self.last.is_some_and(|total| total.entries < ENTRIES_PER_ROUND)
    }
}
