//! The way in: passes an input to the part that it concerns, and gathers the effects.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{
    cpus, discovery,
    effect::Effect,
    input::{Input, Now},
    job::{Job, Phase},
    lifecycle, orders,
    outbox::{Alarm, Need},
    record::{NodeRecord, Record, RecordName},
    recovery, review,
    state::State,
    turns::{self, TICK},
    view,
};
use crate::{
    config::Config,
    model::{Depth, Event, JobKey, Probe, Setting},
    policy::disk_limit::DiskUser,
};

pub fn step(state: &mut State, input: Input, now: Now) -> Vec<Effect> {
    state.out.now = now;
    take(state, input);
    let reviewed = review_jobs(state);
    gather(state, reviewed)
}

fn take(state: &mut State, input: Input) {
    let now = state.out.now.uptime;
    match input {
        Input::Start { records, watches } => {
            take(state, Input::Watches(watches));
            recovery::recover(state, records);
            discovery::scan(state, true);
            tick(state);
        }
        Input::Timer => take_timer(state),
        Input::Publish => state.publisher.publish_now(),
        Input::Reload(config) => reload(state, config),
        Input::Stop => {
            state.is_stopping = true;
            let throttled = state.jobs.iter().filter(|job| state.verdicts.of(job.key).storm_cap().is_some());
            throttled.for_each(|job| state.out.need(job.key, Need::Review));
            discovery::write_watches(state);
            cpus::lend(state);
        }
        Input::Order { ticket, order } => orders::obey(state, ticket, order),

        Input::Watches(watches) => {
            (state.node.watches, state.node.next_scan) = (watches, Duration::ZERO);
            discovery::write_watches(state);
        }
        Input::Found(found) => discovery::take_found(state, found),
        Input::Registered(cgroups) => discovery::take_registered(state, cgroups),
        Input::Kernel { cgroup, event } => discovery::take_event(state, cgroup, event),
        Input::Exited(cgroup) => {
            state.jobs.member_mut(cgroup).into_iter().for_each(|(_, member)| member.exited_at = Some(now));
            state.out.read(cgroup, Depth::SetUp);
        }
        Input::Listing(listing) => lifecycle::take_listing(state, listing),
        Input::History(history) => lifecycle::take_history(state, history),

        Input::Readings(readings) => {
            readings.into_iter().for_each(|(cgroup, reading)| discovery::take_reading(state, cgroup, reading));
        }
        Input::Loads(loads) => cpus::take_loads(state, loads),
        Input::Disks(readings) => {
            for (key, disk) in readings {
                if state.disks.follows(key) {
                    state.disks.take_reading(&mut state.jobs[key], disk, &mut state.out);
                }
            }
            make_room(state);
        }
        Input::Mounts(watched) => state.mounts.set_watched(watched),
        Input::Census { job, waits } => state.verdicts.take_census(job, waits),
        Input::Inspected { job, pinning } => {
            state.placements.take_inspection(job, pinning, now);
            state.out.need(job, Need::Review);
        }
        Input::Payloads { job, at, payloads } => state.payloads.take_reading(job, at, payloads, &mut state.out),
        Input::Machine(machine) => {
            state.placements.take_machine(machine, &mut state.out);
            cpus::place(state);
        }
        Input::Node { at, readings, losses, probes, problems } => {
            let lost = |losses: &crate::model::Losses| losses.events.get(Probe::Jobs.name()).copied().unwrap_or(0);
            if lost(&losses) != lost(&state.node.losses) {
                discovery::scan(state, true);
            }
            (state.node.readings, state.node.losses) = (readings, losses);
            state.node.problems = Some(problems);
            if std::mem::replace(&mut state.node.probes, probes) != state.node.probes {
                state.jobs.iter().for_each(|job| state.out.need(job.key, Need::Show));
            }
            if state.node.is_up(Probe::Jobs) {
                state.node.events_known_until = at.saturating_sub(TICK);
            }
            // It is the last of a tick's readings.
            state.publisher.publish_now();
        }
        Input::Counted { name, count } => state.permits.take_count(&name, count, &state.jobs, &mut state.out),
        Input::PermitsReturned { job, permits } => state.permits.give_back(job, &permits, &mut state.out),

        Input::Written { cgroup, setting, result } => {
            if let Some(key) = state.jobs.owner(cgroup) {
                state.out.need(key, Need::Review);
                if result.is_ok()
                    && matches!(setting, Setting::Tasks(_) | Setting::Cpuset(_) | Setting::ForkGate { .. })
                {
                    state.out.read(cgroup, Depth::Everything);
                }
            }
            state.cgroups.finish(cgroup, setting, result, &mut state.out);
        }
        Input::Evicted { job, eviction, result } => {
            state.evictions.finish(job, eviction, result, now);
            state.out.need(job, Need::Show);
        }
        Input::Saved { name, result } => state.store.finish(name, result, &mut state.out),
    }
}

