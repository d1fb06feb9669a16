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
    model::{Activity, ForkGate, Limits, Mode, Observation, STEP_DEPTH, Setting},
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
    // The job may have been named since its last review, and so have come under an override.
    let mode = config.mode_for(&job.spec.identity);
    judging::switch_mode(job, mode, cgroups, out);
    let usable = job.members.first().and_then(|member| member.reading()?.sample.numa.cpus.as_ref());
    let usable = usable.unwrap_or(&around.arrangement.cpus).len() as u32;
    let limits = thresholds::limits(config, &job.spec, job.abilities, usable, job.assessment.judgement.pardoned);
    job.assessment.limits = Some(limits.clone());

    let may_act = job.is_read() && !job.is_recovered();
    let gate = if may_act { set_gate(job, &limits, mode, cgroups) } else { ForkGate::default() };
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
    let gate = ForkGate { memory_limit_above: if job.abilities.has_steps { STEP_DEPTH } else { 0 }, ..gate };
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
    seen.storm_cap = job.assessment.storm_cap().filter(|_| watch_mode::changes_jobs(job.assessment.judgement.mode));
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
    if is_being_set_up && watch_mode::changes_jobs(job.assessment.judgement.mode) {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    const CLOSURE: Option<Bomb> = Some(Bomb { limit: BombLimit::Tasks, tasks: 100, copies: 90 });

    /// Reviews job 1. Returns what the rules have seen, if anything, and the writes.
    fn reviewed(state: &mut State, has_new_reading: bool) -> (Option<Observation>, Vec<Setting>) {
        let State { config, jobs, node, listings, cgroups, arrangement, tally, mounts, out, .. } = state;
        node.is_tracing = true;
        let around = Surroundings { config, node, listings, arrangement, mounts };
        review(jobs.get_mut(JobKey(1)).unwrap(), has_new_reading, &around, tally, cgroups, out);
        let writes = settle(cgroups, out);
        (
            out.effects.drain(..).find_map(|effect| if let Effect::Trace(seen) = effect { Some(*seen) } else { None }),
            writes,
        )
    }

    fn seen(job: Job) -> Option<Observation> {
        reviewed(&mut node_with("", 20, [job]), true).0
    }

    #[test]
    fn the_rules_see_a_job_from_its_first_process_to_its_end_and_each_reading_once() {
        assert_eq!(seen(job(1)).map(|seen| seen.at), Some(START as f64));
        assert_eq!(
            [job_with(1, |job| job.past.began = None), job_in(1, Phase::Over { since: at(20) })].map(seen),
            [None; 2]
        );
        let without_a_reading = |job| reviewed(&mut node_with("", 20, [job]), false).0.is_some();
        assert_eq!([job(1), job_in(1, Phase::Empty { since: at(20) })].map(without_a_reading), [false, true]);
    }

    #[test]
    fn time_in_which_a_job_could_not_run_or_was_not_counted_is_excused() {
        let reasons: [fn(&mut Job); 3] = [
            |job| job.members = vec![unread_member(1)],
            |job| job.members[0].note_arrival(7, at(19)),
            |job| read(job, 20, |reading| reading.sample.details.is_frozen = true),
        ];
        assert_eq!(
            (reasons.map(|reason| seen(job_with(1, reason)).unwrap().paused), seen(job(1)).unwrap().paused),
            ([true; 3], false)
        );
        let mut state = node_with("", 20, [job(1)]);
        state.listings.insert(listing(20, [Listed { activity: Activity::Suspended, ..listed(1) }]));
        assert!(reviewed(&mut state, true).0.unwrap().paused);
    }

    #[test]
    fn a_job_counts_as_placed_once_its_own_cpus_are_in_force_or_if_its_scheduler_sets_them() {
        let placed_in_turn = |job, owns_cpusets| {
            let mut state = node_with("placement.reserved_cpus = '7'", 20, [job]);
            state.jobs.get_mut(JobKey(1)).unwrap().abilities.owns_cpusets = owns_cpusets;
            [(); 2].map(|()| reviewed(&mut state, true).0.unwrap().placed)
        };
        assert_eq!([placed_in_turn(placed(1, "0"), false), placed_in_turn(job(1), true)], [[false, true], [true; 2]]);
        assert_eq!(placed_in_turn(job_with(1, |job| job.cpus.takes_part = true), false), [false; 2]);
    }

    #[test]
    fn nothing_is_written_for_a_recovered_or_unread_job_and_only_a_known_job_is_judged() {
        // Whether anything is written, and whether the job gets a verdict.
        let outcome = |change: fn(&mut Job)| {
            let mut job = job_with(1, change);
            job.spec.request.disk_bytes = Some(1);
            job.sample.disk.sure_bytes = Some(1 << 40);
            let mut state = node_with("", 20, [job]);
            [!reviewed(&mut state, true).1.is_empty(), !state.out.notes.is_empty()]
        };
        assert_eq!(outcome(|_| {}), [true; 2]);
        assert_eq!(
            [
                outcome(|job| job.phase = Phase::Recovered { since: at(20) }),
                outcome(|job| job.members = vec![unread_member(1)])
            ],
            [[false; 2]; 2]
        );
        assert_eq!(
            [outcome(|job| job.phase = Phase::Confirming { since: at(20) }), outcome(|job| job.past.named_at = None)],
            [[true, false]; 2]
        );
    }

    #[test]
    fn the_gate_of_a_job_that_ran_before_the_agent_is_armed_only_once_it_is_named() {
        let is_armed = |mut job: Job, is_adopted| {
            job.past.is_adopted = is_adopted;
            let writes = reviewed(&mut node_with("", 20, [job]), true).1;
            writes.iter().any(|write| matches!(write, Setting::ForkGate { terms, .. } if terms.is_armed))
        };
        assert_eq!(
            [is_armed(job(1), true), is_armed(unnamed(1), false), is_armed(unnamed(1), true)],
            [true, true, false]
        );
    }

    #[test]
    fn a_gate_that_only_tells_is_opened_once_its_verdict_is_given_and_the_copies_have_gone() {
        let openings = |action, brood, read_at| {
            let mut state = node_with(&format!("rules.fork_bomb.action = '{action}'"), 20, [job(1)]);
            reviewed(&mut state, true);
            let shape = Some(Shape { bomb: CLOSURE, brood, ..Shape::default() });
            read(state.jobs.get_mut(JobKey(1)).unwrap(), read_at, |reading| reading.sample.shape = shape);
            [(); 2].map(|()| reviewed(&mut state, true).1.iter().any(|write| write.control() == Control::ForkGate))
        };
        assert_eq!(openings("report", 0, 20), [false, true]);
        assert_eq!([openings("report", 5, 20), openings("report", 0, 19), openings("hold", 0, 20)], [[false; 2]; 3]);
    }

    #[test]
    fn a_scheduler_that_sets_task_limits_gets_two_seconds_to_set_its_own_first() {
        // Whether the limit is written, and whether the cgroup is read again soon.
        let outcome = |sets_task_limits, phase, second| {
            let mut state = node_with("", second, [job_in(1, phase)]);
            state.jobs.get_mut(JobKey(1)).unwrap().abilities.sets_task_limits = sets_task_limits;
            [reviewed(&mut state, true).1.contains(&Setting::Tasks(Some(4096))), !state.out.alarms.is_empty()]
        };
        assert_eq!(outcome(true, Phase::Starting, 11), [false, true]);
        assert_eq!(
            [
                outcome(true, Phase::Starting, 12),
                outcome(true, Phase::Running, 11),
                outcome(false, Phase::Starting, 11)
            ],
            [[true, false]; 3]
        );
    }

    #[test]
    fn where_cgroups_are_reused_a_kill_reaches_only_what_is_surely_the_jobs_and_none_in_doubt() {
        let kills = |phase, reuses_cgroups| {
            let mut job = job_in(1, phase);
            job.assessment.impose(verdict("admin", Action::Hold));
            job.eviction.since = Some(at(20));
            job.confirmed_at = Some(at(150));
            let mut state = node_with("eviction.kill_when_overdue = true", 200, [job]);
            state.jobs.get_mut(JobKey(1)).unwrap().abilities.reuses_cgroups = reuses_cgroups;
            let in_second = |second| {
                state.out = outbox(second);
                reviewed(&mut state, true)
                    .1
                    .into_iter()
                    .filter(|write| matches!(write, Setting::Kill | Setting::KillOlder(_)))
            };
            [200, 202].into_iter().flat_map(in_second).collect::<Vec<_>>()
        };
        assert_eq!(kills(Phase::Running, true), [Setting::KillOlder(at(150))]);
        assert_eq!(kills(Phase::Running, false), [Setting::Kill, Setting::Kill]);
        assert_eq!(kills(Phase::Confirming { since: at(199) }, true), []);
    }

    #[test]
    fn pages_follow_a_job_only_once_its_new_cpuset_is_in_force() {
        let mut job = placed(1, "4");
        job.cpus.migration = Some(ids("1"));
        let mut state = node_with("", 20, [job]);
        let is_pending = [(); 2]
            .map(|()| (reviewed(&mut state, true), state.jobs.get(JobKey(1)).unwrap().cpus.migration.is_some()).1);
        assert_eq!(is_pending, [true, false]);
    }
}
