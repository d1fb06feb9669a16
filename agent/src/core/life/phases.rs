//! Takes a job from phase to phase, from its first process to its end.

use std::time::Duration;

use super::{
    leaving,
    listings::{ANSWERS_LAST, Answer, Listings},
    lives::{Lives, enter},
    naming,
};
use crate::{
    core::{
        job::{Job, Jobs, Member, Phase},
        messages::{Effect, OURSELVES, Outbox},
        verdicts::breaker::Hangs,
    },
    model::{CgroupId, Event, Occupancy},
};

/// How long the history is searched for a job that ended before it was named.
const NAMED_WITHIN: Duration = Duration::from_secs(60);
/// How long a scheduler that sees ends gets to see one, before it is asked for all its jobs.
const END_SEEN_WITHIN: Duration = Duration::from_secs(10);

#[derive(PartialEq)]
pub enum Progress {
    GoesOn,
    /// The caller must now [`end`] the job.
    Ends,
}

/// Moves the job on as far as its readings and its scheduler's answers allow.
pub fn advance(job: &mut Job, lives: &mut Lives) -> Progress {
    note_first_process(job, lives.out);
    leaving::leave(job, &finished_cgroups(job), None, lives);
    match job.phase {
        Phase::Unnamed { since } => naming::seek_name(job, since, lives),
        Phase::EmptyUnnamed { since } => return seek_past_name(job, since, lives),
        Phase::Recovered { .. } | Phase::Running | Phase::Confirming { .. } if job.abilities.lists_jobs => {
            naming::confirm(job, lives);
        }
        Phase::Empty { since } => await_restart(job, since, lives.listings, lives.out),
        Phase::Over { since } if !may_have_an_unnamed_part(job, since, lives.jobs) => return Progress::Ends,
        Phase::Ended { at } if lives.out.now.uptime > at + lives.config.scrape_interval => {
            leaving::forget(job, lives.out)
        }
        _ => {}
    }
    Progress::GoesOn
}

fn note_first_process(job: &mut Job, out: &mut Outbox) {
    let now = out.now.uptime;
    for reading in job.members.iter().filter_map(Member::reading) {
        job.past.first_pid = job.past.first_pid.or(reading.first_pid);
        job.past.is_adopted |= !reading.from_birth && (reading.is_registered || !job.is_recovered());
    }
    if job.phase != Phase::Starting || !job.members.iter().any(Member::has_run) {
        return;
    }
    job.past.began = Some(now);
    job.members.iter_mut().for_each(|member| member.note_start(now));
    if job.is_named() {
        return enter(job, Phase::Running, out);
    }
    // The guess is better now that the scheduler has set the cgroup up.
    out.effects.extend(job.members.first().filter(|member| member.is(Occupancy::Populated)).map(Member::describe));
    enter(job, Phase::Unnamed { since: now }, out);
}

fn finished_cgroups(job: &Job) -> Vec<CgroupId> {
    // A listed job can rejoin its run, and an evicted one is not expected back. Any other gets a moment to go on.
    let is_final = job.abilities.lists_jobs || job.eviction.wanted.is_some();
    // Nothing can tell whether an unnamed job and a process that has arrived in its cgroup are the same, so they count apart.
    let is_split = |member: &Member| {
        matches!(job.phase, Phase::Unnamed { .. }) && member.has_arrivals() && member.is_read_since(Duration::ZERO)
    };
    // A step can take its time to start, however long its job has run.
    let has_begun = |member: &Member| job.past.began.is_some() && (member.has_run() || !job.abilities.has_steps);
    let is_finished = |member: &&Member| member.is_finished(has_begun(member), is_final) || is_split(member);
    job.members.iter().filter(is_finished).map(Member::id).collect()
}

/// Looks for the name of a job whose cgroup has gone.
fn seek_past_name(job: &mut Job, since: Duration, lives: &mut Lives) -> Progress {
    let answer = lives.listings.about(job).filter(|answer| Some(answer.asked) >= job.past.began);
    let on_its_slot = answer.and_then(|answer| answer.with_cgroup(&job.past.path));
    let known = on_its_slot.and_then(|run| lives.jobs.of_run(&run.listed.spec.identity));
    let known_since = known.map_or_else(|| on_its_slot.map(|run| run.since), |known| known.past.named_at);
    // A job is in no history while its output is transferred, which can take hours.
    let last_listed = answer.filter(|_| on_its_slot.is_some() && known.is_none()).map(|answer| answer.asked);
    match (on_its_slot, last_listed) {
        // The slot ran the same job before the cgroup came, and afterwards.
        (Some(run), _) if known_since.is_some_and(|time| Some(time) <= job.past.began) => {
            naming::name_as_listed(job, run.listed.clone(), lives);
            if matches!(job.phase, Phase::Over { .. }) {
                enter(job, Phase::Empty { since }, lives.out);
            }
        }
        (_, Some(asked)) if asked > since + NAMED_WITHIN / 2 => job.phase = Phase::EmptyUnnamed { since: asked },
        _ if lives.out.now.uptime > since + NAMED_WITHIN => return Progress::Ends,
        (_, Some(asked)) if asked > job.past.found_at + NAMED_WITHIN => {}
        _ => lives.out.ask(job.source(), true),
    }
    Progress::GoesOn
}

