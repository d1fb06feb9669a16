//! Chooses each job's CPUs and memory nodes. Pure: no I/O.

mod board;
pub mod churn;
mod fit;
pub mod lending;
pub mod memory;
mod regroup;

use self::board::Board;
use crate::model::{IdSet, Topology, Wish};

/// Moving even an empty job cools its caches.
const COST_OF_ANY_MOVE: u64 = 256 << 20;
/// Bounds the time of one decision.
const REPAIRS_AT_ONCE: usize = 4;

/// A job, or a gang of jobs that share their CPUs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Seat {
    pub cpus: usize,
    pub memory_bytes: u64,
    pub wish: Option<Wish>,
    /// Nothing can tell its programs to count hardware threads, so each CPU should be on a core of its own.
    pub counts_cores: bool,
    /// The CPUs next to its GPUs.
    pub near: IdSet,
    /// The CPUs next to the memory that it already has.
    pub home: IdSet,
    /// What the cgroups above it do not allow.
    pub barred: IdSet,
    /// `None` if it must stay where it is put.
    pub move_cost: Option<u64>,
    /// Empty while it is unbound.
    pub held: IdSet,
}

pub fn move_cost(resident_bytes: u64, moved_lately: bool) -> u64 {
    (COST_OF_ANY_MOVE + resident_bytes) * if moved_lately { 8 } else { 1 }
}

/// Gives CPUs to each seat that lacks some, earliest first. A seat that needs them all, or more than are left, stays
/// unbound.
pub fn arrange(topology: &Topology, reserved: &IdSet, seats: &mut [Seat], may_regroup: bool) {
    let all = topology.cpus();
    let mut board = Board::new(topology, all.without(reserved));
    for seat in seats.iter_mut() {
        seat.held = board.free_among(&seat.held).without(&seat.barred);
        board.take(seat);
    }
    let mut arrivals = Vec::new();
    for (index, seat) in seats.iter_mut().enumerate().filter(|(_, seat)| seat.held.len() != seat.cpus) {
        board.give_back(seat);
        arrivals.extend(seat.held.is_empty().then_some(index));
        seat.held = if seat.cpus < all.len() { resize_on_any_threads(&board, seat) } else { IdSet::default() };
        board.take(seat);
    }
    if !may_regroup {
        return;
    }
    let mut running: Vec<_> = (0..seats.len())
        .filter(|index| !arrivals.contains(index) && seats[*index].move_cost.is_some())
        .filter(|&index| regroup::is_misplaced(&board, &seats[index]))
        .collect();
    running.sort_by_key(|&index| seats[index].cpus);
    for index in arrivals.into_iter().chain(running.into_iter().take(REPAIRS_AT_ONCE)) {
        regroup::gather(&mut board, seats, index);
    }
}

/// Where too few cores are left, threads of one core are still better than none.
fn resize_on_any_threads(board: &Board, seat: &Seat) -> IdSet {
    let on_any_threads = || resize(board, &Seat { counts_cores: false, ..seat.clone() });
    resize(board, seat).or_else(|| seat.counts_cores.then(on_any_threads)?).unwrap_or_default()
}

/// Keeps what it can of the CPUs that the seat has.
fn resize(board: &Board, seat: &Seat) -> Option<IdSet> {
    let Some(missing) = seat.cpus.checked_sub(seat.held.len()) else {
        return fit::best(board, seat, |cpu| seat.held.contains(&cpu));
    };
    let beside: IdSet = board.topology.domains_of(&seat.held).map(|domain| &domain.cpus).collect();
    let rest = Seat { cpus: missing, near: if beside.is_empty() { seat.near.clone() } else { beside }, ..seat.clone() };
    let added = fit::best(board, &rest, |cpu| !seat.held.contains(&cpu))?;
    Some([&seat.held, &added].into_iter().collect())
}

/// It lies on several domains, though one is large enough.
pub fn is_split(topology: &Topology, cpus: &IdSet) -> bool {
    topology.domains_of(cpus).count() > 1 && topology.domains.iter().any(|domain| domain.cpus.len() >= cpus.len())
}

#[cfg(test)]
mod tests;
