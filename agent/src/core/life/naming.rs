//! Learns from its scheduler who a job is, and whether it is still the one in its cgroups.

use std::time::Duration;

use super::{
    leaving,
    listings::Listings,
    lives::{Lives, enter},
};
use crate::{
    core::{
        job::{Job, Jobs, Member, Phase},
        limits::cgroups::Cgroups,
        messages::{Level, Mark, Need, Now, Outbox},
        verdicts::disks,
    },
    model::{Depth, Description, Finished, JobSpec, Listed, Listing, Occupancy},
};

/// A cgroup that its scheduler has not listed by then belongs to something else, such as one of the scheduler's helpers.
const LISTED_WITHIN: Duration = Duration::from_secs(10);
/// Both times come from the node's clock, in whole seconds.
const CLOCKS_AGREE_WITHIN_SECONDS: u64 = 1;

pub fn take_listing(listing: Listing, jobs: &mut Jobs, listings: &mut Listings, cgroups: &Cgroups, out: &mut Outbox) {
    let source = listing.source;
    listings.insert(listing);
    for job in jobs.iter_mut().filter(|job| job.source() == source && !job.has_ended()) {
        let answer = listings.about(job);
        let asked = answer.map(|answer| answer.asked).unwrap_or_default();
        let run = answer.and_then(|answer| answer.run(&job.spec.identity));
        job.take_gpu_use(run.and_then(|run| run.listed.gpu), asked);
        // A thaw may be waiting for this answer.
        let is_frozen = job.members.iter().any(|member| cgroups.may_be_frozen(member.id()));
        if job.phase == Phase::Running && run.is_some_and(|run| !run.has_changed) && !is_frozen {
            job.confirmed_at = Some(asked);
        } else {
            out.need(job.key, Need::Review);
        }
    }
}

/// Names the jobs that ended before their scheduler had listed them.
pub fn take_history(history: Vec<Finished>, lives: &mut Lives) {
    for Finished { first_pid, job: listed } in history {
        let is_it = |job: &&Job| {
            matches!(job.phase, Phase::EmptyUnnamed { .. })
                && first_pid.is_none_or(|pid| job.past.first_pid == Some(pid))
                && listed.has_cgroup(&job.past.path)
        };
        let found = lives.jobs.iter().find(is_it).map(|job| job.key);
        if let Some(key) = found.filter(|_| !lives.listings.has_ended(&listed.spec.identity)) {
            lives.out.mark(Mark::NamedFromHistory);
            lives.change(key, |job, lives| name_as_listed(job, listed, lives));
        }
    }
}

/// Takes what a scheduler can tell of the job's cgroup without asking a daemon.
pub fn describe(job: &mut Job, description: Description, lives: &mut Lives) {
    match description {
        Description::Known(spec) => name(job, spec, lives),
        Description::Guess(spec) if !job.is_named() && job.spec != spec => {
            job.abilities = lives.jobs.abilities(spec.identity.source);
            job.spec = spec;
            lives.out.must_arrange = true;
            lives.out.need(job.key, Need::Review);
        }
        Description::NotAJob => leaving::disown(job, lives),
        Description::Guess(_) | Description::Undecided => {}
    }
}

/// Asks for a reading of each cgroup that has had none since `time`. Returns true if there is no such cgroup.
fn read_unless_read_since(job: &Job, time: Duration, out: &mut Outbox) -> bool {
    let unread: Vec<_> = job.members.iter().filter(|member| !member.is_read_since(time)).collect();
    unread.iter().for_each(|member| out.read(member.id(), Depth::SetUp));
    unread.is_empty()
}

/// Names a running job from a listing. An answer from outside the cgroup's lifetime may be about the slot's last or next
/// job, so the question must come after `since`, and the cgroup must be alive after the answer.
pub fn seek_name(job: &mut Job, since: Duration, lives: &mut Lives) {
    let Some(answer) = lives.listings.about(job).filter(|answer| answer.asked >= since) else {
        return lives.out.ask(job.source(), false);
    };
    let mut members = job.members.iter().map(|member| member.is(Occupancy::Populated));
    match answer.with_cgroup(&job.past.path) {
        Some(run) if is_older_than(job, &run.listed, lives.out.now) => {
            // If the listed run has entered the cgroup unseen, the next scan finds it there.
            if read_unless_read_since(job, answer.received, lives.out) {
                lives.out.mark(Mark::OlderCgroupLeft);
                leaving::leave(job, &job.cgroups(), None, lives);
            }
        }
        Some(run) => {
            if read_unless_read_since(job, answer.received, lives.out) && members.all(|is_alive| is_alive) {
                name_as_listed(job, run.listed.clone(), lives);
                job.confirmed_at = Some(answer.asked);
            }
        }
        None if answer.asked <= since + LISTED_WITHIN => lives.out.ask(job.source(), false),
        None => {
            if read_unless_read_since(job, answer.received, lives.out) && members.next() == Some(true) {
                leaving::disown(job, lives);
            }
        }
    }
}