fn await_restart(job: &mut Job, since: Duration, listings: &Listings, out: &mut Outbox) {
    let now = out.now.uptime;
    let answer = listings.about(job);
    let asked = answer.map_or(since, |answer| answer.asked.max(since));
    let lacks_it =
        |answer: &Answer| Some(answer.asked) >= job.past.named_at && answer.run(&job.spec.identity).is_none();
    if answer.is_some_and(lacks_it) || now > asked + ANSWERS_LAST {
        return enter(job, Phase::Over { since: now }, out);
    }
    let mut least_pause = Duration::ZERO;
    if job.abilities.sees_ends {
        out.push(Effect::LookForEnd { job: job.key, run: job.spec.identity.clone() });
        least_pause = END_SEEN_WITHIN;
    }
    // Asked less and less often, since a transfer of files can take hours. A full node's own polls would be too few.
    if now - asked >= (asked - since).clamp(least_pause, ANSWERS_LAST / 2) {
        out.ask(job.source(), false);
    }
}

/// A job that still has a cgroup is left to the listings, which also tell whose the processes in there are.
pub fn take_end(job: &mut Job, out: &mut Outbox) {
    if matches!(job.phase, Phase::Empty { .. }) {
        enter(job, Phase::Over { since: out.now.uptime }, out);
    }
}

/// An unnamed cgroup on the job's slot may be the job's last, and must not give it a second end.
fn may_have_an_unnamed_part(job: &Job, over_since: Duration, others: &Jobs) -> bool {
    let may_be_its = |other: &Job| {
        let may_have_run = !other.is_read() || other.members.iter().any(Member::has_run);
        let is_on_its_slot = job.past.cgroup_endings.iter().any(|ending| other.past.path.ends_with(ending));
        let is_unnamed = !other.is_named() && !other.has_ended() && may_have_run;
        is_unnamed && other.past.found_at <= over_since && is_on_its_slot
    };
    others.iter().any(may_be_its)
}

