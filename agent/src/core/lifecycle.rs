//! Takes a job from phase to phase: from its first process, through learning who it is, to its end.

use std::time::Duration;

use super::{
    effect::{Effect, Level},
    job::{Job, Phase},
    listings::{ANSWERS_LAST, Latest},
    member::{Member, Stretch},
    outbox::{Need, OURSELVES},
    record::{Past, Vacancy},
    review,
    state::State,
    view,
};
use crate::model::{
    CgroupId, Depth, Description, Event, Finished, Identity, JobKey, JobSpec, Listed, Listing, Occupancy,
};

/// A cgroup that its scheduler has not listed by then belongs to something else, such as one of its own helpers.
const LISTED_WITHIN: Duration = Duration::from_secs(10);
/// How long the history is searched for a job that ended before it was named.
const NAMED_WITHIN: Duration = Duration::from_secs(60);

pub fn take_listing(state: &mut State, listing: Listing) {
    let source = listing.source;
    let changed = state.listings.insert(listing);
    for job in state.jobs.iter_mut().filter(|job| job.source() == source && !job.has_ended()) {
        let is_frozen = |member: &Member| state.cgroups.may_be_frozen(member.id());
        let latest = state.listings.about(job);
        let asked = latest.map(|latest| latest.asked).unwrap_or_default();
        let listed = latest.and_then(|latest| latest.find(&job.spec.identity));
        let (is_listed, gpu) = (listed.is_some(), listed.and_then(|listed| listed.gpu));
        job.take_gpu_use(gpu, asked);
        let has_news = changed.contains(&job.spec.identity.slot) || job.members.iter().any(is_frozen);
        if job.phase == Phase::Running && is_listed && !has_news {
            job.confirmed_at = Some(asked);
        } else {
            state.out.need(job.key, Need::Review);
        }
    }
}

pub fn take_history(state: &mut State, history: Vec<Finished>) {
    for Finished { first_pid, job: listed } in history {
        let is_it = |job: &&Job| {
            matches!(job.phase, Phase::EmptyUnnamed { .. })
                && job.past.first_pid == Some(first_pid)
                && listed.has_cgroup(&job.past.path)
        };
        let has_ended = || state.listings.has_ended(&listed.spec.identity);
        let found = state.jobs.iter().find(is_it).filter(|_| !has_ended()).map(|job| job.key);
        if let Some(key) = found {
            name_as_listed(state, key, listed);
        }
    }
}

/// What its scheduler can tell without being asked.
pub fn describe(state: &mut State, key: JobKey, description: Description) {
    let job = &mut state.jobs[key];
    match description {
        Description::Known(spec) => _ = name(state, key, spec),
        Description::Guess(spec) if !job.is_named() && job.spec != spec => {
            job.spec = spec;
            state.placements.note_change();
            state.out.need(key, Need::Review);
        }
        Description::NotAJob => disown(state, key),
        Description::Guess(_) | Description::Undecided => {}
    }
}

pub fn note_arrival(state: &mut State, key: JobKey, cgroup: CgroupId, pid: u32) {
    let job = &mut state.jobs[key];
    if job.source().is_batch_system() {
        let members = job.members.iter_mut().filter(|member| member.id() == cgroup);
        members.for_each(|member| member.note_arrival(pid, state.out.now.uptime));
        state.out.read(cgroup, Depth::SetUp);
        doubt(state, key);
    }
}

/// The slot's next job may be in its cgroups.
pub fn doubt(state: &mut State, key: JobKey) {
    let job = &mut state.jobs[key];
    if job.source().is_batch_system() && matches!(job.phase, Phase::Running | Phase::Confirming { .. }) {
        job.phase = Phase::Confirming { since: state.out.now.uptime };
    }
    state.out.need(key, Need::Review);
}

