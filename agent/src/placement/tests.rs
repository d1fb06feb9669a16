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