fn take_timer(state: &mut State) {
    let now = state.out.now.uptime;
    while state.out.alarms.first().is_some_and(|(time, _)| *time <= now) {
        match state.out.alarms.pop_first() {
            Some((_, Alarm::Read(cgroup))) => state.out.read(cgroup, Depth::SetUp),
            Some((_, Alarm::Measure(cgroup))) => state.out.read(cgroup, Depth::Usage),
            _ => cpus::read_loads(state),
        }
    }
    if now >= state.node.next_tick {
        tick(state);
    } else if state.publisher.due_at().is_some_and(|due_at| due_at <= now) {
        state.publisher.publish_now();
    }
}

/// Once a second.
fn tick(state: &mut State) {
    let now = state.out.now.uptime;
    (state.node.next_tick, state.node.ticks) = (now + TICK, state.node.ticks + 1);
    if now >= state.node.next_scan || !state.node.is_up(Probe::Jobs) {
        discovery::scan(state, false);
    }
    let State { jobs, evictions, payloads, cgroups, node, out, .. } = state;
    for job in jobs.iter() {
        match job.phase {
            Phase::Running => {}
            Phase::Ended { at } if now <= at + state.config.scrape_interval => {}
            _ => out.need(job.key, Need::Review),
        }
        let turn = turns::depth(node.ticks + job.number, jobs.cgroup_count());
        for member in &job.members {
            let depth = match job.phase {
                _ if member.is_urgent() => Some(Depth::SetUp),
                Phase::Starting => Some(Depth::SetUp),
                _ if evictions.of(job.key).is_some() || payloads.has_a_bomb(job.key) => Some(Depth::Everything),
                _ => turn,
            };
            depth.into_iter().for_each(|depth| out.read(member.id(), depth));
        }
    }
    cgroups.retry().filter_map(|cgroup| jobs.owner(cgroup)).for_each(|key| out.need(key, Need::Review));
    state.mounts.review(&mut state.out);
    state.permits.tick(&state.jobs, &mut state.out);
    state.runs.expire(now, state.config.scrape_interval);
    if state.disks.is_short_of_room() {
        make_room(state);
    }
    cpus::read_loads(state);
    let needs_sockets = |job: &Job| job.phase == Phase::Running && state.verdicts.of(job.key).needs_sockets;
    state.out.push(Effect::WatchSockets(state.jobs.iter().any(needs_sockets)));
    state.out.push(Effect::MeasureScratch(state.config.clone()));
    state.out.is_tick = true;
}

fn make_room(state: &mut State) {
    let users = state.jobs.iter().map(|job| {
        let assessment = state.verdicts.of(job.key);
        let (limit, is_leaving) = (assessment.limits().and_then(|limits| limits.disk), assessment.is_condemned());
        (job, DiskUser { job: job.key, disk: &job.sample.disk, limit, is_leaving })
    });
    state.disks.make_room(users, state.config.rules.disk_limit.nearly_full, &mut state.out);
}

