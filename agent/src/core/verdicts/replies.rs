//! Answers that wait until what was ordered is in force.

use std::time::Duration;

use crate::{
    core::{
        job::{Job, Jobs},
        limits::cgroups::Cgroups,
        messages::{Effect, Outbox, Ticket},
    },
    model::{Answer, CgroupId, Depth, Hints, JobKey},
};

/// An admin's command returns when its writes are in force, or else after this long.
const WRITTEN_WITHIN: Duration = Duration::from_secs(2);
/// Whoever holds a job's start has given up by then.
const START_GIVEN_UP_AFTER: Duration = Duration::from_secs(20);

pub struct Reply {
    ticket: Ticket,
    waits_for: Wait,
    deadline: Duration,
}

pub enum Wait {
    /// The writes to a job's cgroups. Past the deadline, the answer goes all the same.
    Writes { job: JobKey, answer: Answer },
    /// The limits of a job whose start is held. It is known by its cgroup, since the job may turn out to be another.
    Start { cgroup: CgroupId, hints: Hints },
}

impl Reply {
    pub fn new(ticket: Ticket, waits_for: Wait, now: Duration) -> Self {
        let patience = if matches!(waits_for, Wait::Writes { .. }) { WRITTEN_WITHIN } else { START_GIVEN_UP_AFTER };
        Self { ticket, waits_for, deadline: now + patience }
    }
}

/// Lets placement know of each job whose start is held.
pub fn pass_on_hints(replies: &[Reply], jobs: &mut Jobs, out: &mut Outbox) {
    for reply in replies {
        if let Wait::Start { cgroup, hints } = reply.waits_for
            && let Some(job) = jobs.owner_mut(cgroup)
            && job.cpus.hints.replace(hints).is_none()
        {
            out.must_arrange = true;
            out.read(cgroup, Depth::SetUp);
        }
    }
}

/// Sends the answers that need wait no longer.
pub fn send(replies: &mut Vec<Reply>, jobs: &Jobs, cgroups: &Cgroups, places_jobs: bool, out: &mut Outbox) {
    let is_settled = |job: &Job| job.members.iter().all(|member| cgroups.is_settled(member.id()));
    let may_start = |job: &Job| {
        (job.cpus.is_decided || !places_jobs) && is_settled(job) && !job.is_recovered() && !job.is_in_doubt()
    };
    replies.retain(|Reply { ticket, waits_for, deadline }| {
        let is_late = out.now.uptime >= *deadline;
        let answer = match waits_for {
            Wait::Writes { job, answer } if is_late || jobs.get(*job).is_none_or(is_settled) => {
                // The caller's next `status` must show the outcome.
                out.must_publish = true;
                Ok(answer.clone())
            }
            Wait::Writes { .. } => return true,
            Wait::Start { cgroup, .. } => match jobs.owner(*cgroup) {
                Some(job) if may_start(job) => Ok(Answer::Done("its limits are in force".into())),
                Some(_) if !is_late => return true,
                Some(_) => {
                    Err("the job's limits could not be set in time; `slotguard doctor` on the node gives the cause"
                        .into())
                }
                None => Err("the job has ended".into()),
            },
        };
        out.push(Effect::Answer { ticket: *ticket, answer });
        false
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    fn settled_job(change: impl FnOnce(&mut Job)) -> State {
        let mut job = placed(1, "0");
        change(&mut job);
        let mut state = node_with("", 20, [job]);
        state.cgroups.set_quota(CgroupId(1), Default::default(), None);
        state
    }

    /// The second of the answer to a question from second 20, and whether it is a success.
    fn answered(state: &State, waits_for: Wait, places_jobs: bool) -> (u64, bool) {
        let mut replies = vec![Reply::new(Ticket(1), waits_for, at(20))];
        let answer = |second| {
            let mut out = outbox(second);
            send(&mut replies, &state.jobs, &state.cgroups, places_jobs, &mut out);
            let Effect::Answer { answer, .. } = out.effects.pop()? else { return None };
            Some((second, answer.is_ok()))
        };
        let answer = (20..99).find_map(answer).unwrap();
        assert!(replies.is_empty());
        answer
    }

    fn start(cgroup: u64) -> Wait {
        Wait::Start { cgroup: CgroupId(cgroup), hints: Hints::default() }
    }

    #[test]
    fn an_admin_gets_an_answer_once_the_writes_are_done_or_after_two_seconds() {
        let writes = |job| Wait::Writes { job: JobKey(job), answer: Answer::Done(String::new()) };
        let unsettled = node_with("", 20, [job(1)]);
        assert_eq!(
            [answered(&settled_job(|_| {}), writes(1), true), answered(&unsettled, writes(2), true)],
            [(20, true); 2]
        );
        assert_eq!(answered(&unsettled, writes(1), true), (22, true));
    }

    #[test]
    fn a_start_goes_ahead_only_with_its_cpus_and_limits_and_no_doubt_about_who_it_is() {
        let undecided = settled_job(|job| job.cpus.is_decided = false);
        assert_eq!(
            [answered(&settled_job(|_| {}), start(1), true), answered(&undecided, start(1), false)],
            [(20, true); 2]
        );
        assert_eq!(answered(&undecided, start(2), true), (20, false));
        let [recovered, doubted] = [Phase::Recovered { since: at(20) }, Phase::Confirming { since: at(20) }]
            .map(|phase| settled_job(|job| job.phase = phase));
        for state in [undecided, recovered, doubted, node_with("", 20, [placed(1, "0")])] {
            assert_eq!(answered(&state, start(1), true), (40, false));
        }
    }

    #[test]
    fn a_held_start_has_the_cpus_arranged_once() {
        let (mut jobs, replies) = (table([job(1)]), [Reply::new(Ticket(1), start(1), at(20))]);
        let arranged = [(); 2].map(|()| {
            let mut out = outbox(20);
            pass_on_hints(&replies, &mut jobs, &mut out);
            out.must_arrange
        });
        assert_eq!(arranged, [true, false]);
    }
}
