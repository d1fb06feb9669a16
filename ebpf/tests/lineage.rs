//! Plays process trees through the kernel's lineage logic and fork gate, under seeded random schedules.

use std::{cell::RefCell, collections::HashMap};

use slotguard_common::{Closure, FamilyCounters, Gate, Process, closure_cause, payloads};
use slotguard_ebpf::{
    bomb::{self, Tasks},
    lineage::{self, Family, ForkSite, Image},
};

const CAP: i32 = 4096;
const GATE: Gate = Gate {
    task_limit: CAP,
    swarm_limit: 0,
    armed: 1,
    serial: 0,
    payloads: 0,
    spared_share: 0,
    memory_limit_above: 0,
    forks_under_way: 0,
    forks_waiting: 0,
};
const SEEDS: std::ops::Range<u64> = 0..10;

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
    /// Where in its code it forks, or 0 if unknown.
    stack: u32,
}

#[derive(Clone, Copy)]
enum Exec {
    Never,
    Itself,
    OtherArguments,
    OtherProgram,
}

fn forks(children: u32, exec: Exec) -> Step {
    Step { children, exec, then_exits: false, stack: 0 }
}

/// The tree when it was complete, or when the gate closed.
struct Outcome {
    closure: Closure,
    family: FamilyCounters,
    tasks: i32,
    peak: i32,
}

/// Each new process does what `step_at` says for its depth. With `most` processes alive, the tree stops growing.
fn play(seed: u64, gate: Gate, most: i32, mut step_at: impl FnMut(usize) -> Step) -> Outcome {
    let (table, mut counters, mut random) =
        (Table::default(), FamilyCounters::default(), fastrand::Rng::with_seed(seed));
    lineage::found(&table, &mut counters, 1, 1);
    lineage::exec(&table, &mut counters, 1, Image { program: 1, command: 1 });
    let (mut alive, mut runnable, mut next, mut peak) = (vec![1], vec![(1, 0, step_at(0))], 2, 1);
    let mut closure = Closure::default();
    while !runnable.is_empty() && closure.cause == 0 && next < 20 * CAP as u64 {
        let index = random.usize(..runnable.len());
        let (key, depth, step) = runnable[index];
        let tasks = Tasks { current: alive.len() as i32, max: i32::MAX };
        closure = bomb::at_a_fork(&gate, &counters, false, || tasks);
        if step.children == 0 || tasks.current == most {
            runnable.swap_remove(index);
            if step.then_exits && closure.cause == 0 {
                lineage::exit(&table, &mut counters, key);
                alive.retain(|&other| other != key);
            }
            continue;
        }
        runnable[index].2.children -= 1;
        lineage::fork(&table, &mut counters, key, next, ForkSite { stack: step.stack, faults: 0 });
        let program = table.with(key, |parent| parent.program).unwrap();
        let image = match step.exec {
            Exec::Never => None,
            Exec::Itself => Some(Image { program: 1, command: 1 }),
            Exec::OtherArguments => Some(Image { program, command: next as u32 }),
            Exec::OtherProgram => Some(Image { program: program + 1, command: next as u32 }),
        };
        image.into_iter().for_each(|image| lineage::exec(&table, &mut counters, next, image));
        alive.push(next);
        runnable.push((next, depth + 1, step_at(depth + 1)));
        next += 1;
        peak = peak.max(alive.len() as i32);
    }
    let outcome = Outcome { closure, family: counters, tasks: alive.len() as i32, peak };

    random.shuffle(&mut alive);
    for key in alive {
        let is_news = [(); 2].map(|()| lineage::exit(&table, &mut counters, key));
        assert_eq!(is_news, [true, false], "seed {seed}");
    }
    assert_eq!((table.0.borrow().len(), counters.records, counters.brood, counters.swarm), (0, 0, 0, 0), "seed {seed}");
    outcome
}

fn levels(steps: &[Step]) -> impl Fn(usize) -> Step {
    |depth| steps.get(depth).copied().unwrap_or(forks(0, Exec::Never))
}

fn each_bomb(mut check: impl FnMut(u64, Step)) {
    for (children, exec) in [2, 3, 10, u32::MAX].into_iter().flat_map(|n| [(n, Exec::Never), (n, Exec::Itself)]) {
        SEEDS.for_each(|seed| check(seed, Step { then_exits: seed % 2 == 1, ..forks(children, exec) }));
    }
}

#[test]
fn no_tree_under_its_cap_closes_the_gate() {
    let mut largest_swarm = 0;
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let most = if seed % 3 == 0 { CAP * 9 / 10 } else { random.i32(2..=CAP * 9 / 10) };
        let (deepest, widest, variety) = (random.usize(1..16), 2 << random.u32(..6), random.usize(1..=4));
        let outcome = play(seed, GATE, most, |depth| Step {
            children: if depth < deepest { random.u32(1..=widest) } else { 0 },
            exec: [Exec::Never, Exec::Itself, Exec::OtherArguments, Exec::OtherProgram][random.usize(..variety)],
            then_exits: random.u64(..4) < seed % 4,
            stack: random.u32(..2),
        });
        assert_eq!(outcome.closure, Closure::default(), "seed {seed}, {} tasks", outcome.peak);
        largest_swarm = largest_swarm.max(outcome.family.swarm);
    }
    assert!(largest_swarm > CAP / 2, "no tree had a bomb's shape: {largest_swarm}");
}

