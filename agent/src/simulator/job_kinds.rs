//! The decisions that containers, pilots and sites' slots call for.

use std::time::Duration;

use super::{
    kernel::Role,
    scenarios::{node, rule, start},
    simulation::Simulation,
    workload::{Program, Run, Stage},
};
use crate::model::{Action, Control, Event, GapKind, JobState};

pub fn start_as(
    node: &mut Simulation,
    program: Program,
    cpus: u32,
    slot: usize,
    change: impl FnOnce(&mut Run),
) -> usize {
    let number = node.submit(program, cpus, Some(slot));
    change(node.run(number));
    node.pass(2);
    number
}

pub fn gaps(node: &Simulation, number: usize) -> Vec<GapKind> {
    node.view(number).gaps.iter().map(|gap| gap.kind).collect()
}

fn add_payloads(node: &mut Simulation, pilot: usize, programs: &[Program]) {
    for &program in programs {
        node.world.pool.add_payload(pilot, &mut node.world.kernel, program, node.world.now);
    }
}

/// The pilot's payloads, each with whether it is stopped.
fn payloads(node: &Simulation, pilot: usize) -> Vec<(Program, bool)> {
    let payload = |role| if let Role::Payload(program) = role { Some(program) } else { None };
    node.cgroup(pilot).families.iter().filter_map(|family| Some((payload(family.role)?, family.is_stopped))).collect()
}

#[test]
fn a_container_is_counted_from_its_birth_and_one_that_is_no_jobs_is_never_touched() {
    let mut node = node("");
    let job = start_as(&mut node, Program::Computes, 2, 0, |run| run.spec.starts_unprepared = true);
    let stranger = node.world.kernel.make("/containers/stranger".into());
    node.pass(40);
    assert_eq!(
        (node.view(job).placed, node.view(job).adopted, node.cgroup(job).task_limit()),
        (true, false, Some(200))
    );
    assert!(node.world.kernel.cgroups[&stranger].written.is_empty());

    node.world.pool.checkpoint(job, &mut node.world.kernel, node.world.now + Duration::from_secs(3));
    node.world.kernel.cgroups.get_mut(&stranger).unwrap().is_to_be_removed = true;
    node.pass(10);
    node.stop(job);
    node.pass(5);
    let ends: Vec<_> = node.entries(job, Event::Ended).iter().map(|entry| entry.job.sample.forks.processes).collect();
    assert_eq!((ends, node.world.kernel.counters.len()), (vec![Some(node.run(job).forks)], 0));
}

#[test]
fn cpus_that_someone_else_widens_are_set_again() {
    let mut node = node("");
    let job = start(&mut node, Program::Computes, 2, 0);
    let (cgroup, placed) = (node.run(job).cgroup.unwrap(), node.cgroup(job).cpuset().cloned());
    // No snapshot can know of it before the next reading.
    node.run(job).since = Duration::from_secs(9999);
    node.world.kernel.cgroups.get_mut(&cgroup).unwrap().written.remove(&Control::Cpuset);
    node.pass(20);
    assert!(placed.is_some() && node.cgroup(job).cpuset() == placed.as_ref());
}

#[test]
fn a_bomb_is_killed_though_an_honest_tree_beside_it_is_larger_and_the_third_convicts_the_pilot() {
    for (evicts, action) in [(false, Action::Report), (true, Action::Hold)] {
        let mut node = node(&format!("pilots = {{ slots = ['slot0'], evict = {evicts} }}"));
        let pilot = start(&mut node, Program::Computes, 4, 0);
        add_payloads(&mut node, pilot, &[Program::Tree, Program::Computes]);
        node.pass(5);
        for bombs in 1..=2 {
            add_payloads(&mut node, pilot, &[Program::Bomb]);
            node.pass(8);
            assert_eq!(payloads(&node, pilot), [(Program::Tree, false), (Program::Computes, false)]);
            assert_eq!((node.view(pilot).payload_bombs, rule(&node, pilot)), (bombs, None));
            assert!(node.cgroup(pilot).peak < 400);
            node.crash();
            node.start_agent();
            node.pass(2);
        }
        add_payloads(&mut node, pilot, &[Program::Bomb]);
        node.pass(10);
        let verdict = node.entries(pilot, Event::Verdict)[0].verdict.clone().unwrap();
        assert!(verdict.action == action && verdict.reason.contains("3 payloads"), "{verdict:?}");
        assert_eq!((node.entries(pilot, Event::Payload).len(), node.is_shown(pilot)), (3, !evicts));
    }
}

