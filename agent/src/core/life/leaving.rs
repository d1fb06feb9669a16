//! Takes cgroups away from a job, and passes each to the next job or leaves it vacant.

use std::time::Duration;

use super::{
    listings::Listings,
    lives::{Lives, enter},
};
use crate::{
    core::{
        cpus::arrangement,
        job::{Job, Member, Phase, Stretch},
        limits::{
            cgroups::{Cgroups, Suspension},
            plan::{Plan, Quota},
            watch_mode,
        },
        messages::{Effect, Level, Mark, Need, Outbox},
        record::{Past, Vacancy},
        verdicts::{disks, evictions},
    },
    model::{CgroupId, Mode, Occupancy},
};

/// Ends the job of `slotguard run`, whatever is left in its cgroup.
pub fn exit(job: &mut Job, lives: &mut Lives) {
    job.past.began.get_or_insert(lives.out.now.uptime);
    leave(job, &job.cgroups(), None, lives);
}

/// Takes `cgroups` from the job. In those that are frozen, the processes that had started by `confirmed_at` are killed.
pub fn leave(job: &mut Job, cgroups: &[CgroupId], confirmed_at: Option<Duration>, lives: &mut Lives) {
    if cgroups.is_empty() {
        return;
    }
    job.last_cpus = arrangement::in_force(job, lives.cgroups).map(|cpuset| cpuset.own.clone());
    for &cgroup in cgroups {
        // The sum is taken while the cgroup is still the job's, so that the job ends with its last limits.
        job.sum_up();
        if let Some(member) = job.detach(cgroup) {
            pass_on(job, member, confirmed_at, lives);
        }
    }
    if !job.members.is_empty() {
        return;
    }
    job.sum_up();
    let out = &mut *lives.out;
    release_resources(job, out);
    let since = out.now.uptime;
    match (job.past.began, job.is_named()) {
        (None, _) => forget(job, out),
        (_, false) => enter(job, Phase::EmptyUnnamed { since }, out),
        (_, true) if job.abilities.lists_jobs => enter(job, Phase::Empty { since }, out),
        (_, true) => enter(job, Phase::Over { since }, out),
    }
}

/// Each process that has arrived in the cgroup becomes a job of its own. The last of them gets the cgroup, if it still runs.
fn pass_on(job: &mut Job, mut member: Member, confirmed_at: Option<Duration>, lives: &mut Lives) {
    member.sample().iter().for_each(|sample| job.add_to_its_past(sample));
    let is_populated = member.is(Occupancy::Populated);
    let mut stretches = member.split();
    let successor = stretches.pop_if(|_| is_populated);
    for stretch in stretches {
        let phase = Phase::EmptyUnnamed { since: lives.out.now.uptime };
        lives.add_job(job.source(), phase, past_of(&member, &stretch), |other| other.add_to_its_past(&stretch.totals));
    }
    lives.cgroups.pass_on(member.id(), confirmed_at.filter(|_| is_populated));
    let Some(stretch) = successor else { return vacate(&member, job.is_named(), lives) };
    lives.out.mark(Mark::NextJobTakesOverACgroup);
    lives.out.push(member.describe());
    let phase = Phase::Unnamed { since: stretch.arrival.at };
    lives.add_job(job.source(), phase, past_of(&member, &stretch), |next| next.attach(member));
}

fn past_of(member: &Member, Stretch { arrival, .. }: &Stretch) -> Past {
    Past {
        path: member.path().into(),
        found_at: arrival.at,
        began: Some(arrival.at),
        first_pid: Some(arrival.pid),
        is_adopted: arrival.is_late,
        ..Past::default()
    }
}

/// A job with no cgroup needs no CPUs, claims or meters, and the slot's next job may.
fn release_resources(job: &mut Job, out: &mut Outbox) {
    arrangement::release(job, out);
    if !job.awaits_its_last_disk_reading() {
        disks::forget_scratch(job, out);
    }
    job.mount_loads.clear();
    job.pilot = None;
    job.permits.clear();
}

/// Drops the job with no entry in the journal. It must have no cgroup left.
pub fn forget(job: &mut Job, out: &mut Outbox) {
    disks::forget_scratch(job, out);
    evictions::withdraw_order(job, out);
    job.phase = Phase::Forgotten;
    // The review finds the job gone, and removes its record.
    out.need(job.key, Need::Review);
}

/// Lets go of what was taken for a job and is none, such as one of the scheduler's own helpers.
pub fn disown(job: &mut Job, lives: &mut Lives) {
    lives.out.mark(Mark::CgroupDisowned);
    lives.out.log(Level::Info, None, Some(&job.past.path), "not a job: no scheduler lists it".into());
    for member in std::mem::take(&mut job.members) {
        lives.cgroups.pass_on(member.id(), None);
        vacate(&member, false, lives);
    }
    release_resources(job, lives.out);
    forget(job, lives.out);
    lives.out.has_news = true;
}

