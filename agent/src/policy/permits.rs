//! Which permits on a concurrency limit go ahead.

use std::collections::BTreeMap;

use crate::model::{Permit, PermitState, PoolCount};

/// `permits` are this node's on the limit, with their slots. A permit is held only once the collector has counted it and
/// the pool is still within the limit, so that of two nodes that reserve the last unit, both usually step back.
pub fn advance(count: &PoolCount, permits: &mut [(&str, &mut Permit)]) {
    permits.sort_by_key(|(_, permit)| permit.since);
    let mut published = BTreeMap::<&str, f64>::new();
    for (slot, _) in permits.iter().filter(|(_, permit)| permit.state != PermitState::Waiting) {
        *published.entry(slot).or_default() += 1.0;
    }
    let unseen = |slot: &str, units: f64| (units - count.taken_by_slot.get(slot).unwrap_or(&0.0)).max(0.0);
    let mut used = count.submitted
        + count.taken_by_slot.values().sum::<f64>()
        + published.iter().map(|(slot, &units)| unseen(slot, units)).sum::<f64>();
    for (slot, permit) in permits {
        permit.state = match permit.state {
            PermitState::Waiting if used + 1.0 <= count.limit => {
                used += 1.0;
                PermitState::Reserved
            }
            PermitState::Reserved if used > count.limit => PermitState::Waiting,
            PermitState::Reserved if unseen(slot, published[slot]) == 0.0 => PermitState::Held,
            unchanged => unchanged,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::{PermitState::*, *};

    fn after(submitted: f64, seen: &[&str], states: [PermitState; 2]) -> [PermitState; 2] {
        let count =
            PoolCount { limit: 2.0, submitted, taken_by_slot: seen.iter().map(|&slot| (slot.into(), 1.0)).collect() };
        let [mut first, mut second] =
            [0, 1].map(|index| Permit { name: "x".into(), state: states[index], pid: 1, since: index as u64 });
        advance(&count, &mut [("b", &mut second), ("a", &mut first)]);
        [first.state, second.state]
    }

    #[test]
    fn the_earliest_permit_gets_the_last_unit_once_the_collector_counts_it() {
        assert_eq!(after(1.5, &[], [Waiting, Waiting]), [Waiting, Waiting]);
        assert_eq!(after(1.0, &[], [Waiting, Waiting]), [Reserved, Waiting]);
        assert_eq!(after(1.0, &[], [Reserved, Waiting]), [Reserved, Waiting]);
        assert_eq!(after(1.0, &["a"], [Reserved, Waiting]), [Held, Waiting]);
        assert_eq!(after(1.0, &["a", "elsewhere"], [Reserved, Waiting]), [Waiting, Waiting]);
        assert_eq!(after(9.0, &["a"], [Held, Waiting]), [Held, Waiting]);
    }

    #[test]
    fn every_unit_counts_once_whether_or_not_the_collector_has_heard_of_it() {
        assert_eq!(after(0.0, &[], [Waiting, Waiting]), [Reserved, Reserved]);
        assert_eq!(after(0.0, &["a"], [Held, Waiting]), [Held, Reserved]);
        assert_eq!(after(0.0, &["b"], [Reserved, Reserved]), [Reserved, Held]);
        assert_eq!(after(0.5, &[], [Held, Reserved]), [Held, Waiting]);
    }
}
