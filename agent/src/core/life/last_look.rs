//! Reads a job once more as it ends, so that its figures include its last second.

use std::time::Duration;

use crate::{
    core::{
        job::{Job, Jobs, LastDisk, LastLook},
        messages::{Alarm, Effect, Need, Outbox},
        verdicts::disks,
    },
    model::{CgroupId, Depth, Failed},
};

/// Whoever waits for the figures may be holding up the job's end.
const DISK_READ_WITHIN: Duration = Duration::from_millis(700);

/// `failed` is how the cgroup's first process has just ended.
pub fn begin(job: &mut Job, cgroup: CgroupId, failed: Option<Failed>, out: &mut Outbox) {
    let now = out.now.uptime;
    let failed = failed.or(job.last_look.filter(|look| look.is_recent(now)).and_then(|look| look.failed));
    let disk = if job.scratch.is_some() { LastDisk::Awaited } else { LastDisk::Missed };
    job.last_look = Some(LastLook { cgroup, since: now, disk, failed });
    job.members.iter().for_each(|member| out.read(member.id(), Depth::Everything));
    if disk == LastDisk::Awaited {
        out.push(Effect::MeasureScratchLast(job.key));
        out.after(DISK_READ_WITHIN, Alarm::LastDisk(job.key));
    }
}

/// For a cgroup whose last task is exiting. That says nothing of how the first process of another cgroup has ended.
pub fn take_emptying(job: &mut Job, cgroup: CgroupId, out: &mut Outbox) {
    let failed = job.last_look.filter(|look| look.cgroup != cgroup && job.abilities.has_steps);
    begin(job, cgroup, failed.and_then(|look| look.failed), out);
}

/// Takes a launcher's word that its job is over. The launcher has waited for the last reading of the job's scratch.
pub fn take_exit(cgroup: CgroupId, jobs: &mut Jobs, out: &mut Outbox) {
    let now = out.now.uptime;
    if let Some(job) = jobs.owner_mut(cgroup) {
        job.member_mut(cgroup).into_iter().for_each(|member| member.exited_at = Some(now));
        let failed = job.last_look.and_then(|look| look.failed);
        job.last_look = Some(LastLook { cgroup, since: now, disk: LastDisk::Read, failed });
    }
    out.read(cgroup, Depth::SetUp);
}

/// Ends the wait for the last reading of the job's scratch, with that reading or without.
pub fn end_wait_for_disk(job: &mut Job, outcome: LastDisk, out: &mut Outbox) {
    let Some(look) = job.last_look.as_mut().filter(|look| look.disk == LastDisk::Awaited) else { return };
    look.disk = outcome;
    out.need(job.key, Need::Show);
    if job.members.is_empty() {
        disks::forget_scratch(job, out);
    }
}

/// Makes sure of a look at the job whose main process has just exited from `cgroup`.
pub fn ask_for(cgroup: CgroupId, jobs: &mut Jobs, out: &mut Outbox) {
    let is_fresh = |look: LastLook| out.now.uptime < look.since + DISK_READ_WITHIN;
    if let Some(job) = jobs.owner_mut(cgroup).filter(|job| !job.last_look.is_some_and(is_fresh)) {
        begin(job, cgroup, None, out);
    }
}

/// The job that ends with `cgroup`, which it may have left already. A job does not end with a login's cgroup.
pub fn job_ending_with(cgroup: CgroupId, jobs: &Jobs) -> Option<&Job> {
    let has_left_it = |job: &&Job| job.members.is_empty() && job.last_look.is_some_and(|look| look.cgroup == cgroup);
    let job = jobs.owner(cgroup).or_else(|| jobs.iter().rfind(has_left_it))?;
    job.members.first().is_none_or(|oldest| oldest.id() == cgroup).then_some(job)
}

