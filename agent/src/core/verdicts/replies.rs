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
