//! Adds up the blocks that files share with each other, as reflinked copies do.

use std::{collections::BTreeMap, fs::File, ops::Range};

use fiemap::{Fiemap, FiemapExtentFlags};

/// Past this many, further shared blocks are taken to have been counted, which errs on the job's side.
const MAX_RANGES: usize = 1 << 20;

#[derive(Default)]
pub struct Extents {
    /// The shared parts of the device that have been seen: ends by start, with no two touching.
    seen: BTreeMap<u64, u64>,
    /// The bytes of the extents that were seen again.
    pub repeated_bytes: u64,
}

impl Extents {
    pub fn add_file(&mut self, file: File) {
        for extent in Fiemap::new(file).map_while(Result::ok) {
            if extent.fe_flags.contains(FiemapExtentFlags::SHARED) {
                self.add(extent.fe_physical..extent.fe_physical.saturating_add(extent.fe_length));
            }
        }
    }

    fn add(&mut self, range: Range<u64>) {
        if self.seen.len() >= MAX_RANGES {
            return self.repeated_bytes += range.end - range.start;
        }
        let mut joined = range.clone();
        while let Some((&start, &end)) =
            self.seen.range(..=range.end).next_back().filter(|(_, end)| **end >= range.start)
        {
            self.seen.remove(&start);
            self.repeated_bytes += end.min(range.end) - start.max(range.start);
            joined = joined.start.min(start)..joined.end.max(end);
        }
        self.seen.insert(joined.start, joined.end);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_byte_is_repeated_but_for_its_first_time(ranges in prop::collection::vec((0_u64..60, 1_u64..20), 0..12)) {
            let mut extents = Extents::default();
            ranges.iter().for_each(|&(start, len)| extents.add(start..start + len));
            let bytes: Vec<u64> = ranges.iter().flat_map(|&(start, len)| start..start + len).collect();
            prop_assert_eq!(extents.repeated_bytes as usize, bytes.len() - BTreeSet::from_iter(&bytes).len());
        }
    }
}