/// Moves the job on as far as its readings and its scheduler's word allow. It may be gone afterwards.
pub fn advance(state: &mut State, key: JobKey) {
    follow_cgroups(state, key);
    let Some(job) = state.jobs.get(key) else { return };
    let now = state.out.now.uptime;
    match job.phase {
        Phase::Starting => {}
        Phase::Unnamed { since } => seek_name(state, key, since),
        Phase::EmptyUnnamed { since } => seek_past_name(state, key, since),
        Phase::Recovered { .. } | Phase::Running | Phase::Confirming { .. } if !job.source().is_batch_system() => {}
        Phase::Recovered { .. } | Phase::Running | Phase::Confirming { .. } => confirm(state, key),
        Phase::Empty { since } => await_restart(state, key, since),
        Phase::Over { since } => {
            // Such a cgroup may be this job's last, and must not give it a second end.
            let may_be_its = |other: &Job| {
                let may_have_run = !other.is_read() || other.members.iter().any(Member::has_run);
                let is_on_its_slot = job.past.cgroup_endings.iter().any(|ending| other.past.path.ends_with(ending));
                let is_unnamed = !other.is_named() && !other.has_ended() && may_have_run;
                is_unnamed && other.past.found_at <= since && is_on_its_slot
            };
            if job.past.cgroup_endings.is_empty() || !state.jobs.iter().any(may_be_its) {
                end(state, key);
            }
        }
        Phase::Ended { at } if now > at + state.config.scrape_interval => state.remove_job(key),
        Phase::Ended { .. } => {}
    }
}

/// The job of `slotguard run` is judged on its last reading, and then ends at once.
pub fn note_review(state: &mut State, key: JobKey) {
    let job = &mut state.jobs[key];
    if job.members.iter().any(|member| member.exited_at.is_some_and(|time| member.is_read_since(time))) {
        job.past.began.get_or_insert(state.out.now.uptime);
        let cgroups = job.cgroups();
        leave(state, key, &cgroups, None);
    }
}

fn enter(state: &mut State, key: JobKey, phase: Phase) {
    state.jobs[key].phase = phase;
    state.out.need(key, Need::Review);
    state.out.has_news = true;
}

/// Notes the job's first process, and the cgroups that it has left.
fn follow_cgroups(state: &mut State, key: JobKey) {
    let (job, now) = (&mut state.jobs[key], state.out.now.uptime);
    for reading in job.members.iter().filter_map(Member::reading) {
        job.past.first_pid = job.past.first_pid.or(reading.first_pid);
        job.past.is_adopted |= !reading.from_birth && (reading.is_registered || !job.is_recovered());
    }
    if job.phase == Phase::Starting && job.members.iter().any(Member::has_run) {
        job.past.began = Some(now);
        job.members.iter_mut().for_each(|member| member.note_start(now));
        let phase = if job.is_named() { Phase::Running } else { Phase::Unnamed { since: now } };
        // The guess is better now that the scheduler has set the cgroup up.
        if phase != Phase::Running && job.members[0].is(Occupancy::Populated) {
            state.out.push(Effect::Describe { cgroup: job.members[0].id(), path: job.past.path.clone() });
        }
        enter(state, key, phase);
    }
    let job = &state.jobs[key];
    // A batch system's slot may get its next job at once.
    let is_final = job.source().is_batch_system() || state.evictions.of(key).is_some();
    // Nothing can tell whether an unnamed job and what has arrived in its cgroup are the same, so they count apart.
    let is_split = |member: &Member| {
        matches!(job.phase, Phase::Unnamed { .. })
            && member.last_arrival().is_some()
            && member.is_read_since(Duration::ZERO)
    };
    let left =
        job.members.iter().filter(|member| member.is_finished(job.past.began.is_some(), is_final) || is_split(member));
    let left: Vec<CgroupId> = left.map(Member::id).collect();
    leave(state, key, &left, None);
}

