//! Learns from its scheduler who a job is, and whether it is still the one in its cgroups.

use std::time::Duration;

use super::{
    leaving,
    listings::Listings,
    lives::{Lives, enter},
};
use crate::{
    core::{
        job::{Job, Jobs, Phase},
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
                && job.past.first_pid == Some(first_pid)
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

/// Whether the job was seen before the listed run began, and so is what an earlier job has left on that slot. An adopted
/// job is never taken for that, so that a step of the clock can cost a run its first counts at most, and not its name.
fn is_older_than(job: &Job, listed: &Listed, now: Now) -> bool {
    let seen = now.epoch_seconds.saturating_sub((now.uptime - job.past.found_at).as_secs());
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
    }
    newcomer.members.drain(..).for_each(|member| run.attach(member));
    run.permits.append(&mut newcomer.permits);
    newcomer.past.totals.iter().for_each(|totals| run.add_to_its_past(totals));
    run.past.is_adopted |= newcomer.past.is_adopted;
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
