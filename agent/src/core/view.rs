//! What is shown of the jobs and the node: only what has been read, and what has been applied.

use std::{cell::LazyCell, sync::Arc, time::Duration};

use foldhash::{HashSet, HashSetExt};

use super::{
    effect::Effect,
    gaps, health,
    job::{Job, Phase},
    outbox::Note,
    state::State,
    turns, watch_mode,
};
use crate::{
    advice,
    model::{
        Activity, Assignment, Details, DomainView, Entry, Failure, IdSet, Identity, JobState, JobView, Listed,
        NodeView, Probe, Sample, Snapshot,
    },
    policy::fork_bomb,
};

/// A job is listed before its scheduler has named it only if that takes longer than this.
const SHOWN_AFTER: Duration = Duration::from_secs(10);

fn of_job(state: &State, job: &Job) -> Arc<JobView> {
    let (key, assessment) = (job.key, state.verdicts.of(job.key));
    let (eviction, cpuset, runs) = (state.evictions.of(key), cpuset(state, job), !job.members.is_empty());
    let write_failures = job.members.iter().flat_map(|member| state.cgroups.failures(member.id()));
    let failures: Vec<_> = write_failures.chain(state.evictions.failure(key).filter(|_| runs)).collect();
    let (payloads, payload_count) = state.payloads.of(key);
    let mut sample = Sample { details: Details::default(), ..Sample::clone(&job.sample) };
    sample.io.lower_bound |= job.past.is_adopted;
    let view = JobView {
        identity: job.spec.identity.clone(),
        program: job.spec.program.clone(),
        run_seconds: job.run_seconds(state.out.now),
        state: match job.phase {
            Phase::EmptyUnnamed { .. } | Phase::Over { .. } | Phase::Ended { .. } => JobState::Ended,
            _ if runs && job.members.iter().all(|member| state.cgroups.is_frozen(member.id())) => JobState::Frozen,
            _ => JobState::Running,
        },
        cgroup: Some(job.past.path.clone()),
        pilot: job.spec.pilot,
        payloads: payloads.into(),
        payload_count: payload_count as u64,
        payload_bombs: assessment.judgement().payload_bombs,
        adopted: job.past.is_adopted,
        placed: cpuset.is_some() || (job.has_ended() && job.last_cpus.is_some()),
        own_cpus: cpuset.map(|cpuset| cpuset.own.clone()).or_else(|| job.last_cpus.clone().filter(|_| job.has_ended())),
        borrowed_cpus: cpuset.map(|cpuset| cpuset.shared.within(&state.lending.borrowed(key))).unwrap_or_default(),
        gang: state.placements.gang(key).map(String::from),
        swarming: runs && !assessment.has(&fork_bomb::RULE) && assessment.is_swarming(),
        request: if job.is_named() { job.spec.request.clone() } else { Default::default() },
        sample,
        verdict: eviction.map(|eviction| &eviction.verdict).or(assessment.hardest()).cloned(),
        verdicts: assessment.judgement().verdicts.clone(),
        eviction: eviction.map(|eviction| eviction.verdict.action),
        eviction_at_once: eviction.is_some_and(|eviction| eviction.at_once),
        eviction_retired: state.evictions.is_retired(key),
        eviction_overdue: runs && state.evictions.is_overdue(key),
        retiring: state.listings.activity(job) == Activity::Retiring,
        pardoned: assessment.judgement().pardoned,
        permits: state.permits.of(key).into(),
        gaps: gaps::of_job(state, job, &failures),
        failures,
        slow_mounts: job.past.slow_mounts.clone(),
        advice: Vec::new(),
        from_ad: None,
    };
    Arc::new(advice::with_advice(view))
}

/// CPUs are a job's own once every cgroup of its has them, and until they are promised to another.
pub fn cpuset<'a>(state: &'a State, job: &Job) -> Option<&'a Assignment> {
    let own = state.placements.own_cpus(job.key).filter(|_| state.placements.is_decided(job.key))?;
    let mut applied =
        job.members.iter().map(|member| state.cgroups.applied_cpuset(member.id()).filter(|set| set.own == *own));
    applied.next()?.filter(|_| applied.all(|cpuset| cpuset.is_some()))
}

pub fn entry(state: &State, Note { job: key, event, actor, detail, verdict }: Note) -> Option<Box<Entry>> {
    let job = state.jobs.get(key)?;
    let (view, checks) = (Arc::unwrap_or_clone(of_job(state, job)), state.verdicts.of(key).checks(job, &state.config));
    let (time, mode) = (state.out.now.epoch_seconds, state.config.mode);
    Some(
        Entry { time, event, mode, actor, detail, verdict: verdict.or(view.verdict.clone()), job: view, checks }.into(),
    )
}