#[test]
fn a_small_payload_that_tips_the_pilot_over_costs_no_large_tree_its_life() {
    let mut node = node("pilots.slots = ['slot0']");
    let pilot = start(&mut node, Program::Computes, 4, 0);
    add_payloads(&mut node, pilot, &[Program::Tree]);
    node.pass(5);
    let cgroup = node.run(pilot).cgroup.unwrap();
    node.world.kernel.cgroups.get_mut(&cgroup).unwrap().families[1].tasks = 280;
    add_payloads(&mut node, pilot, &[Program::Bomb]);
    node.pass(10);
    assert_eq!(
        (payloads(&node, pilot)[0], rule(&node, pilot)),
        ((Program::Tree, false), Some(("fork_bomb", Action::Report)))
    );
}

#[test]
fn finite_trees_that_all_but_fill_their_pilot_are_only_paused_and_a_later_bomb_is_stopped_early_again() {
    let mut node = node("pilots.slots = ['slot0']");
    let pilot = start(&mut node, Program::Computes, 4, 0);
    add_payloads(&mut node, pilot, &[Program::Sleeps, Program::Tree, Program::Tree]);
    let cgroup = node.run(pilot).cgroup.unwrap();
    node.world.kernel.cgroups.get_mut(&cgroup).unwrap().families[1].tasks = 70;
    node.checks.has_had_faults = true;
    node.pass(30);
    assert_eq!(payloads(&node, pilot), [(Program::Sleeps, false), (Program::Tree, false), (Program::Tree, false)]);
    assert_eq!((node.cgroup(pilot).tasks(), node.view(pilot).payload_bombs, rule(&node, pilot)), (391, 0, None));

    node.world.kernel.end(|_, family| family.role == Role::Payload(Program::Tree));
    node.pass(3);
    node.world.kernel.cgroups.get_mut(&cgroup).unwrap().peak = 0;
    add_payloads(&mut node, pilot, &[Program::Bomb]);
    node.pass(10);
    assert_eq!((node.cgroup(pilot).peak, node.view(pilot).payload_bombs), (300, 1));
}

#[test]
fn a_short_job_with_a_long_transfer_of_its_output_keeps_its_name() {
    for has_long_input in [false, true] {
        let mut node = node("");
        node.world.pool.transfer = Duration::from_secs(400);
        let job = node.submit(Program::Computes, 1, Some(0));
        if has_long_input {
            node.run(job).stage = Stage::Waiting { until: node.world.now + Duration::from_secs(40) };
            node.pass(40);
        }
        node.stalled_until = node.world.now + Duration::from_secs(3);
        node.checks.has_had_faults = true;
        node.pass(2);
        node.stop(job);
        node.pass(300);
        assert!(node.world.journal.is_empty() && node.is_shown(job) == has_long_input);
        node.pass(140);
        assert_eq!((node.entries(job, Event::Ended).len(), node.world.journal.len()), (1, 1));
    }
}

#[test]
fn many_bombs_at_once_are_killed_in_turn_and_only_so_many_payloads_are_shown() {
    let mut node = node("pilots.slots = ['slot0']");
    let pilot = start(&mut node, Program::Computes, 8, 0);
    add_payloads(&mut node, pilot, &[[Program::Sleeps; 40].as_slice(), &[Program::Bomb; 6]].concat());
    node.pass(40);
    assert_eq!(payloads(&node, pilot), [(Program::Sleeps, false); 40]);
    let view = node.view(pilot);
    assert_eq!((view.payloads.len(), view.payload_count, view.payload_bombs), (32, 40, 6));
}

