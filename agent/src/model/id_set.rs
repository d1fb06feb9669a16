use std::{collections::BTreeSet, fmt, ops::Deref, str::FromStr};

use serde::{Deserialize, Serialize};

/// More than any kernel supports, and small enough that a mistyped range costs nothing.
const MAX_ID: u32 = 65_535;

/// CPUs or memory nodes in kernel numbering, written as the kernel does: `0-3,8`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct IdSet(BTreeSet<u32>);

impl IdSet {
    pub fn without(&self, other: &Self) -> Self {
        Self(&self.0 - &other.0)
    }

    pub fn within(&self, other: &Self) -> Self {
        Self(&self.0 & &other.0)
    }

    pub fn add(&mut self, other: &Self) {
        self.0.extend(&other.0);
    }
}

impl Deref for IdSet {
    type Target = BTreeSet<u32>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl FromIterator<u32> for IdSet {
    fn from_iter<I: IntoIterator<Item = u32>>(ids: I) -> Self {
        Self(ids.into_iter().collect())
    }
}

impl<'a> FromIterator<&'a IdSet> for IdSet {
    fn from_iter<I: IntoIterator<Item = &'a IdSet>>(sets: I) -> Self {
        sets.into_iter().flat_map(|set| set.iter().copied()).collect()
    }
}

impl fmt::Display for IdSet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let ids: Vec<u32> = self.iter().copied().collect();
        let ranges: Vec<String> = ids
            .chunk_by(|a, b| a + 1 == *b)
            .map(|run| match run {
                [first, .., last] => format!("{first}-{last}"),
                _ => run[0].to_string(),
            })
            .collect();
        f.pad(&ranges.join(","))
    }
}

impl FromStr for IdSet {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut ids = BTreeSet::new();
        for range in text.split(',').map(str::trim).filter(|range| !range.is_empty()) {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            match (first.trim().parse::<u32>(), last.trim().parse::<u32>()) {
                (Ok(first), Ok(last)) if first <= last && last <= MAX_ID => ids.extend(first..=last),
                _ => return Err(format!("{range:?} is not a number or a rising range; write a list like \"0-3,8\"")),
            }
        }
        Ok(Self(ids))
    }
}

impl TryFrom<String> for IdSet {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<IdSet> for String {
    fn from(set: IdSet) -> Self {
        set.to_string()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn reads_and_writes_the_kernels_notation() {
        assert_eq!("8, 0-2,3\n".parse::<IdSet>().unwrap().to_string(), "0-3,8");
        assert!("\n".parse::<IdSet>().unwrap().is_empty());
        for bad in ["3-1", "a", "1-", "-1", "0-4000000000"] {
            assert!(bad.parse::<IdSet>().is_err(), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn survives_a_round_trip(ids in prop::collection::btree_set(0_u32..100, 0..60)) {
            let set = IdSet(ids);
            prop_assert_eq!(set.to_string().parse(), Ok(set));
        }
    }
}
