//! Takes one job from its readings, through its verdicts, to the writes that its cgroups need.

use std::time::Duration;

use super::{
    disks, evictions,
    judging::{self, Tally},
    mounts::{self, Mounts},
    payloads,
};
use crate::{
    config::Config,
    core::{
        cpus::arrangement::{self, Arrangement},
        job::{Job, Phase},
        life::listings::Listings,
        limits::{
            cgroups::{Cgroups, Suspension},
            claims,
            plan::{self, Grounds, Plan},
            thresholds, watch_mode,
        },
        messages::{Alarm, Effect, Mark, Outbox},
        node::Node,
    },
    model::{Activity, ForkGate, Limits, Mode, Observation, Setting},
    policy::fork_bomb,
};

/// The time that a scheduler gets to write its own task limit into a new cgroup, and how often that is looked for.
const SET_UP_WITHIN: Duration = Duration::from_secs(2);
const SET_UP_POLL: Duration = Duration::from_millis(50);

/// What a review reads and cannot change.
pub struct Surroundings<'a> {
    pub config: &'a Config,
    pub node: &'a Node,
    pub listings: &'a Listings,
    pub arrangement: &'a Arrangement,
    pub mounts: &'a Mounts,
}

/// Returns true if the job has a new verdict that takes its gang along.
pub fn review(
    job: &mut Job,
    has_new_reading: bool,
    around: &Surroundings,
    tally: &mut Tally,
    cgroups: &mut Cgroups,
    out: &mut Outbox,
) -> bool {
    let config = around.config;
    let usable = job.members.first().and_then(|member| member.reading()?.sample.numa.cpus.as_ref());
    let usable = usable.unwrap_or(&around.arrangement.cpus).len() as u32;
    let limits = thresholds::limits(config, &job.spec, job.abilities, usable, job.assessment.judgement.pardoned);
    job.assessment.limits = Some(limits.clone());

    let may_act = job.is_read() && !job.is_recovered();
    let gate = if may_act { set_gate(job, &limits, config.mode, cgroups) } else { ForkGate::default() };
    job.sum_up();
    if has_new_reading || job.members.is_empty() {
        observe(job, around, cgroups, out);
    }

    let mut takes_its_gang = false;
    if job.is_known() && may_act {
        disks::follow_scratch(job, limits.disk.map(|limit| limit.bytes), out);
        // No verdict rests on a guess about who is in the cgroup.
        if !job.is_in_doubt() {
            payloads::follow(job, gate, cgroups, out);
            takes_its_gang = judging::judge(job, tally, config, out);
        }
        let thrashing = &config.for_job(&job.spec.identity).rules.thrashing;
        let needed_bytes = job.assessment.history.thrashing.needed_bytes(thrashing, &job.sample);
        job.sample.memory.needed_bytes = job.sample.memory.needed_bytes.max(needed_bytes);
    }

    let plan = make_plan(job, &limits, gate, around, out);
    evictions::set(job, plan.eviction.clone(), out);
    if may_act {
        carry_out(job, plan, around, cgroups, out);
    }
    takes_its_gang
}

/// Sets the job's fork gate. This comes before the verdicts, so that a closure under other terms, in watch mode or on a
/// guess, is not held against the job.
fn set_gate(job: &mut Job, limits: &Limits, mode: Mode, cgroups: &mut Cgroups) -> ForkGate {
    // A job that ran before the agent may be a pilot with payloads under way, so its gate may not stop it until it is named.
    let gate = plan::fork_gate(limits, job.is_named() || !job.past.is_adopted);
    let gate = watch_mode::restrict_gate(mode, payloads::gate(job, limits, gate));
    for member in &mut job.members {
        member.gate_since = cgroups.set_gate(member.id(), gate);
        // A gate that only tells is opened again once the copies have gone, so that its verdict ends with its cause.
        let reading = member.reading().filter(|reading| member.gate_since.is_some_and(|since| since <= reading.at));
        let shape = reading.and_then(|reading| reading.sample.shape);
        let is_past = shape.is_some_and(|shape| shape.bomb.is_some() && shape.brood == 0);
        if is_past && !gate.is_armed && job.assessment.has(&fork_bomb::RULE) {
            cgroups.open_gate(member.id());
            member.gate_since = cgroups.set_gate(member.id(), gate);
        }
    }
    gate
}

