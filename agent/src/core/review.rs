//! Takes one job from its readings, through its verdicts, to the writes that its cgroups need.

use std::time::Duration;

use super::{
    action::{self, Grounds, Plan, Quota},
    cgroups::Suspension,
    effect::Effect,
    job::{Job, Phase},
    limits,
    listings::Listings,
    outbox::{Alarm, Need, OURSELVES},
    state::State,
    watch_mode,
};
use crate::{
    config::OnEviction,
    model::{Action, Activity, CgroupId, ForkGate, JobKey, Limits, Observation, Rule, Setting, Source, Verdict},
    policy::fork_bomb,
};

const SET_UP_WITHIN: Duration = Duration::from_secs(2);
const SET_UP_POLL: Duration = Duration::from_millis(50);

pub fn review(state: &mut State, key: JobKey, has_new_reading: bool) {
    let job = &state.jobs[key];
    let usable = job.members.first().and_then(|member| member.reading()?.sample.numa.cpus.as_ref());
    let usable = usable.map_or(state.placements.cpu_count(), |cpus| cpus.len()) as u32;
    let limits = limits::limits(&state.config, &job.spec, usable, state.verdicts.of(key).judgement().pardoned);
    state.verdicts.set_limits(key, limits.clone());
    let may_act = job.is_read() && !job.is_recovered();
    let gate = if may_act { set_gate(state, key, &limits) } else { ForkGate::default() };
    state.jobs[key].sum_up();
    if has_new_reading || state.jobs[key].members.is_empty() {
        observe(state, key);
    }

    let job = &mut state.jobs[key];
    if job.is_known() && may_act {
        state.disks.follow(job, limits.disk.map(|limit| limit.bytes), &mut state.out);
        // No verdict rests on a guess about who is in the cgroup.
        let may_judge = !job.is_in_doubt();
        if may_judge && state.payloads.follow(job, gate, &mut state.cgroups, &mut state.out) {
            state.verdicts.note_payload_bomb(key, state.out.now.uptime);
        }
        let (must_make_room, busiest_mount) = (state.disks.must_make_room(key), state.mounts.busiest_of(key));
        let is_evicted =
            may_judge && state.verdicts.judge(job, must_make_room, busiest_mount, &state.config, &mut state.out);
        let needed_bytes = state.verdicts.of(key).needed_memory(job, &state.config);
        job.sample.memory.needed_bytes = job.sample.memory.needed_bytes.max(needed_bytes);
        if is_evicted {
            evict_its_gang(state, key);
        }
    }

    let (job, now) = (&state.jobs[key], state.out.now.uptime);
    let is_being_set_up =
        job.source() == Source::Pattern && job.phase == Phase::Starting && now < job.past.found_at + SET_UP_WITHIN;
    if is_being_set_up && watch_mode::changes_jobs(state.config.mode) {
        job.members.iter().for_each(|member| state.out.after(SET_UP_POLL, Alarm::Read(member.id())));
    }
    let cpuset = state.placements.assignment(key, &state.lending.borrowed(key), &state.config);
    // With no agent, nobody would lift this cap when the storm is over.
    let storm_cap = state.verdicts.of(key).storm_cap().filter(|_| !state.is_stopping);
    let judgement = state.verdicts.of(key).judgement();
    let grounds = Grounds { job, judgement, limits: &limits, gate, cpuset, storm_cap, is_being_set_up };
    let plan = action::plan(&state.config, grounds);
    let plan = watch_mode::restrict(judgement.mode, plan);
    state.evictions.set(key, plan.eviction.clone(), now);
    if may_act {
        carry_out(state, key, plan);
    }
}

/// Comes before the verdicts: what closed a gate with other terms, in watch mode or on a guess, is not held against the job.
fn set_gate(state: &mut State, key: JobKey, limits: &Limits) -> ForkGate {
    let job = &mut state.jobs[key];
    // A job that ran before the agent may be a pilot with payloads under way, so its gate may not stop it yet.
    let gate = action::fork_gate(limits, job.is_named() || !job.past.is_adopted);
    let gate = watch_mode::restrict_gate(state.config.mode, state.payloads.gate(job, limits, gate));
    for member in &mut job.members {
        member.gate_since = state.cgroups.set_gate(member.id(), gate);
        // A gate that only tells gives a verdict that lasts as long as its cause.
        let reading = member.reading().filter(|reading| member.gate_since.is_some_and(|since| since <= reading.at));
        let is_past = reading
            .and_then(|reading| reading.sample.shape)
            .is_some_and(|shape| shape.bomb.is_some() && shape.brood == 0);
        if is_past && !gate.is_armed && state.verdicts.of(key).has(&fork_bomb::RULE) {
            state.cgroups.open_gate(member.id());
            member.gate_since = state.cgroups.set_gate(member.id(), gate);
        }
    }
    gate
}

