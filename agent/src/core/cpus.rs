//! One round of placement and of lending, after each reading of the machine or of the jobs' loads.

use std::time::Duration;

use super::{effect::Effect, job::Job, state::State};
use crate::{
    model::{IdSet, JobKey, Load},
    placement::lending::Participant,
};

const INSPECT_BORROWERS_EVERY: Duration = Duration::from_secs(5);

pub fn place(state: &mut State) {
    let State { placements, lending, jobs, runs, config, out, .. } = state;
    let was_stale = placements.is_stale();
    if was_stale {
        placements.arrange(jobs, config, out).into_iter().for_each(|key| lending.remove(key));
    }
    placements.bind_memory(jobs, runs.running().map(|job| job.request.memory_bytes), config, out);
    if was_stale {
        lend(state);
    }
}

fn lends(state: &State) -> bool {
    // With no agent, no owner would get its CPUs back.
    state.config.placement.lending && state.placements.is_on(&state.config) && !state.is_stopping
}

fn takes_part(state: &State, job: &Job) -> bool {
    state.placements.own_cpus(job.key).is_some() && state.placements.gang(job.key).is_none() && !job.is_recovered()
}

pub fn read_loads(state: &mut State) {
    if lends(state) {
        let jobs = state.jobs.with_cgroups().filter(|job| takes_part(state, job));
        state.out.push(Effect::ReadLoads(jobs.map(|job| (job.key, job.cgroups())).collect()));
    }
}

pub fn take_loads(state: &mut State, loads: Vec<(JobKey, Load)>) {
    for (key, load) in loads.into_iter().filter(|(key, _)| state.jobs.get(*key).is_some()) {
        if let Some(own) = state.placements.own_cpus(key) {
            state.lending.take_load(key, own.len(), load);
        }
    }
    lend(state);
}

pub fn lend(state: &mut State) {
    let (mut keys, mut participants, mut free) = (Vec::new(), Vec::new(), IdSet::default());
    if lends(state) {
        free = state.placements.topology().cpus().without(state.placements.set_aside());
        for job in state.jobs.with_cgroups() {
            let own = state.placements.own_cpus(job.key).cloned().unwrap_or_default();
            // A job without CPUs of its own runs on the free ones.
            free = if own.is_empty() && job.past.began.is_some() { IdSet::default() } else { free.without(&own) };
            let demand = state.lending.demand(job.key).filter(|_| takes_part(state, job));
            if demand > Some(own.len()) {
                state.placements.is_inspected(job, INSPECT_BORROWERS_EVERY, &mut state.out);
            }
            let is_capped = state.cgroups.quota(job.members[0].id()).is_some_and(|quota| quota.cpu.cap.is_some());
            let keeps_to_its_own =
                is_capped || state.placements.is_immovable(job) || state.verdicts.of(job.key).is_swarming();
            let most = if state.placements.was_ever_inspected(job.key) { usize::MAX } else { own.len() };
            keys.push(job.key);
            participants.push(Participant {
                demand: demand.filter(|_| !keeps_to_its_own).map_or(own.len(), |demand| demand.min(most)),
                own,
                barred: state.placements.barred(job.key).cloned().unwrap_or_default(),
                borrowed: state.lending.borrowed(job.key),
            });
        }
    }
    state.lending.lend(state.placements.topology(), &free, &keys, participants, &mut state.out);
}
