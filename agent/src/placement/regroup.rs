//! Makes room on one domain for a job that is split, by moving the cheapest of the others.

use std::cmp::Reverse;

use super::{Seat, board::Board, fit};
use crate::model::Wish;

/// How many CPUs an exchange may move beyond those that it has to free.
const SLACK: usize = 32;

#[derive(Clone, Copy)]
struct Mover {
    seat: usize,
    cpus: usize,
    cost: u64,
    from: usize,
    to: usize,
}

pub fn is_misplaced(board: &Board, seat: &Seat) -> bool {
    let is_far = !seat.near.is_empty() && !seat.held.is_subset(&seat.near);
    !seat.held.is_empty()
        && seat.wish != Some(Wish::Spread)
        && (board.sole_domain(seat).is_none() || is_far)
        && board.usable_cpus.iter().any(|&cpus| cpus >= seat.cpus)
        && (!seat.counts_cores || board.topology.most_cores_in_a_domain() >= seat.cpus)
}

/// Changes nothing unless the seat ends up on one domain.
pub fn gather(board: &mut Board, seats: &mut [Seat], job: usize) {
    let seat = &seats[job];
    if !is_misplaced(board, seat) {
        return;
    }
    let mover = |(index, other): (usize, &Seat)| {
        let from = board.sole_domain(other).filter(|_| index != job && other.wish != Some(Wish::Spread))?;
        Some(Mover { seat: index, cpus: other.cpus, cost: other.move_cost?, from, to: from })
    };
    let mut movers: Vec<Mover> = seats.iter().enumerate().filter_map(mover).collect();
    movers.sort_by_key(|mover| mover.cost);
    let mut cleared = board.clone();
    cleared.give_back(seat);

    let suits = |&domain: &usize| {
        board.usable_cpus[domain] >= seat.cpus
            && (seat.near.is_empty() || !board.topology.domains[domain].cpus.is_disjoint(&seat.near))
    };
    let plan = |target| Some((target, make_room(cleared.free_cpus.clone(), movers.clone(), target, seat.cpus)?));
    let mut plans: Vec<_> = (0..board.free_cpus.len()).filter(suits).filter_map(plan).collect();
    plans.sort_by_key(|(target, moves)| {
        let kept = seat.held.iter().filter(|&&cpu| board.domain_of(cpu) == *target).count();
        (moves.iter().map(|mover| mover.cost).sum::<u64>(), Reverse(kept))
    });
    for (target, mut moves) in plans {
        moves.push(Mover { seat: job, cpus: seat.cpus, cost: 0, from: target, to: target });
        if let Some((after, moved)) = rehearse(board.clone(), seats, moves, job) {
            *board = after;
            moved.into_iter().for_each(|(index, seat)| seats[index] = seat);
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
    mut board: Board<'a>,
    seats: &[Seat],
    mut moves: Vec<Mover>,
    job: usize,
) -> Option<(Board<'a>, Vec<(usize, Seat)>)> {
    let memory_before = board.free_memory.clone();
    moves.iter().for_each(|mover| board.give_back(&seats[mover.seat]));
    moves.sort_by_key(|mover| Reverse(mover.cpus));
    let mut moved = Vec::new();
    for mover in &moves {
        let mut seat = seats[mover.seat].clone();
        seat.held = fit::best(&board, &seat, |cpu| board.domain_of(cpu) == mover.to)?;
        board.take(&seat);
        moved.push((mover.seat, seat));
    }
    let is_squeezed = |mover: &Mover| {
        board.free_memory[mover.to] < memory_before[mover.to].min(0) && (mover.seat != job || moves.len() > 1)
    };
    (!moves.iter().any(is_squeezed)).then_some((board, moved))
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
