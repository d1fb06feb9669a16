//! What is shown of one job, in a snapshot or in the journal.

use super::{gaps, profiles};
use crate::{
    core::{
        cpus::arrangement,
        job::{Job, LastDisk, Phase},
        messages::Note,
        state::State,
        verdicts::judging,
    },
    model::{Activity, Details, Entry, IdSet, JobState, JobView, Sample},
    policy::fork_bomb,
};

const MOST_PAYLOADS_SHOWN: usize = 32;

pub fn of(state: &State, job: &Job) -> JobView {
    let has_ended = matches!(job.phase, Phase::EmptyUnnamed { .. } | Phase::Over { .. } | Phase::Ended { .. });
    if has_ended { at_its_end(state, job) } else { so_far(state, job) }
}

/// For a job whose main process has exited.
pub fn at_its_end(state: &State, job: &Job) -> JobView {
    let is_final_here = job.last_look.is_some() && !job.past.is_adopted;
    let mut view = JobView {
        state: JobState::Ended,
        // The other hosts of a parallel job may need more than this one.
        is_final: is_final_here && !job.spec.parallel,
        is_final_here,
        failed: job.last_look.and_then(|look| look.failed),
        timeline: job.profile.timeline(),
        ..so_far(state, job)
    };
    let disk = &mut view.sample.disk;
    disk.lower_bound = disk.peak_bytes.is_some() && job.last_look.is_none_or(|look| look.disk != LastDisk::Read);
    view
}

fn so_far(state: &State, job: &Job) -> JobView {
    let State { cgroups, listings, out, .. } = state;
    let assessment = &job.assessment;
    let eviction = job.eviction.wanted.as_ref();
    let cpuset = arrangement::in_force(job, cgroups);
    let last_cpus = job.last_cpus.as_ref().filter(|_| job.has_ended());
    // The scheduler's cpuset is the job's own only if it has no more CPUs than the job was given.
    let is_its_own = |cpus: &&IdSet| job.abilities.owns_cpusets && Some(cpus.len() as u32) <= job.spec.request.cpus;
    let given_cpus = job.sample.numa.cpus.as_ref().filter(is_its_own);
    let runs = !job.members.is_empty();
    let is_frozen = runs && job.members.iter().all(|member| cgroups.is_frozen(member.id()));
    let details = &job.sample.details;
    let write_failures = job.members.iter().flat_map(|member| cgroups.failures(member.id()));
    let failures: Vec<_> = write_failures.chain(job.eviction.failure().filter(|_| runs)).collect();
    let payloads = job.pilot.as_ref().map_or(&[][..], |pilot| &pilot.payloads);
    let mut sample = Sample { details: Details::default(), ..Sample::clone(&job.sample) };
    sample.io.lower_bound |= job.past.is_adopted;
    job.profile.add_waits_to(&mut sample.network);
    JobView {
        identity: job.spec.identity.clone(),
        program: job.spec.program.clone(),
        run_seconds: profiles::run_seconds(job, out.now),
        suspended_seconds: details.frozen_seconds,
        busy_cpus: details
            .weighted_cpu_seconds
            .zip(details.timed_cpu_seconds.filter(|&seconds| seconds > 0.0))
            .map(|(weighted, plain)| weighted / plain),
        threads_per_cpu: job.spec.threads_per_cpu,
        is_final: false,
        is_final_here: false,
        failed: None,
        interrupted: false,
        state: if is_frozen { JobState::Frozen } else { JobState::Running },
        cgroup: Some(job.past.path.clone()),
        pilot: job.spec.pilot,
        payloads: payloads.iter().take(MOST_PAYLOADS_SHOWN).cloned().collect(),
        payload_count: payloads.len() as u64,
        payload_bombs: assessment.judgement.payload_bombs,
        adopted: job.past.is_adopted,
        placed: cpuset.is_some() || last_cpus.is_some(),
        own_cpus: cpuset.map(|cpuset| &cpuset.own).or(last_cpus).or(given_cpus).cloned(),
        borrowed_cpus: cpuset.map(|cpuset| cpuset.shared.within(&job.loan.borrowed)).unwrap_or_default(),
        gang: job.cpus.gang.clone(),
        swarming: runs && !assessment.has(&fork_bomb::RULE) && assessment.is_swarming(),
        request: if job.is_named() { job.spec.request.clone() } else { Default::default() },
        sample,
        verdict: eviction.map(|eviction| &eviction.verdict).or(assessment.hardest()).cloned(),
        verdicts: assessment.judgement.verdicts.clone(),
        verdicts_given: assessment.judgement.given.clone(),
        eviction: eviction.map(|eviction| eviction.verdict.action),
        eviction_at_once: eviction.is_some_and(|eviction| eviction.at_once),
        eviction_retired: job.eviction.is_retired(),
        eviction_overdue: runs && job.eviction.is_overdue,
        retiring: listings.activity(job) == Activity::Retiring,
        pardoned: assessment.judgement.pardoned,
        at_risk_from_updates: job.spec.at_risk_from_updates,
        permits: job.permits.clone(),
        gaps: gaps::of_job(state, job, &failures),
        failures,
        slow_mounts: job.past.slow_mounts.clone(),
        idle: job.profile.idle(),
        timeline: None,
        // The job's scheduler words its advice, when someone asks for it.
        advice: Vec::new(),
        from_ad: None,
    }
}

/// Completes a note for the journal. Returns `None` if its job has been forgotten.
pub fn entry(state: &State, Note { job, event, actor, detail, verdict }: Note) -> Option<Box<Entry>> {
    let job = state.jobs.get(job)?;
    let view = of(state, job);
    Some(Box::new(Entry {
        time: state.out.now.epoch_seconds,
        event,
        mode: job.assessment.judgement.mode,
        actor,
        detail,
        verdict: verdict.or(view.verdict.clone()),
        job: view,
        checks: judging::checks(job, &state.config),
    }))
}
