//! The decisions that a scheduler with other abilities calls for.

use std::time::Duration;

use super::{
    job_kinds::{gaps, start_as},
    scenarios::{node, rule},
    workload::{Program, Run, Stage},
};
use crate::model::{Control, Event, JobState};

#[test]
fn a_jobs_steps_are_one_job_with_one_end_and_keep_their_schedulers_cpusets() {
    let mut node = node("");
    let job = start_as(&mut node, Program::Computes, 2, 0, Run::give_to_hooks);
    let now = node.world.now;
    node.world.pool.add_helper(job, &mut node.world.kernel, true, now + Duration::from_secs(5), now);
    node.pass(2);
    assert_eq!((node.world.snapshot.jobs.len(), node.view(job).sample.forks.live), (1, Some(2)));
    for step in node.world.kernel.cgroups.values() {
        assert_eq!((step.task_limit(), step.written.get(&Control::Cpuset)), (Some(200), None));
    }
    assert_eq!((node.view(job).placed, gaps(&node, job)), (false, vec![]));

    node.world.pool.checkpoint(job, &mut node.world.kernel, node.world.now + Duration::from_secs(20));
    node.pass(10);
    assert_eq!(node.view(job).state, JobState::Running);
    node.pass(15);
    node.stop(job);
    node.pass(3);
    let ends: Vec<_> = node.entries(job, Event::Ended).iter().map(|entry| entry.job.sample.forks.processes).collect();
    assert_eq!(ends, [Some(node.run(job).forks)]);
}

#[test]
fn a_command_that_fails_is_shown_and_given_again_and_the_bomb_stays_frozen_meanwhile() {
    let mut node = node("");
    let bomb = start_as(&mut node, Program::Sleeps, 1, 0, Run::give_to_hooks);
    node.world.pool.is_controller_down = true;
    node.run(bomb).program = Program::Bomb;
    node.pass(10);
    assert_eq!((node.view(bomb).state, &*node.view(bomb).failures[0].change), (JobState::Frozen, "eviction"));
    node.world.pool.is_controller_down = false;
    node.pass(15);
    assert_eq!(node.run(bomb).stage, Stage::Done);
}

#[test]
fn a_job_gets_no_claim_where_the_pool_has_no_limits() {
    let mut node = node("");
    let job = start_as(&mut node, Program::Computes, 1, 0, Run::give_to_hooks);
    node.claim(job);
    node.pass(3);
    assert!(node.world.answers.values().any(|answer| answer.as_ref().is_err_and(|why| why.contains("concurrency"))));
    assert_eq!((node.view(job).permits.len(), rule(&node, job)), (0, None));
}
