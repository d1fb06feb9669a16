use proptest::prelude::*;

use super::{churn::Node, *};
use crate::{
    model::{IdSet, Preference},
    sensors::topology::synthetic,
};

const TWO_NODES: &str = "pack:2 numa:1 l3:2 core:2 pu:2";

fn job(cpus: usize) -> Placement {
    Placement { cpus, move_cost: Some(1), ..Placement::default() }
}

fn holding(cpus: &str, move_cost: Option<u64>) -> Placement {
    let held: IdSet = cpus.parse().unwrap();
    Placement { cpus: held.len(), held, move_cost, ..Placement::default() }
}

fn arranged<const N: usize>(mut jobs: [Placement; N]) -> [String; N] {
    arrange(&synthetic(TWO_NODES).unwrap(), &IdSet::default(), &mut jobs, true);
    jobs.map(|job| job.held.to_string())
}

#[test]
fn a_job_is_split_only_if_one_node_could_hold_it_and_a_recent_move_makes_the_next_dearer() {
    let topology = synthetic(TWO_NODES).unwrap();
    assert_eq!(["0-7", "7-8", "0-8"].map(|cpus| is_split(&topology, &cpus.parse().unwrap())), [false, true, false]);
    assert_eq!(move_cost(1 << 30, true), 8 * move_cost(1 << 30, false));
    assert_eq!(move_cost(1 << 30, false) - move_cost(0, false), 1 << 30);
}

#[test]
fn packs_tightly_on_whole_cores_and_few_chiplets() {
    assert_eq!(arranged([1, 2, 1, 4, 8].map(job)), ["0", "2-3", "1", "4-7", "8-15"]);
    assert_eq!(arranged([1, 4, 6].map(job)), ["0", "4-7", "8-13"]);
}

#[test]
fn the_whole_node_and_what_is_advertised_beyond_it_stay_unbound() {
    assert_eq!(arranged([16, 99].map(job)), ["", ""]);
    assert_eq!(arranged([8, 7, 2, 1].map(job)), ["0-7", "8-14", "", "15"]);
}

#[test]
fn memory_gpus_and_wishes_count() {
    let hungry = Placement { memory_bytes: 600 << 20, ..job(1) };
    assert_eq!(arranged([hungry.clone(), hungry]), ["0", "8"]);
    let with_gpu = Placement { near: "8-15".parse().unwrap(), move_cost: None, ..job(2) };
    assert_eq!(arranged([holding("8-15", Some(1)), with_gpu]), ["0-7", "8-9"]);
    assert_eq!(arranged([Placement { preference: Some(Preference::Spread), ..job(4) }]), ["0,4,8,12"]);
}

#[test]
fn a_job_that_counts_cores_gets_one_for_each_cpu_while_there_are_any() {
    let counting = |cpus| Placement { counts_cores: true, ..job(cpus) };
    assert_eq!(arranged([2, 2, 6].map(counting)), ["0,2", "1,3", "4,6,8,10,12,14"]);
    assert_eq!(arranged([holding("0-13", None), counting(2)]), ["0-13", "14-15"]);
}

#[test]
fn regrouping_moves_the_cheapest_and_never_the_immovable() {
    assert_eq!(arranged([holding("0-3", Some(9)), holding("8-11", Some(1)), job(8)]), ["0-3", "4-7", "8-15"]);
    assert_eq!(arranged([holding("0-3", Some(9)), holding("8-11", None), job(8)]), ["12-15", "8-11", "0-7"]);
    assert_eq!(arranged([holding("0-3", None), holding("8-11", None), job(8)]), ["0-3", "8-11", "4-7,12-15"]);
}

#[test]
fn a_job_keeps_what_it_can_when_it_changes_size_or_loses_a_cpu() {
    assert_eq!(arranged([holding("0", None), Placement { cpus: 3, ..holding("8-9", None) }]), ["0", "8-10"]);
    assert_eq!(arranged([Placement { cpus: 2, ..holding("9-11", None) }]), ["10-11"]);
    assert_eq!(arranged([holding("14,99", None)]), ["14-15"]);
}

#[test]
fn a_socket_or_a_chiplet_counts_before_a_tight_fit_only_for_a_job_that_wishes_it() {
    let on = |machine, free: &str, preference| {
        let (topology, mut jobs) = (synthetic(machine).unwrap(), [Placement { preference, ..job(3) }]);
        arrange(&topology, &topology.cpus().without(&free.parse().unwrap()), &mut jobs, true);
        jobs[0].held.to_string()
    };
    let far_apart = |preference| on("pack:3 numa:3 core:2 pu:1", "0,2,4,6,7,12", preference);
    assert_eq!([None, Some(Preference::Socket)].map(far_apart), ["0,6-7", "0,2,4"]);
    let at_home = |preference| {
        let (home, barred) = ("0-7".parse().unwrap(), "0-1,6-7".parse().unwrap());
        arranged([Placement { preference, home, barred, ..job(4) }])
    };
    assert_eq!([None, Some(Preference::Chiplet)].map(at_home), [["2-5"], ["8-11"]]);
}

