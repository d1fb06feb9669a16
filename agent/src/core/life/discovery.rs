//! Which of the cgroups that turn up become jobs, and what the kernel's events and readings mean for them.

use std::time::Duration;

use super::{last_look, leaving, lives::Lives, naming};
use crate::{
    config::Config,
    core::{
        job::{Job, Jobs, Member, Phase},
        limits::{cgroups::Cgroups, plan, thresholds, watch_mode},
        messages::{Alarm, Effect, Mark, Need, Outbox},
        node::Node,
        record::{Membership, Past, Vacancy},
    },
    model::{
        Abilities, CgroupId, Depth, Description, ForkGate, Found, JobKey, JobSpec, KernelEvent, Occupancy, Reading,
        Watch,
    },
};

const SCAN_EVERY: Duration = Duration::from_secs(5);
/// The probes see the last task go a moment before its cgroup is empty.
const EMPTY_WITHIN: Duration = Duration::from_millis(20);
/// Long enough for a rise in memory to end, and short enough to catch a peak of one second.
const GROWN_WITHIN: Duration = Duration::from_millis(400);

/// Tells the probes where jobs appear, and which fork gate each gets until the agent has seen it.
pub fn write_watches(node: &Node, config: &Config, out: &mut Outbox) {
    // Until its scheduler says more, a job is taken for the smallest there is.
    let smallest = thresholds::limits(config, &JobSpec::default(), Abilities::default(), 1, false);
    let gate = watch_mode::restrict_gate(config.mode, plan::fork_gate(&smallest, true));
    // With no agent, nobody would widen the gate of a large job.
    let has_gate = |watch: &Watch| watch.only_jobs && !node.is_stopping;
    let with_gate = |watch: &Watch| (watch.clone(), if has_gate(watch) { gate } else { ForkGate::default() });
    out.push(Effect::Watch(node.watches.iter().map(with_gate).collect()));
}

/// Looks for whatever the kernel's events have not told of.
pub fn scan(has_missed_events: bool, node: &mut Node, jobs: &mut Jobs, cgroups: &Cgroups, out: &mut Outbox) {
    node.next_scan = out.now.uptime + SCAN_EVERY;
    out.push(Effect::Scan { with_registered: has_missed_events });
    cgroups.vacant().for_each(|cgroup| out.read(cgroup, Depth::Usage));
    let recovered = jobs.iter().filter(|job| job.is_recovered());
    out.effects.extend(recovered.filter_map(|job| job.members.first()).map(Member::describe));
    if has_missed_events {
        // One of the missed events may have told of an arrival.
        jobs.with_cgroups_mut().for_each(|job| doubt(job, out));
    }
}

/// Drops the probes' counts for the cgroups that are no job's.
pub fn unregister_strays(registered: Vec<CgroupId>, jobs: &Jobs, out: &mut Outbox) {
    let strays = registered.into_iter().filter(|&cgroup| jobs.owner(cgroup).is_none());
    out.effects.extend(strays.map(Effect::Unregister));
}

pub fn take_found(found: Found, lives: &mut Lives) {
    let key = match lives.jobs.owner_mut(found.cgroup) {
        Some(job) => {
            let is_an_arrival =
                |pid: &u32| job.member_mut(found.cgroup).is_some_and(|it| it.takes_for_an_arrival(*pid));
            if let Some(pid) = found.first_pid.filter(is_an_arrival) {
                note_arrival(job, found.cgroup, pid, lives.out);
            }
            job.key
        }
        None if has_stale_counts(&found, lives.cgroups) => return drop_stale_counts(found, lives.out),
        None => match &found.description {
            Description::Known(spec) | Description::Guess(spec) if holds_a_job(&found, spec, lives) => {
                add_job(&found, spec, lives)
            }
            Description::Undecided => return,
            _ => return lives.out.effects.extend(found.is_registered.then_some(Effect::Unregister(found.cgroup))),
        },
    };
    lives.change(key, |job, lives| naming::describe(job, found.description, lives));
}

