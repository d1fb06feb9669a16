//! The advice for a job whose nodes did not share its work evenly.

use super::recommendation::{Finding, Recommendation};
use crate::model::{Change, JobState, JobView};

/// Nodes take a while to get going, and need not start together.
const SHORTEST_SECONDS: f64 = 20.0;
/// The idlest has computed for at most this share of the time of the busiest.
const UNEVEN_SHARE: f64 = 0.5;
/// If even the busiest computed for less of the run, something else than its share of the work held the job up.
const LEAST_BUSY_SHARE: f64 = 0.25;

pub fn of_nodes(job: &JobView) -> Option<Recommendation> {
    let ad = job.from_ad.as_ref().filter(|_| job.state == JobState::Ended)?;
    let seconds = job.runnable_seconds().filter(|&seconds| seconds >= SHORTEST_SECONDS)?;
    let (nodes, cpus) = (job.request.layout?.nodes, f64::from(job.request.cpus?));
    // A job that was cut short may not have come to its steps.
    if let Some(unused) = ad.unused_nodes.filter(|&unused| (1..nodes).contains(&unused) && !ad.cut_short) {
        let worth = cpus * f64::from(unused) / f64::from(nodes);
        return Some(Finding::UnusedNodes { unused, nodes }.calls_for(Change::Nodes(nodes - unused), worth));
    }
    let extremes = ad.extremes.as_ref()?;
    let (most, least) = (extremes.busiest.1, extremes.idlest.1);
    (most >= LEAST_BUSY_SHARE * seconds && least <= UNEVEN_SHARE * most).then(|| Recommendation {
        finding: Finding::Imbalance(extremes.clone()),
        change: None,
        worth: cpus / f64::from(nodes) * (most - least) / seconds,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        advice::{
            self,
            tests::{MIB, job},
        },
        model::{AdFacts, Extremes, Layout, NodeUse},
    };

    /// An hour on two nodes of eight CPUs and 8000 MiB, each with four ranks.
    fn on_two_nodes(ad: AdFacts) -> JobView {
        let mut job = JobView { from_ad: Some(AdFacts { is_final: true, ..ad }.into()), ..job() };
        job.request.cpus = Some(16);
        job.request.memory_bytes = Some(16_000 * MIB);
        job.request.layout = Some(Layout { nodes: 2, ranks: Some(8), asked_cpus: 16, memory_is_per_cpu: false });
        job
    }

    fn changes(job: &JobView) -> Vec<Change> {
        advice::of(job).into_iter().filter_map(|piece| piece.change).collect()
    }

    #[test]
    fn an_imbalance_needs_a_busy_node_and_one_with_half_its_work_and_rules_fewer_cpus_out() {
        let job = |most, least| {
            let extremes = Extremes { busiest: ("a".into(), most), idlest: ("b".into(), least), are_of_ranks: false };
            on_two_nodes(AdFacts { extremes: Some(extremes), ..AdFacts::default() })
        };
        let named =
            [(900.0, 450.0), (900.0, 451.0), (899.0, 0.0)].map(|(most, least)| of_nodes(&job(most, least)).is_some());
        assert_eq!(named, [true, false, false]);
        assert_eq!([450.0, 451.0].map(|least| changes(&job(900.0, least)).contains(&Change::Cpus(8))), [false, true]);
        assert_eq!(
            [19.0, 20.0].map(|seconds| of_nodes(&JobView { run_seconds: Some(seconds), ..job(900.0, 0.0) }).is_some()),
            [false, true]
        );
    }

    #[test]
    fn unused_nodes_are_named_only_for_a_job_that_ran_to_its_end() {
        let change = |unused, cut_short| {
            of_nodes(&on_two_nodes(AdFacts { unused_nodes: Some(unused), cut_short, ..AdFacts::default() }))?.change
        };
        assert_eq!(
            [change(1, false), change(1, true), change(0, false), change(2, false)],
            [Some(Change::Nodes(1)), None, None, None]
        );
    }

    #[test]
    fn every_node_is_advised_what_the_fullest_and_the_busiest_needs() {
        let advised = |cpu_seconds| {
            let node = |cpu_seconds, mebibytes: u64| NodeUse {
                name: String::new(),
                cpus: 8,
                cpu_seconds: Some(cpu_seconds),
                peak_used_bytes: None,
                most_needed_bytes: Some(mebibytes * MIB),
            };
            changes(&on_two_nodes(AdFacts {
                nodes: vec![node(cpu_seconds, 600), node(0.0, 100)],
                ..AdFacts::default()
            }))
        };
        assert_eq!(advised(3590.0), [Change::Cpus(8), Change::Memory(1600 * MIB)]);
        assert_eq!(advised(4.0 * 3600.0), [Change::Memory(1600 * MIB)]);
    }

    #[test]
    fn a_job_is_not_told_to_give_up_cpus_that_it_never_asked_for() {
        let advised = |ranks, asked_cpus| {
            let mut job = job();
            job.request.cpus = Some(8);
            job.request.layout = Some(Layout { nodes: 1, ranks: Some(ranks), asked_cpus, memory_is_per_cpu: false });
            changes(&job)
        };
        assert_eq!(
            [advised(1, 1), advised(1, 2), advised(2, 8), advised(8, 8)],
            [vec![], vec![Change::Cpus(1)], vec![Change::Cpus(2)], vec![Change::Cpus(1)]]
        );
    }
}