fn observe(state: &mut State, key: JobKey) {
    let (job, now) = (&state.jobs[key], state.out.now.uptime);
    if job.past.began.is_none() || job.has_ended() {
        return;
    }
    let memory_high = job.members.first().and_then(|member| state.cgroups.applied_memory_high(member.id()));
    let mut seen = Observation::of(&job.sample, memory_high);
    let read_at = job.members.iter().filter_map(|member| member.read_at()).min();
    seen.at = read_at.unwrap_or(now).as_secs_f64();
    seen.placed = job
        .members
        .iter()
        .all(|member| state.cgroups.applied_cpuset(member.id()).is_some_and(|cpus| !cpus.own.is_empty()));
    // Totals that stand still for any other reason than the job's own would make it look idle.
    seen.paused |= !job.is_read()
        || job.members.iter().any(|member| member.last_arrival().is_some())
        || state.listings.activity(job) == Activity::Suspended;
    seen.awaits_a_permit = state.permits.is_waiting(key);
    seen.gpu_read_at = job.gpu_read_at.map(|time| time.as_secs_f64());
    seen.storm_cap = state.verdicts.of(key).storm_cap().filter(|_| watch_mode::changes_jobs(state.config.mode));
    let storm_rate = state.config.for_job(&job.spec.identity).rules.io_storm.rate.get().into();
    state.mounts.take_reading(job, storm_rate, read_at.unwrap_or(now));
    // A storm that is held back has only shown that it was the cause.
    let slow_mount = state.mounts.slow_for(key).filter(|_| seen.storm_cap.is_none()).cloned();
    seen.on_slow_mount = slow_mount.is_some();
    let seen = state.verdicts.observe(job, seen, &state.config, &mut state.out);
    state.jobs[key].past.slow_mounts.extend(slow_mount);
    if state.is_tracing {
        state.out.push(Effect::Trace(seen));
    }
}

fn carry_out(state: &mut State, key: JobKey, plan: Plan) {
    let State { jobs, listings, evictions, placements, cgroups, config, node, out, .. } = state;
    let (job, now) = (&jobs[key], out.now.uptime);
    let asked = listings.about(job).map(|latest| latest.asked);
    // The slot's next job could be in its cgroup, so only what is surely this one's is killed.
    let signal =
        evictions.follow(job, listings.activity(job), asked, &config.eviction, out).filter(|_| !job.is_in_doubt());
    let sure_until = job.confirmed_at.unwrap_or_default().max(node.events_known_until);
    let signal = if job.source().is_batch_system() { signal.and(Some(Setting::KillOlder(sure_until))) } else { signal };
    // With no scheduler to end it, whatever comes into its cgroup is the same job.
    let is_repeated = signal == Some(Setting::Kill);
    for (member, reading) in job.members.iter().filter_map(|member| Some((member, member.reading()?))) {
        cgroups.set_quota(member.id(), plan.quota.clone(), reading.cpu_weight);
        cgroups.signal(member.id(), signal.clone(), is_repeated);
        let suspension = || suspension(listings, job, member.path());
        if plan.freezes() {
            cgroups.freeze(member.id(), reading.sample.details.is_frozen, suspension(), now);
        } else if cgroups.may_be_frozen(member.id()) && cgroups.thaw(member.id(), suspension(), now) {
            out.ask(job.source(), false);
        }
    }
    if job.members.iter().all(|member| cgroups.applied_cpuset(member.id()) == plan.quota.cpuset.as_ref()) {
        placements.start_migration(job, config, out);
    }
}

/// By the cgroup, which may hold another job than slotguard thinks.
fn suspension(listings: &Listings, job: &Job, path: &str) -> Suspension {
    let asked = listings.about(job).map(|latest| latest.asked);
    match job.source().is_batch_system() {
        true => Suspension::Listed { is_suspended: listings.is_any_suspended_in(path), asked },
        false => Suspension::Unlisted,
    }
}

/// For a cgroup with no job.
pub fn vacant(state: &mut State, cgroup: CgroupId) {
    let quota =
        Quota { tasks: state.cgroups.vacancy(cgroup).and_then(|vacancy| vacancy.task_limit), ..Quota::default() };
    let plan = watch_mode::restrict(state.config.mode, Plan { quota, ..Plan::default() });
    state.cgroups.set_quota(cgroup, plan.quota, None);
    if let Some(record) = state.cgroups.record(cgroup).filter(|_| state.cgroups.may_be_frozen(cgroup)) {
        // The slot's next job may be in it, if the event that would have told was lost.
        let (is_suspended, now) = (state.listings.is_any_suspended_in(&record.path), state.out.now.uptime);
        state.cgroups.thaw(cgroup, Suspension::Listed { is_suspended, asked: Some(now) }, now);
    }
}

/// If the job's verdicts were given in the other mode, it is judged afresh.
pub fn switch_mode(state: &mut State, key: JobKey) {
    if !state.jobs[key].has_ended() && state.verdicts.switch_mode(key, state.config.mode) {
        state.jobs[key].cgroups().into_iter().for_each(|cgroup| state.cgroups.open_gate(cgroup));
        state.out.has_news = true;
    }
}

pub fn evict_its_gang(state: &mut State, key: JobKey) {
    let State { jobs, verdicts, config, out, .. } = state;
    let Some(gang) = config.gang(&jobs[key].spec.identity).filter(|gang| gang.on_eviction == OnEviction::Evict) else {
        return;
    };
    let reason =
        format!("gang: job {} of the gang {} was evicted, and its jobs go together.", jobs[key].name(), gang.name);
    for mate in
        jobs.iter().filter(|mate| mate.key != key && mate.is_known() && config.gang(&mate.spec.identity) == Some(gang))
    {
        if verdicts.of(mate.key).may_be_evicted() {
            let verdict = Verdict { rule: Rule::GANG, action: Action::Requeue, reason: reason.clone() };
            verdicts.impose(mate, verdict, OURSELVES, config, out);
            out.need(mate.key, Need::Review);
        }
    }
}
