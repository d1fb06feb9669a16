//! Which jobs may be bound to their local memory without risking an OOM kill that their own limit would not cause.

use std::collections::BTreeMap;

use crate::model::IdSet;

pub struct MemoryUser {
    /// The nodes to bind it to, if it can be bound at all.
    pub local: Option<IdSet>,
    /// The most that it can ever hold. `None` has no bound.
    pub limit_bytes: Option<u64>,
    pub is_bound: bool,
}

/// This headroom keeps a node on the edge from binding and unbinding its jobs by turns.
const HEADROOM_TO_BIND: f64 = 0.05;

/// `capacity` is what jobs can have of each node. A job that is not bound may put all its memory anywhere, so it
/// counts against every node.
pub fn bindable(capacity: &BTreeMap<u32, u64>, users: &[MemoryUser]) -> Vec<bool> {
    let mut bound: Vec<bool> = users.iter().map(|user| user.local.is_some()).collect();
    let mut places: Vec<&IdSet> = users.iter().filter_map(|user| user.local.as_ref()).collect();
    places.sort();
    places.dedup();
    loop {
        let before = bound.clone();
        for &nodes in &places {
            let is_elsewhere = |user: &MemoryUser| user.local.as_ref().is_some_and(|own| own.is_disjoint(nodes));
            let rivals = users.iter().zip(&bound).filter(|(user, bound)| !(**bound && is_elsewhere(user)));
            let demand: f64 =
                rivals.map(|(user, _)| user.limit_bytes.map_or(f64::INFINITY, |bytes| bytes as f64)).sum();
            let room = nodes.iter().filter_map(|node| capacity.get(node)).sum::<u64>() as f64;
            for (user, bound) in users.iter().zip(&mut bound).filter(|(user, _)| user.local.as_ref() == Some(nodes)) {
                *bound &= demand <= if user.is_bound { room } else { room * (1.0 - HEADROOM_TO_BIND) };
            }
        }
        if bound == before {
            return bound;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bound(jobs: &[(Option<u32>, Option<u64>)]) -> Vec<bool> {
        let user = |&(node, limit_bytes): &(Option<u32>, _)| MemoryUser {
            local: node.map(|node| [node].into_iter().collect()),
            limit_bytes,
            is_bound: true,
        };
        bindable(&[(0, 100), (1, 100)].into(), &jobs.iter().map(user).collect::<Vec<_>>())
    }

    #[test]
    fn binds_only_where_the_node_covers_all_that_could_land_on_it() {
        assert_eq!(bound(&[(Some(0), Some(60)), (Some(0), Some(40)), (Some(1), Some(100))]), [true; 3]);
        assert_eq!(bound(&[(Some(0), Some(60)), (Some(0), Some(41)), (Some(1), Some(1))]), [false; 3]);
        assert_eq!(bound(&[(Some(0), Some(80)), (None, Some(30)), (Some(1), Some(10))]), [false; 3]);
        assert_eq!(bound(&[(Some(0), Some(70)), (None, Some(30)), (Some(1), Some(10))]), [true, false, true]);
        assert_eq!(bound(&[(Some(0), Some(1)), (Some(1), None)]), [false; 2]);
    }

    #[test]
    fn binding_a_job_takes_more_room_than_keeping_it_bound() {
        let may_bind = |(limit, is_bound)| {
            let user = MemoryUser { local: Some([0].into_iter().collect()), limit_bytes: Some(limit), is_bound };
            bindable(&[(0, 1000)].into(), &[user])[0]
        };
        assert_eq!([(950, false), (951, false), (1000, true), (1001, true)].map(may_bind), [true, false, true, false]);
    }
}
