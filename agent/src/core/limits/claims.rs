//! The units of a pool's concurrency limits that jobs take while they run.

use std::{collections::BTreeSet, time::Duration};

use crate::{
    core::{
        job::{Job, Jobs},
        messages::{Effect, Level, Mark, Need, Outbox},
    },
    model::{JobKey, Permit, PermitState, PoolCount},
    policy::permits,
};

const MOST_IN_ONE_JOB: usize = 64;
/// Each count is two queries to the pool's central manager.
const COUNT_EVERY: Duration = Duration::from_secs(5);

/// Adds a claim, or returns how far it has come. Its process asks again until the claim is held.
pub fn request(job: &mut Job, permit: Permit, out: &mut Outbox) -> Result<PermitState, String> {
    if let Some(known) = job.permits.iter().find(|known| is_same(known, &permit)) {
        return Ok(known.state);
    }
    if job.permits.len() >= MOST_IN_ONE_JOB {
        return Err(format!("a job can have {MOST_IN_ONE_JOB} claims at most; let one of them end first"));
    }
    job.permits.push(Permit { state: PermitState::Waiting, ..permit });
    note_change(job.key, out);
    Ok(PermitState::Waiting)
}

pub fn give_back(job: &mut Job, returned: &[Permit], out: &mut Outbox) {
    job.permits.retain(|permit| !returned.iter().any(|returned| is_same(returned, permit)));
    note_change(job.key, out);
}

pub fn is_waiting(job: &Job) -> bool {
    job.permits.iter().any(|permit| permit.state != PermitState::Held)
}

/// The node's questions to the pool about its limits.
#[derive(Default)]
pub struct Counting {
    asked_at: Option<Duration>,
    last_failure: Option<String>,
}

impl Counting {
    /// Checks that the holders of claims are alive, and has the pool count each limit on which a job waits.
    pub fn tick(&mut self, jobs: &Jobs, out: &mut Outbox) {
        let mut awaited = BTreeSet::new();
        for job in jobs.iter().filter(|job| !job.permits.is_empty()) {
            out.push(Effect::CheckHolders { job: job.key, permits: job.permits.clone() });
            let waiting = job.permits.iter().filter(|permit| permit.state != PermitState::Held);
            awaited.extend(waiting.map(|permit| (job.source(), &permit.name)));
        }
        if !awaited.is_empty() && self.asked_at.is_none_or(|then| out.now.uptime >= then + COUNT_EVERY) {
            self.asked_at = Some(out.now.uptime);
            for (source, name) in awaited {
                out.push(Effect::CountPermits { source, name: name.clone() });
            }
        }
    }

    pub fn take_count(&mut self, name: &str, count: Result<PoolCount, String>, jobs: &mut Jobs, out: &mut Outbox) {
        let failure = count.as_ref().err().cloned();
        if let Some(cause) = failure.as_ref().filter(|_| failure != self.last_failure) {
            out.log(Level::Warning, None, None, format!("claims on {name} must wait: {cause}"));
        }
        self.last_failure = failure;
        let Ok(count) = count else { return };

        let mut claimants: Vec<_> = jobs.iter_mut().filter(|job| !job.permits.is_empty()).collect();
        let before: Vec<_> = claimants.iter().map(|job| job.permits.clone()).collect();
        let mut on_this_limit = Vec::new();
        for job in &mut claimants {
            let Some(slot) = job.spec.identity.slot.as_deref() else { continue };
            on_this_limit
                .extend(job.permits.iter_mut().filter(|permit| permit.name == name).map(|permit| (slot, permit)));
        }
        permits::advance(&count, &mut on_this_limit);
        for (job, _) in claimants.iter().zip(before).filter(|(job, before)| job.permits != *before) {
            note_change(job.key, out);
            if !is_waiting(job) {
                out.mark(Mark::ClaimGranted);
            }
        }
    }
}

fn is_same(a: &Permit, b: &Permit) -> bool {
    (a.pid, a.since, &a.name) == (b.pid, b.since, &b.name)
}

fn note_change(key: JobKey, out: &mut Outbox) {
    out.need(key, Need::Review);
    out.has_news = true;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    fn permit(name: &str, pid: i32, since: u64) -> Permit {
        Permit { name: name.into(), state: PermitState::Held, pid, since }
    }

    #[test]
    fn a_claim_starts_by_waiting_is_known_by_its_process_time_and_name_and_a_job_has_only_so_many() {
        let (mut job, mut out) = (job(1), outbox(START));
        for claim in [permit("a", 1, 1), permit("a", 1, 1), permit("b", 1, 1), permit("a", 2, 1), permit("a", 1, 2)] {
            assert_eq!(request(&mut job, claim, &mut out), Ok(PermitState::Waiting));
        }
        assert_eq!(
            (job.permits.len(), is_waiting(&job), take_needs(&mut out), out.has_news),
            (4, true, vec![(1, Need::Review)], true)
        );
        give_back(&mut job, &[permit("b", 1, 1)], &mut out);
        assert!(job.permits.len() == 3 && job.permits.iter().all(|permit| permit.name == "a"));
        assert_eq!((10..80).filter(|&pid| request(&mut job, permit("a", pid, 1), &mut out).is_ok()).count(), 61);
    }

    #[test]
    fn the_pool_is_asked_every_five_seconds_and_only_while_a_claim_waits() {
        let counted_at = |state| {
            let jobs = table([job(1), job_with(2, |job| job.permits.push(Permit { state, ..permit("a", 1, 1) }))]);
            let mut counting = Counting::default();
            let is_counted = |&second: &u64| {
                let mut out = outbox(second);
                counting.tick(&jobs, &mut out);
                let effects = take_effects(&mut out);
                assert_eq!(effects.iter().filter(|name| *name == "CheckHolders").count(), 1);
                effects.contains(&"CountPermits".into())
            };
            (10..=20).filter(is_counted).collect::<Vec<_>>()
        };
        assert_eq!([PermitState::Reserved, PermitState::Held].map(counted_at), [vec![10, 15, 20], vec![]]);
    }

    #[test]
    fn a_count_moves_on_only_the_claims_on_its_limit_and_each_new_failure_is_logged_once() {
        let waiting = |number, name| {
            job_with(number, |job| job.permits.push(Permit { state: PermitState::Waiting, ..permit(name, 1, 1) }))
        };
        let (mut jobs, mut counting, mut out) =
            (table([waiting(1, "a"), waiting(2, "b")]), Counting::default(), outbox(START));
        let logs = ["down", "down", "refused"].map(|cause| {
            counting.take_count("a", Err(cause.into()), &mut jobs, &mut out);
            take_effects(&mut out).len()
        });
        assert_eq!(logs, [1, 0, 1]);
        counting.take_count("a", Ok(PoolCount { limit: 9.0, ..PoolCount::default() }), &mut jobs, &mut out);
        let states: Vec<_> = jobs.iter().map(|job| job.permits[0].state).collect();
        assert_eq!(
            (states, take_needs(&mut out)),
            (vec![PermitState::Reserved, PermitState::Waiting], vec![(1, Need::Review)])
        );
    }
}
