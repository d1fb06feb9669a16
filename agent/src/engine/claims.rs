//! Concurrency limits that jobs take while they run.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use tracing::warn;

use super::Engine;
use crate::{
    model::{Claim, ClaimState, Source},
    policy::claims::{self, PoolCount},
    sensors::{Background, census},
};

const MOST_IN_ONE_JOB: usize = 64;
/// Each count is a query to the collector and one to the negotiator.
const COUNT_EVERY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Counting {
    calls: BTreeMap<String, Background<Result<PoolCount>>>,
    last_round: Option<Instant>,
    last_failure: Option<String>,
}

impl Engine {
    /// The process asks again until its claim is held.
    pub(super) fn claim(&mut self, cgroup: &str, pid: i32, name: &str) -> Result<ClaimState> {
        let name = name.to_lowercase();
        ensure!(
            self.config.claims.allowed.iter().any(|allowed| allowed.0 == name),
            "the site does not list {name:?} in claims.allowed"
        );
        let job = self.job_around(cgroup).and_then(|id| self.jobs.get_mut(&id));
        let job = job
            .filter(|job| job.spec.identity.source == Source::Htcondor)
            .context("the caller is in no HTCondor job")?;
        let since = census::start_time(pid).context("the caller has exited")?;
        let claims = &mut job.record.claims;
        if let Some(claim) = claims.iter().find(|claim| (claim.pid, claim.since, &claim.name) == (pid, since, &name)) {
            return Ok(claim.state);
        }
        ensure!(claims.len() < MOST_IN_ONE_JOB, "a job can have {MOST_IN_ONE_JOB} claims at most");
        claims.push(Claim { name, state: ClaimState::Waiting, pid, since });
        Ok(ClaimState::Waiting)
    }

    pub(super) fn follow_claims(&mut self, now: Instant, is_tick: bool) {
        if !is_tick {
            return;
        }
        let claimants: Vec<u64> =
            self.jobs.values().filter(|job| !job.record.claims.is_empty()).map(|job| job.id).collect();
        let mut unsettled = BTreeSet::new();
        for job in self.jobs.values_mut() {
            job.record.claims.retain(|claim| census::start_time(claim.pid) == Some(claim.since));
            let waiting = job.record.claims.iter().filter(|claim| claim.state != ClaimState::Held);
            unsettled.extend(waiting.map(|claim| (claim.name.clone(), job.scheduler)));
        }
        self.counting.calls.retain(|name, _| unsettled.iter().any(|(unsettled, _)| unsettled == name));
        let is_round = !unsettled.is_empty() && self.counting.last_round.is_none_or(|then| now - then >= COUNT_EVERY);
        for (name, scheduler) in unsettled {
            let call = self.counting.calls.entry(name.clone()).or_default();
            let count = call.collect();
            if is_round {
                call.start_task(self.schedulers[scheduler].count(&name));
                self.counting.last_round = Some(now);
            }
            count.into_iter().for_each(|count| self.advance(&name, count));
        }
        for id in claimants {
            self.with_job(id, |engine, job| {
                if job.record.claims != job.saved.claims {
                    engine.outbox.note_change();
                    engine.save(job);
                }
            });
        }
    }

    fn advance(&mut self, name: &str, count: Result<PoolCount>) {
        let failure = count.as_ref().err().map(|error| format!("{error:#}"));
        if let (true, Some(cause)) = (failure != self.counting.last_failure, &failure) {
            warn!("claims on {name} must wait: {cause}");
        }
        self.counting.last_failure = failure;
        let Ok(count) = count else { return };
        let mut claims = Vec::new();
        for job in self.jobs.values_mut() {
            let Some(slot) = job.record.identity.as_ref().and_then(|identity| identity.slot.as_deref()) else {
                continue;
            };
            claims.extend(job.record.claims.iter_mut().filter(|claim| claim.name == name).map(|claim| (slot, claim)));
        }
        claims::advance(&count, &mut claims);
    }
}