/// Takes cgroups from a job. If they are frozen, what had started in them by `confirmed_at` is killed.
fn leave(state: &mut State, key: JobKey, cgroups: &[CgroupId], confirmed_at: Option<Duration>) {
    if cgroups.is_empty() {
        return;
    }
    state.jobs[key].last_cpus = view::cpuset(state, &state.jobs[key]).map(|cpuset| cpuset.own.clone());
    for &cgroup in cgroups {
        // So that its last limits are those that it ends with.
        state.jobs[key].sum_up();
        let Some(mut member) = state.jobs.detach(cgroup) else { continue };
        member.sample().iter().for_each(|sample| state.jobs[key].add_to_its_past(sample));
        let (mut stretches, is_populated) = (member.split(), member.is(Occupancy::Populated));
        let successor = stretches.pop_if(|_| is_populated);
        for stretch in stretches {
            let phase = Phase::EmptyUnnamed { since: state.out.now.uptime };
            let other = add_arrival(state, key, &member, &stretch, phase);
            state.jobs[other].add_to_its_past(&stretch.totals);
        }
        state.cgroups.pass_on(cgroup, confirmed_at.filter(|_| is_populated));
        match successor {
            Some(stretch) => {
                let next = add_arrival(state, key, &member, &stretch, Phase::Unnamed { since: stretch.arrival.at });
                state.out.push(Effect::Describe { cgroup, path: member.path().into() });
                state.jobs.attach(next, member);
            }
            None => vacate(state, &member, state.jobs[key].is_named()),
        }
    }
    let (job, since) = (&mut state.jobs[key], state.out.now.uptime);
    if !job.members.is_empty() {
        return;
    }
    job.sum_up();
    state.placements.release(key, &mut state.out);
    state.lending.remove(key);
    state.disks.forget(key, &mut state.out);
    state.mounts.remove(key);
    state.payloads.remove(key);
    state.permits.remove(key);
    match (job.past.began, job.is_named()) {
        (None, _) => state.remove_job(key),
        (_, false) => enter(state, key, Phase::EmptyUnnamed { since }),
        (_, true) if job.source().is_batch_system() => enter(state, key, Phase::Empty { since }),
        (_, true) => enter(state, key, Phase::Over { since }),
    }
}

/// A job for a process that came into another job's cgroup.
fn add_arrival(state: &mut State, host: JobKey, member: &Member, stretch: &Stretch, phase: Phase) -> JobKey {
    let identity = Identity { source: state.jobs[host].source(), ..Identity::default() };
    let past = Past {
        path: member.path().into(),
        found_at: stretch.arrival.at,
        began: Some(stretch.arrival.at),
        first_pid: Some(stretch.arrival.pid),
        is_adopted: stretch.arrival.is_late,
        ..Past::default()
    };
    state.add_job(phase, JobSpec { identity, ..JobSpec::default() }, past)
}

/// What a job has left behind keeps its task limit, and nothing else.
fn vacate(state: &mut State, member: &Member, was_a_job: bool) {
    let cgroup = member.id();
    state.out.push(Effect::Unregister(cgroup));
    if member.is(Occupancy::Removed) {
        return state.cgroups.close(cgroup, &mut state.out);
    }
    let has_remnants = !member.is(Occupancy::Empty);
    let own_limit = state.cgroups.record(cgroup).and_then(|record| record.originals.own_task_limits.last().copied());
    let vacancy = Vacancy {
        has_remnants,
        task_limit: own_limit.filter(|_| has_remnants && was_a_job),
        first_pid: member.reading().and_then(|reading| reading.first_pid),
        totals: member.lasting_totals(),
    };
    state.cgroups.set_vacancy(cgroup, Some(vacancy));
    review::vacant(state, cgroup);
    // The slot's next job may be in it already.
    state.node.next_scan = Duration::ZERO;
}

fn disown(state: &mut State, key: JobKey) {
    let path = state.jobs[key].past.path.clone();
    state.out.log(Level::Info, None, Some(&path), "not a job: no scheduler lists it".into());
    for cgroup in state.jobs[key].cgroups() {
        state.cgroups.pass_on(cgroup, None);
        state.jobs.detach(cgroup).iter().for_each(|member| vacate(state, member, false));
    }
    state.placements.release(key, &mut state.out);
    state.remove_job(key);
    state.out.has_news = true;
}

/// Whether each of the job's cgroups has been read since the scheduler answered. Asks for that if not.
fn is_read_since(state: &mut State, key: JobKey, received: Duration) -> bool {
    let unread: Vec<_> = state.jobs[key].members.iter().filter(|member| !member.is_read_since(received)).collect();
    unread.iter().for_each(|member| state.out.read(member.id(), Depth::SetUp));
    unread.is_empty()
}

