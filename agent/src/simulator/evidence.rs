//! What is concluded when an answer is old, missing or about something else.

use std::time::Duration;

use super::{
    pool::Health,
    scenarios::{node, rule, start},
    simulation::Simulation,
    workload::{DISK_REQUEST, Program, Stage},
};
use crate::model::{Event, GpuUse, JobState, Probe, ProblemKind};

#[test]
fn the_last_word_of_a_silent_startd_names_no_later_job_while_the_other_answers() {
    let mut node = node("");
    node.checks.has_had_faults = true;
    let bomb = start(&mut node, Program::Bomb, 1, 1);
    node.world.pool.startds[1] = Health::Refuses;
    node.pass(10);
    assert_eq!(node.run(bomb).stage, Stage::Done);
    let [honest, other] = [1, 0].map(|slot| start(&mut node, Program::Computes, 1, slot));
    node.pass(40);
    assert!(!node.cgroup(honest).is_frozen && node.cgroup(honest).has_limits() && !node.is_shown(honest));
    assert_eq!(node.view(other).state, JobState::Running);

    node.world.pool.startds[1] = Health::Well;
    node.pass(5);
    assert_eq!((node.view(honest).state, rule(&node, honest)), (JobState::Running, None));
    assert_eq!(node.entries(bomb, Event::Ended).len(), 1);
}

#[test]
fn a_retiring_job_keeps_its_retirement_however_seldom_its_startd_is_polled_or_answers() {
    let mut node = node("htcondor.poll_interval = '5m'\neviction.kill_when_overdue = true");
    node.world.pool.retirement = Some(Duration::from_secs(3600));
    let job = start(&mut node, Program::Computes, 1, 1);
    node.evict(job, false);
    node.pass(700);
    assert!(node.view(job).retiring && !node.view(job).eviction_overdue && node.world.snapshot.node.healthy);

    node.world.pool.startds[1] = Health::Refuses;
    node.pass(400);
    assert_eq!((node.run(job).stage, node.view(job).eviction_overdue), (Stage::Running, true));
}

#[test]
fn health_goes_with_the_scheduler_or_a_probe_and_comes_back_with_them() {
    let mut node = node("");
    let problems = |node: &mut Simulation| {
        node.pass(2);
        let view = &node.world.snapshot.node;
        assert_eq!(view.healthy, view.problems.is_empty());
        view.problems.iter().map(|problem| problem.kind).collect::<Vec<_>>()
    };
    assert_eq!(problems(&mut node), []);
    node.world.faults.probe_down = Some(Probe::Mounts);
    assert_eq!(problems(&mut node), []);
    assert!(node.world.snapshot.probes.iter().any(|status| status.probe == Probe::Mounts && status.failure.is_some()));
    node.world.faults.probe_down = Some(Probe::Sockets);
    node.world.pool.startds[0] = Health::Silent;
    assert_eq!(problems(&mut node), [ProblemKind::Scheduler, ProblemKind::Probe]);
    node.world.faults.probe_down = None;
    node.world.pool.startds[0] = Health::Well;
    assert_eq!(problems(&mut node), []);
}

#[test]
fn where_holes_count_as_used_a_job_is_held_only_for_what_it_has_written() {
    let mut node = node("");
    node.world.overstates_disk = true;
    let sparse = start(&mut node, Program::Computes, 1, 0);
    node.run(sparse).disk_bytes = 10 * DISK_REQUEST;
    let filler = start(&mut node, Program::FillsTheDisk, 1, 1);
    let cgroup = node.run(filler).cgroup.unwrap();
    node.world.kernel.counters.get_mut(&cgroup).unwrap().written_bytes = 2 * DISK_REQUEST;
    node.pass(15);
    assert_eq!((rule(&node, sparse), node.view(sparse).sample.disk.upper_bound), (None, true));
    assert_eq!(node.run(filler).stage, Stage::Done);
}

#[test]
fn what_an_unnamed_job_has_left_on_a_slot_is_not_counted_for_the_next_job_there() {
    let mut node = node("");
    node.checks.has_had_faults = true;
    node.world.pool.remnants_stay = Duration::from_secs(999);
    node.world.pool.startds[0] = Health::Refuses;
    let unnamed = start(&mut node, Program::Computes, 1, 0);
    node.run(unnamed).leaves_a_child = true;
    node.stop(unnamed);
    node.pass(3);
    let container = node.submit(Program::Sleeps, 1, Some(0));
    node.run(container).spec.starts_unprepared = true;
    node.world.pool.startds[0] = Health::Well;
    node.pass(20);
    assert_eq!((node.view(container).sample.forks.processes, node.entries(unnamed, Event::Ended).len()), (Some(0), 1));
}

#[test]
fn gpu_use_comes_with_each_listing_and_its_last_known_value_stays() {
    let mut node = node("");
    let job = start(&mut node, Program::Computes, 1, 0);
    for (listed, shown) in [(Some(0.4), 0.4), (Some(0.6), 0.6), (None, 0.6)] {
        node.run(job).gpu = Some(GpuUse { count: 2, utilization: listed, ..GpuUse::default() });
        node.pass(17);
        assert_eq!(node.view(job).sample.gpu.map(|gpu| (gpu.count, gpu.utilization)), Some((2, Some(shown))));
    }
}

#[test]
fn a_job_that_has_ended_in_the_silence_of_its_startd_is_not_brought_back_by_the_old_listing() {
    let mut node = node("");
    node.checks.has_had_faults = true;
    let job = start(&mut node, Program::Computes, 1, 0);
    node.pass(35);
    node.world.pool.startds[0] = Health::Refuses;
    node.stop(job);
    node.pass(140);
    assert_eq!((node.entries(job, Event::Ended).len(), node.world.snapshot.jobs.len()), (1, 0));
}

#[test]
fn a_cgroup_that_no_process_has_entered_is_still_no_running_job_after_a_restart() {
    let mut node = node("");
    let unused = node.world.kernel.make("/batch/job_slot0@node".into());
    node.pass(3);
    node.crash();
    node.start_agent();
    node.pass(30);
    node.world.kernel.cgroups.get_mut(&unused).unwrap().is_to_be_removed = true;
    node.pass(70);
    assert!(node.world.journal.is_empty());
}

#[test]
fn the_task_limit_of_what_a_job_has_left_is_lifted_once_that_has_gone() {
    let mut node = node("");
    node.world.pool.remnants_stay = Duration::from_secs(30);
    let job = start(&mut node, Program::Computes, 1, 0);
    node.run(job).leaves_a_child = true;
    node.run(job).leaves_its_cgroup = true;
    node.stop(job);
    node.pass(25);
    assert_eq!(node.cgroup(job).task_limit(), Some(100));
    node.pass(15);
    assert_eq!(node.cgroup(job).task_limit(), None);
}

#[test]
fn a_unit_that_is_empty_for_a_moment_between_two_commands_stays_one_job() {
    let mut node = node("");
    let unit = node.submit(Program::Computes, 1, None);
    node.run(unit).leaves_its_cgroup = true;
    node.pass(3);
    node.world.pool.checkpoint(unit, &mut node.world.kernel, node.world.now + Duration::from_secs(1));
    node.pass(5);
    assert_eq!(node.entries(unit, Event::Ended).len(), 0);
    node.stop(unit);
    node.pass(4);
    assert_eq!(node.entries(unit, Event::Ended).len(), 1);
}
