//! Plays process trees through the kernel's lineage logic, under seeded random schedules.

use std::{cell::RefCell, collections::HashMap};

use slotguard_common::{FamilyCounters, Process};
use slotguard_ebpf::lineage::{self, Family, ForkSite, Image};

const DEFAULT_SWARM_LIMIT: i32 = slotguard_common::DEFAULT_SWARM_LIMIT as i32;
const SEEDS: std::ops::Range<u64> = 0..40;

#[derive(Default)]
struct Table(RefCell<HashMap<u64, Process>>);

impl Family for Table {
    fn with<T>(&self, key: u64, change: impl FnOnce(&mut Process) -> T) -> Option<T> {
        let mut process = *self.0.borrow().get(&key)?;
        let outcome = change(&mut process);
        self.0.borrow_mut().entry(key).and_modify(|stored| *stored = process);
        Some(outcome)
    }

    fn insert(&self, key: u64, process: &Process) -> bool {
        self.0.borrow_mut().insert(key, *process).is_none()
    }

    fn remove(&self, key: u64) -> bool {
        self.0.borrow_mut().remove(&key).is_some()
    }

    fn add(counter: &mut i32, amount: i32) {
        *counter += amount;
    }
}

/// What the processes at one depth do.
#[derive(Clone, Copy)]
struct Step {
    children: u32,
    exec: Exec,
    then_exits: bool,
}

#[derive(Clone, Copy)]
enum Exec {
    Never,
    Itself,
    OtherArguments,
    OtherProgram,
}

fn forks(children: u32, exec: Exec) -> Step {
    Step { children, exec, then_exits: false }
}

/// Runs until the tree is complete or the gate would close, and gives the peak population if it closed.
fn play(seed: u64, step_at: impl Fn(usize) -> Step) -> Option<usize> {
    let (table, mut counters, mut random) =
        (Table::default(), FamilyCounters::default(), fastrand::Rng::with_seed(seed));
    lineage::found(&table, &mut counters, 1, 1);
    lineage::exec(&table, &mut counters, 1, Image { program: 1, command: 1 });
    let (mut alive, mut runnable, mut next, mut peak) = (vec![1], vec![(1, 0, 0)], 2, 1);
    while !runnable.is_empty() && counters.swarm_peak < DEFAULT_SWARM_LIMIT {
        let index = random.usize(..runnable.len());
        let (key, depth, made) = runnable[index];
        let step = step_at(depth);
        if made == step.children {
            runnable.swap_remove(index);
            if step.then_exits {
                lineage::exit(&table, &mut counters, key);
                alive.retain(|&other| other != key);
            }
            continue;
        }
        runnable[index].2 += 1;
        lineage::fork(&table, &mut counters, key, next, ForkSite::default());
        let program = table.with(key, |parent| parent.program).unwrap();
        let image = match step.exec {
            Exec::Never => None,
            Exec::Itself => Some(Image { program: 1, command: 1 }),
            Exec::OtherArguments => Some(Image { program, command: next as u32 }),
            Exec::OtherProgram => Some(Image { program: program + 1, command: next as u32 }),
        };
        image.into_iter().for_each(|image| lineage::exec(&table, &mut counters, next, image));
        alive.push(next);
        runnable.push((next, depth + 1, 0));
        (next, peak) = (next + 1, peak.max(alive.len()));
        assert!(peak < 5000, "seed {seed}: it grows unnoticed");
    }
    let closed = counters.swarm_peak >= DEFAULT_SWARM_LIMIT;

    random.shuffle(&mut alive);
    for key in alive {
        let is_news = [(); 2].map(|()| lineage::exit(&table, &mut counters, key));
        assert_eq!(is_news, [true, false], "seed {seed}");
    }
    assert_eq!((table.0.borrow().len(), counters.records, counters.brood, counters.swarm), (0, 0, 0, 0), "seed {seed}");
    closed.then_some(peak)
}

#[test]
fn bombs_close_the_gate_early() {
    // With no echo, many children each look like pools of pools for three levels, so those bombs can get further.
    for (children, most) in [(2, 512), (3, 512), (u32::MAX, 768), (10, 768)] {
        for exec in [Exec::Never, Exec::Itself] {
            for (seed, then_exits) in SEEDS.zip([false, true].into_iter().cycle()) {
                let peak = play(seed, |_| Step { children, exec, then_exits });
                assert!(peak.is_some_and(|peak| peak <= most), "{children} children, seed {seed}: {peak:?}");
            }
        }
    }
}

#[test]
fn honest_trees_leave_it_open() {
    let pool = |width| forks(width, Exec::Never);
    let [make, tool] = [Exec::OtherArguments, Exec::OtherProgram].map(|exec| move |width| forks(width, exec));
    for (name, levels) in [
        ("a pool", vec![pool(1000)]),
        ("a pool of pools", vec![pool(30), pool(30)]),
        ("three levels of pools", vec![pool(10), pool(10), pool(10)]),
        ("a chain", vec![pool(1); 1000]),
        ("wide pipelines", vec![tool(256), pool(3), tool(1)]),
        ("recursive make", vec![make(4), make(4), make(4), make(4), tool(2), tool(2)]),
        ("a pilot's payloads", vec![tool(2), tool(8), tool(1), pool(8), pool(8)]),
    ] {
        for seed in SEEDS.take(8) {
            assert_eq!(play(seed, |depth| levels.get(depth).copied().unwrap_or(pool(0))), None, "{name}, seed {seed}");
        }
    }
}

#[test]
fn a_fork_from_the_birth_stack_counts_only_with_no_work_in_between() {
    let swarm = |faults_between_forks: u32| {
        let (table, mut counters) = (Table::default(), FamilyCounters::default());
        lineage::found(&table, &mut counters, 1, 1);
        lineage::fork(&table, &mut counters, 1, 2, ForkSite { stack: 7, faults: 0 });
        for child in 1..=50 {
            let site = ForkSite { stack: 7, faults: child * faults_between_forks };
            lineage::fork(&table, &mut counters, 2, 2 + u64::from(child), site);
        }
        counters.swarm
    };
    assert_eq!((swarm(1), swarm(30)), (50, 0));
}
