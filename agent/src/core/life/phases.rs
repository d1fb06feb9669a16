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
        messages::{OURSELVES, Outbox},
        verdicts::breaker::Hangs,
    },
    model::{CgroupId, Event, Occupancy},
};

/// How long the history is searched for a job that ended before it was named.
const NAMED_WITHIN: Duration = Duration::from_secs(60);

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
    let is_finished = |member: &&Member| member.is_finished(job.past.began.is_some(), is_final) || is_split(member);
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
        enter(job, Phase::Over { since: now }, out);
    } else if now - asked >= (asked - since).min(ANSWERS_LAST / 2) {
        // Asked less and less often, since a transfer of files can take hours. A full node's own polls would be too few.
        out.ask(job.source(), false);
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
