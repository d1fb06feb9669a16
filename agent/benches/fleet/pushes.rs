//! The real relay's pacing on each imitated node: how many ads it adds, and how long news takes to reach the collector.

use std::{
    fmt::Write,
    time::{Duration, Instant},
};

use slotguard::for_benchmarks::{Action, DiskUsage, Publisher, Terms};

use crate::{
    NODES,
    node::{Disks, Node, SLOTS},
};

const UPDATE_SECONDS: u64 = 300;
/// For the relay to spend the ads that it starts with.
const WARM_SECONDS: u64 = 1800;

#[derive(Default)]
struct Tally {
    /// The startd's periodic ads, and one for each job's start. A real startd sends more at a start.
    own_ads: usize,
    pushed_ads: usize,
    /// In seconds, of real changes in disk usage, of verdicts that report and of harder ones.
    delays: [Vec<u64>; 3],
    /// A line for each update: its second, its node, who caused it, and its slots. Slot 0 is the partitionable one.
    schedule: String,
}

/// What the collector has of one slot, and since when each kind of news has been missing from it.
#[derive(Clone, Default)]
struct Shown {
    job: Option<String>,
    disk_bytes: u64,
    has_verdict: bool,
    missing_since: [Option<u64>; 3],
}

fn run(number: usize, disks: Disks, sends_single_slots: bool, seconds: u64, tally: &mut Tally) {
    let (mut node, start) = (Node::new(number, 8, disks), Instant::now());
    let terms =
        Terms { update_interval: Duration::from_secs(UPDATE_SECONDS), ads_per_minute: None, sends_single_slots };
    let (mut publisher, mut shown) = (Publisher::new(terms, start), vec![Shown::default(); SLOTS]);
    for second in 0..WARM_SECONDS + seconds {
        let (now, is_counted) = (start + Duration::from_secs(second), second >= WARM_SECONDS);
        // As often as the relay fetches them on a full node.
        if node.advance_to(second) || second % 24 == 0 {
            publisher.take_jobs(&node.running().cloned().collect::<Vec<_>>(), now);
        } else if second % 7 == 0 {
            publisher.take_disks(&node.running().filter_map(DiskUsage::of).collect::<Vec<_>>(), now);
        }
        publisher.take_node(Ok(&node.view), false, now);

        let mut started = Vec::new();
        for ((slot, job), shown) in (1..).zip(node.running()).zip(&mut shown) {
            if shown.job != job.identity.id {
                *shown = Shown { job: job.identity.id.clone(), ..Shown::default() };
                started.push(slot);
            }
            let action = job.verdict.as_ref().map(|verdict| verdict.action).filter(|_| !shown.has_verdict);
            let has_moved =
                job.sample.disk.bytes.unwrap().abs_diff(shown.disk_bytes) >= (shown.disk_bytes / 5).max(4 << 20);
            let news = [has_moved, action == Some(Action::Report), action > Some(Action::Report)];
            shown.missing_since =
                std::array::from_fn(|kind| shown.missing_since[kind].or(news[kind].then_some(second)));
        }
        let every_slot = || (0..=SLOTS).collect::<Vec<_>>();
        let number_of = |name: &String| name.split(['_', '@']).nth(1).unwrap().parse().unwrap();
        // With single slots the startd sends its own ad too, for which the partitionable slot's stands in.
        let pushed = publisher
            .take_output(true, now)
            .1
            .map(|push| push.slots.map_or_else(every_slot, |names| names.iter().map(number_of).chain([0]).collect()));
        let own = if (second + number as u64).is_multiple_of(UPDATE_SECONDS) { every_slot() } else { started };
        for (cause, slots) in [("startd", own), ("relay", pushed.unwrap_or_default())] {
            for (job, shown) in (1..)
                .zip(node.running().zip(&mut shown))
                .filter_map(|(slot, pair)| slots.contains(&slot).then_some(pair))
            {
                shown.disk_bytes = job.sample.disk.bytes.unwrap();
                shown.has_verdict = job.verdict.is_some();
                for (delays, since) in tally.delays.iter_mut().zip(std::mem::take(&mut shown.missing_since)) {
                    delays.extend(since.filter(|_| is_counted).map(|since| second - since));
                }
            }
            if is_counted && !slots.is_empty() {
                *(if cause == "startd" { &mut tally.own_ads } else { &mut tally.pushed_ads }) += slots.len();
                let slots: Vec<_> = slots.iter().map(usize::to_string).collect();
                let _ = writeln!(tally.schedule, "{} {number} {cause} {}", second - WARM_SECONDS, slots.join(" "));
            }
        }
    }
}

/// Leaves one interval of all nodes' updates in the file, for the case that costs the collector most.
pub fn measure(schedule: &str) {
    println!("50 nodes for two hours. Delays are in seconds: median, 95th percentile and longest.");
    println!("{:26}{:>6}{:>16}{:>16}{:>16}", "", "ads", "disk", "report", "harder verdict");
    for (name, disks) in [("growing", Disks::Growing), ("swinging", Disks::Swinging)] {
        for (kind, sends_single_slots) in [("single slots", true), ("every slot", false)] {
            let mut tally = Tally::default();
            (0..50).for_each(|number| run(number, disks, sends_single_slots, 7200, &mut tally));
            let delays = tally.delays.map(|mut delays| {
                delays.sort();
                format!(
                    "{:>16}",
                    [50, 95, 100].map(|share| delays[(delays.len() - 1) * share / 100].to_string()).join(" ")
                )
            });
            let factor = 1.0 + tally.pushed_ads as f64 / tally.own_ads as f64;
            println!("{:26}{factor:5.2}x{}", format!("{name}, {kind}"), delays.concat());
        }
    }
    let mut tally = Tally::default();
    (0..NODES).for_each(|number| run(number, Disks::Swinging, false, UPDATE_SECONDS, &mut tally));
    std::fs::write(schedule, tally.schedule).unwrap();
}