/// Shows the job's sample to the rules, with all that may excuse it.
fn observe(job: &mut Job, around: &Surroundings, cgroups: &Cgroups, out: &mut Outbox) {
    if job.past.began.is_none() || job.has_ended() {
        return;
    }
    let Surroundings { config, node, listings, .. } = around;
    let read_at = job.members.iter().filter_map(|member| member.read_at()).min().unwrap_or(out.now.uptime);
    let storm_rate = config.for_job(&job.spec.identity).rules.io_storm.rate.get().into();
    mounts::take_reading(job, storm_rate, read_at);

    let memory_high = job.members.first().and_then(|member| cgroups.applied_memory_high(member.id()));
    let mut seen = Observation::of(&job.sample, memory_high);
    seen.at = read_at.as_secs_f64();
    let has_own_cpus = |cgroup| cgroups.applied_cpuset(cgroup).is_some_and(|cpus| !cpus.own.is_empty());
    seen.placed = job.abilities.owns_cpusets || job.members.iter().all(|member| has_own_cpus(member.id()));
    // Totals that stand still for any other reason than the job's own would make it look idle.
    seen.paused |= !job.is_read() || job.has_arrivals() || listings.activity(job) == Activity::Suspended;
    seen.awaits_a_permit = claims::is_waiting(job);
    seen.gpu_read_at = job.gpu_read_at.map(|time| time.as_secs_f64());
    seen.storm_cap = job.assessment.storm_cap().filter(|_| watch_mode::changes_jobs(config.mode));
    // A slow mount does not excuse a job that `io_storm` is throttling.
    if let Some(mount) = around.mounts.slow_for(job).filter(|_| seen.storm_cap.is_none()).cloned() {
        out.mark(Mark::SlowMountExcusesAJob);
        seen.on_slow_mount = true;
        job.past.slow_mounts.insert(mount);
    }
    let seen = judging::observe(job, seen, config, out);
    if node.is_tracing {
        out.push(Effect::Trace(seen));
    }
}

fn make_plan(job: &Job, limits: &Limits, gate: ForkGate, around: &Surroundings, out: &mut Outbox) -> Plan {
    let config = around.config;
    let is_being_set_up = job.abilities.sets_task_limits
        && job.phase == Phase::Starting
        && out.now.uptime < job.past.found_at + SET_UP_WITHIN;
    if is_being_set_up && watch_mode::changes_jobs(config.mode) {
        job.members.iter().for_each(|member| out.after(SET_UP_POLL, Alarm::Read(member.id())));
    }
    // With no agent, nobody would lift this cap when the storm is over.
    let storm_cap = job.assessment.storm_cap().filter(|_| !around.node.is_stopping);
    if storm_cap.is_some() {
        out.mark(Mark::StormCapped);
    }
    let cpuset = around.arrangement.assignment(job, config);
    let plan = plan::plan(config, Grounds { job, limits, gate, cpuset, storm_cap, is_being_set_up });
    watch_mode::restrict(job.assessment.judgement.mode, plan)
}

fn carry_out(job: &mut Job, plan: Plan, around: &Surroundings, cgroups: &mut Cgroups, out: &mut Outbox) {
    let Surroundings { config, node, listings, .. } = around;
    let now = out.now.uptime;
    let mut signal = evictions::follow(job, listings, &config.eviction, out).filter(|_| !job.is_in_doubt());
    if job.abilities.reuses_cgroups {
        // The slot's next job could be in the cgroup, so only the processes that are surely this job's are killed.
        let sure_until = job.confirmed_at.unwrap_or_default().max(node.events_known_until);
        signal = signal.and(Some(Setting::KillOlder(sure_until)));
    }
    // Otherwise whatever comes into the cgroup is the same job, and is killed too.
    let is_repeated = signal == Some(Setting::Kill);
    for (member, reading) in job.members.iter().filter_map(|member| Some((member, member.reading()?))) {
        cgroups.set_quota(member.id(), plan.quota.clone(), reading.cpu_weight);
        cgroups.signal(member.id(), signal.clone(), is_repeated);
        let suspension = || suspension(job, member.path(), listings);
        if plan.freezes() {
            cgroups.freeze(member.id(), reading.sample.details.is_frozen, suspension(), now);
        } else if cgroups.may_be_frozen(member.id()) && cgroups.thaw(member.id(), suspension(), now) {
            out.mark(Mark::ThawAwaitsTheScheduler);
            out.ask(job.source(), false);
        }
    }
    if job.members.iter().all(|member| cgroups.applied_cpuset(member.id()) == plan.quota.cpuset.as_ref()) {
        arrangement::start_migration(job, config, out);
    }
}

/// Goes by the cgroup's `path`, since the cgroup may hold another job than slotguard thinks.
fn suspension(job: &Job, path: &str, listings: &Listings) -> Suspension {
    if !job.abilities.lists_jobs {
        return Suspension::Unlisted;
    }
    let asked = listings.about(job).map(|answer| answer.asked);
    Suspension::Listed { is_suspended: listings.is_any_suspended_in(path), asked }
}
