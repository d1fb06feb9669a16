use proptest::prelude::*;

use super::{churn::Node, *};
use crate::sensors::topology::synthetic;

const TWO_NODES: &str = "pack:2 numa:1 l3:2 core:2 pu:2";

fn seat(cpus: usize) -> Seat {
    Seat { cpus, move_cost: Some(1), ..Seat::default() }
}

fn holding(cpus: &str, move_cost: Option<u64>) -> Seat {
    let held: IdSet = cpus.parse().unwrap();
    Seat { cpus: held.len(), held, move_cost, ..Seat::default() }
}

fn arranged<const N: usize>(mut seats: [Seat; N]) -> [String; N] {
    arrange(&synthetic(TWO_NODES).unwrap(), &IdSet::default(), &mut seats, true);
    seats.map(|seat| seat.held.to_string())
}

#[test]
fn packs_tightly_on_whole_cores_and_few_chiplets() {
    assert_eq!(arranged([1, 2, 1, 4, 8].map(seat)), ["0", "2-3", "1", "4-7", "8-15"]);
    assert_eq!(arranged([1, 4, 6].map(seat)), ["0", "4-7", "8-13"]);
}

#[test]
fn the_whole_node_and_what_is_advertised_beyond_it_stay_unbound() {
    assert_eq!(arranged([16, 99].map(seat)), ["", ""]);
    assert_eq!(arranged([8, 7, 2, 1].map(seat)), ["0-7", "8-14", "", "15"]);
}

#[test]
fn memory_gpus_and_wishes_count() {
    let hungry = Seat { memory_bytes: 600 << 20, ..seat(1) };
    assert_eq!(arranged([hungry.clone(), hungry]), ["0", "8"]);
    let with_gpu = Seat { near: "8-15".parse().unwrap(), move_cost: None, ..seat(2) };
    assert_eq!(arranged([holding("8-15", Some(1)), with_gpu]), ["0-7", "8-9"]);
    assert_eq!(arranged([Seat { wish: Some(Wish::Spread), ..seat(4) }]), ["0,4,8,12"]);
}

#[test]
fn a_job_that_counts_cores_gets_one_for_each_cpu_while_there_are_any() {
    let counting = |cpus| Seat { counts_cores: true, ..seat(cpus) };
    assert_eq!(arranged([2, 2, 6].map(counting)), ["0,2", "1,3", "4,6,8,10,12,14"]);
    assert_eq!(arranged([holding("0-13", None), counting(2)]), ["0-13", "14-15"]);
}

#[test]
fn regrouping_moves_the_cheapest_and_never_the_anchored() {
    assert_eq!(arranged([holding("0-3", Some(9)), holding("8-11", Some(1)), seat(8)]), ["0-3", "4-7", "8-15"]);
    assert_eq!(arranged([holding("0-3", Some(9)), holding("8-11", None), seat(8)]), ["12-15", "8-11", "0-7"]);
    assert_eq!(arranged([holding("0-3", None), holding("8-11", None), seat(8)]), ["0-3", "8-11", "4-7,12-15"]);
}

#[test]
fn a_seat_keeps_what_it_can_when_it_changes_size_or_loses_a_cpu() {
    assert_eq!(arranged([holding("0", None), Seat { cpus: 3, ..holding("8-9", None) }]), ["0", "8-10"]);
    assert_eq!(arranged([Seat { cpus: 2, ..holding("9-11", None) }]), ["10-11"]);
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
        for (cpus, other, is_anchored, memory_bytes) in events {
            let anchored = |node: &Node| -> Vec<_> {
                let seats = node.seats.iter().zip(&node.histories);
                seats.filter(|(seat, _)| seat.move_cost.is_none() && !seat.held.is_empty()).map(|(seat, (job, _))| (*job, seat.held.clone())).collect()
            };
            let before = anchored(&node);
            if cpus < 3 {
                node.end(other);
            } else {
                let wish = [Wish::Socket, Wish::Chiplet, Wish::Spread].get(other).copied();
                let barred = [other as u32].into_iter().filter(|cpu| cpu % 5 == 0).collect();
                node.start(Seat { memory_bytes, wish, barred, counts_cores: other % 4 == 0, move_cost: (!is_anchored).then_some(0), ..seat(cpus - 2) });
            }
            let after = anchored(&node);
            prop_assert!(before.iter().all(|job| after.contains(job) || (cpus < 3 && job.0 == other)));
            let taken: IdSet = node.seats.iter().map(|seat| &seat.held).collect();
            prop_assert_eq!(taken.len(), node.seats.iter().map(|seat| seat.held.len()).sum::<usize>());
            prop_assert!(taken.is_subset(&usable));
            for seat in &node.seats {
                let has_no_room = usable.without(&taken).without(&seat.barred).len() < seat.cpus;
                let may_be_unbound = has_no_room || seat.cpus >= machine.cpus().len() || !seat.barred.is_empty();
                prop_assert!(seat.held.len() == seat.cpus || (seat.held.is_empty() && may_be_unbound));
                prop_assert!(seat.held.is_disjoint(&seat.barred));
            }
        }
    }
}
