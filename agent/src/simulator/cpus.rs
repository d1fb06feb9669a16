//! The decisions about which CPUs a job gets, and when it is moved.

use super::{
    job_kinds::{gaps, start_as},
    scenarios::{node, start},
    simulation::Simulation,
    workload::{Program, Run},
};
use crate::model::{Event, GapKind, IdSet, Preference};

fn own(node: &Simulation, job: usize) -> Option<String> {
    node.view(job).own_cpus.as_ref().map(IdSet::to_string)
}

fn numa_nodes(node: &Simulation, job: usize) -> usize {
    let cpus = node.view(job).own_cpus.as_ref().unwrap();
    usize::from(cpus.iter().any(|&cpu| cpu < 4)) + usize::from(cpus.iter().any(|&cpu| cpu >= 4))
}

/// Leaves a job of two CPUs on each NUMA node, and then starts one of four. Returns those three.
fn crowd(node: &mut Simulation, change: impl Fn(usize, &mut Run)) -> [usize; 3] {
    let jobs = [0, 1, 2].map(|slot| start_as(node, Program::Computes, 2, slot, |run| change(slot, run)));
    node.stop(jobs[1]);
    node.pass(3);
    [jobs[0], jobs[2], start(node, Program::Computes, 4, 3)]
}

#[test]
fn the_job_with_less_memory_moves_to_make_room_and_its_pages_follow() {
    for heavy in [0, 2] {
        let mut node = node("");
        let [first, second, large] =
            crowd(&mut node, |slot, run| run.memory_by_node = vec![if slot == heavy { 60 << 20 } else { 1 << 20 }]);
        let moves = [first, second].map(|job| node.entries(job, Event::Moved).len());
        assert_eq!((moves, numa_nodes(&node, large)), (if heavy == 0 { [0, 1] } else { [1, 0] }, 1));
        assert_eq!((node.world.snapshot.node.moves, node.world.migrations.len()), (1, 1));
    }
}

#[test]
fn a_job_that_is_tied_to_its_place_is_never_moved() {
    let ties: [fn(&mut Run); 3] = [
        |run| run.pinning.has_set_affinity = true,
        |run| run.pinning.has_pinned_memory = true,
        |run| run.spec.gpus = vec!["cuda0".into()],
    ];
    for tie in ties {
        let mut node = node("");
        let [.., large] = crowd(&mut node, |_, run| tie(run));
        assert_eq!((node.world.snapshot.node.moves, numa_nodes(&node, large)), (0, 2));
    }
    let mut node = node("placement.regroup = false");
    let [.., large] = crowd(&mut node, |_, _| {});
    assert_eq!((node.world.snapshot.node.moves, numa_nodes(&node, large)), (0, 2));
}

#[test]
fn reserved_and_fixed_cpus_go_to_no_other_job() {
    let mut node = node("placement.reserved_cpus = '0'\n[[slots]]\nname = 'slot2'\ncpus = '1-2'");
    let [wide, fixed] = [(5, 0), (2, 2)].map(|(cpus, slot)| start(&mut node, Program::Computes, cpus, slot));
    let backfill = start_as(&mut node, Program::Computes, 1, 1, |run| run.spec.shares_cpus = true);
    assert_eq!([wide, fixed, backfill].map(|job| own(&node, job)), [Some("3-7".into()), Some("1-2".into()), None]);
    assert_eq!(node.cgroup(backfill).cpuset().unwrap().shared.to_string(), "1-7");
}

#[test]
fn a_job_chooses_its_own_cpus_only_where_the_site_or_its_scheduler_says_so() {
    for is_allowed in [false, true] {
        let mut node = node(&format!("placement.self_managed = {is_allowed}"));
        let job =
            start_as(&mut node, Program::Computes, 2, 0, |run| run.spec.preference = Some(Preference::SelfManaged));
        let pinned = start_as(&mut node, Program::Computes, 2, 1, |run| run.spec.pinned_by_scheduler = true);
        assert_eq!((node.view(job).placed, gaps(&node, job)), (!is_allowed, vec![]));
        assert_eq!(gaps(&node, pinned), [GapKind::Cpus]);
    }
}

#[test]
fn a_wish_that_comes_with_the_name_replaces_the_placement_on_a_guess_and_free_cpus_are_shown() {
    let mut node = node("");
    let job = start_as(&mut node, Program::Computes, 2, 0, |run| run.spec.preference = Some(Preference::Spread));
    let free: Vec<_> = node.world.snapshot.node.domains.iter().map(|domain| domain.free_cpus).collect();
    assert_eq!((numa_nodes(&node, job), free), (2, vec![Some(3); 2]));
}