/// Makes a snapshot, if one is due.
pub fn publish(state: &mut State) -> Option<Effect> {
    let now = state.out.now.uptime;
    let mut kept = state.publisher.begin(now)?;
    let mut view = |job: &Job| kept.entry(job.key).or_insert_with(|| of_job(state, job)).clone();
    let is_running = |job: &&Job| match job.phase {
        Phase::Unnamed { since } | Phase::Recovered { since } => now > since + SHOWN_AFTER && job.is_read(),
        Phase::Running | Phase::Confirming { .. } => job.is_read(),
        // The next job may have started on its slot before the scheduler has been asked.
        Phase::Empty { .. } => !state.jobs.with_cgroups().any(|other| has_taken_over(other, job)),
        _ => false,
    };
    let mut views: Vec<_> = state.jobs.iter().filter(is_running).map(&mut view).collect();
    views.extend(state.jobs.iter().rev().filter(|job| job.has_ended() && job.is_named()).map(view));
    views.extend(state.runs.all().cloned().chain(without_cgroups(state)).map(Arc::new));
    state.publisher.keep(kept);
    let jobs = one_for_each_series(&views);
    Some(Effect::Publish(Arc::new(Snapshot {
        node: of_node(state, &jobs),
        jobs,
        probes: state.node.probes.clone(),
        events_lost: state.node.losses.events.clone(),
        events_skipped: state.node.losses.skipped_calls.clone(),
        actions: state.verdicts.counts().into(),
    })))
}

fn has_taken_over(other: &Job, job: &Job) -> bool {
    other.is_known() && other.source() == job.source() && other.spec.identity.slot == job.spec.identity.slot
}

fn of_node(state: &State, jobs: &[Arc<JobView>]) -> NodeView {
    let State { config, node, placements, verdicts, .. } = state;
    let now = state.out.now.uptime;
    let running = || jobs.iter().filter(|job| job.state != JobState::Ended);
    let taken: IdSet = running().filter_map(|job| job.own_cpus.as_ref()).chain([placements.set_aside()]).collect();
    // Where some job has no CPUs of its own, nobody knows which are free.
    let is_all_placed = placements.is_on(config) && running().all(|job| job.placed || job.sample.forks.live == Some(0));
    let domains = placements.topology().domains.iter().map(|domain| DomainView {
        mems: domain.mems.clone(),
        cpus: domain.cpus.clone(),
        free_cpus: is_all_placed.then(|| domain.cpus.without(&taken).len()),
    });
    let unused =
        |job: &Arc<JobView>| job.request.disk_bytes.unwrap_or(0).saturating_sub(job.sample.disk.bytes.unwrap_or(0));
    let problems = health::problems(node, config, running().map(Arc::as_ref));
    let is_unprobed = |job: &&Job| {
        job.past.began.is_some()
            && job.members.iter().filter_map(|member| member.reading()).any(|reading| !reading.is_registered)
    };
    let of_jobs = running().flat_map(|job| job.failures.iter().cloned());
    let mut failures: Vec<Failure> = of_jobs.chain(state.cgroups.all_failures()).chain(state.store.failure()).collect();
    failures.sort_by(|a, b| a.change.cmp(&b.change));
    failures.dedup_by(|a, b| a.change == b.change);
    NodeView {
        mode: config.mode,
        domains: domains.collect(),
        mounts: state.mounts.views().into(),
        readings: node.readings.clone(),
        unreserved_scratch_bytes: node
            .readings
            .scratch_free_bytes
            .map(|free| running().map(unused).fold(free, u64::saturating_sub)),
        healthy: problems.is_empty(),
        problems,
        breaker_open: verdicts.is_breaker_open(now),
        closed: watch_mode::changes_jobs(config.mode) && verdicts.close_the_node(config, now),
        unprobed_jobs: if node.is_up(Probe::Jobs) { state.jobs.iter().filter(is_unprobed).count() as u64 } else { 0 },
        moves: placements.moves(),
        changes: state.publisher.changes(),
        journal_errors: node.losses.journal_entries,
        failures,
        reading_interval_seconds: turns::TICK.as_secs_f64()
            * turns::ticks_between_usage_readings(state.jobs.cgroup_count()) as f64,
    }
}

/// Jobs that a scheduler lists with no cgroup for us to guard.
fn without_cgroups(state: &State) -> Vec<JobView> {
    fn run(job: &Identity) -> (&Option<String>, &Option<String>, Option<u64>) {
        (&job.global_id, &job.slot, job.started_at)
    }

    let named = LazyCell::new(|| state.jobs.iter().map(|job| run(&job.spec.identity)).collect::<HashSet<_>>());
    let unnamed = LazyCell::new(|| {
        state.jobs.iter().filter(|job| !job.is_named() && job.past.began.is_some()).collect::<Vec<_>>()
    });
    let listed = state.listings.settled().filter(|listed| {
        !named.contains(&run(&listed.spec.identity)) && !unnamed.iter().any(|job| listed.has_cgroup(&job.past.path))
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

/// The first wins, so a job that runs again on the same slot takes over the series of its earlier run.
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