pub fn is_done(job: &Job) -> bool {
    let is_read = |look: LastLook| job.members.iter().all(|member| member.is_read_since(look.since));
    job.last_look.is_some_and(is_read) && !job.awaits_its_last_disk_reading()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::{Input, Ticket, fixtures::*, step};

    const CGROUP: CgroupId = CgroupId(1);

    fn node(change: impl FnOnce(&mut Job)) -> State {
        let mut job = job(1);
        job.spec.scratch = Some(Scratch::AskScheduler);
        disks::follow_scratch(&mut job, None, &mut outbox(START));
        change(&mut job);
        let mut state = node_with("", 20, [job]);
        state.node.ticks = 1;
        state.node.next_tick = at(99);
        state
    }

    /// What the inputs bring about in that second: the answer's job, and whether the scratch was forgotten.
    fn after(state: &mut State, second: u64, inputs: Vec<Input>) -> (Option<Result<JobView, String>>, bool) {
        let effects: Vec<_> = inputs.into_iter().flat_map(|input| step(state, input, now(second))).collect();
        let answer = effects.iter().find_map(|effect| match effect {
            Effect::Answer { answer: Ok(Answer::Job(job)), .. } => Some(Ok(*job.clone())),
            Effect::Answer { answer: Err(refusal), .. } => Some(Err(refusal.clone())),
            _ => None,
        });
        (answer, effects.iter().any(|effect| matches!(effect, Effect::ForgetScratch(_))))
    }

    fn question(cgroup: CgroupId) -> Input {
        Input::Order { ticket: Ticket(1), order: Order::LastLook { cgroup } }
    }

    fn exit(failed: Option<Failed>) -> Input {
        Input::Kernel { cgroup: CGROUP, event: KernelEvent::FirstExited(failed) }
    }

    fn read_as(second: u64, occupancy: Occupancy) -> Input {
        Input::Readings(vec![(CGROUP, reading(second, occupancy).into())])
    }

    #[test]
    fn a_failure_outlasts_the_emptying_of_another_step_however_late_that_comes() {
        let failed = |has_steps, cgroup| {
            let mut job = job_with(1, |job| job.abilities.has_steps = has_steps);
            begin(&mut job, CGROUP, Some(Failed::Code(2)), &mut outbox(20));
            take_emptying(&mut job, CgroupId(cgroup), &mut outbox(999));
            job.last_look.unwrap().failed.is_some()
        };
        assert_eq!([failed(true, 2), failed(true, 1), failed(false, 2)], [true, false, false]);
    }

    #[test]
    fn the_answer_waits_for_the_cgroup_and_for_the_scratch_which_outlasts_it() {
        let mut state = node(|_| {});
        let failed = Some(Failed::Code(2));
        assert_eq!(after(&mut state, 20, vec![exit(failed), question(CGROUP)]), (None, false));
        assert_eq!(after(&mut state, 20, vec![read_as(20, Occupancy::Empty)]), (None, false));
        let disk = Input::Disks(vec![(JobKey(1), Disk { peak_bytes: Some(7), ..Disk::default() })]);
        let (answer, is_forgotten) = after(&mut state, 20, vec![disk, Input::LastDisk(JobKey(1))]);
        let job = answer.unwrap().unwrap();
        assert_eq!((job.state, job.is_final, job.failed, is_forgotten), (JobState::Ended, true, failed, true));
        assert_eq!((job.sample.disk.peak_bytes, job.sample.disk.lower_bound), (Some(7), false));
    }

    #[test]
    fn a_slow_scratch_holds_up_no_answer_and_its_peak_is_a_lower_bound() {
        let mut state = node(|job| job.sample.disk.peak_bytes = Some(7));
        assert_eq!(after(&mut state, 20, vec![question(CGROUP), read_as(20, Occupancy::Populated)]), (None, false));
        let (answer, is_forgotten) = after(&mut state, 21, vec![Input::Timer]);
        let job = answer.unwrap().unwrap();
        assert_eq!((job.is_final, job.sample.disk.lower_bound, is_forgotten), (true, true, false));
    }

    #[test]
    fn only_a_job_that_was_seen_whole_has_final_figures() {
        let is_final = |change: fn(&mut Job)| {
            let inputs = vec![question(CGROUP), read_as(20, Occupancy::Empty), Input::LastDisk(JobKey(1))];
            after(&mut node(change), 20, inputs).0.unwrap().unwrap().is_final
        };
        let changes: [fn(&mut Job); 3] = [|_| {}, |job| job.past.is_adopted = true, |job| job.spec.parallel = true];
        assert_eq!(changes.map(is_final), [true, false, false]);
    }

    #[test]
    fn neither_a_logins_cgroup_nor_a_strangers_ends_a_job() {
        for cgroup in [2, 3].map(CgroupId) {
            let mut state = node(|job| job.attach(member(2)));
            assert!(matches!(after(&mut state, 20, vec![question(cgroup)]).0, Some(Err(_))), "{cgroup:?}");
        }
    }

    #[test]
    fn a_first_process_fails_the_job_only_if_the_job_ends_with_it() {
        let failed_after = |seconds: u64| {
            let mut job = job(1);
            begin(&mut job, CGROUP, Some(Failed::Code(2)), &mut outbox(20));
            begin(&mut job, CGROUP, None, &mut outbox(20 + seconds));
            job.last_look.unwrap().failed
        };
        assert_eq!([4, 5].map(failed_after), [Some(Failed::Code(2)), None]);
        assert_eq!(
            [0, 0x200, 0x8b].map(Failed::with_status),
            [None, Some(Failed::Code(2)), Some(Failed::Signal(Some(11)))]
        );
    }
}