fn add_job(found: &Found, spec: &JobSpec, lives: &mut Lives) -> JobKey {
    let Found { cgroup, path, has_run, .. } = found;
    let Lives { cgroups, out, .. } = lives;
    cgroups.open(*cgroup, path, out);
    let baseline = cgroups.set_vacancy(*cgroup, None).and_then(|vacancy| vacancy.totals);
    out.push(Effect::Register { cgroup: *cgroup, from_birth: !has_run });
    out.read(*cgroup, Depth::SetUp);

    let found_at = out.now.uptime;
    let membership = Membership { cgroup: *cgroup, path: path.clone(), baseline, arrivals: Vec::new() };
    lives.add_job(spec.identity.source, Phase::Starting, Past { found_at, ..Past::default() }, |job| {
        job.spec = spec.clone();
        job.attach(Member::new(membership, found_at).seen(found));
    })
}

/// A crash of the agent can leave the probes with the counts of the job that has gone.
fn has_stale_counts(found: &Found, cgroups: &Cgroups) -> bool {
    found.first_pid.is_some() && cgroups.vacancy(found.cgroup).is_some_and(|gone| gone.first_pid == found.first_pid)
}

/// The cgroup is looked at again afterwards. Its next job would be saved before the counts were dropped, if this step added
/// that job, and a second crash would then leave the job with them.
fn drop_stale_counts(Found { cgroup, path, .. }: Found, out: &mut Outbox) {
    out.mark(Mark::StaleCountsDropped);
    out.push(Effect::Unregister(cgroup));
    out.push(Effect::Describe { cgroup, path });
}

/// False for a cgroup that holds only what an earlier job has left, or that overlaps another job's.
fn holds_a_job(found: &Found, spec: &JobSpec, Lives { jobs, cgroups, listings, .. }: &Lives) -> bool {
    let vacancy = cgroups.vacancy(found.cgroup);
    let has_only_remnants = || {
        vacancy.is_some_and(|vacancy| vacancy.has_remnants)
            && jobs.abilities(spec.identity.source).lists_jobs
            && !listings.settled().any(|job| job.has_cgroup(&found.path))
    };
    let is_in_use = match found.occupancy {
        _ if found.first_pid.is_some() => true,
        Occupancy::Populated => found.is_registered || !has_only_remnants(),
        Occupancy::Empty => !found.has_run && vacancy.is_none(),
        Occupancy::Removed => false,
    };
    is_in_use && !jobs.overlap(&found.path)
}

pub fn take_event(cgroup: CgroupId, event: KernelEvent, jobs: &mut Jobs, cgroups: &mut Cgroups, out: &mut Outbox) {
    match (event, jobs.owner_mut(cgroup)) {
        (KernelEvent::GateOpened, _) => cgroups.continue_stopped(cgroup),
        (KernelEvent::Entered { pid }, Some(job)) => note_arrival(job, cgroup, pid, out),
        (KernelEvent::FirstExited(failed), Some(job)) => last_look::begin(job, cgroup, failed, out),
        (KernelEvent::Emptied, Some(job)) => {
            last_look::take_emptying(job, cgroup, out);
            out.after(EMPTY_WITHIN, Alarm::Read(cgroup));
        }
        (KernelEvent::Grew, Some(_)) => out.within(GROWN_WITHIN, Alarm::Measure(cgroup)),
        (KernelEvent::GateClosed | KernelEvent::Removed, Some(_)) => out.read(cgroup, Depth::Everything),
        (KernelEvent::Entered { .. }, None) => out.must_scan = true,
        // The probes may have counted for a container that was never anyone's.
        (KernelEvent::Removed, None) => out.push(Effect::Unregister(cgroup)),
        (_, None) => {}
    }
}

fn note_arrival(job: &mut Job, cgroup: CgroupId, pid: u32, out: &mut Outbox) {
    if job.abilities.reuses_cgroups {
        job.member_mut(cgroup).into_iter().for_each(|member| member.note_arrival(pid, out.now.uptime));
        out.read(cgroup, Depth::SetUp);
        doubt(job, out);
    }
}

/// Stops judging the job until its scheduler has said that the slot's next job is not in its cgroups.
fn doubt(job: &mut Job, out: &mut Outbox) {
    if job.abilities.reuses_cgroups && matches!(job.phase, Phase::Running | Phase::Confirming { .. }) {
        job.phase = Phase::Confirming { since: out.now.uptime };
    }
    out.need(job.key, Need::Review);
}

