//! The decisions about what jobs share: licences, a file server, a scratch volume and the agent's time.

use super::{
    job_kinds::start_as,
    kernel::{MOUNT, Role},
    scenarios::{node, rule, start},
    simulation::Simulation,
    workload::{DISK_REQUEST, Program, Stage},
};
use crate::model::{Action, Event, PermitState};

#[test]
fn a_claim_waits_for_a_free_licence_is_not_hung_meanwhile_and_outlasts_the_agent() {
    let mut node = node("rules.hung.after = '8s'");
    let jobs = [0, 1, 2].map(|slot| start(&mut node, Program::Computes, 1, slot));
    for job in jobs {
        node.claim(job);
        node.pass(2);
    }
    let states = |node: &Simulation| jobs.map(|job| node.view(job).permits.first().map(|permit| permit.state));
    node.pass(25);
    node.crash();
    node.start_agent();
    node.pass(15);
    assert_eq!(states(&node), [Some(PermitState::Held), Some(PermitState::Held), Some(PermitState::Waiting)]);
    assert_eq!(rule(&node, jobs[2]), None);
    node.run(jobs[0]).claim = None;
    node.pass(25);
    assert_eq!(states(&node), [None, Some(PermitState::Held), Some(PermitState::Held)]);
}

#[test]
fn jobs_that_wait_for_a_slow_mount_are_not_blamed_but_close_the_node() {
    for (jobs, is_slow) in [(2, false), (3, true)] {
        let mut node = node("rules.hung.after = '12s'\ngate = { hung_jobs = 3, reopen_after = '1m' }");
        let users: Vec<_> = (0..jobs).map(|slot| start(&mut node, Program::UsesTheMount, 1, slot)).collect();
        node.world.kernel.mount_stalls = true;
        node.pass(30);
        let view = &node.world.snapshot.node;
        assert_eq!((view.mounts[0].slow, view.mounts[0].waiting_jobs, view.closed), (is_slow, jobs, is_slow));
        assert_eq!(node.world.warnings.iter().filter(|text| text.contains("is slow")).count(), usize::from(is_slow));
        for &job in &users {
            assert_eq!(rule(&node, job), (!is_slow).then_some(("hung", Action::Report)));
            assert_eq!(node.view(job).slow_mounts.contains(MOUNT), is_slow);
        }
        node.world.kernel.mount_stalls = false;
        node.pass(60);
        assert!(!node.world.snapshot.node.mounts[0].slow && !node.world.snapshot.node.closed);
    }
}

#[test]
fn a_storm_is_capped_at_its_rate_until_it_ends_or_the_agent_stops() {
    for stops_the_agent in [false, true] {
        let mut node = node("rules.io_storm = { after = '6s', action = 'throttle', throttle_rate = 500 }");
        let storm = start(&mut node, Program::Storms, 1, 0);
        node.pass(20);
        assert!(node.view(storm).verdict.as_ref().is_some_and(|verdict| verdict.reason.contains(MOUNT)));
        assert!(node.cgroup(storm).cpu_cap().is_some_and(|cap| (0.023..0.027).contains(&cap)));
        if stops_the_agent {
            node.stop_agent();
        } else {
            let cgroup = node.run(storm).cgroup.unwrap();
            node.world.kernel.cgroups.get_mut(&cgroup).unwrap().families[0].role = Role::Payload(Program::Computes);
            node.pass(15);
            assert_eq!(rule(&node, storm), None);
        }
        assert_eq!(node.cgroup(storm).cpu_cap(), None);
    }
}

#[test]
fn on_a_nearly_full_volume_only_the_job_furthest_over_an_unstated_request_goes() {
    let mut node = node("");
    node.world.scratch_size_bytes = Some(100 * DISK_REQUEST);
    let jobs = [(0, 30), (1, 50), (2, 0)].map(|(slot, size)| {
        start_as(&mut node, Program::FillsTheDisk, 1, slot, |run| {
            run.spec.request.disk_stated = false;
            run.disk_bytes = size * DISK_REQUEST;
        })
    });
    node.pass(5);
    assert_eq!(jobs.map(|job| rule(&node, job)), [Some(("disk_limit", Action::Report)); 3]);
    node.pass(25);
    assert_eq!(jobs.map(|job| node.run(job).stage == Stage::Done), [false, true, false]);
}

#[test]
fn on_a_full_node_the_jobs_take_turns_but_a_bomb_does_not_wait_for_its_own() {
    let mut node = Simulation::with_cpus(256, 1, "mode = 'enforce'");
    let jobs: Vec<_> = (0..256).map(|slot| node.submit(Program::Sleeps, 1, Some(slot))).collect();
    node.pass(3);
    assert_eq!(node.world.snapshot.node.reading_interval_seconds, 20.0);
    assert!(jobs.iter().all(|&job| node.view(job).placed));
    let (scans, file_readings) = (node.world.scans, node.world.file_readings);
    node.pass(20);
    assert_eq!((node.world.scans - scans, node.world.file_readings - file_readings), (4, 256));
    node.run(jobs[100]).program = Program::Bomb;
    node.pass(6);
    assert_eq!(node.entries(jobs[100], Event::Ended)[0].job.eviction, Some(Action::Hold));
}
