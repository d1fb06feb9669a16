//! Measures how many CPUs each job wants, and keeps what each has borrowed.

use std::{collections::BTreeMap, time::Duration};

use super::outbox::{Alarm, Need, Outbox};
use crate::{
    model::{IdSet, JobKey, Load, Topology},
    placement::lending::{self, Demand, Participant},
};

/// While anything is lent, so that an owner has its CPUs back well within a second.
const ROUND: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Lending {
    demands: BTreeMap<JobKey, (Load, Demand)>,
    loans: BTreeMap<JobKey, IdSet>,
}

impl Lending {
    pub fn remove(&mut self, key: JobKey) {
        self.demands.remove(&key);
        self.loans.remove(&key);
    }

    pub fn borrowed(&self, key: JobKey) -> IdSet {
        self.loans.get(&key).cloned().unwrap_or_default()
    }

    /// `None` before its second reading, and where the kernel keeps no pressure figures.
    pub fn demand(&self, key: JobKey) -> Option<usize> {
        self.demands.get(&key)?.1.cpus
    }

    /// `own` is how many CPUs the job has.
    pub fn take_load(&mut self, key: JobKey, own: usize, load: Load) {
        let borrowed = self.loans.get(&key).map_or(0, |cpus| cpus.len());
        let (earlier, demand) = self.demands.entry(key).or_insert((load, Demand::default()));
        let elapsed = load.at.saturating_sub(earlier.at);
        if elapsed >= ROUND / 2 {
            let rate = |total: fn(&Load) -> f64| (total(&load) - total(earlier)).max(0.0) / elapsed.as_secs_f64();
            demand.observe(own, borrowed, rate(|load| load.cpu_seconds), rate(|load| load.stalled_seconds), elapsed);
            *earlier = load;
        }
    }

    /// Jobs that are not among `keys` lose their loans.
    pub fn lend(
        &mut self,
        topology: &Topology,
        free: &IdSet,
        keys: &[JobKey],
        mut jobs: Vec<Participant>,
        out: &mut Outbox,
    ) {
        lending::lend(topology, free, &mut jobs);
        let loans = keys.iter().zip(jobs).filter(|(_, job)| !job.borrowed.is_empty());
        let before = std::mem::replace(&mut self.loans, loans.map(|(&key, job)| (key, job.borrowed)).collect());
        for key in before.keys().chain(self.loans.keys()).filter(|key| before.get(key) != self.loans.get(key)) {
            out.need(*key, Need::Review);
        }
        if !self.loans.is_empty() {
            out.after(ROUND, Alarm::Lend);
        }
    }
}
