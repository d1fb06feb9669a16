//! Which of the cgroups that turn up become jobs, and what the kernel's events mean for them.

use std::time::Duration;

use super::{
    action,
    effect::Effect,
    job::Phase,
    lifecycle, limits,
    member::Member,
    outbox::{Alarm, Need},
    record::{Membership, Past, Vacancy},
    review,
    state::State,
    watch_mode,
};
use crate::model::{CgroupId, Depth, Description, ForkGate, Found, JobSpec, KernelEvent, Occupancy, Reading, Watch};

const SCAN_EVERY: Duration = Duration::from_secs(5);
/// The probes see the last task go a moment before its cgroup is empty.
const EMPTY_WITHIN: Duration = Duration::from_millis(20);
/// Long enough for a rise to end, and short enough to catch a peak of one second.
const GROWN_WITHIN: Duration = Duration::from_millis(400);

pub fn write_watches(state: &mut State) {
    // Until its scheduler says more, a job is taken for the smallest there is.
    let smallest = limits::limits(&state.config, &JobSpec::default(), 1, false);
    let gate = watch_mode::restrict_gate(state.config.mode, action::fork_gate(&smallest, true));
    // With no agent, nobody would widen the gate of a large job.
    let has_gate = |watch: &Watch| watch.only_jobs && !state.is_stopping;
    let with_gate = |watch: &Watch| (watch.clone(), if has_gate(watch) { gate } else { ForkGate::default() });
    state.out.push(Effect::Watch(state.node.watches.iter().map(with_gate).collect()));
}

/// Finds whatever the kernel's events have missed.
pub fn scan(state: &mut State, has_missed_events: bool) {
    let State { node, jobs, cgroups, out, .. } = state;
    node.next_scan = out.now.uptime + SCAN_EVERY;
    out.push(Effect::Scan { with_registered: has_missed_events });
    cgroups.vacant().for_each(|cgroup| out.read(cgroup, Depth::Usage));
    for job in jobs.iter().filter(|job| job.is_recovered()) {
        out.push(Effect::Describe { cgroup: job.members[0].id(), path: job.members[0].path().into() });
    }
    if has_missed_events {
        // One of them may have told of an arrival.
        jobs.with_cgroups()
            .map(|job| job.key)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|key| lifecycle::doubt(state, key));
    }
}

pub fn take_registered(state: &mut State, registered: Vec<CgroupId>) {
    let strays = registered.into_iter().filter(|&cgroup| state.jobs.owner(cgroup).is_none());
    state.out.effects.extend(strays.map(Effect::Unregister));
}

pub fn take_found(state: &mut State, found: Found) {
    if let Some((key, member)) = state.jobs.member_mut(found.cgroup) {
        if let Some(pid) = found.first_pid.filter(|&pid| member.takes_for_an_arrival(pid)) {
            lifecycle::note_arrival(state, key, found.cgroup, pid);
        }
        return lifecycle::describe(state, key, found.description);
    }
    let spec = match &found.description {
        Description::Known(spec) | Description::Guess(spec) if has_a_job(state, &found, spec) => spec,
        Description::Undecided => return,
        _ => return state.out.effects.extend(found.is_registered.then_some(Effect::Unregister(found.cgroup))),
    };
    let Found { cgroup, path, has_run, .. } = &found;
    if has_stale_counts(state, &found) {
        state.out.push(Effect::Unregister(*cgroup));
    }
    let found_at = state.out.now.uptime;
    let key = state.add_job(Phase::Starting, spec.clone(), Past { found_at, ..Past::default() });
    state.cgroups.open(*cgroup, path, &mut state.out);
    let baseline = state.cgroups.set_vacancy(*cgroup, None).and_then(|vacancy| vacancy.totals);
    let membership = Membership { cgroup: *cgroup, path: path.clone(), baseline, arrivals: Vec::new() };
    state.jobs.attach(key, Member::new(membership, found_at).seen(found.occupancy));
    state.out.push(Effect::Register { cgroup: *cgroup, from_birth: !has_run });
    state.out.read(*cgroup, Depth::SetUp);
    lifecycle::describe(state, key, found.description);
}

/// A crash can leave the counts of the job that has gone.
fn has_stale_counts(state: &State, found: &Found) -> bool {
    found.first_pid.is_some()
        && state.cgroups.vacancy(found.cgroup).is_some_and(|gone| gone.first_pid == found.first_pid)
}

fn has_a_job(state: &State, found: &Found, spec: &JobSpec) -> bool {
    let vacancy = state.cgroups.vacancy(found.cgroup);
    let is_stale = has_stale_counts(state, found);
    let has_only_remnants = || {
        vacancy.is_some_and(|vacancy| vacancy.has_remnants)
            && spec.identity.source.is_batch_system()
            && !state.listings.settled().any(|job| job.has_cgroup(&found.path))
    };
    let is_in_use = match found.occupancy {
        _ if found.first_pid.is_some() && !is_stale => true,
        Occupancy::Populated => (found.is_registered && !is_stale) || !has_only_remnants(),
        Occupancy::Empty => !found.has_run && vacancy.is_none(),
        Occupancy::Removed => false,
    };
    is_in_use && !state.jobs.overlap(&found.path)
}

pub fn take_event(state: &mut State, cgroup: CgroupId, event: KernelEvent) {
    match (event, state.jobs.owner(cgroup)) {
        (KernelEvent::GateOpened, _) => state.cgroups.continue_stopped(cgroup),
        (KernelEvent::Entered { pid }, Some(key)) => lifecycle::note_arrival(state, key, cgroup, pid),
        (KernelEvent::Emptied, Some(_)) => state.out.after(EMPTY_WITHIN, Alarm::Read(cgroup)),
        (KernelEvent::Grew, Some(_)) => state.out.within(GROWN_WITHIN, Alarm::Measure(cgroup)),
        (KernelEvent::GateClosed | KernelEvent::Removed, Some(_)) => state.out.read(cgroup, Depth::Everything),
        (KernelEvent::Entered { .. }, None) => state.node.next_scan = Duration::ZERO,
        // The probes may have counted for a container that was never anyone's.
        (KernelEvent::Removed, None) => state.out.push(Effect::Unregister(cgroup)),
        (_, None) => {}
    }
}

pub fn take_reading(state: &mut State, cgroup: CgroupId, reading: Box<Reading>) {
    state.cgroups.compare(cgroup, &reading);
    if let Some((key, member)) = state.jobs.member_mut(cgroup) {
        if reading.depth >= Depth::Usage {
            state.out.need(key, Need::Observe);
        } else if member.reading().is_none_or(|last| last.sample != reading.sample) {
            state.out.need(key, Need::Show);
        }
        if member.reading().is_none() {
            state.placements.note_change();
        }
        member.take_reading(reading);
    } else if let Some(vacancy) = state.cgroups.vacancy(cgroup).filter(|_| reading.depth >= Depth::Usage) {
        match reading.occupancy {
            Occupancy::Removed => state.cgroups.close(cgroup, &mut state.out),
            Occupancy::Empty if vacancy.has_remnants => {
                let vacancy = Vacancy { has_remnants: false, task_limit: None, ..vacancy.clone() };
                state.cgroups.set_vacancy(cgroup, Some(vacancy));
                review::vacant(state, cgroup);
            }
            Occupancy::Empty | Occupancy::Populated => review::vacant(state, cgroup),
        }
    }
}
