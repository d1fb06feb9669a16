//! All that is shown at one moment: the jobs, and the node as a whole.

use std::{cell::LazyCell, sync::Arc, time::Duration};

use foldhash::{HashSet, HashSetExt};

use super::{gaps, health, job_view};
use crate::{
    core::{
        job::{Job, Jobs, Phase},
        life::{listings::Listings, turns},
        limits::watch_mode,
        state::State,
    },
    model::{Activity, DomainView, Failure, IdSet, JobState, JobView, Listed, NodeView, Probe, Snapshot},
};

/// A job is shown before its scheduler has named it only if the naming takes longer than this.
const SHOWN_AFTER: Duration = Duration::from_secs(10);

pub fn of(state: &State) -> Snapshot {
    let State { jobs, node, listings, runs, tally, out, .. } = state;
    let view = |job: &Job| job.view.get_or_init(|| job_view::of(state, job).into()).clone();
    let is_running = |job: &&Job| match job.phase {
        Phase::Unnamed { since } | Phase::Recovered { since } => out.now.uptime > since + SHOWN_AFTER && job.is_read(),
        Phase::Running | Phase::Confirming { .. } => job.is_read(),
        // The next job may have started on the slot before the scheduler has been asked.
        Phase::Empty { .. } => !jobs.with_cgroups().any(|other| has_taken_over(other, job)),
        _ => false,
    };
    let mut views: Vec<_> = jobs.iter().filter(is_running).map(view).collect();
    views.extend(jobs.iter().rev().filter(|job| job.has_ended() && job.is_named()).map(view));
    views.extend(runs.all().cloned().chain(without_cgroups(jobs, listings)).map(Arc::new));
    let jobs = one_for_each_series(&views);
    Snapshot {
        node: of_node(state, &jobs),
        jobs,
        probes: node.probes.clone(),
        events_lost: node.losses.events.clone(),
        events_skipped: node.losses.skipped_calls.clone(),
        actions: tally.counts.clone(),
    }
}

fn has_taken_over(other: &Job, job: &Job) -> bool {
    let is_on_its_slot = other.source() == job.source() && other.spec.identity.slot == job.spec.identity.slot;
    job.abilities.reuses_cgroups && other.is_known() && is_on_its_slot
}

fn of_node(state: &State, views: &[Arc<JobView>]) -> NodeView {
    let State { config, jobs, node, cgroups, arrangement, tally, .. } = state;
    let now = state.out.now.uptime;
    let running = || views.iter().filter(|job| job.state != JobState::Ended);
    let taken: IdSet = running().filter_map(|job| job.own_cpus.as_ref()).chain([&arrangement.set_aside]).collect();
    // Where some job has no CPUs of its own, nobody knows which CPUs are free.
    let is_all_placed =
        arrangement.is_on(config) && running().all(|job| job.placed || job.sample.forks.live == Some(0));
    let domains = arrangement.topology.domains.iter().map(|domain| DomainView {
        mems: domain.mems.clone(),
        cpus: domain.cpus.clone(),
        free_cpus: is_all_placed.then(|| domain.cpus.without(&taken).len()),
    });
    let unused =
        |job: &Arc<JobView>| job.request.disk_bytes.unwrap_or(0).saturating_sub(job.sample.disk.bytes.unwrap_or(0));
    let unreserved = |free: u64| running().map(unused).fold(free, u64::saturating_sub);
    let problems = health::problems(node, config, running().map(Arc::as_ref));
    let unprobed = jobs.iter().filter(|job| job.past.began.is_some() && job.is_unprobed());
    let of_jobs = running().flat_map(|job| job.failures.iter().cloned());
    let mut failures: Vec<Failure> = of_jobs.chain(cgroups.all_failures()).chain(state.store.failure()).collect();
    failures.sort_by(|a, b| a.change.cmp(&b.change));
    failures.dedup_by(|a, b| a.change == b.change);
    NodeView {
        mode: config.mode,
        has_both_modes: config.has_both_modes(),
        agent: None,
        domains: domains.collect(),
        mounts: state.mounts.views.clone(),
        slow_peers: node.slow_peers.clone(),
        readings: node.readings.clone(),
        unreserved_scratch_bytes: node.readings.scratch_free_bytes.map(unreserved),
        healthy: problems.is_empty(),
        problems,
        breaker_open: tally.is_breaker_open(now),
        closed: watch_mode::changes_jobs(config.mode) && tally.hangs.close_the_node(&config.closing, now.as_secs()),
        unprobed_jobs: if node.is_up(Probe::Jobs) { unprobed.count() as u64 } else { 0 },
        moves: arrangement.moves,
        changes: state.publisher.changes(),
        journal_errors: node.losses.journal_entries,
        failures,
        reading_interval_seconds: turns::TICK.as_secs_f64()
            * turns::ticks_between_usage_readings(jobs.cgroup_count()) as f64,
    }
}

/// The jobs that a scheduler lists, and that have no cgroup for slotguard to guard.
fn without_cgroups(jobs: &Jobs, listings: &Listings) -> Vec<JobView> {
    let named = LazyCell::new(|| jobs.iter().map(|job| job.spec.identity.run()).collect::<HashSet<_>>());
    let unnamed =
        LazyCell::new(|| jobs.iter().filter(|job| !job.is_named() && job.past.began.is_some()).collect::<Vec<_>>());
    let listed = listings.settled().filter(|listed| {
        !named.contains(&listed.spec.identity.run()) && !unnamed.iter().any(|job| listed.has_cgroup(&job.past.path))
    });
    let view = |listed: &Listed| {
        let is_starting = listed.activity == Activity::Starting;
        let mut view = JobView {
            identity: listed.spec.identity.clone(),
            request: listed.spec.request.clone(),
            state: if is_starting { JobState::Starting } else { JobState::Unguarded },
            gaps: (!is_starting).then(|| gaps::of_unguarded(listed)).into_iter().collect(),
            ..JobView::default()
        };
        view.sample.forks.live = is_starting.then_some(0);
        view
    };
    listed.map(view).collect()
}

/// Keeps the first view of each id and slot, so a job that runs again on the same slot takes over the series of its earlier run.
fn one_for_each_series(views: &[Arc<JobView>]) -> Vec<Arc<JobView>> {
    let mut seen = HashSet::with_capacity(views.len());
    let firsts =
        views.iter().filter(|job| job.identity.id.is_none() || seen.insert((&job.identity.id, &job.identity.slot)));
    firsts.cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_named_jobs_share_a_series_whatever_their_state() {
        let job = |id: Option<&str>, state| {
            let mut job = JobView { state, ..JobView::default() };
            job.identity.id = id.map(String::from);
            Arc::new(job)
        };
        let (named, nameless) = (job(Some("a"), JobState::Running), job(None, JobState::Running));
        let [frozen, ended] = [JobState::Frozen, JobState::Ended].map(|state| job(Some("a"), state));
        let views = [named.clone(), frozen, nameless.clone(), nameless.clone(), ended];
        assert_eq!(one_for_each_series(&views), [named, nameless.clone(), nameless]);
    }
}
