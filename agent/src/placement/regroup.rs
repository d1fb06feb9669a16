//! Makes room on one domain for a job that is split, by moving the cheapest of the others.

use std::cmp::Reverse;

use super::{Placement, fit, supply::Supply};
use crate::model::Preference;

/// How many CPUs an exchange may move beyond those that it has to free.
const SLACK: usize = 32;

#[derive(Clone, Copy)]
struct Mover {
    job: usize,
    cpus: usize,
    cost: u64,
    from: usize,
    to: usize,
}

pub fn is_misplaced(supply: &Supply, job: &Placement) -> bool {
    let is_far = !job.near.is_empty() && !job.held.is_subset(&job.near);
    !job.held.is_empty()
        && job.preference != Some(Preference::Spread)
        && (supply.sole_domain(job).is_none() || is_far)
        && supply.usable_cpus.iter().any(|&cpus| cpus >= job.cpus)
        && (!job.counts_cores || supply.topology.most_cores_in_a_domain() >= job.cpus)
}

/// Changes nothing unless the job ends up on one domain.
pub fn gather(supply: &mut Supply, jobs: &mut [Placement], split: usize) {
    let job = &jobs[split];
    if !is_misplaced(supply, job) {
        return;
    }
    let mover = |(index, other): (usize, &Placement)| {
        let from =
            supply.sole_domain(other).filter(|_| index != split && other.preference != Some(Preference::Spread))?;
        Some(Mover { job: index, cpus: other.cpus, cost: other.move_cost?, from, to: from })
    };
    let mut movers: Vec<Mover> = jobs.iter().enumerate().filter_map(mover).collect();
    movers.sort_by_key(|mover| mover.cost);
    let mut cleared = supply.clone();
    cleared.give_back(job);

    let suits = |&domain: &usize| {
        supply.usable_cpus[domain] >= job.cpus
            && (job.near.is_empty() || !supply.topology.domains[domain].cpus.is_disjoint(&job.near))
    };
    let plan = |target| Some((target, make_room(cleared.free_cpus.clone(), movers.clone(), target, job.cpus)?));
    let mut plans: Vec<_> = (0..supply.free_cpus.len()).filter(suits).filter_map(plan).collect();
    plans.sort_by_key(|(target, moves)| {
        let kept = job.held.iter().filter(|&&cpu| supply.domain_of(cpu) == *target).count();
        (moves.iter().map(|mover| mover.cost).sum::<u64>(), Reverse(kept))
    });
    for (target, mut moves) in plans {
        moves.push(Mover { job: split, cpus: job.cpus, cost: 0, from: target, to: target });
        if let Some((after, moved)) = rehearse(supply.clone(), jobs, moves, split) {
            *supply = after;
            moved.into_iter().for_each(|(index, job)| jobs[index] = job);
            return;
        }
    }
}

/// Exchanges jobs between the target and each other domain in turn, until the target has `wanted` CPUs free.
fn make_room(mut free: Vec<usize>, mut movers: Vec<Mover>, target: usize, wanted: usize) -> Option<Vec<Mover>> {
    let mut others: Vec<_> = (0..free.len()).filter(|&domain| domain != target && free[domain] > 0).collect();
    others.sort_by_key(|&domain| Reverse(free[domain]));
    for other in others {
        let missing = wanted.saturating_sub(free[target]);
        if missing == 0 {
            break;
        }
        let [leaving, coming] = [target, other].map(|domain| Subsets::of(&movers, domain, missing + SLACK));
        let exchanges = leaving.sizes().flat_map(|(out, out_cost)| {
            coming
                .sizes()
                .take_while(move |(back, _)| *back < out)
                .map(move |(back, cost)| (out, back, out_cost + cost))
        });
        let possible = exchanges.filter(|(out, back, _)| out - back <= free[other]);
        let Some((out, back, _)) = possible.min_by_key(|(out, back, cost)| (missing.saturating_sub(out - back), *cost))
        else {
            continue;
        };
        leaving.members(out).for_each(|index| movers[index].to = other);
        coming.members(back).for_each(|index| movers[index].to = target);
        free[target] += out - back;
        free[other] -= out - back;
    }
    movers.retain(|mover| mover.to != mover.from);
    (free[target] >= wanted).then_some(movers)
}

/// `None` if a job would land where it may not run, or where its memory has no room.
fn rehearse<'a>(
    mut supply: Supply<'a>,
    jobs: &[Placement],
    mut moves: Vec<Mover>,
    split: usize,
) -> Option<(Supply<'a>, Vec<(usize, Placement)>)> {
    let memory_before = supply.free_memory.clone();
    moves.iter().for_each(|mover| supply.give_back(&jobs[mover.job]));
    moves.sort_by_key(|mover| Reverse(mover.cpus));
    let mut moved = Vec::new();
    for mover in &moves {
        let mut job = jobs[mover.job].clone();
        job.held = fit::best(&supply, &job, |cpu| supply.domain_of(cpu) == mover.to)?;
        supply.take(&job);
        moved.push((mover.job, job));
    }
    let is_squeezed = |mover: &Mover| {
        supply.free_memory[mover.to] < memory_before[mover.to].min(0) && (mover.job != split || moves.len() > 1)
    };
    (!moves.iter().any(is_squeezed)).then_some((supply, moved))
}

/// For each number of CPUs, the cheapest set of one domain's jobs that has exactly so many.
struct Subsets {
    /// The cost, and the set's last link.
    cheapest: Vec<Option<(u64, Option<usize>)>>,
    /// A mover, and the link before it.
    links: Vec<(usize, Option<usize>)>,
}

