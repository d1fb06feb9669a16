//! The jobs of `slotguard run`, which guard themselves and report here to be listed.

use std::{collections::BTreeMap, time::Duration};

use crate::model::{Check, Identity, JobState, JobView, Order};

/// A `slotguard run` that has not reported for this long has died.
const SILENT_FOR: Duration = Duration::from_secs(5);

pub struct Run {
    heard_at: Duration,
    job: JobView,
    pub checks: Vec<Check>,
    /// The orders that go back with the answer to the job's next report.
    pub orders: Vec<Order>,
}

#[derive(Default)]
pub struct Runs(BTreeMap<Option<String>, Run>);

impl Runs {
    /// Takes a job's report. Returns the orders that waited for it, or `None` if the job is new or has ended.
    pub fn report(&mut self, job: JobView, checks: Vec<Check>, now: Duration) -> Option<Vec<Order>> {
        let (key, has_ended) = (job.identity.global_id.clone(), job.state == JobState::Ended);
        let earlier = self.0.insert(key, Run { heard_at: now, job, checks, orders: Vec::new() });
        earlier.filter(|_| !has_ended).map(|run| run.orders)
    }

    pub fn find(&mut self, job: &Identity) -> Option<&mut Run> {
        self.0.get_mut(&job.global_id).filter(|run| run.job.state != JobState::Ended)
    }

    pub fn expire(&mut self, now: Duration, keep_ended: Duration) {
        self.0.retain(|_, run| {
            now <= run.heard_at + if run.job.state == JobState::Ended { keep_ended } else { SILENT_FOR }
        });
    }

    pub fn all(&self) -> impl Iterator<Item = &JobView> {
        self.0.values().map(|run| &run.job)
    }

    pub fn running(&self) -> impl Iterator<Item = &JobView> {
        self.all().filter(|job| job.state != JobState::Ended)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    #[test]
    fn a_silent_run_goes_after_five_seconds_and_an_ended_one_after_a_scrape() {
        let mut runs = Runs::default();
        for (number, state) in
            [(1, JobState::Running), (2, JobState::Running), (2, JobState::Ended), (3, JobState::Ended)]
        {
            let job = JobView { identity: spec(number).identity, state, ..JobView::default() };
            assert_eq!(runs.report(job, Vec::new(), at(10)), None);
        }
        let counts = [15, 16, 70, 71].map(|second| {
            runs.expire(at(second), at(60));
            (runs.running().count(), runs.all().count())
        });
        assert_eq!(counts, [(1, 3), (0, 2), (0, 2), (0, 0)]);
    }
}