#[test]
fn no_payload_is_killed_in_watch_mode_or_against_the_config_or_after_a_pardon() {
    for (keys, is_pardoned, entries) in [
        ("mode = 'watch'", false, 1),
        ("mode = 'enforce'\npilots.kill_payloads = false", false, 0),
        ("mode = 'enforce'", true, 0),
    ] {
        let mut node = Simulation::new(1, &format!("{keys}\npilots.slots = ['slot0']"));
        let pilot = start(&mut node, Program::Computes, 4, 0);
        if is_pardoned {
            node.pardon(pilot);
        }
        add_payloads(&mut node, pilot, &[Program::Bomb]);
        node.pass(20);
        assert_eq!(
            (payloads(&node, pilot), node.entries(pilot, Event::Payload).len()),
            (vec![(Program::Bomb, false)], entries)
        );
    }
}

#[test]
fn a_slot_that_shares_its_cpus_takes_none_and_a_core_is_given_whole() {
    let mut node = node("");
    let backfill = start_as(&mut node, Program::Computes, 8, 0, |run| run.spec.shares_cpus = true);
    let cores = start_as(&mut node, Program::Computes, 2, 1, |run| run.spec.threads_per_cpu = Some(2));
    let [plain, late] = [(4, 2), (1, 3)].map(|(cpus, slot)| start(&mut node, Program::Computes, cpus, slot));
    let own = |job| node.view(job).own_cpus.as_ref().map(|cpus| cpus.len());
    assert_eq!([backfill, cores, plain, late].map(own), [None, Some(4), Some(4), None]);
    assert_eq!([backfill, cores, late].map(|job| gaps(&node, job)), [vec![], vec![], vec![GapKind::Cpus]]);
    assert_eq!(node.cgroup(cores).task_limit(), Some(200));
}

#[test]
fn a_job_that_takes_the_whole_node_lacks_nothing() {
    let mut node = node("");
    let job = start(&mut node, Program::Computes, 8, 0);
    assert_eq!((node.view(job).placed, gaps(&node, job)), (false, vec![]));
}

#[test]
fn a_job_is_starting_until_it_has_a_process_and_unguarded_if_that_has_no_cgroup() {
    let mut node = node("");
    let until = node.world.now + Duration::from_secs(60);
    let job = start_as(&mut node, Program::Computes, 1, 0, |run| {
        run.stage = Stage::Waiting { until };
        run.is_elsewhere = true;
    });
    node.pass(50);
    assert_eq!((node.view(job).state, gaps(&node, job)), (JobState::Starting, vec![]));
    node.pass(30);
    assert_eq!((node.view(job).state, gaps(&node, job)), (JobState::Unguarded, vec![GapKind::Cgroup]));
}

#[test]
fn only_a_rules_eviction_has_its_retirement_cut_short_and_a_restart_does_not_lengthen_it() {
    let mut node = node("rules.hung = { after = '8s', action = 'hold' }\neviction.max_retirement = '20s'");
    let [hung, ordered] =
        [(Program::Deadlocks, 0), (Program::Computes, 1)].map(|(program, slot)| start(&mut node, program, 1, slot));
    node.evict(ordered, false);
    let mut retired_after = None;
    for second in 0..35 {
        if second == 20 {
            node.crash();
            node.start_agent();
        }
        for _ in 0..4 {
            node.world.pool.runs.iter_mut().for_each(|run| run.killed_at = None);
            node.advance();
        }
        retired_after = retired_after.or((node.is_shown(hung) && node.view(hung).eviction_retired).then_some(second));
    }
    assert!(retired_after.is_some_and(|second| (24..=30).contains(&second)), "{retired_after:?}");
    assert!(!node.view(ordered).eviction_retired && !node.view(hung).eviction_at_once);
}