pub fn take_reading(cgroup: CgroupId, mut reading: Box<Reading>, lives: &mut Lives) {
    let Lives { jobs, cgroups, listings, config, out } = lives;
    cgroups.repeat_undone_writes(cgroup, &reading);
    // A process that has come from outside may be another owner's, and so may its peers.
    if let Some((holdups, job)) = reading.holdups.take().zip(jobs.owner_mut(cgroup).filter(|job| !job.has_arrivals())) {
        job.profile.take_holdups(&holdups);
    }
    if let Some((key, member)) = jobs.owner_mut(cgroup).and_then(|job| Some((job.key, job.member_mut(cgroup)?))) {
        if reading.depth >= Depth::Usage {
            out.need(key, Need::Observe);
        } else if member.reading().is_none_or(|last| last.sample != reading.sample) {
            out.need(key, Need::Show);
        }
        // Placement waits for a job's first reading.
        out.must_arrange |= member.reading().is_none();
        member.take_reading(reading);
    } else if let Some(vacancy) = cgroups.vacancy(cgroup).filter(|_| reading.depth >= Depth::Usage) {
        if reading.occupancy == Occupancy::Removed {
            return cgroups.close(cgroup, out);
        }
        if reading.occupancy == Occupancy::Empty && vacancy.has_remnants {
            cgroups.set_vacancy(cgroup, Some(Vacancy { has_remnants: false, task_limit: None, ..vacancy.clone() }));
        }
        leaving::review_vacant(cgroup, cgroups, listings, config.mode, out.now.uptime);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    use Occupancy::{Empty, Populated, Removed};

    const ID: CgroupId = CgroupId(1);

    fn found(occupancy: Occupancy) -> Found {
        let (description, has_run) = (Description::Guess(JobSpec::default()), occupancy != Empty);
        Found { cgroup: ID, path: path(1), description, occupancy, has_run, is_registered: false, first_pid: None }
    }

    /// A node whose cgroup was left by a job with the first process 7.
    fn vacated(has_remnants: bool) -> State {
        let mut state = node_with("", 20, []);
        state.cgroups.open(ID, &path(1), &mut outbox(10));
        state
            .cgroups
            .set_vacancy(ID, Some(Vacancy { has_remnants, task_limit: Some(100), first_pid: Some(7), totals: None }));
        state
    }

    fn is_a_job(mut state: State, found: Found) -> bool {
        take_found(found, &mut state.lives());
        state.jobs.owner(ID).is_some()
    }

    #[test]
    fn a_new_cgroup_is_a_job_unless_it_is_spent_or_overlaps_another() {
        let on_a_fresh_node = |found| is_a_job(node_with("", 20, [job(2)]), found);
        let ended_already = Found { first_pid: Some(7), ..found(Removed) };
        assert_eq!([found(Populated), found(Empty), ended_already].map(on_a_fresh_node), [true; 3]);
        let (spent, nested) =
            (Found { has_run: true, ..found(Empty) }, Found { path: path(2) + "/inner", ..found(Populated) });
        assert_eq!([found(Removed), spent, nested].map(on_a_fresh_node), [false; 3]);
    }

    #[test]
    fn what_a_job_has_left_is_no_job_until_a_new_process_or_a_listing_says_so() {
        let counted = |first_pid| Found { is_registered: true, first_pid, ..found(Populated) };
        assert_eq!(
            [found(Populated), counted(Some(7)), found(Empty)].map(|found| is_a_job(vacated(true), found)),
            [false; 3]
        );
        assert_eq!([counted(Some(8)), counted(None)].map(|found| is_a_job(vacated(true), found)), [true; 2]);
        assert!(is_a_job(vacated(false), found(Populated)));

        let mut listing_it = vacated(true);
        [18, 19].into_iter().for_each(|second| listing_it.listings.insert(listing(second, [listed(1)])));
        let mut of_a_pattern = spec(1);
        of_a_pattern.identity.source = Source::Pattern;
        assert!(is_a_job(listing_it, found(Populated)));
        assert!(is_a_job(vacated(true), Found { description: Description::Known(of_a_pattern), ..found(Populated) }));
    }

    #[test]
    fn a_job_starts_with_its_own_counts_and_the_probes_forget_what_is_no_job() {
        let effects = |mut state: State, found| {
            take_found(found, &mut state.lives());
            assert!(state.jobs.iter().all(|job| job.past.found_at == at(20)));
            let from_birth =
                state.out.effects.iter().any(|effect| matches!(effect, Effect::Register { from_birth: true, .. }));
            (take_effects(&mut state.out).join(" "), from_birth)
        };
        let counted = |first_pid| Found { is_registered: true, first_pid: Some(first_pid), ..found(Populated) };
        assert_eq!(effects(node_with("", 20, []), found(Empty)), ("Open Register".into(), true));
        assert_eq!(effects(vacated(false), counted(8)), ("Register".into(), false));
        assert_eq!(effects(vacated(false), counted(7)).0, "Unregister Describe");
        assert_eq!(effects(vacated(true), Found { is_registered: true, ..found(Empty) }).0, "Unregister");
        assert_eq!(effects(vacated(true), Found { description: Description::Undecided, ..counted(8) }).0, "");

        let mut out = outbox(20);
        unregister_strays(vec![ID, CgroupId(2)], &table([job(1)]), &mut out);
        assert!(matches!(out.effects[..], [Effect::Unregister(CgroupId(2))]));
    }

    #[test]
    fn a_first_gate_is_set_only_where_every_cgroup_is_a_job_and_an_agent_runs() {
        let is_armed = |only_jobs, is_stopping| {
            let (watches, mut out) =
                ([Watch { prefix: "/jobs/".into(), level: 2, name: None, only_jobs }].into(), outbox(20));
            write_watches(&Node { watches, is_stopping, ..Node::default() }, &enforcing(""), &mut out);
            matches!(&out.effects[..], [Effect::Watch(gates)] if gates[0].1.is_armed)
        };
        assert_eq!([is_armed(true, false), is_armed(false, false), is_armed(true, true)], [true, false, false]);
    }

    #[test]
    fn lost_events_put_in_doubt_only_the_running_jobs_whose_cgroups_can_be_reused() {
        let of_a_pattern = job_with(2, |job| job.spec.identity.source = Source::Pattern);
        let State { mut node, mut jobs, cgroups, mut out, .. } = node_with("", 20, [job(1), of_a_pattern, unnamed(3)]);
        let doubted = [false, true].map(|has_missed_events| {
            scan(has_missed_events, &mut node, &mut jobs, &cgroups, &mut out);
            jobs.iter().filter(|job| job.is_in_doubt()).map(|job| job.key.0).collect::<Vec<_>>()
        });
        assert_eq!((doubted, node.next_scan), ([vec![], vec![1]], at(25)));
    }

    #[test]
    fn only_a_reading_that_says_something_new_makes_work() {
        let mut state = node_with("", 20, [job_with(1, |job| job.members = vec![unread_member(1)])]);
        let work =
            [(Depth::SetUp, 0), (Depth::Usage, 0), (Depth::Counters, 0), (Depth::Counters, 1)].map(|(depth, forks)| {
                let mut reading = Reading { depth, ..reading(20, Populated) };
                reading.sample.forks.processes = Some(forks);
                state.out = outbox(20);
                take_reading(ID, reading.into(), &mut state.lives());
                (take_needs(&mut state.out).pop().map(|(_, need)| need), state.out.must_arrange)
            });
        assert_eq!(
            work,
            [(Some(Need::Observe), true), (Some(Need::Observe), false), (None, false), (Some(Need::Show), false)]
        );
    }

    #[test]
    fn a_vacant_cgroup_keeps_its_task_limit_until_it_is_empty_and_is_closed_once_removed() {
        let mut state = vacated(true);
        let vacancies =
            [(Depth::Counters, Removed), (Depth::Usage, Populated), (Depth::Usage, Empty), (Depth::Usage, Removed)]
                .map(|(depth, occupancy)| {
                    take_reading(ID, Reading { depth, ..reading(20, occupancy) }.into(), &mut state.lives());
                    state.cgroups.vacancy(ID).map(|vacancy| (vacancy.has_remnants, vacancy.task_limit))
                });
        assert_eq!(vacancies, [Some((true, Some(100))), Some((true, Some(100))), Some((false, None)), None]);
    }
}
