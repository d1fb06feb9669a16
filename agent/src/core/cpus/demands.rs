//! Which jobs take part in placement, and what each asks of it.

use std::{collections::BTreeSet, time::Duration};

use crate::{
    config::Config,
    core::{
        job::Job,
        messages::{Effect, Need, Outbox},
    },
    model::{Hints, IdSet, JobKey, Preference, Starts, Topology},
    placement::{self, Placement},
};

/// Narrowing `cpuset.mems` moves all memory outside the new nodes at once. That much can move with no harm.
pub const MOVES_AT_ONCE: u64 = 64 << 20;
/// A job that has moved within this time is dearer to move again.
const MOVED_LATELY: Duration = Duration::from_secs(600);

/// Has the job's threads checked for pinning, unless that was done `within` this time. Returns true if it was.
pub fn inspect_unless_inspected(job: &mut Job, within: Duration, out: &mut Outbox) -> bool {
    let is_inspected = job.cpus.is_inspected(within, out.now.uptime);
    if !is_inspected {
        job.cpus.awaits_inspection_since.get_or_insert(out.now.uptime);
        out.push(Effect::Inspect { job: job.key, cgroups: job.cgroups() });
    }
    is_inspected
}

/// Decides whether the job takes part in placement. `all` are the machine's CPUs. Returns false if the job must first be
/// named or inspected.
pub fn admit(job: &mut Job, all: &IdSet, is_on: bool, config: &Config, out: &mut Outbox) -> bool {
    // A scheduler takes longer to answer than a start should wait, so a plain job is placed on the guess.
    let is_plain = job.cpus.hints == Some(Hints { cpus: job.spec.request.cpus, has_preferences: false });
    let has_cpus = job.cpus.own().is_some();
    if !(job.is_named() || has_cpus || (is_plain && config.slots.is_empty() && config.gangs.is_empty())) {
        return false;
    }
    let is_first_time = job.cpus.barred.is_none();
    let ran_before = (job.past.is_adopted || job.spec.starts_unprepared) && !has_cpus;
    if is_on && is_first_time {
        if ran_before && !inspect_unless_inspected(job, Duration::MAX, out) {
            return false;
        }
        let allowed = job.members.iter().map(|member| member.reading()?.allowed_cpus.as_ref());
        let barred: Vec<_> = allowed.map(|cpus| cpus.map_or_else(|| all.clone(), |cpus| all.without(cpus))).collect();
        job.cpus.barred = Some(barred.iter().collect());
    }

    // A cpuset would cut across CPUs that the job or its scheduler has chosen.
    let has_pinned_itself = job.cpus.record.is_immovable || (!is_first_time && job.sample.details.has_set_affinity);
    let manages_itself =
        job.spec.preference == Some(Preference::SelfManaged) && config.for_job(&job.spec.identity).may_manage_itself;
    let is_chosen_for = job.abilities.owns_cpusets || job.spec.pinned_by_scheduler;
    let chooses = manages_itself || (has_pinned_itself && !has_cpus);
    let takes_part = is_on && job.spec.request.cpus.is_some() && !is_chosen_for && !chooses;
    let gang = config.gang(&job.spec.identity).map(|gang| &gang.name);
    let cpus = &mut job.cpus;
    let ran_unplaced = cpus.record.ran_unplaced || !is_on || ran_before;
    if (cpus.takes_part, cpus.gang.as_ref(), cpus.record.ran_unplaced) != (takes_part, gang, ran_unplaced) {
        cpus.takes_part = takes_part;
        cpus.gang = gang.cloned();
        cpus.record.ran_unplaced = ran_unplaced;
        out.need(job.key, Need::Review);
    }
    true
}

/// Whether the job has the variables that let Open MPI count hardware threads in place of cores.
fn has_our_environment(job: &Job, config: &Config) -> bool {
    match job.abilities.starts {
        Starts::Free => false,
        Starts::Held => config.wrapper.enabled && !job.cpus.record.ran_unplaced,
        Starts::Launched => true,
    }
}

/// What one job, or the jobs of one gang together, ask for. Those that are `uninspected` may not move.
pub fn of_group(
    group: &[&mut Job],
    uninspected: &BTreeSet<JobKey>,
    topology: &Topology,
    config: &Config,
    now: Duration,
) -> Placement {
    let mut sum = Placement { move_cost: Some(0), ..Placement::default() };
    for job in group {
        let (spec, details) = (&job.spec, &job.sample.details);
        sum.cpus += spec.request.cpus.unwrap_or(1) as usize * spec.threads_per_cpu.unwrap_or(1) as usize;
        sum.memory_bytes += spec.request.memory_bytes.or(details.memory_max).unwrap_or(0);
        let own_preference = spec.preference.filter(|&preference| preference != Preference::SelfManaged);
        sum.preference = job.cpus.gang.as_ref().map(|_| Preference::Numa).or(own_preference);
        sum.counts_cores |=
            spec.request.cpus > Some(1) && !has_our_environment(job, config) && spec.threads_per_cpu.is_none();
        sum.near.add(&topology.cpus_near(&spec.gpus));
        job.cpus.own().into_iter().for_each(|own| sum.held.add(own));
        job.cpus.barred.iter().for_each(|barred| sum.barred.add(barred));
        let fullest = (0..).zip(&details.anonymous_by_node).max_by_key(|(_, bytes)| **bytes);
        if let Some((node, _)) = fullest.filter(|(_, bytes)| **bytes > MOVES_AT_ONCE) {
            let domains = topology.domains.iter().filter(|domain| domain.mems.contains(&node));
            sum.home = domains.map(|domain| &domain.cpus).collect();
        }
        let moved_lately = job.cpus.record.moved_at.is_some_and(|at| now < at + MOVED_LATELY);
        let cost = placement::move_cost(details.anonymous_by_node.iter().sum(), moved_lately);
        let may_move = !job.is_immovable() && !uninspected.contains(&job.key);
        sum.move_cost = sum.move_cost.filter(|_| may_move).map(|others| others + cost);
    }
    sum
}
