//! The ways in which each running job is not guarded as the config says.

use std::time::Duration;

use crate::{
    core::{
        job::{Job, Phase},
        limits::watch_mode,
        state::State,
    },
    model::{Failure, Gap, GapKind, Listed, Probe},
};

const SCRATCH_FOUND_WITHIN: Duration = Duration::from_secs(30);

/// The gap of a job that its scheduler runs, and that has no cgroup.
pub fn of_unguarded(listed: &Listed) -> Gap {
    listed.gaps.iter().find(|gap| gap.kind == GapKind::Cgroup).cloned().unwrap_or_else(|| {
        GapKind::Cgroup.because(
            "its processes are in no cgroup that slotguard watches",
            "look in its scheduler's log for why it has no cgroup, or has one in another place",
        )
    })
}

pub fn of_job(state: &State, job: &Job, failures: &[Failure]) -> Vec<Gap> {
    if job.members.is_empty() {
        return Vec::new();
    }
    let listed = state.listings.listed(job);
    let mode = state.config.mode_for(&job.spec.identity);
    let matters = |gap: &&Gap| gap.kind != GapKind::Eviction || watch_mode::changes_jobs(mode);
    let failed = failures.first().map(|Failure { change, cause }| {
        GapKind::Limits.because(
            format!("slotguard could not change its {change}: {cause}"),
            "slotguard keeps trying; `slotguard doctor` checks the cgroup controllers and the scheduler",
        )
    });
    let own = [name(job), counts(state, job), disk(state, job), cpus(state, job), failed].into_iter().flatten();
    listed.into_iter().flat_map(|listed| &listed.gaps).filter(matters).cloned().chain(own).collect()
}

fn name(job: &Job) -> Option<Gap> {
    matches!(job.phase, Phase::Unnamed { .. } | Phase::Recovered { .. }).then(|| {
        GapKind::Name
            .because("its scheduler has not said who it is", "`slotguard doctor` shows whether the scheduler answers")
    })
}

fn counts(state: &State, job: &Job) -> Option<Gap> {
    let mut needed = [Probe::Forks, Probe::Io].into_iter().filter(|probe| !state.config.probes.disable.contains(probe));
    match needed.find(|&probe| state.node.is_down(probe)) {
        Some(probe) => Some(
            GapKind::Counts
                .because(format!("the {} probe is down", probe.name()), "`slotguard doctor` gives the cause"),
        ),
        None => (job.is_unprobed() && state.node.is_up(Probe::Jobs))
            .then(|| GapKind::Counts.because("the probes have no room for it", "raise probes.max_jobs")),
    }
}

fn disk(state: &State, job: &Job) -> Option<Gap> {
    let is_late = job.scratch.as_ref()?.since + SCRATCH_FOUND_WITHIN < state.out.now.uptime;
    (is_late && job.sample.disk.method.is_none()).then(|| {
        GapKind::Disk
            .because("its scratch directory was not found, or does not answer", "see `journalctl -u slotguard`")
    })
}

fn cpus(state: &State, job: &Job) -> Option<Gap> {
    if job.spec.pinned_by_scheduler && state.arrangement.is_on(&state.config) {
        let fix = "remove ASSIGN_CPU_AFFINITY and ENFORCE_CPU_AFFINITY, or set placement.enabled = false";
        return Some(GapKind::Cpus.because("its scheduler sets its affinity", fix));
    }
    job.cpus.lacks_cpus.then(|| {
        let fix = "give the slots no more CPUs than the machine has outside placement.reserved_cpus";
        GapKind::Cpus.because("too few CPUs are free", fix)
    })
}
