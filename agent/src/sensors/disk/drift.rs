//! How far the slow check had to correct the ledger.

use std::collections::HashMap;

/// The check can meet a change before its event arrives, so a correction counts only if none follows in two rounds.
#[derive(Default)]
pub struct Drift {
    /// Corrections by inode, the latest round's first.
    suspects: [HashMap<u64, u64>; 3],
    pub bytes: u64,
}

impl Drift {
    pub fn suspect(&mut self, inode: u64, bytes: u64) {
        if bytes > 0 {
            *self.suspects[0].entry(inode).or_default() += bytes;
        }
    }

    pub fn explain(&mut self, inode: u64) {
        for round in self.suspects.iter_mut().filter(|round| !round.is_empty()) {
            round.remove(&inode);
        }
    }

    pub fn end_round(&mut self) {
        self.suspects.rotate_right(1);
        self.bytes += self.suspects[0].drain().map(|(_, bytes)| bytes).sum::<u64>();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_only_what_no_event_explains() {
        let mut drift = Drift::default();
        drift.suspect(1, 10);
        drift.suspect(2, 200);
        drift.end_round();
        drift.end_round();
        drift.explain(1);
        assert_eq!(drift.bytes, 0);
        drift.end_round();
        assert_eq!(drift.bytes, 200);
    }
}