fn reload(state: &mut State, config: Arc<Config>) {
    let has_new_patterns = std::mem::replace(&mut state.config, config).patterns != state.config.patterns;
    discovery::write_watches(state);
    for key in state.jobs.iter().filter(|job| !job.has_ended()).map(|job| job.key).collect::<Vec<_>>() {
        review::switch_mode(state, key);
        let job = &mut state.jobs[key];
        job.reconfigure(&state.config);
        for member in &job.members {
            state.out.read(member.id(), Depth::SetUp);
            if has_new_patterns {
                state.out.push(Effect::Describe { cgroup: member.id(), path: member.path().into() });
            }
        }
        state.out.need(key, Need::Review);
    }
    state.cgroups.vacant().collect::<Vec<_>>().into_iter().for_each(|cgroup| review::vacant(state, cgroup));
    state.placements.note_change();
    state.node.next_scan = Duration::ZERO;
    tick(state);
}

/// Gives the jobs whose records may have changed.
fn review_jobs(state: &mut State) -> BTreeSet<JobKey> {
    let mut reviewed = BTreeSet::new();
    while let Some((key, need)) = state.out.needs.pop_first() {
        state.publisher.note_change(key);
        if need >= Need::Review && state.jobs.get(key).is_some() {
            lifecycle::advance(state, key);
        }
        match state.jobs.get(key) {
            Some(_) if need == Need::Show => state.jobs[key].sum_up(),
            Some(_) => {
                review::review(state, key, need == Need::Observe);
                lifecycle::note_review(state, key);
            }
            None => {}
        }
        reviewed.extend((need >= Need::Review).then_some(key));
    }
    reviewed
}

/// In the order that makes a crash between any two harmless: a record is saved before what it tells of is done.
fn gather(state: &mut State, reviewed: BTreeSet<JobKey>) -> Vec<Effect> {
    let changed_cgroups = state.cgroups.flush(&mut state.out);
    orders::pass_on_hints(state);
    orders::reply(state);

    let (mut effects, mut ends) = (Vec::new(), Vec::new());
    if state.out.is_tick {
        effects.extend(state.store.retries());
    }
    for note in std::mem::take(&mut state.out.notes) {
        let (job, is_end) = (note.job, note.event == Event::Ended);
        match view::entry(state, note) {
            Some(entry) if is_end => ends.push(Effect::End { job, asks_cause: entry.job.eviction.is_none(), entry }),
            entry => effects.extend(entry.map(Effect::Journal)),
        }
    }
    let cgroup_record =
        |state: &State, id| state.cgroups.record(id).map(|record| Record::Cgroup(record.clone().into()));
    let (open, closed): (Vec<_>, Vec<_>) =
        changed_cgroups.into_iter().partition(|&id| state.cgroups.record(id).is_some());
    for id in open {
        effects.extend(state.store.save(RecordName::Cgroup(id), cgroup_record(state, id)));
    }
    // Latest first: a cgroup that passes to a new job is in both records for a moment, and never in neither.
    for &key in reviewed.iter().rev() {
        match state.jobs.get(key).map(|job| job.phase) {
            Some(Phase::Ended { .. }) => state.store.forget(RecordName::Job(key)),
            _ => effects.extend(
                state.store.save(RecordName::Job(key), state.job_record(key).map(|record| Record::Job(record.into()))),
            ),
        }
    }
    let (is_tick, has_news) = (std::mem::take(&mut state.out.is_tick), std::mem::take(&mut state.out.has_news));
    if is_tick || has_news || !effects.is_empty() {
        let record = NodeRecord { moves: state.placements.moves(), ..state.verdicts.node_record() };
        effects.extend(state.store.save(RecordName::Node, Some(Record::Node(record.into()))));
    }
    effects.append(&mut ends);
    effects.extend(closed.into_iter().filter_map(|id| state.store.save(RecordName::Cgroup(id), None)));

    if has_news {
        state.publisher.note_news();
    }
    effects.extend(view::publish(state));
    let out = &mut state.out;
    effects.append(&mut out.effects);
    effects.extend(
        std::mem::take(&mut out.asks).into_iter().map(|(source, with_history)| Effect::Ask { source, with_history }),
    );
    if !out.reads.is_empty() {
        effects.push(Effect::Read(std::mem::take(&mut out.reads).into_iter().collect()));
    }
    if state.placements.take_need_of_reading() || is_tick {
        effects.push(Effect::ReadMachine { with_memory: state.placements.binds_memory(&state.config) });
    }
    effects.extend(is_tick.then_some(Effect::ReadNode));
    effects
}
