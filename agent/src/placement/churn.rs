//! A node without processes: seats come and go, and are regrouped as real jobs would be.

use super::{Seat, arrange, move_cost};
use crate::model::{IdSet, Topology};

/// With no clock, "lately" is this many arrivals and ends.
const LATELY: usize = 16;

pub struct Node<'a> {
    pub topology: &'a Topology,
    pub reserved: IdSet,
    pub may_regroup: bool,
    pub seats: Vec<Seat>,
    /// For each seat, the arrival that it was and the event at which it last moved.
    pub histories: Vec<(usize, Option<usize>)>,
    pub arrivals: usize,
    pub moves: usize,
    events: usize,
}

impl<'a> Node<'a> {
    pub fn new(topology: &'a Topology) -> Self {
        let (seats, histories) = (Vec::new(), Vec::new());
        Self {
            topology,
            reserved: IdSet::default(),
            may_regroup: true,
            seats,
            histories,
            arrivals: 0,
            moves: 0,
            events: 0,
        }
    }

    pub fn start(&mut self, seat: Seat) {
        self.seats.push(seat);
        self.histories.push((self.arrivals, None));
        self.arrivals += 1;
        self.settle();
    }

    /// False if that arrival is not running.
    pub fn end(&mut self, arrival: usize) -> bool {
        let Some(index) = self.histories.iter().position(|(own, _)| *own == arrival) else { return false };
        self.seats.remove(index);
        self.histories.remove(index);
        self.settle();
        true
    }

    fn settle(&mut self) {
        self.events += 1;
        for (seat, (_, moved_at)) in self.seats.iter_mut().zip(&self.histories) {
            let moved_lately = moved_at.is_some_and(|event| self.events - event < LATELY);
            seat.move_cost = seat.move_cost.map(|_| move_cost(seat.memory() as u64, moved_lately));
        }
        let before: Vec<IdSet> = self.seats.iter().map(|seat| seat.held.clone()).collect();
        arrange(self.topology, &self.reserved, &mut self.seats, self.may_regroup);
        for ((seat, before), (_, moved_at)) in self.seats.iter().zip(before).zip(&mut self.histories) {
            if !before.is_empty() && seat.held != before {
                *moved_at = Some(self.events);
                self.moves += 1;
            }
        }
    }
}