#[test]
fn a_job_goes_where_its_memory_has_room_and_breaks_no_core_without_need() {
    let beside_half = |memory_bytes| {
        let first = Placement { memory_bytes: 512 << 20, ..holding("0-3", None) };
        arranged([first, Placement { memory_bytes, ..job(1) }])[1].clone()
    };
    assert_eq!([512 << 20, (512 << 20) + 1].map(beside_half), ["4", "8"]);
    assert_eq!(arranged([holding("2-4", None), holding("8-15", None), job(1)])[2], "5");
    assert_eq!(arranged([Placement { memory_bytes: u64::MAX, ..job(1) }, job(1)]), ["0", "8"]);
}

#[test]
fn a_running_job_is_gathered_if_it_may_move_and_a_few_at_a_time() {
    assert_eq!(arranged([holding("7-8", Some(1))]), ["0-1"]);
    assert_eq!(arranged([holding("7-8", None)]), ["7-8"]);
    assert_eq!(arranged([Placement { preference: Some(Preference::Spread), ..holding("7-8", Some(1)) }]), ["7-8"]);
    assert_eq!(arranged([Placement { near: "8-15".parse().unwrap(), ..holding("0-1", Some(1)) }]), ["8-9"]);
    assert_eq!(arranged([Placement { near: "0-7".parse().unwrap(), ..holding("4,6", Some(1)) }]), ["4,6"]);
    assert_eq!(arranged([holding("5-8", Some(1)), holding("0", Some(1))]), ["4-7", "0"]);
    assert_eq!(arranged([holding("7-10", Some(1))]), ["8-11"], "the node that has most of it");

    let mut jobs: Vec<_> = (0..6).map(|cpu| holding(&format!("{cpu},{}", cpu + 32), Some(1))).collect();
    let topology = synthetic("numa:2 core:32 pu:1").unwrap();
    arrange(&topology, &IdSet::default(), &mut jobs, true);
    assert_eq!(jobs.iter().filter(|job| is_split(&topology, &job.held)).count(), 2);
}

#[test]
fn no_job_is_moved_to_a_node_that_has_no_room_for_its_memory() {
    let is_gathered = |first: u64, second: u64, arrival: u64| {
        let sized = |mebibytes: u64, job| Placement { memory_bytes: mebibytes << 20, ..job };
        let jobs =
            [sized(first, holding("0-3", None)), sized(second, holding("8-11", Some(1))), sized(arrival, job(8))];
        arranged(jobs)[2] == "8-15"
    };
    assert_eq!([is_gathered(512, 512, 0), is_gathered(512, 513, 0), is_gathered(0, 0, 1025)], [true, false, false]);
    assert_eq!(
        arranged([Placement { memory_bytes: 9 << 30, ..holding("7-8", Some(1)) }]),
        ["0-1"],
        "a job alone is gathered"
    );
    assert_eq!(move_cost(0, false), 256 << 20);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn no_sharing_right_size_and_only_allowed_cpus(
        shape in (1..4, 1..3, 1..3, 1..4, 1..3),
        reserved in prop::collection::btree_set(0_u32..24, 0..4),
        events in prop::collection::vec((0_usize..12, 0_usize..30, any::<bool>(), 0_u64..1 << 30), 1..40),
    ) {
        let (packs, nodes, chiplets, cores, threads) = shape;
        let machine = synthetic(&format!("pack:{packs} numa:{nodes} l3:{chiplets} core:{cores} pu:{threads}")).unwrap();
        let mut node = Node::new(&machine);
        node.reserved = reserved.into_iter().collect();
        let usable = machine.cpus().without(&node.reserved);
        for (cpus, other, is_immovable, memory_bytes) in events {
            let immovable = |node: &Node| -> Vec<_> {
                let jobs = node.jobs.iter().zip(&node.histories);
                jobs.filter(|(job, _)| job.move_cost.is_none() && !job.held.is_empty()).map(|(job, history)| (history.arrival, job.held.clone())).collect()
            };
            let before = immovable(&node);
            if cpus < 3 {
                node.end(other);
            } else {
                let preference = [Preference::Socket, Preference::Chiplet, Preference::Spread].get(other).copied();
                let barred = [other as u32].into_iter().filter(|cpu| cpu % 5 == 0).collect();
                node.start(Placement { memory_bytes, preference, barred, counts_cores: other % 4 == 0, move_cost: (!is_immovable).then_some(0), ..job(cpus - 2) });
            }
            let after = immovable(&node);
            prop_assert!(before.iter().all(|job| after.contains(job) || (cpus < 3 && job.0 == other)));
            let taken: IdSet = node.jobs.iter().map(|job| &job.held).collect();
            prop_assert_eq!(taken.len(), node.jobs.iter().map(|job| job.held.len()).sum::<usize>());
            prop_assert!(taken.is_subset(&usable));
            for job in &node.jobs {
                let has_no_room = usable.without(&taken).without(&job.barred).len() < job.cpus;
                let may_be_unbound = has_no_room || job.cpus >= machine.cpus().len() || !job.barred.is_empty();
                prop_assert!(job.held.len() == job.cpus || (job.held.is_empty() && may_be_unbound));
                prop_assert!(job.held.is_disjoint(&job.barred));
            }
        }
    }
}
