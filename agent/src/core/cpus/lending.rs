//! Measures how many CPUs each job wants, and lends it those that others leave idle.

use std::time::Duration;

use super::{arrangement::Arrangement, demands};
use crate::{
    config::Config,
    core::{
        job::{Job, Jobs},
        limits::cgroups::Cgroups,
        messages::{Alarm, Effect, Mark, Need, Outbox},
        node::Node,
    },
    model::{IdSet, JobKey, Load},
    placement::lending::{self, Demand, Participant},
};

/// The time between rounds while anything is lent, so that an owner has its CPUs back well within a second.
const ROUND: Duration = Duration::from_millis(250);
const INSPECT_BORROWERS_EVERY: Duration = Duration::from_secs(5);

fn is_on(machine: &Arrangement, node: &Node, config: &Config) -> bool {
    // With no agent, no owner would get its CPUs back.
    config.placement.lending && machine.is_on(config) && !node.is_stopping
}

fn takes_part(job: &Job) -> bool {
    job.cpus.own().is_some() && job.cpus.gang.is_none() && !job.is_recovered()
}

pub fn read_loads(jobs: &Jobs, machine: &Arrangement, node: &Node, config: &Config, out: &mut Outbox) {
    if is_on(machine, node, config) {
        let jobs = jobs.with_cgroups().filter(|job| takes_part(job));
        out.push(Effect::ReadLoads(jobs.map(|job| (job.key, job.cgroups())).collect()));
    }
}

pub fn take_loads(loads: Vec<(JobKey, Load)>, jobs: &mut Jobs) {
    for (key, load) in loads {
        let Some((own, loan)) = jobs.get_mut(key).and_then(|job| Some((job.cpus.own()?.len(), &mut job.loan))) else {
            continue;
        };
        let (earlier, demand) = loan.measured.get_or_insert((load, Demand::default()));
        let elapsed = load.at.saturating_sub(earlier.at);
        if elapsed >= ROUND / 2 {
            let rate = |total: fn(&Load) -> f64| (total(&load) - total(earlier)).max(0.0) / elapsed.as_secs_f64();
            let (used, stalled) = (rate(|load| load.cpu_seconds), rate(|load| load.stalled_seconds));
            demand.observe(own, loan.borrowed.len(), used, stalled, elapsed);
            *earlier = load;
        }
    }
}

/// One round of lending. While lending is off, this ends every loan.
pub fn lend(jobs: &mut Jobs, machine: &Arrangement, cgroups: &Cgroups, node: &Node, config: &Config, out: &mut Outbox) {
    let mut participants = Vec::new();
    if is_on(machine, node, config) {
        let mut free = machine.cpus.without(&machine.set_aside);
        for job in jobs.with_cgroups_mut() {
            let participant = participant(job, cgroups, out);
            // A job without CPUs of its own runs on the free ones.
            let uses_the_free = participant.own.is_empty() && job.past.began.is_some();
            free = if uses_the_free { IdSet::default() } else { free.without(&participant.own) };
            participants.push(participant);
        }
        lending::lend(&machine.topology, &free, &mut participants);
    }
    let mut loans = participants.into_iter().map(|participant| participant.borrowed);
    let mut is_any_lent = false;
    for job in jobs.with_cgroups_mut() {
        let borrowed = loans.next().unwrap_or_default();
        is_any_lent |= !borrowed.is_empty();
        if job.loan.borrowed != borrowed {
            job.loan.borrowed = borrowed;
            out.need(job.key, Need::Review);
        }
    }
    if is_any_lent {
        out.mark(Mark::CpusLent);
        out.after(ROUND, Alarm::Lend);
    }
}