/// An answer from outside the cgroup's lifetime may be about the slot's previous or next job.
fn seek_name(state: &mut State, key: JobKey, since: Duration) {
    let job = &state.jobs[key];
    let source = job.source();
    let Some(latest) = state.listings.about(job).filter(|latest| latest.asked >= since) else {
        return state.out.ask(source, false);
    };
    let (asked, received) = (latest.asked, latest.received);
    match latest.with_cgroup(&job.past.path).cloned() {
        Some(listed) => {
            let is_alive = |job: &Job| job.members.iter().all(|member| member.is(Occupancy::Populated));
            if is_read_since(state, key, received) && is_alive(&state.jobs[key]) {
                let key = name_as_listed(state, key, listed);
                state.jobs[key].confirmed_at = Some(asked);
            }
        }
        None if asked <= since + LISTED_WITHIN => state.out.ask(source, false),
        None => {
            if is_read_since(state, key, received) && state.jobs[key].members[0].is(Occupancy::Populated) {
                disown(state, key);
            }
        }
    }
}

fn seek_past_name(state: &mut State, key: JobKey, since: Duration) {
    let job = &state.jobs[key];
    let latest = state.listings.about(job).filter(|latest| Some(latest.asked) >= job.past.began);
    let on_its_slot = latest.and_then(|latest| latest.with_cgroup(&job.past.path));
    let run = on_its_slot.and_then(|listed| state.jobs.of_run(&listed.spec.identity));
    let known_since = run.map_or_else(|| latest?.since(on_its_slot?), |run| run.past.named_at);
    // It is in no history while its output is transferred, which can take hours.
    let may_be_leaving = latest.filter(|_| on_its_slot.is_some() && run.is_none()).map(|latest| latest.asked);
    match on_its_slot.cloned() {
        // The slot ran the same job before the cgroup came and afterwards.
        Some(listed) if known_since.is_some_and(|time| Some(time) <= job.past.began) => {
            let key = name_as_listed(state, key, listed);
            if matches!(state.jobs[key].phase, Phase::Over { .. }) {
                enter(state, key, Phase::Empty { since });
            }
        }
        _ if may_be_leaving > Some(since + NAMED_WITHIN / 2) => {
            state.jobs[key].phase = Phase::EmptyUnnamed { since: may_be_leaving.unwrap_or(since) };
        }
        _ if state.out.now.uptime > since + NAMED_WITHIN => end(state, key),
        _ if may_be_leaving > Some(job.past.found_at + NAMED_WITHIN) => {}
        _ => state.out.ask(job.source(), true),
    }
}

fn name_as_listed(state: &mut State, key: JobKey, listed: Listed) -> JobKey {
    let key = name(state, key, listed.spec);
    state.jobs[key].take_gpu_use(listed.gpu, state.out.now.uptime);
    state.jobs[key].past.cgroup_endings = listed.cgroup_endings;
    key
}

/// Gives the job that it has become, which is another if that one is the same run.
fn name(state: &mut State, mut key: JobKey, spec: JobSpec) -> JobKey {
    let now = state.out.now;
    let is_new = !state.jobs[key].is_named();
    let may_join = is_new && spec.identity.source.is_batch_system();
    let same_run = may_join.then(|| state.jobs.of_run(&spec.identity)).flatten().map(|run| run.key);
    let is_placed_on_a_guess = is_new && same_run.is_none_or(|run| state.jobs[run].members.is_empty());
    if let Some(run) = same_run {
        join(state, key, run);
        key = run;
    }
    let job = &mut state.jobs[key];
    job.set_spec(spec, &state.config);
    if job.past.named_at.is_none() {
        (job.past.named_at, job.past.first_seen) = (Some(now.uptime), Some(now.epoch_seconds));
        state.out.log(Level::Info, Some(&job.spec.identity), Some(&job.past.path), "job found".into());
    }
    if is_placed_on_a_guess {
        state.placements.note_name(job);
    }
    state.placements.note_change();
    let phase = match job.phase {
        Phase::EmptyUnnamed { .. } => Phase::Over { since: now.uptime },
        Phase::Starting => job.phase,
        Phase::Recovered { .. } if same_run.is_some() => job.phase,
        _ if job.members.is_empty() => job.phase,
        // Its older cgroups are confirmed in their own time.
        Phase::Confirming { .. } => job.phase,
        _ if job.members.iter().any(|member| member.last_arrival().is_some()) => {
            Phase::Confirming { since: now.uptime }
        }
        _ => Phase::Running,
    };
    enter(state, key, phase);
    key
}