/// Whether the job was there before the listed run began, and so is what an earlier job has left on that slot. An adopted
/// job is never taken for that, so that a step of the clock can cost a run its first counts at most, and not its name.
fn is_older_than(job: &Job, listed: &Listed, now: Now) -> bool {
    // The probes have seen a job come even while no agent ran.
    let own_readings = job.members.iter().filter_map(Member::reading).filter(|it| it.first_pid == job.past.first_pid);
    let seen_at = own_readings.filter_map(|reading| reading.first_came_at).fold(job.past.found_at, Duration::min);
    let seen = now.epoch_seconds.saturating_sub((now.uptime - seen_at).as_secs());
    // A start in the future shows that the clock has been set back since.
    let started = listed.spec.identity.started_at.filter(|&started| started <= now.epoch_seconds);
    !job.past.is_adopted && started.is_some_and(|started| seen + CLOCKS_AGREE_WITHIN_SECONDS < started)
}

pub fn name_as_listed(job: &mut Job, listed: Listed, lives: &mut Lives) {
    name(job, listed.spec, lives);
    job.take_gpu_use(listed.gpu, lives.out.now.uptime);
    job.past.cgroup_endings = listed.cgroup_endings;
}

/// If another job is the same run, `job` becomes that one.
fn name(job: &mut Job, spec: JobSpec, Lives { jobs, config, out, .. }: &mut Lives) {
    let now = out.now;
    let is_new = !job.is_named();
    let abilities = jobs.abilities(spec.identity.source);
    // Only a listing can tell when a run with several cgroups is over.
    let same_run = (is_new && abilities.lists_jobs).then(|| jobs.of_run(&spec.identity)).flatten().map(|run| run.key);
    let same_run = same_run.and_then(|key| jobs.take(key));
    let has_joined = same_run.is_some();
    let is_placed_on_a_guess = is_new && same_run.as_ref().is_none_or(|run| run.members.is_empty());
    if let Some(run) = same_run {
        let newcomer = std::mem::replace(job, *run);
        join(newcomer, job, out);
    }
    job.abilities = abilities;
    job.set_spec(spec, config);
    if !job.is_named() {
        job.past.named_at = Some(now.uptime);
        job.past.first_seen = Some(now.epoch_seconds);
        out.log(Level::Info, Some(&job.spec.identity), Some(&job.past.path), "job found".into());
    }
    // The guess left out the job's wish and its GPUs, so such a job is placed again.
    if is_placed_on_a_guess && (job.spec.preference.is_some() || !job.spec.gpus.is_empty()) {
        job.cpus.record.cpuset = None;
    }
    out.must_arrange = true;
    let phase = match job.phase {
        // Further steps may follow the one that has gone.
        Phase::EmptyUnnamed { since } if abilities.has_steps => Phase::Empty { since },
        Phase::EmptyUnnamed { .. } => Phase::Over { since: now.uptime },
        Phase::Starting => job.phase,
        _ if job.members.is_empty() => job.phase,
        // The job's older cgroups are confirmed in their own time.
        Phase::Recovered { .. } if has_joined => job.phase,
        Phase::Confirming { .. } => job.phase,
        _ if job.has_arrivals() => Phase::Confirming { since: now.uptime },
        _ => Phase::Running,
    };
    enter(job, phase, out);
}

/// Gives `run` the cgroups, counts and claims of `newcomer`, which has turned out to be a part of it.
fn join(mut newcomer: Job, run: &mut Job, out: &mut Outbox) {
    out.mark(Mark::CgroupJoinsItsRun);
    if run.members.is_empty() && !newcomer.members.is_empty() {
        // The run starts again, in a cgroup that was placed before it was named.
        run.cpus = std::mem::take(&mut newcomer.cpus);
        run.past.first_pid = newcomer.past.first_pid;
        run.profile.take_holdups_of(&newcomer.profile);
    }
    newcomer.members.drain(..).for_each(|member| run.attach(member));
    run.permits.append(&mut newcomer.permits);
    newcomer.past.totals.iter().for_each(|totals| run.add_to_its_past(totals));
    run.past.is_adopted |= newcomer.past.is_adopted;
    run.last_look = newcomer.last_look;
    leaving::forget(&mut newcomer, out);
}