impl Subsets {
    fn of(movers: &[Mover], domain: usize, most_cpus: usize) -> Self {
        let (mut cheapest, mut links) = (vec![None; most_cpus + 1], Vec::new());
        cheapest[0] = Some((0, None));
        for (index, mover) in movers.iter().enumerate().filter(|(_, mover)| mover.to == domain) {
            for cpus in (mover.cpus..=most_cpus).rev() {
                let Some((cost, link)) = cheapest[cpus - mover.cpus] else { continue };
                if cheapest[cpus].is_none_or(|(known, _)| cost + mover.cost < known) {
                    cheapest[cpus] = Some((cost + mover.cost, Some(links.len())));
                    links.push((index, link));
                }
            }
        }
        Self { cheapest, links }
    }

    fn sizes(&self) -> impl Iterator<Item = (usize, u64)> {
        self.cheapest.iter().enumerate().filter_map(|(cpus, set)| Some((cpus, set.as_ref()?.0)))
    }

    fn members(&self, cpus: usize) -> impl Iterator<Item = usize> {
        let last = self.cheapest[cpus].and_then(|(_, link)| link);
        std::iter::successors(last, |&link| self.links[link].1).map(|link| self.links[link].0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn movers(jobs: &[(usize, usize, u64)]) -> Vec<Mover> {
        jobs.iter().enumerate().map(|(job, &(from, cpus, cost))| Mover { job, cpus, cost, from, to: from }).collect()
    }

    /// Each job is its domain, its CPUs and its cost. Returns each job that moves, with its new domain.
    fn moves(free: &[usize], jobs: &[(usize, usize, u64)], wanted: usize) -> Option<Vec<(usize, usize)>> {
        Some(make_room(free.into(), movers(jobs), 0, wanted)?.iter().map(|mover| (mover.job, mover.to)).collect())
    }

    #[test]
    fn room_is_made_by_the_cheapest_exchange_that_frees_enough() {
        assert_eq!(moves(&[4, 9], &[(0, 1, 1)], 4), Some(vec![]));
        assert_eq!(moves(&[2, 9], &[(0, 1, 1), (0, 2, 5), (0, 1, 3)], 4), Some(vec![(0, 1), (2, 1)]));
        assert_eq!(moves(&[0, 1], &[(0, 5, 9), (1, 3, 1), (1, 4, 2)], 1), Some(vec![(0, 1), (2, 0)]));
        assert_eq!(moves(&[0, 1], &[(0, 5, 3), (1, 4, 3), (0, 1, 7)], 1), Some(vec![(0, 1), (1, 0)]));
        assert_eq!(moves(&[0, 1], &[(0, 5, 3), (1, 4, 3), (0, 1, 5)], 1), Some(vec![(2, 1)]));
        assert_eq!(moves(&[0, 1, 3], &[(0, 1, 1), (0, 3, 1)], 4), Some(vec![(0, 1), (1, 2)]));
        assert_eq!(moves(&[0, 2, 1], &[(0, 2, 1), (1, 2, 1)], 3), None);
        assert_eq!([33, 34].map(|cpus| moves(&[0, 1], &[(0, cpus, 1), (1, cpus - 1, 1)], 1).is_some()), [true, false]);
    }

    #[test]
    fn a_job_is_misplaced_only_if_one_domain_could_hold_it() {
        let topology = crate::sensors::topology::synthetic("numa:2 core:2 pu:2").unwrap();
        let misplaced = |held: &str, counts_cores| {
            let held: crate::model::IdSet = held.parse().unwrap();
            is_misplaced(
                &Supply::new(&topology, topology.cpus()),
                &Placement { cpus: held.len(), held, counts_cores, ..Placement::default() },
            )
        };
        assert_eq!(["", "0-3", "1-4", "0-4"].map(|held| misplaced(held, false)), [false, false, true, false]);
        assert_eq!(["2,4", "0,2,4"].map(|held| misplaced(held, true)), [true, false]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn each_subset_is_the_cheapest_of_its_size(jobs in prop::collection::vec((0..2_usize, 1..5_usize, 1..9_u64), 0..7)) {
            let (movers, mut cheapest) = (movers(&jobs), std::collections::BTreeMap::new());
            let sums = |set: Vec<&Mover>| (set.iter().map(|it| it.cpus).sum::<usize>(), set.iter().map(|it| it.cost).sum::<u64>());
            for mask in 0..1 << jobs.len() {
                let (cpus, cost) = sums(movers.iter().filter(|mover| mask >> mover.job & 1 == 1 && mover.to == 0).collect());
                cheapest.entry(cpus).and_modify(|known| *known = cost.min(*known)).or_insert(cost);
            }
            let subsets = Subsets::of(&movers, 0, 8);
            prop_assert_eq!(subsets.sizes().collect::<Vec<_>>(), cheapest.into_iter().filter(|(cpus, _)| *cpus <= 8).collect::<Vec<_>>());
            for (cpus, cost) in subsets.sizes() {
                prop_assert_eq!(sums(subsets.members(cpus).map(|index| &movers[index]).collect()), (cpus, cost));
            }
        }

        #[test]
        fn exchanges_free_what_is_wanted_and_overfill_no_domain(
            free in prop::array::uniform3(0..4_usize),
            jobs in prop::collection::vec((0..3_usize, 1..5_usize, 1..9_u64), 0..9),
            wanted in 1..8_usize,
        ) {
            let mut left = free.map(|cpus| cpus as isize);
            let Some(moves) = moves(&free, &jobs, wanted) else { return Ok(()) };
            for (job, to) in moves {
                left[jobs[job].0] += jobs[job].1 as isize;
                left[to] -= jobs[job].1 as isize;
            }
            prop_assert!(left[0] >= wanted as isize && left.iter().all(|&cpus| cpus >= 0), "{left:?}");
        }
    }
}
