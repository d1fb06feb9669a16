//! Keeps a node full under churn, and counts split jobs, moves and the time of a decision.

use std::time::{Duration, Instant};

use slotguard::for_benchmarks::{IdSet, Node, Placement, Topology, is_split, synthetic};

const ARRIVALS: usize = 5000;

#[derive(Clone, Copy, PartialEq)]
enum Method {
    LowestFirst,
    BestFit,
    Regrouping,
}

fn measure(topology: &Topology, method: Method) -> String {
    let mut random = fastrand::Rng::with_seed(1);
    let mut node = Node::new(topology);
    node.may_regroup = method == Method::Regrouping;
    let all = topology.cpus();
    let (mut split, mut seen, mut times) = (0, 0, Vec::<Duration>::new());
    while node.arrivals < ARRIVALS {
        let free = all.without(&node.jobs.iter().map(|job| &job.held).collect());
        let start = Instant::now();
        if free.is_empty() {
            split += node.jobs.iter().filter(|job| is_split(topology, &job.held)).count();
            seen += node.jobs.len();
            // Several at once, or each gap would only be refilled with jobs no larger than the one that left.
            for _ in 0..random.usize(1..=3).min(node.jobs.len()) {
                let start = Instant::now();
                node.end(node.histories[random.usize(..node.jobs.len())].arrival);
                times.push(start.elapsed());
            }
        } else {
            let cpus = random.usize(1..=free.len().min(16));
            let held: IdSet = free.iter().copied().take(cpus).filter(|_| method == Method::LowestFirst).collect();
            node.start(Placement {
                cpus,
                memory_bytes: (cpus as u64) << 30,
                move_cost: Some(0),
                held,
                ..Placement::default()
            });
            times.push(start.elapsed());
        }
    }
    times.sort();
    let share = format!("{:.2}%", 100.0 * split as f64 / seen as f64);
    match method {
        Method::Regrouping => format!(
            "{share} | {:.1} | {:.2?} | {:.2?}",
            100.0 * node.moves as f64 / ARRIVALS as f64,
            times[times.len() / 2],
            times[times.len() - 1]
        ),
        _ => share,
    }
}

fn main() {
    println!("| CPUs x nodes | Split: lowest first | Best fit | Regrouping | Moves per 100 jobs | Median | Slowest |");
    println!("|---|---|---|---|---|---|---|");
    for (nodes, chiplets, cores) in [(2, 2, 8), (2, 8, 8), (4, 2, 8), (8, 2, 8), (2, 12, 16), (8, 3, 16)] {
        let topology = synthetic(&format!("numa:{nodes}(memory=1TB) l3:{chiplets} core:{cores} pu:2")).unwrap();
        let figures =
            [Method::LowestFirst, Method::BestFit, Method::Regrouping].map(|method| measure(&topology, method));
        println!("| {} x {nodes} | {} |", chiplets * cores * 2, figures.join(" | "));
    }
}