#[test]
fn a_bomb_closes_the_gate_at_its_cap() {
    each_bomb(|seed, step| {
        let closure = play(seed, GATE, CAP, |_| step).closure;
        assert_eq!(
            (closure.cause, closure.tasks),
            (closure_cause::TASKS, CAP),
            "{} children, seed {seed}",
            step.children
        );
    });
}

#[test]
fn a_job_that_meets_its_cap_without_multiplying_is_no_bomb() {
    let [pool, tool] = [Exec::Never, Exec::OtherProgram].map(|exec| move |width| forks(width, exec));
    for steps in [vec![pool(5000)], vec![pool(80); 2], vec![pool(1); 5000], vec![tool(2000), pool(3), tool(1)]] {
        let outcome = play(1, GATE, CAP, levels(&steps));
        let out_of_memory = bomb::out_of_memory(&GATE, &outcome.family, Tasks { current: CAP, max: CAP });
        assert_eq!((outcome.peak, outcome.closure.cause, out_of_memory.cause), (CAP, 0, 0));
    }
}

#[test]
fn running_out_of_memory_convicts_a_swarm_and_not_a_few_workers() {
    let cause = |gate, tasks| {
        let outcome = play(1, gate, tasks, |_| forks(2, Exec::Never));
        bomb::out_of_memory(&gate, &outcome.family, Tasks { current: outcome.tasks, max: CAP }).cause
    };
    assert_eq!([cause(GATE, 31), cause(GATE, 100), cause(Gate::default(), 100)], [0, closure_cause::MEMORY, 0]);
}

#[test]
fn a_payload_leaves_the_spared_tasks_to_the_others_with_its_forks_under_way_counted() {
    let family = FamilyCounters { brood: CAP / 2, ..FamilyCounters::default() };
    let first_to_close = |payloads, spared_share, in_a_payload| {
        let gate = Gate { payloads, spared_share, forks_under_way: 100, ..GATE };
        (0..).find(|&current| bomb::at_a_fork(&gate, &family, in_a_payload, || Tasks { current, max: CAP }).cause != 0)
    };
    assert_eq!(first_to_close(payloads::STOP, 4, true), Some(CAP - CAP / 4 - 100));
    for (payloads, spared_share, in_a_payload) in
        [(payloads::STOP, 4, false), (payloads::STOP, 0, true), (payloads::TELL, 4, true)]
    {
        assert_eq!(first_to_close(payloads, spared_share, in_a_payload), Some(CAP));
    }
}

#[test]
fn one_copy_is_enough_to_stop_a_payload_early_and_never_to_convict_it() {
    let family = FamilyCounters { brood: 1, ..FamilyCounters::default() };
    let cause = |spared_share| {
        let gate = Gate { payloads: payloads::STOP, spared_share, ..GATE };
        bomb::at_a_fork(&gate, &family, true, || Tasks { current: CAP, max: CAP }).cause
    };
    assert_eq!([4, 0].map(cause), [closure_cause::TASKS, 0]);
}

#[test]
fn a_swarm_limit_stops_bombs_early_and_spares_pools_and_builds() {
    let gate = Gate { swarm_limit: 132, ..GATE };
    each_bomb(|seed, step| {
        let closure = play(seed, gate, CAP, |_| step).closure;
        // With no echo, many children each look like pools of pools for three levels, so those bombs can get further.
        let most = if step.children <= 3 { 512 } else { 768 };
        assert!(closure.cause == closure_cause::SWARM && closure.tasks <= most, "seed {seed}: {closure:?}");
    });
    let [pool, make, tool] =
        [Exec::Never, Exec::OtherArguments, Exec::OtherProgram].map(|exec| move |width| forks(width, exec));
    for (name, steps) in [
        ("a pool", vec![pool(1000)]),
        ("a pool of pools", vec![pool(30), pool(30)]),
        ("three levels of pools", vec![pool(10), pool(10), pool(10)]),
        ("a chain", vec![pool(1); 1000]),
        ("wide pipelines", vec![tool(256), pool(3), tool(1)]),
        ("recursive make", vec![make(4), make(4), make(4), make(4), tool(2), tool(2)]),
        ("a pilot's payloads", vec![tool(2), tool(8), tool(1), pool(8), pool(8)]),
    ] {
        SEEDS
            .for_each(|seed| assert_eq!(play(seed, gate, CAP, levels(&steps)).closure.cause, 0, "{name}, seed {seed}"));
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
