//! Which jobs take part in placement, and what each asks of it.

use std::{collections::BTreeSet, time::Duration};

use crate::{
    config::Config,
    core::{
        job::Job,
        limits::watch_mode,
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
    let is_on = is_on && watch_mode::changes_jobs(config.mode_for(&job.spec.identity));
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    /// Returns `None` if the job must wait, and otherwise whether it takes part.
    fn admitted(job: &mut Job, is_on: bool, keys: &str) -> Option<bool> {
        admit(job, &ids("0-7"), is_on, &enforcing(keys), &mut outbox(20)).then_some(job.cpus.takes_part)
    }

    fn demand(jobs: &mut [Job], keys: &str, second: u64) -> Placement {
        of_group(&jobs.iter_mut().collect::<Vec<_>>(), &[JobKey(9)].into(), &topology(), &enforcing(keys), at(second))
    }

    #[test]
    fn a_job_that_an_override_puts_in_watch_mode_takes_no_part() {
        let keys = |mode| format!("[[overrides]]\nslots = ['*']\nmode = '{mode}'");
        assert_eq!(
            ["watch", "enforce"].map(|mode| admitted(&mut job(1), true, &keys(mode))),
            [Some(false), Some(true)]
        );
    }

    #[test]
    fn an_unnamed_job_is_placed_only_if_its_name_cannot_change_where() {
        let guessed = |has_preferences, keys| {
            let mut job = job_with(1, |job| job.past.named_at = None);
            job.cpus.hints = Some(Hints { cpus: Some(1), has_preferences });
            admitted(&mut job, true, keys)
        };
        assert_eq!(guessed(false, ""), Some(true));
        let (slots, gangs) =
            ("[[slots]]\nname = 'slot9'\ncpus = '7'", "[[gangs]]\nname = 'pair'\nslots = ['slot8', 'slot9']");
        assert_eq!([guessed(true, ""), guessed(false, slots), guessed(false, gangs)], [None; 3]);

        let mut placed_before = placed(1, "0");
        placed_before.past.named_at = None;
        assert_eq!(admitted(&mut placed_before, true, slots), Some(true));
    }

    #[test]
    fn a_job_that_ran_before_its_placement_is_inspected_first_and_is_known_to_lack_the_environment() {
        let pasts: [fn(&mut Job); 2] = [|job| job.past.is_adopted = true, |job| job.spec.starts_unprepared = true];
        for past in pasts {
            let mut job = job_with(1, past);
            assert_eq!(admitted(&mut job, true, ""), None);
            assert!(job.cpus.take_inspection(Pinning::default(), at(20)));
            assert_eq!((admitted(&mut job, true, ""), job.cpus.record.ran_unplaced), (Some(true), true));

            let mut job = placed(1, "0");
            past(&mut job);
            job.cpus.barred = None;
            assert_eq!((admitted(&mut job, true, ""), job.cpus.record.ran_unplaced), (Some(true), false));
            assert_eq!(admitted(&mut job_with(1, past), false, ""), Some(false));
        }
        let mut job = job(1);
        let outcomes = [false, true].map(|is_on| (admitted(&mut job, is_on, ""), job.cpus.record.ran_unplaced));
        assert_eq!(outcomes, [(Some(false), true), (Some(true), true)]);
    }

    #[test]
    fn the_cpus_that_the_cgroups_above_a_job_forbid_are_read_once_and_only_a_change_needs_a_review() {
        let (mut job, mut out) = (job(1), outbox(20));
        for (allowed, reviews) in [("0-5", 1), ("0", 0)] {
            read(&mut job, 20, |reading| reading.allowed_cpus = Some(ids(allowed)));
            admit(&mut job, &ids("0-7"), true, &enforcing(""), &mut out);
            assert_eq!((&job.cpus.barred, take_needs(&mut out).len()), (&Some(ids("6-7")), reviews));
        }
    }

    #[test]
    fn no_cpuset_cuts_across_cpus_that_a_job_or_its_scheduler_has_chosen() {
        let reasons: [fn(&mut Job); 5] = [
            |job| job.spec.request.cpus = None,
            |job| job.abilities.owns_cpusets = true,
            |job| job.spec.pinned_by_scheduler = true,
            |job| job.cpus.record.is_immovable = true,
            |job| {
                job.cpus.barred = Some(IdSet::default());
                job.sample.details.has_set_affinity = true;
            },
        ];
        assert_eq!(reasons.map(|reason| admitted(&mut job_with(1, reason), true, "")), [Some(false); 5]);

        // A new job's affinity is that of whoever started it, and a job that has CPUs has pinned itself within them.
        let mut pinned_within = placed(1, "0");
        pinned_within.cpus.record.is_immovable = true;
        let jobs = [job_with(1, |job| job.sample.details.has_set_affinity = true), pinned_within, job(1)];
        assert_eq!(jobs.map(|mut job| admitted(&mut job, true, "placement.self_managed = true")), [Some(true); 3]);
    }

    #[test]
    fn a_job_counts_cores_if_it_has_several_cpus_and_nothing_tells_its_programs_of_threads() {
        let counts_cores = |keys, change: fn(&mut Job)| {
            let mut job = placed(1, "0-1");
            change(&mut job);
            demand(&mut [job], keys, 20).counts_cores
        };
        let unwrapped = "wrapper.enabled = false";
        assert!(counts_cores(unwrapped, |_| {}) && counts_cores("", |job| job.cpus.record.ran_unplaced = true));
        assert!(counts_cores("", |job| job.abilities.starts = Starts::Free));
        assert!(!counts_cores("", |_| {}) && !counts_cores(unwrapped, |job| job.abilities.starts = Starts::Launched));
        assert!(!counts_cores(unwrapped, |job| job.spec.request.cpus = Some(1)));
        assert!(!counts_cores(unwrapped, |job| job.spec.threads_per_cpu = Some(2)));
    }

    #[test]
    fn a_group_asks_for_the_sum_of_its_jobs_and_is_at_home_where_much_of_its_memory_is() {
        let mut jobs = [placed(1, "0-2"), placed(2, "3")];
        jobs[0].spec.threads_per_cpu = Some(2);
        jobs[0].spec.request.memory_bytes = Some(300);
        jobs[1].sample.details.memory_max = Some(20);
        jobs[1].spec.preference = Some(Preference::SelfManaged);
        let sum = demand(&mut jobs, "", 20);
        let move_cost = Some(2 * placement::move_cost(0, false));
        assert_eq!(sum, Placement { cpus: 7, memory_bytes: 320, held: ids("0-3"), move_cost, ..Placement::default() });

        let home = |bytes| {
            demand(&mut [job_with(1, |job| job.sample.details.anonymous_by_node = vec![1, bytes])], "", 20).home
        };
        assert_eq!([1 << 20, 64 << 20, 65 << 20].map(home), ["", "", "4-7"].map(ids));
    }

    #[test]
    fn a_move_is_dearer_for_ten_minutes_after_the_last_and_impossible_for_a_tied_or_uninspected_job() {
        let cost =
            |second| demand(&mut [job_with(1, |job| job.cpus.record.moved_at = Some(at(20)))], "", second).move_cost;
        assert_eq!([619, 620, 621].map(cost), [true, false, false].map(|lately| Some(placement::move_cost(0, lately))));
        let tied = job_with(1, |job| job.cpus.record.is_immovable = true);
        assert_eq!([tied, job(9)].map(|job| demand(&mut [job], "", 20).move_cost), [None; 2]);
    }
}