fn participant(job: &mut Job, cgroups: &Cgroups, out: &mut Outbox) -> Participant {
    let own = job.cpus.own().cloned().unwrap_or_default();
    let demand = job.loan.demand().filter(|_| takes_part(job));
    if demand > Some(own.len()) {
        demands::inspect_unless_inspected(job, INSPECT_BORROWERS_EVERY, out);
    }
    let quota = job.members.first().and_then(|member| cgroups.quota(member.id()));
    let is_capped = quota.is_some_and(|quota| quota.cpu.cap.is_some());
    let keeps_to_its_own = is_capped || job.is_immovable() || job.assessment.is_swarming();
    // A job borrows nothing until its threads are known not to be pinned.
    let most = if job.cpus.inspected_at.is_some() { usize::MAX } else { own.len() };
    Participant {
        demand: demand.filter(|_| !keeps_to_its_own).map_or(own.len(), |demand| demand.min(most)),
        own,
        barred: job.cpus.barred.clone().unwrap_or_default(),
        borrowed: job.loan.borrowed.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    const LENDING: &str = "placement.lending = true";

    /// Gives job 1 a load in which it has used this many CPUs, and has waited for more throughout.
    fn load(jobs: &mut Jobs, milliseconds: u64, cpus: f64) {
        let at = at(100) + Duration::from_millis(milliseconds);
        let seconds = at.as_secs_f64();
        take_loads(vec![(JobKey(1), Load { at, cpu_seconds: cpus * seconds, stalled_seconds: seconds })], jobs);
    }

    /// How many CPUs a busy job of two borrows, and whether it is inspected.
    fn borrowed(keys: &str, used: f64, others: Vec<Job>, change: fn(&mut Job)) -> (usize, bool) {
        let mut job = placed(1, "0-1");
        job.cpus.inspected_at = Some(at(10));
        change(&mut job);
        let State { mut jobs, arrangement, cgroups, node, config, mut out, .. } =
            node_with(keys, 20, [job].into_iter().chain(others));
        [0, 500].into_iter().for_each(|milliseconds| load(&mut jobs, milliseconds, used));
        lend(&mut jobs, &arrangement, &cgroups, &node, &config, &mut out);
        let borrowed = jobs.get(JobKey(1)).unwrap().loan.borrowed.len();
        assert_eq!((out.alarms.len(), out.needs.len()), (borrowed.min(1), borrowed.min(1)));
        (borrowed, take_effects(&mut out) == ["Inspect"])
    }

    #[test]
    fn a_demand_comes_of_the_rates_between_loads_that_are_at_least_half_a_round_apart() {
        let mut jobs = table([placed(1, "0-3")]);
        let demands = [0, 124, 125].map(|milliseconds| {
            load(&mut jobs, milliseconds, 2.9);
            jobs.get(JobKey(1)).unwrap().loan.demand()
        });
        assert_eq!(demands, [None, None, Some(4)]);
    }

    #[test]
    fn a_job_borrows_only_if_it_wants_more_is_known_to_be_unpinned_and_has_its_cpus_to_itself() {
        assert_eq!(borrowed(LENDING, 2.0, vec![], |_| {}), (2, true));
        assert_eq!(borrowed(LENDING, 2.0, vec![], |job| job.cpus.inspected_at = None), (0, true));
        assert_eq!(borrowed(LENDING, 2.0, vec![], |job| job.cpus.record.is_immovable = true), (0, true));
        assert_eq!(borrowed(LENDING, 1.0, vec![], |_| {}), (0, false));
        assert_eq!(borrowed(LENDING, 2.0, vec![], |job| job.cpus.gang = Some("pair".into())), (0, false));
        assert_eq!(borrowed(LENDING, 2.0, vec![], |job| job.phase = Phase::Recovered { since: at(20) }), (0, false));
        assert_eq!(borrowed("", 2.0, vec![], |_| {}), (0, false));
    }

    #[test]
    fn free_cpus_are_not_lent_while_a_job_without_its_own_runs_on_them() {
        let beside = |other| borrowed(LENDING, 2.0, vec![other], |_| {}).0;
        assert_eq!([job(2), job_with(2, |job| job.past.began = None), placed(2, "2-6")].map(beside), [0, 2, 1]);
    }
}
