//! Carries on from an earlier agent's records.

use super::{leaving, lives::Lives};
use crate::{
    core::{
        job::{Job, Jobs, Member, Phase},
        messages::{Effect, Mark, Need},
        record::{JobRecord, Records},
        verdicts::judging,
    },
    model::{Depth, JobKey},
};

pub fn recover(records: Records, lives: &mut Lives) {
    for (&id, record) in &records.cgroups {
        lives.cgroups.recover(id, record.clone(), lives.out);
    }
    for (key, record) in records.jobs {
        recover_job(key, record, lives);
    }
    let Lives { jobs, cgroups, listings, config, out } = lives;
    for (key, profile) in records.profiles {
        jobs.get_mut(key).into_iter().for_each(|job| job.profile.recover(profile.clone()));
        // The review removes a profile whose job has gone.
        out.need(key, Need::Review);
    }
    for (id, record) in records.cgroups.into_iter().filter(|(id, _)| jobs.owner(*id).is_none()) {
        cgroups.set_vacancy(id, Some(record.vacancy.unwrap_or_default()));
        leaving::review_vacant(id, cgroups, listings, config.mode, out.now.uptime);
    }
}

/// A crash can come between saving a cgroup's next job and saving that the last job has left it. The next job's record is
/// then dropped, and the handover happens again.
fn is_of_a_half_saved_handover(record: &JobRecord, jobs: &Jobs) -> bool {
    let is_an_arrival = |pid| jobs.members().any(|member| member.has_arrival(pid, record.past.found_at));
    record.members.iter().any(|member| jobs.owner(member.cgroup).is_some())
        || record.past.first_pid.is_some_and(is_an_arrival)
}

fn recover_job(key: JobKey, mut record: JobRecord, Lives { jobs, cgroups, config, out, .. }: &mut Lives) {
    out.need(key, Need::Review);
    if is_of_a_half_saved_handover(&record, jobs) {
        return out.mark(Mark::HalfSavedHandoverDropped);
    }
    out.mark(Mark::JobRecovered);
    let since = out.now.uptime;
    let memberships = std::mem::take(&mut record.members);
    let phase = match (record.identity.is_some(), memberships.is_empty()) {
        (true, true) => Phase::Empty { since },
        (false, true) => Phase::EmptyUnnamed { since },
        (_, false) if record.past.began.is_none() => Phase::Starting,
        (true, false) => Phase::Recovered { since },
        (false, false) => Phase::Unnamed { since },
    };
    let mut job = Job::new(key, phase, record);
    for membership in memberships {
        let member = Member::new(membership, since);
        cgroups.open(member.id(), member.path(), out);
        cgroups.set_vacancy(member.id(), None);
        out.push(Effect::Register { cgroup: member.id(), from_birth: false });
        out.push(member.describe());
        out.read(member.id(), Depth::SetUp);
        job.attach(member);
    }
    let mode = config.mode_for(&job.spec.identity);
    judging::switch_mode(&mut job, mode, cgroups, out);
    jobs.add(job);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    fn recovered(jobs: Vec<Job>) -> Vec<Phase> {
        let mut state = node_with("", 20, []);
        let jobs = jobs.iter().map(|job| (job.key, job.record())).collect();
        recover(Records { jobs, ..Records::default() }, &mut state.lives());
        state.jobs.iter().map(|job| job.phase).collect()
    }

    #[test]
    fn a_job_resumes_in_the_phase_that_its_record_allows() {
        let (then, since) = (at(11), at(20));
        let jobs = vec![
            job(1),
            unnamed(2),
            job_with(3, |job| job.past.began = None),
            job_in(4, Phase::Empty { since: then }),
            job_in(5, Phase::EmptyUnnamed { since: then }),
        ];
        assert_eq!(
            recovered(jobs),
            [
                Phase::Recovered { since },
                Phase::Unnamed { since },
                Phase::Starting,
                Phase::Empty { since },
                Phase::EmptyUnnamed { since }
            ]
        );
    }

    #[test]
    fn a_next_job_that_was_saved_before_the_last_had_left_is_dropped() {
        let entered = || job_with(1, |job| job.members[0].note_arrival(7, at(START)));
        let (in_its_cgroup, its_arrival) =
            (job_with(2, |job| job.members = vec![member(1)]), job_with(2, |job| job.past.first_pid = Some(7)));
        assert_eq!([in_its_cgroup, its_arrival, job(2)].map(|next| recovered(vec![entered(), next]).len()), [1, 1, 2]);
    }
}
