//! The concurrency limits that jobs take while they run.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    effect::{Effect, Level},
    jobs::Jobs,
    outbox::{Need, Outbox},
};
use crate::{
    model::{JobKey, Permit, PermitState, PoolCount},
    policy::permits,
};

const MOST_IN_ONE_JOB: usize = 64;
/// Each count is two queries to the pool's central manager.
const COUNT_EVERY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Permits {
    jobs: BTreeMap<JobKey, Vec<Permit>>,
    counted_at: Option<Duration>,
    last_failure: Option<String>,
}

impl Permits {
    pub fn recover(&mut self, key: JobKey, permits: Vec<Permit>) {
        self.jobs.extend((!permits.is_empty()).then_some((key, permits)));
    }

    pub fn remove(&mut self, key: JobKey) -> Vec<Permit> {
        self.jobs.remove(&key).unwrap_or_default()
    }

    pub fn of(&self, key: JobKey) -> &[Permit] {
        self.jobs.get(&key).map_or(&[], Vec::as_slice)
    }

    pub fn is_waiting(&self, key: JobKey) -> bool {
        self.of(key).iter().any(|permit| permit.state != PermitState::Held)
    }

    /// The process asks again until its permit is held.
    pub fn request(&mut self, key: JobKey, permit: Permit, out: &mut Outbox) -> Result<PermitState, String> {
        let permits = self.jobs.entry(key).or_default();
        if let Some(known) = permits.iter().find(|known| is_same(known, &permit)) {
            return Ok(known.state);
        }
        if permits.len() >= MOST_IN_ONE_JOB {
            return Err(format!("a job can have {MOST_IN_ONE_JOB} claims at most"));
        }
        permits.push(Permit { state: PermitState::Waiting, ..permit });
        note_change(key, out);
        Ok(PermitState::Waiting)
    }

    pub fn give_back(&mut self, key: JobKey, returned: &[Permit], out: &mut Outbox) {
        let mut permits = self.remove(key);
        permits.retain(|permit| !returned.iter().any(|returned| is_same(returned, permit)));
        self.recover(key, permits);
        note_change(key, out);
    }

    pub fn tick(&mut self, jobs: &Jobs, out: &mut Outbox) {
        let mut unsettled = BTreeSet::new();
        for (&job, permits) in &self.jobs {
            out.push(Effect::CheckHolders { job, permits: permits.clone() });
            let waiting = permits.iter().filter(|permit| permit.state != PermitState::Held);
            unsettled.extend(waiting.map(|permit| (jobs[job].source(), &permit.name)));
        }
        if !unsettled.is_empty() && self.counted_at.is_none_or(|then| out.now.uptime >= then + COUNT_EVERY) {
            self.counted_at = Some(out.now.uptime);
            unsettled
                .into_iter()
                .for_each(|(source, name)| out.push(Effect::CountPermits { source, name: name.clone() }));
        }
    }

    pub fn take_count(&mut self, name: &str, count: Result<PoolCount, String>, jobs: &Jobs, out: &mut Outbox) {
        let failure = count.as_ref().err().cloned();
        if let Some(cause) = failure.as_ref().filter(|_| failure != self.last_failure) {
            out.log(Level::Warning, None, None, format!("claims on {name} must wait: {cause}"));
        }
        self.last_failure = failure;
        let Ok(count) = count else { return };
        let (before, mut on_this_limit) = (self.jobs.clone(), Vec::new());
        for (&key, permits) in &mut self.jobs {
            let Some(slot) = jobs[key].spec.identity.slot.as_deref() else { continue };
            on_this_limit.extend(permits.iter_mut().filter(|permit| permit.name == name).map(|permit| (slot, permit)));
        }
        permits::advance(&count, &mut on_this_limit);
        self.jobs.iter().filter(|(key, permits)| before[key] != **permits).for_each(|(&key, _)| note_change(key, out));
    }
}

fn is_same(a: &Permit, b: &Permit) -> bool {
    (a.pid, a.since, &a.name) == (b.pid, b.since, &b.name)
}

fn note_change(key: JobKey, out: &mut Outbox) {
    out.need(key, Need::Review);
    out.has_news = true;
}