/// Checks that the scheduler still runs the job, and that no other job has come into its cgroups.
pub fn confirm(job: &mut Job, lives: &mut Lives) {
    let Some(answer) = lives.listings.about(job).filter(|answer| Some(answer.asked) >= job.confirmed_at) else {
        return lives.out.ask(job.source(), false);
    };
    let asked = answer.asked;
    let Some(run) = answer.run(&job.spec.identity) else {
        // A job can be named without a listing, as a container is, so the latest may be from before the job.
        if Some(asked) < job.past.named_at {
            return lives.out.ask(job.source(), false);
        }
        let has_successor = job.has_arrivals() || answer.with_cgroup(&job.past.path).is_some();
        if read_unless_read_since(job, answer.received, lives.out) {
            // With no other job in sight, every process in a frozen cgroup is this job's.
            let until = if has_successor { job.confirmed_at } else { Some(asked) };
            leaving::leave(job, &job.cgroups(), until, lives);
        }
        return;
    };
    job.confirmed_at = Some(asked);
    job.members.iter_mut().for_each(|member| member.confirm(asked));
    match job.phase {
        Phase::Confirming { since } if asked < since => lives.out.ask(job.source(), false),
        _ if job.has_arrivals() => lives.out.ask(job.source(), false),
        Phase::Recovered { .. } if job.is_read() => name_as_listed(job, run.listed.clone(), lives),
        Phase::Confirming { .. } => {
            // The job's scratch directory may be found only through the process that has just come.
            if job.sample.disk.bytes.is_none() {
                disks::forget_scratch(job, lives.out);
            }
            enter(job, Phase::Running, lives.out);
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    const ONE: JobKey = JobKey(1);

    fn first(state: &State) -> &Job {
        state.jobs.get(ONE).unwrap()
    }

    fn beginning_at(second: u64) -> Listed {
        let mut listed = listed(1);
        listed.spec.identity.started_at = Some(EPOCH + second);
        listed
    }

    #[test]
    fn a_listing_that_changes_nothing_confirms_a_running_job_without_a_review() {
        let of_a_pattern = job_with(4, |job| job.spec.identity.source = Source::Pattern);
        let doubted = job_in(2, Phase::Confirming { since: at(10) });
        let mut state = node_with(
            "",
            20,
            [job(1), doubted, job(3), of_a_pattern, job_in(5, Phase::Over { since: at(10) }), job(6)],
        );
        state.cgroups.freeze(CgroupId(3), false, crate::core::limits::cgroups::Suspension::Unlisted, at(20));
        let State { jobs, listings, cgroups, out, .. } = &mut state;
        let reviewed = [20, 21].map(|second| {
            take_listing(listing(second, [1, 2, 3].map(listed)), jobs, listings, cgroups, out);
            take_needs(out).into_iter().map(|(job, _)| job).collect::<Vec<_>>()
        });
        assert_eq!((reviewed, first(&state).confirmed_at), ([vec![1, 2, 3, 6], vec![2, 3, 6]], Some(at(21))));
    }

    #[test]
    fn history_names_only_a_job_that_has_gone_from_that_cgroup_with_that_first_process() {
        let is_named = |phase, first_pid, number, has_ended: bool| {
            let mut job = job_in(1, phase);
            job.past.first_pid = Some(7);
            let mut state = node_with("", 21, [job]);
            has_ended.then(|| state.listings.note_end(&spec(number).identity, at(20)));
            take_history(vec![Finished { first_pid: Some(first_pid), job: listed(number) }], &mut state.lives());
            first(&state).phase == Phase::Over { since: at(21) }
        };
        let (gone, running) = (Phase::EmptyUnnamed { since: at(20) }, Phase::Unnamed { since: at(20) });
        assert!(is_named(gone, 7, 1, false));
        assert_eq!(
            [
                is_named(running, 7, 1, false),
                is_named(gone, 8, 1, false),
                is_named(gone, 7, 2, false),
                is_named(gone, 7, 1, true)
            ],
            [false; 4]
        );
    }

    #[test]
    fn a_step_that_went_unnamed_is_known_by_its_path_and_does_not_end_its_job() {
        let mut state = node_with("", 21, [job_in(1, Phase::EmptyUnnamed { since: at(20) })]);
        let mut step = listed(1);
        step.spec.identity.source = Source::Hooked;
        take_history(vec![Finished { first_pid: None, job: step }], &mut state.lives());
        assert_eq!(first(&state).phase, Phase::Empty { since: at(20) });
    }

    #[test]
    fn a_new_guess_counts_only_until_the_job_is_named() {
        let guess = JobSpec { request: Request { cpus: Some(4), ..Request::default() }, ..JobSpec::default() };
        let mut state = node_with("", 11, [unnamed(1), job(2)]);
        let outcomes = [1, 1, 2].map(|number| {
            state.lives().change(JobKey(number), |job, lives| describe(job, Description::Guess(guess.clone()), lives));
            (state.jobs.get(JobKey(number)).unwrap().spec.request.cpus, take_needs(&mut state.out).len())
        });
        assert_eq!(outcomes, [(Some(4), 1), (Some(4), 0), (Some(1), 0)]);
    }

    /// What becomes of a job that has been unnamed since the start, was last read at `read_at`, and has this answer.
    fn after_seeking(answer: Listing, read_at: u64, occupancy: Occupancy) -> &'static str {
        let mut job = unnamed(1);
        read(&mut job, read_at, |reading| reading.occupancy = occupancy);
        let mut state = node_with("", 30, [job]);
        state.listings.insert(answer);
        state.lives().change(ONE, |job, lives| seek_name(job, at(START), lives));
        match state.jobs.get(ONE) {
            None => "disowned",
            Some(job) if job.is_named() => "named",
            Some(job) if job.members.is_empty() => "left",
            Some(_) if take_question(&mut state.out).is_some() => "asks",
            Some(_) if !state.out.reads.is_empty() => "reads",
            Some(_) => "waits",
        }
    }

    #[test]
    fn a_name_needs_a_question_after_the_start_and_a_living_cgroup_after_the_answer() {
        let alive = |answer, read_at| after_seeking(answer, read_at, Occupancy::Populated);
        assert_eq!([9, 10, 21].map(|asked| alive(listing(asked, [listed(1)]), 20)), ["asks", "named", "reads"]);
        assert_eq!([20, 21, 22].map(|asked| alive(listing(asked, []), 21)), ["asks", "disowned", "reads"]);
        assert_eq!(
            [listing(21, [listed(1)]), listing(21, [])].map(|answer| after_seeking(answer, 21, Occupancy::Empty)),
            ["waits"; 2]
        );
    }

    #[test]
    fn a_cgroup_seen_well_before_the_listed_run_began_is_not_that_run_unless_the_clock_has_stepped() {
        let outcome = |began| after_seeking(listing(20, [beginning_at(began)]), 20, Occupancy::Populated);
        assert_eq!([11, 12, 30, 31].map(outcome), ["named", "left", "left", "named"]);
        assert!(!is_older_than(&job_with(1, |job| job.past.is_adopted = true), &beginning_at(20), now(30)));
    }

    #[test]
    fn a_cgroup_that_was_found_late_is_as_old_as_the_jobs_own_first_process() {
        let is_older = |first_pid| {
            let mut job = unnamed(1);
            job.past.first_pid = Some(first_pid);
            read(&mut job, 20, |it| *it = Reading { first_pid: Some(7), first_came_at: Some(at(2)), ..it.clone() });
            is_older_than(&job, &beginning_at(5), now(30))
        };
        assert_eq!([7, 8].map(is_older), [true, false]);
    }

    #[test]
    fn a_cpuset_given_on_a_guess_is_dropped_if_the_name_brings_a_wish_or_gpus() {
        let keeps_its_cpus = |was_named: bool, spec| {
            let mut job = placed(1, "0");
            job.past.named_at.take_if(|_| !was_named);
            let mut state = node_with("", 11, [job]);
            state.lives().change(ONE, |job, lives| name(job, spec, lives));
            assert_eq!(first(&state).past.first_seen, (!was_named).then_some(EPOCH + 11));
            first(&state).cpus.own().is_some()
        };
        let (wishing, with_gpus) = (
            JobSpec { preference: Some(Preference::Spread), ..spec(1) },
            JobSpec { gpus: vec!["gpu0".into()], ..spec(1) },
        );
        assert!(keeps_its_cpus(false, spec(1)) && keeps_its_cpus(true, wishing.clone()));
        assert!(!keeps_its_cpus(false, wishing) && !keeps_its_cpus(false, with_gpus));
    }

    #[test]
    fn a_name_lets_a_job_run_unless_it_has_no_process_or_is_in_doubt() {
        let named = |job| {
            let mut state = node_with("", 20, [job]);
            state.lives().change(ONE, |job, lives| name(job, spec(1), lives));
            first(&state).phase
        };
        let since = at(START);
        for phase in [Phase::Starting, Phase::Empty { since }, Phase::Confirming { since }] {
            assert_eq!(named(job_in(1, phase)), phase);
        }
        assert_eq!([unnamed(1), job_in(1, Phase::Recovered { since })].map(named), [Phase::Running; 2]);
        assert_eq!(
            named(job_with(1, |job| job.members[0].note_arrival(7, at(19)))),
            Phase::Confirming { since: at(20) }
        );
    }

    #[test]
    fn a_cgroup_joins_its_run_and_brings_its_cpus_only_if_the_run_has_no_other() {
        let joined = |run: Job| {
            let mut newcomer = placed(2, "4");
            newcomer.past = Past { first_pid: Some(8), is_adopted: true, ..Past::default() };
            let mut state = node_with("", 20, [run, newcomer]);
            state.lives().change(JobKey(2), |job, lives| name(job, spec(1), lives));
            let job = first(&state);
            assert!(state.jobs.iter().count() == 1 && job.past.is_adopted && job.cgroups().contains(&CgroupId(2)));
            (job.cpus.own().map(IdSet::to_string), job.past.first_pid, job.phase)
        };
        let recovered = Phase::Recovered { since: at(15) };
        assert_eq!(joined(placed(1, "0")), (Some("0".into()), None, Phase::Running));
        assert_eq!(joined(job_in(1, Phase::Empty { since: at(15) })), (Some("4".into()), Some(8), Phase::Running));
        assert_eq!(joined(job_in(1, recovered)), (None, None, recovered));
    }

    #[test]
    fn cgroups_that_no_listing_ties_together_stay_jobs_of_their_own() {
        let mut spec = spec(1);
        spec.identity.source = Source::Pattern;
        let mut state = node_with("", 20, [job_with(1, |job| job.spec = spec.clone()), unnamed(2)]);
        state.lives().change(JobKey(2), |job, lives| name(job, spec, lives));
        assert_eq!(state.jobs.iter().count(), 2);
    }

    /// The job's phase after this answer, and whether its scheduler is asked again.
    fn confirmed(job: Job, answer: Listing) -> (Phase, bool) {
        let mut state = node_with("", 30, [job]);
        state.listings.insert(answer);
        state.lives().change(ONE, confirm);
        (first(&state).phase, take_question(&mut state.out).is_some())
    }

    #[test]
    fn a_doubt_ends_only_with_an_answer_to_a_question_that_came_after_it() {
        let (doubted, recovered) = (Phase::Confirming { since: at(20) }, Phase::Recovered { since: at(20) });
        let outcomes = [19, 20, 21].map(|asked| confirmed(job_in(1, doubted), listing(asked, [listed(1)])));
        assert_eq!(outcomes, [(doubted, true), (Phase::Running, false), (Phase::Running, false)]);

        let mut entered = job_in(1, doubted);
        entered.members[0].note_arrival(7, at(22));
        assert_eq!(confirmed(entered, listing(21, [listed(1)])), (doubted, true));

        let mut unread = job_in(1, recovered);
        unread.members = vec![unread_member(1)];
        assert_eq!(
            [unread, job_in(1, recovered)].map(|job| confirmed(job, listing(21, [listed(1)])).0),
            [recovered, Phase::Running]
        );
    }

    #[test]
    fn a_job_loses_its_cgroups_only_to_a_listing_from_after_its_naming_and_after_a_last_reading() {
        let outcomes = [9, 10, 11].map(|asked| confirmed(job(1), listing(asked, [])));
        assert_eq!(
            outcomes,
            [(Phase::Running, true), (Phase::Empty { since: at(30) }, false), (Phase::Running, false)]
        );
        assert_eq!(
            confirmed(job_with(1, |job| job.confirmed_at = Some(at(11))), listing(10, [])),
            (Phase::Running, true)
        );
    }

    #[test]
    fn where_the_next_job_may_be_in_a_frozen_cgroup_only_what_was_confirmed_is_killed() {
        let killed_until = |has_an_arrival: bool, running: Vec<Listed>| {
            let mut job = job_with(1, |job| job.confirmed_at = Some(at(12)));
            has_an_arrival.then(|| job.members[0].note_arrival(7, at(15)));
            read(&mut job, 20, |_| {});
            let mut state = node_with("", 30, [job]);
            state.cgroups.freeze(CgroupId(1), false, crate::core::limits::cgroups::Suspension::Unlisted, at(25));
            state.listings.insert(listing(20, running));
            state.lives().change(ONE, confirm);
            state.cgroups.record(CgroupId(1)).unwrap().kill_older.map(|time| time.as_secs())
        };
        let next = Listed { cgroup_endings: vec![path(1)], ..listed(2) };
        assert_eq!(
            [killed_until(false, vec![]), killed_until(true, vec![]), killed_until(false, vec![next])],
            [20, 12, 12].map(Some)
        );
    }
}
