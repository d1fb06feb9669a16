//! Measures what each job wants, and lends it CPUs that others leave idle.

use std::time::{Duration, Instant};

use super::{Engine, job::Job};
use crate::{
    model::IdSet,
    placement::lending::{self, Demand, Party},
};

/// While anything is lent, so that an owner has its CPUs back well within a second.
const ROUND: Duration = Duration::from_millis(250);
const CHECK_ANCHOR_EVERY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Usage {
    demand: Demand,
    /// Seconds on a CPU and seconds waiting for one.
    reading: Option<(Instant, [f64; 2])>,
    anchor_checked: Option<Instant>,
}

impl Engine {
    /// Gives the jobs whose loans have changed.
    pub(super) fn lend(&mut self, now: Instant, is_due: bool) -> Vec<u64> {
        let is_due = is_due || self.floor.next_lending.is_some_and(|round| round <= now);
        let mut changed = Vec::new();
        if is_due && (self.config.placement.lending || self.floor.next_lending.is_some()) {
            changed = self.lend_a_round(now);
            let has_loans = self.jobs.values().any(|job| !job.seating.borrowed.is_empty());
            self.floor.next_lending = has_loans.then_some(now + ROUND);
        }
        if let Some(round) = self.floor.next_lending {
            self.wake_at(round);
        }
        changed
    }

    fn lend_a_round(&mut self, now: Instant) -> Vec<u64> {
        let mut free = self.floor.cpus.without(&self.floor.set_aside);
        // A job without CPUs of its own runs on the free ones.
        if self.jobs.values().any(|job| job.record.cpuset.is_none() && job.started.is_some()) {
            free = IdSet::default();
        }
        let mut parties = Vec::new();
        for job in self.jobs.values_mut() {
            let own = job.own_cpus();
            free = free.without(&own);
            let may_take_part = self.config.placement.lending && !own.is_empty() && job.seating.gang.is_none();
            let demand = may_take_part.then(|| demand(job, own.len(), now)).flatten();
            let usage = &mut job.seating.usage;
            if demand > Some(own.len()) && usage.anchor_checked.is_none_or(|then| now - then >= CHECK_ANCHOR_EVERY) {
                usage.anchor_checked = Some(now);
                job.turns_out_anchored(&self.probes);
            }
            let is_capped = job.walls.as_ref().is_some_and(|walls| walls.cpu.cap.is_some());
            let keeps_to_its_own = job.is_anchored() || is_capped || job.history.is_swarming();
            let demand = demand.filter(|_| !keeps_to_its_own).unwrap_or(own.len());
            let barred = job.seating.barred.clone().unwrap_or_default();
            parties.push(Party { own, demand, barred, borrowed: job.seating.borrowed.clone() });
        }
        lending::lend(&self.floor.topology, &free, &mut parties);
        let take_loan = |(job, party): (&mut Box<Job>, Party)| {
            (std::mem::replace(&mut job.seating.borrowed, party.borrowed) != job.seating.borrowed).then_some(job.id)
        };
        self.jobs.values_mut().zip(parties).filter_map(take_loan).collect()
    }

    /// With no agent, no owner would get its CPUs back.
    pub(super) fn lend_nothing(&mut self) {
        for id in
            self.jobs.values().filter(|job| !job.seating.borrowed.is_empty()).map(|job| job.id).collect::<Vec<_>>()
        {
            self.with_job(id, |engine, job| {
                job.seating.borrowed = IdSet::default();
                engine.act(job);
            });
        }
    }
}

/// `None` where the kernel keeps no pressure figures.
fn demand(job: &mut Job, own: usize, now: Instant) -> Option<usize> {
    let (cgroup, usage) = (job.cgroup.as_ref()?, &mut job.seating.usage);
    if usage.reading.is_none_or(|(then, _)| now - then >= ROUND / 2) {
        let totals = [cgroup.cpu_seconds()?, cgroup.stalled_seconds("cpu.pressure")[0]?];
        let (then, earlier) = usage.reading.replace((now, totals))?;
        let [used, stalled] = [0, 1].map(|index| (totals[index] - earlier[index]) / (now - then).as_secs_f64());
        usage.demand.observe(own, job.seating.borrowed.len(), used, stalled, now - then);
    }
    usage.demand.cpus
}
