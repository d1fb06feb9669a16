//! A node without processes: jobs come and go, and are regrouped as real jobs would be.

use super::{Placement, arrange, move_cost};
use crate::model::{IdSet, Topology};

/// With no clock, "lately" is this many arrivals and ends.
const LATELY: usize = 16;

pub struct History {
    pub arrival: usize,
    /// The event at which the job last moved.
    moved_at: Option<usize>,
}

pub struct Node<'a> {
    pub topology: &'a Topology,
    pub reserved: IdSet,
    pub may_regroup: bool,
    pub jobs: Vec<Placement>,
    /// One for each job.
    pub histories: Vec<History>,
    pub arrivals: usize,
    pub moves: usize,
    events: usize,
}

impl<'a> Node<'a> {
    pub fn new(topology: &'a Topology) -> Self {
        let (jobs, histories) = (Vec::new(), Vec::new());
        Self {
            topology,
            reserved: IdSet::default(),
            may_regroup: true,
            jobs,
            histories,
            arrivals: 0,
            moves: 0,
            events: 0,
        }
    }

    pub fn start(&mut self, job: Placement) {
        self.jobs.push(job);
        self.histories.push(History { arrival: self.arrivals, moved_at: None });
        self.arrivals += 1;
        self.settle();
    }

    /// Ends a job. Returns false if that arrival is not running.
    pub fn end(&mut self, arrival: usize) -> bool {
        let Some(index) = self.histories.iter().position(|history| history.arrival == arrival) else { return false };
        self.jobs.remove(index);
        self.histories.remove(index);
        self.settle();
        true
    }

    fn settle(&mut self) {
        self.events += 1;
        for (job, History { moved_at, .. }) in self.jobs.iter_mut().zip(&self.histories) {
            let moved_lately = moved_at.is_some_and(|event| self.events - event < LATELY);
            job.move_cost = job.move_cost.map(|_| move_cost(job.memory() as u64, moved_lately));
        }
        let before: Vec<IdSet> = self.jobs.iter().map(|job| job.held.clone()).collect();
        arrange(self.topology, &self.reserved, &mut self.jobs, self.may_regroup);
        for ((job, before), History { moved_at, .. }) in self.jobs.iter().zip(before).zip(&mut self.histories) {
            if !before.is_empty() && job.held != before {
                *moved_at = Some(self.events);
                self.moves += 1;
            }
        }
    }
}