/// Puts the job's end into the journal.
pub fn end(job: &mut Job, listings: &mut Listings, hangs: &mut Hangs, out: &mut Outbox) {
    if job.assessment.hardest().is_none() && !job.assessment.history.hung.on_slow_mount {
        hangs.note_completion();
    }
    if job.abilities.lists_jobs {
        listings.note_end(&job.spec.identity, out.now.uptime);
    }
    enter(job, Phase::Ended { at: out.now.uptime }, out);
    match job.eviction.wanted.as_ref().map(|eviction| &eviction.verdict) {
        Some(verdict) => {
            let detail =
                format!("it ended under slotguard's eviction ({}, {})", verdict.rule.name(), verdict.action.name());
            out.note(job.key, Event::Ended, OURSELVES, detail);
        }
        None => out.note(job.key, Event::Ended, "job", "slotguard did not end it".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    /// Moves job 1 on at this second. Returns whether it ends, and whether its scheduler is asked, and for history.
    fn step(state: &mut State, second: u64) -> (bool, Option<bool>) {
        state.out = outbox(second);
        (state.lives().change(JobKey(1), advance) == Some(Progress::Ends), take_question(&mut state.out))
    }

    fn phase(state: &State) -> Option<Phase> {
        state.jobs.get(JobKey(1)).map(|job| job.phase)
    }

    fn emptied(second: u64) -> Job {
        job_in(1, Phase::Empty { since: at(second) })
    }

    fn gone_unnamed(second: u64) -> Job {
        job_in(1, Phase::EmptyUnnamed { since: at(second) })
    }

    #[test]
    fn a_job_begins_with_its_first_process_and_an_unnamed_one_is_described_again() {
        for (named_at, begun, effects) in
            [(Some(at(10)), Phase::Running, 0), (None, Phase::Unnamed { since: at(12) }, 1)]
        {
            let mut job = job_in(1, Phase::Starting);
            job.past = Past { named_at, ..Past::default() };
            job.members = vec![unread_member(1)];
            read(&mut job, 11, |reading| reading.occupancy = Occupancy::Empty);
            note_first_process(&mut job, &mut outbox(11));
            assert_eq!((job.phase, job.past.began), (Phase::Starting, None));

            let mut out = outbox(12);
            read(&mut job, 12, |reading| reading.first_pid = Some(7));
            note_first_process(&mut job, &mut out);
            note_first_process(&mut job, &mut outbox(13));
            assert_eq!(
                (job.phase, job.past.began, job.past.first_pid, out.effects.len()),
                (begun, Some(at(12)), Some(7), effects)
            );
        }
    }

    #[test]
    fn a_job_is_adopted_if_the_probes_came_late_but_not_for_counts_that_went_with_its_cgroup() {
        let is_adopted = |phase, from_birth, is_registered| {
            let mut job = job_in(1, phase);
            read(&mut job, 11, |reading| *reading = Reading { from_birth, is_registered, ..reading.clone() });
            note_first_process(&mut job, &mut outbox(11));
            job.past.is_adopted
        };
        let recovered = Phase::Recovered { since: at(10) };
        assert!(is_adopted(Phase::Running, false, false) && is_adopted(recovered, false, true));
        assert!(!is_adopted(Phase::Running, true, true) && !is_adopted(recovered, false, false));
    }

    #[test]
    fn an_empty_cgroup_is_left_at_once_by_a_listed_or_evicted_job_and_an_unnamed_job_leaves_at_an_arrival() {
        let leaves = |lists_jobs, is_evicted: bool| {
            let mut job = job_with(1, |job| job.abilities.lists_jobs = lists_jobs);
            job.eviction.wanted = is_evicted.then(gentle_eviction);
            read(&mut job, 11, |reading| reading.occupancy = Occupancy::Empty);
            finished_cgroups(&job) == [CgroupId(1)]
        };
        assert_eq!([leaves(true, false), leaves(false, true), leaves(false, false)], [true, true, false]);

        let around_an_arrival = |mut job: Job| {
            let before = finished_cgroups(&job).len();
            job.members[0].note_arrival(7, at(11));
            let unread = finished_cgroups(&job).len();
            read(&mut job, 11, |_| {});
            [before, unread, finished_cgroups(&job).len()]
        };
        assert_eq!([unnamed(1), job(1)].map(around_an_arrival), [[0, 0, 1], [0; 3]]);
    }

    #[test]
    fn a_step_may_take_any_time_to_start() {
        let finished = |has_steps| {
            let (mut job, mut step) = (job_with(1, |job| job.abilities.has_steps = has_steps), unread_member(2));
            [11, 99].into_iter().for_each(|second| step.take_reading(reading(second, Occupancy::Empty).into()));
            job.attach(step);
            finished_cgroups(&job)
        };
        assert_eq!([true, false].map(finished), [vec![], vec![CgroupId(2)]]);
    }

    #[test]
    fn a_job_with_no_cgroup_is_over_once_a_listing_lacks_it_or_its_scheduler_stays_silent() {
        for (answer, second, is_over) in [
            (Some(listing(21, [])), 21, true),
            (Some(listing(START - 1, [])), 21, false),
            (Some(listing(30, [listed(1)])), 150, false),
            (Some(listing(30, [listed(1)])), 151, true),
            (None, 140, false),
            (None, 141, true),
        ] {
            let mut state = node_with("", second, [emptied(20)]);
            answer.into_iter().for_each(|answer| state.listings.insert(answer));
            step(&mut state, second);
            assert_eq!(phase(&state) == Some(Phase::Over { since: at(second) }), is_over, "at {second}");
        }
    }

    #[test]
    fn the_scheduler_is_asked_about_an_empty_job_ever_less_often_down_to_once_a_minute() {
        let asked_at = |sees_ends| {
            let mut state = node_with("", 20, [emptied(20)]);
            state.jobs.get_mut(JobKey(1)).unwrap().abilities.sees_ends = sees_ends;
            let is_asked = |&second: &u64| {
                let is_asked = step(&mut state, second).1.is_some();
                is_asked.then(|| state.listings.insert(listing(second, [listed(1)]))).is_some()
            };
            (21..220).filter(is_asked).collect::<Vec<_>>()
        };
        assert_eq!(asked_at(false), [21, 22, 24, 28, 36, 52, 84, 144, 204]);
        assert_eq!(asked_at(true), [30, 40, 60, 100, 160]);
    }

    #[test]
    fn an_end_that_the_scheduler_sees_is_that_of_a_job_without_a_cgroup() {
        let mut state = node_with("", 21, [emptied(20), job(2)]);
        step(&mut state, 21);
        assert_eq!(take_effects(&mut state.out), ["LookForEnd"]);
        state.jobs.iter_mut().for_each(|job| take_end(job, &mut state.out));
        let phases: Vec<_> = state.jobs.iter().map(|job| job.phase).collect();
        assert_eq!(phases, [Phase::Over { since: at(21) }, Phase::Running]);
    }

    #[test]
    fn history_is_searched_for_a_minute_for_a_job_that_went_unnamed() {
        let mut state = node_with("", 20, [gone_unnamed(20)]);
        assert_eq!(
            [21, 80, 81].map(|second| step(&mut state, second)),
            [(false, Some(true)), (false, Some(true)), (true, None)]
        );
    }

    #[test]
    fn a_job_that_went_unnamed_is_the_run_that_its_slot_had_before_and_after_it() {
        let phase_after = |listed_at: &[u64]| {
            let mut state = node_with("", 21, [gone_unnamed(20)]);
            listed_at.iter().for_each(|&second| state.listings.insert(listing(second, [listed(1)])));
            step(&mut state, 21);
            phase(&state).unwrap()
        };
        assert_eq!([phase_after(&[9, 21]), phase_after(&[START])], [Phase::Empty { since: at(20) }; 2]);
        assert_eq!([phase_after(&[9]), phase_after(&[11, 21])], [Phase::EmptyUnnamed { since: at(20) }; 2]);
    }

    #[test]
    fn the_search_of_history_waits_for_as_long_as_an_unknown_run_is_listed_on_the_slot() {
        let mut state = node_with("", 20, [gone_unnamed(20)]);
        let mut listed_at = |second| {
            state.listings.insert(listing(second, [listed(1)]));
            (step(&mut state, second), phase(&state).unwrap())
        };
        let waiting = |question, since| ((false, question), Phase::EmptyUnnamed { since: at(since) });
        assert_eq!(
            [50, 51, 70, 71, 82].map(&mut listed_at),
            [waiting(Some(true), 20), waiting(None, 51), waiting(Some(true), 51), waiting(None, 51), waiting(None, 82)]
        );

        let next = job_with(2, |job| job.past.named_at = Some(at(30)));
        let mut state = node_with("", 81, [gone_unnamed(20), next]);
        state.listings.insert(listing(81, [Listed { cgroup_endings: vec![path(1)], ..listed(2) }]));
        assert_eq!(step(&mut state, 81), (true, None), "a run that is known already is not this job");
    }

    #[test]
    fn an_end_waits_only_for_an_earlier_unnamed_cgroup_on_its_slot_that_may_have_run() {
        let ends_beside = |change: fn(&mut Job)| {
            let mut other = unnamed(2);
            other.past.path = path(1);
            other.past.found_at = at(20);
            change(&mut other);
            step(&mut node_with("", 21, [job_in(1, Phase::Over { since: at(20) }), other]), 21).0
        };
        assert!(!ends_beside(|_| {}) && !ends_beside(|other| other.members = vec![unread_member(2)]));
        let reasons: [fn(&mut Job); 5] = [
            |other| other.past.path = path(2),
            |other| other.past.found_at = at(21),
            |other| other.past.named_at = Some(at(20)),
            |other| other.phase = Phase::Ended { at: at(20) },
            |other| {
                other.members = vec![unread_member(2)];
                read(other, 20, |reading| reading.occupancy = Occupancy::Empty);
            },
        ];
        assert_eq!(reasons.map(ends_beside), [true; 5]);
    }

    #[test]
    fn an_ended_job_stays_for_one_scrape_and_an_unlisted_one_is_never_asked_about() {
        let mut state = node_with("scrape_interval = '5s'", 20, [job_in(1, Phase::Ended { at: at(20) })]);
        assert_eq!([25, 26].map(|second| (step(&mut state, second), phase(&state).is_some()).1), [true, false]);
        let question =
            |source| step(&mut node_with("", 20, [job_with(1, |job| job.spec.identity.source = source)]), 20).1;
        assert_eq!([Source::default(), Source::Pattern].map(question), [Some(false), None]);
    }

    #[test]
    fn only_a_job_that_ends_with_nothing_against_it_or_its_mount_reopens_the_node() {
        let stays_closed = |change: fn(&mut Job)| {
            let mut hangs = Hangs::default();
            hangs.note_hang(10);
            end(&mut job_with(1, change), &mut Listings::default(), &mut hangs, &mut outbox(20));
            hangs.close_the_node(&enforcing("gate.hung_jobs = 1").closing, 20)
        };
        assert!(!stays_closed(|_| {}));
        assert!(stays_closed(|job| job.assessment.impose(verdict("hung", Action::Report))));
        assert!(stays_closed(|job| job.assessment.history.hung.on_slow_mount = true));
    }
}
