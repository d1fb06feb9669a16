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