/// The processes that a job has left behind keep its task limit, and nothing else.
fn vacate(member: &Member, was_a_job: bool, Lives { cgroups, listings, config, out, .. }: &mut Lives) {
    let cgroup = member.id();
    out.push(Effect::Unregister(cgroup));
    if member.is(Occupancy::Removed) {
        return cgroups.close(cgroup, out);
    }
    let has_remnants = !member.is(Occupancy::Empty);
    let own_limit = cgroups.record(cgroup).and_then(|record| record.originals.own_task_limits.last().copied());
    let vacancy = Vacancy {
        has_remnants,
        task_limit: own_limit.filter(|_| has_remnants && was_a_job),
        first_pid: member.reading().and_then(|reading| reading.first_pid),
        totals: member.lasting_totals(),
    };
    cgroups.set_vacancy(cgroup, Some(vacancy));
    review_vacant(cgroup, cgroups, listings, config.mode, out.now.uptime);
    // The slot's next job may be in the cgroup already.
    out.must_scan = true;
}

/// Lifts the limits of a cgroup that has no job, and thaws it.
pub fn review_vacant(cgroup: CgroupId, cgroups: &mut Cgroups, listings: &Listings, mode: Mode, now: Duration) {
    let quota = Quota { tasks: cgroups.vacancy(cgroup).and_then(|vacancy| vacancy.task_limit), ..Quota::default() };
    let plan = watch_mode::restrict(mode, Plan { quota, ..Plan::default() });
    cgroups.set_quota(cgroup, plan.quota, None);
    if let Some(record) = cgroups.record(cgroup).filter(|_| cgroups.may_be_frozen(cgroup)) {
        // The slot's next job may be in the cgroup, and suspended, if the event that would have told of it was lost.
        let is_suspended = listings.is_any_suspended_in(&record.path);
        cgroups.thaw(cgroup, Suspension::Listed { is_suspended, asked: Some(now) }, now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    #[test]
    fn each_arrival_becomes_a_job_with_a_past_of_its_own_and_the_last_gets_the_cgroup() {
        let mut job = job_with(1, |job| job.members = vec![unread_member(1)]);
        for (pid, second) in [(7, 12), (8, 14)] {
            job.members[0].note_arrival(pid, at(second));
            read(&mut job, second, |_| {});
        }
        let mut state = node_with("", 20, [job]);
        state.lives().change(JobKey(1), |job, lives| leave(job, &[CgroupId(1)], None, lives));

        let past = |pid, second, is_adopted| Past {
            path: path(1),
            found_at: at(second),
            began: Some(at(second)),
            first_pid: Some(pid),
            is_adopted,
            ..Past::default()
        };
        let others: Vec<_> =
            state.jobs.iter().skip(1).map(|job| (job.phase, Past { totals: None, ..job.past.clone() })).collect();
        assert_eq!(
            others,
            [
                (Phase::EmptyUnnamed { since: at(20) }, past(7, 12, true)),
                (Phase::Unnamed { since: at(14) }, past(8, 14, false))
            ]
        );
    }

    #[test]
    fn a_job_that_has_left_its_last_cgroup_frees_its_cpus_and_awaits_its_scheduler_if_that_lists_jobs() {
        let phase_after = |job| {
            let mut state = node_with("", 20, [job]);
            state.lives().change(JobKey(1), |job, lives| leave(job, &job.cgroups(), None, lives));
            state.jobs.get(JobKey(1)).inspect(|job| assert_eq!(job.cpus.own(), None)).map(|job| job.phase)
        };
        let since = at(20);
        assert_eq!(phase_after(placed(1, "0")), Some(Phase::Empty { since }));
        assert_eq!(phase_after(unnamed(1)), Some(Phase::EmptyUnnamed { since }));
        assert_eq!(
            phase_after(job_with(1, |job| job.spec.identity.source = Source::Pattern)),
            Some(Phase::Over { since })
        );
        assert_eq!(phase_after(job_with(1, |job| job.past.began = None)), None);

        let mut state = node_with("", 20, [job_with(1, |job| job.past.began = None)]);
        state.lives().change(JobKey(1), exit);
        assert_eq!(state.jobs.iter().map(|job| job.members.len()).collect::<Vec<_>>(), [0]);
    }

    #[test]
    fn only_the_remnants_of_a_named_job_keep_a_task_limit() {
        let kept = |mut job: Job, occupancy| {
            read(&mut job, 11, |reading| reading.occupancy = occupancy);
            let mut state = node_with("", 20, [job]);
            state.cgroups.set_quota(CgroupId(1), Quota { tasks: Some(100), ..Quota::default() }, None);
            state.lives().change(JobKey(1), |job, lives| leave(job, &job.cgroups(), None, lives));
            state.cgroups.quota(CgroupId(1)).unwrap().tasks
        };
        assert_eq!(kept(job(1), Occupancy::Populated), Some(100));
        assert_eq!([kept(job(1), Occupancy::Empty), kept(unnamed(1), Occupancy::Populated)], [None; 2]);
    }
}