/// `from` has turned out to be one more cgroup of `into`.
fn join(state: &mut State, from: JobKey, into: JobKey) {
    let Past { totals, first_pid, is_adopted, .. } = state.jobs[from].past.clone();
    if state.jobs[into].members.is_empty() && !state.jobs[from].members.is_empty() {
        state.placements.hand_over(from, into);
        state.jobs[into].past.first_pid = first_pid;
    }
    for cgroup in state.jobs[from].cgroups() {
        state.jobs.detach(cgroup).into_iter().for_each(|member| state.jobs.attach(into, member));
    }
    let permits = [state.permits.remove(into), state.permits.remove(from)].concat();
    state.permits.recover(into, permits);
    totals.iter().for_each(|totals| state.jobs[into].add_to_its_past(totals));
    state.jobs[into].past.is_adopted |= is_adopted;
    state.remove_job(from);
}

/// For a batch system's job that has cgroups: whether the scheduler still runs it, and nothing else in them.
fn confirm(state: &mut State, key: JobKey) {
    let job = &state.jobs[key];
    let (source, confirmed_at) = (job.source(), job.confirmed_at);
    let Some(latest) = state.listings.about(job).filter(|latest| Some(latest.asked) >= confirmed_at) else {
        return state.out.ask(source, false);
    };
    let (asked, received) = (latest.asked, latest.received);
    let Some(listed) = latest.find(&job.spec.identity) else {
        // A container is named without a listing, so the latest may be from before its job.
        if Some(asked) < job.past.named_at {
            return state.out.ask(source, false);
        }
        let has_arrivals = job.members.iter().any(|member| member.last_arrival().is_some());
        let has_successor = has_arrivals || latest.with_cgroup(&job.past.path).is_some();
        if is_read_since(state, key, received) {
            // With no other job in sight, all that is in a frozen cgroup is this one's.
            let until = if has_successor { confirmed_at } else { Some(asked) };
            leave(state, key, &state.jobs[key].cgroups(), until);
        }
        return;
    };
    let recovered = job.is_recovered().then(|| listed.clone());
    let job = &mut state.jobs[key];
    job.confirmed_at = Some(asked);
    job.members.iter_mut().for_each(|member| member.confirm(asked));
    let is_in_doubt = matches!(job.phase, Phase::Confirming { since } if asked < since)
        || job.members.iter().any(|member| member.last_arrival().is_some());
    match recovered {
        _ if is_in_doubt => state.out.ask(source, false),
        Some(listed) if job.is_read() => _ = name_as_listed(state, key, listed),
        None if job.phase != Phase::Running => {
            // Its scratch directory may be found only through the process that has just come.
            if job.sample.disk.bytes.is_none() {
                state.disks.forget(key, &mut state.out);
            }
            enter(state, key, Phase::Running);
        }
        _ => {}
    }
}

fn await_restart(state: &mut State, key: JobKey, since: Duration) {
    let (job, now) = (&state.jobs[key], state.out.now.uptime);
    let latest = state.listings.about(job);
    let asked = latest.map_or(since, |latest| latest.asked.max(since));
    let lacks_it =
        |latest: &Latest| Some(latest.asked) >= job.past.named_at && latest.find(&job.spec.identity).is_none();
    if latest.is_some_and(lacks_it) || now > asked + ANSWERS_LAST {
        enter(state, key, Phase::Over { since: now });
    } else if now - asked >= (asked - since).min(ANSWERS_LAST / 2) {
        // Less and less often, since a transfer of files can take hours. A full node's own polls would be too few.
        state.out.ask(job.source(), false);
    }
}

fn end(state: &mut State, key: JobKey) {
    state.verdicts.note_end(key);
    state.listings.note_end(&state.jobs[key].spec.identity, state.out.now.uptime);
    enter(state, key, Phase::Ended { at: state.out.now.uptime });
    match state.evictions.of(key).map(|eviction| &eviction.verdict) {
        Some(verdict) => {
            let (rule, action) = (verdict.rule.name(), verdict.action.name());
            state.out.note(
                key,
                Event::Ended,
                OURSELVES,
                format!("it ended under slotguard's eviction ({rule}, {action})"),
            );
        }
        None => state.out.note(key, Event::Ended, "job", "slotguard did not end it".into()),
    }
}
