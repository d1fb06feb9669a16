//! One answer for many jobs: a cluster's summary, and the digest.

use proptest::prelude::*;

use super::{
    cluster::{Cluster, Figure, Outlier, Retry, Summary},
    tests::{MIB, job},
    *,
};
use crate::model::{AdFacts, Change, ClusterRow, Grouping, JobState, QueueStatus};

/// It asked for 8 GiB.
fn using(mebibytes: u64) -> JobView {
    let mut job = job();
    job.identity.id = Some("8.0".into());
    job.request.memory_bytes = Some(8 << 30);
    job.sample.memory.peak_used_bytes = Some(mebibytes * MIB);
    job.from_ad = Some(AdFacts { is_final: true, can_retry: true, runs: 1, ..AdFacts::default() }.into());
    job
}

fn changed(mut job: JobView, change: impl FnOnce(&mut AdFacts)) -> JobView {
    change(job.from_ad.as_mut().unwrap());
    job
}

fn killed() -> JobView {
    let mut job = changed(using(0), |ad| ad.status = QueueStatus::Held);
    job.sample.memory.oom_kills = Some(1);
    job
}

/// Each job comes as many times as its count says.
fn each(jobs: &[(usize, JobView)]) -> impl Iterator<Item = &JobView> {
    jobs.iter().flat_map(|(count, job)| std::iter::repeat_n(job, *count))
}

fn summary(jobs: &[(usize, JobView)]) -> Summary {
    let mut cluster = Cluster::default();
    each(jobs).zip(0..).for_each(|(job, process)| cluster.add(process, job));
    cluster.summary()
}

fn digest<'a>(jobs: impl Iterator<Item = &'a JobView>) -> Vec<ClusterRow> {
    let mut tally = Tally::new(Grouping::Owner).with_digest(true);
    jobs.for_each(|job| tally.add(job, &[]));
    tally.rows().remove(0).clusters
}

fn memory(mebibytes: u64) -> Change {
    Change::Memory(mebibytes * MIB)
}

#[test]
fn a_request_is_lowered_only_if_nineteen_jobs_in_twenty_were_measured_to_their_ends() {
    let partial = |mebibytes| changed(using(mebibytes), |ad| ad.is_final = false);
    assert_eq!(summary(&[(19, using(200)), (1, partial(800))]).changes, [memory(1000)]);
    let doubted = summary(&[(18, using(200)), (1, partial(1))]);
    assert_eq!((doubted.changes, doubted.is_memory_known, doubted.final_jobs), (vec![], false, 18));
    let idle = JobView { state: JobState::Starting, run_seconds: None, ..partial(0) };
    let waiting = summary(&[(2, using(200)), (50, idle)]);
    assert_eq!((waiting.changes, waiting.jobs, waiting.jobs_that_ran), (vec![memory(300)], 52, 2));
    assert_eq!(summary(&[(9, JobView { run_seconds: Some(4.0), ..using(200) })]).changes, []);
}

#[test]
fn a_few_large_jobs_are_outliers_and_get_a_retry_where_the_scheduler_has_one() {
    let few = summary(&[(9, using(200)), (1, killed()), (2, using(3000))]);
    assert_eq!(few.changes, [memory(16_384)]);
    assert_eq!(few.retry, Some(Retry { usual_bytes: 300 * MIB, most_bytes: 16 << 30, larger_jobs: 3 }));
    let outlier = |process, value| Outlier { process, figure: Figure::MemoryBytes, value };
    let large = Some((3000 * MIB) as f64);
    assert_eq!(few.outliers, [outlier(9, None), outlier(10, large), outlier(11, large)]);

    let older = |mebibytes| changed(using(mebibytes), |ad| ad.can_retry = false);
    assert_eq!(summary(&[(9, older(200)), (1, older(3000))]).retry, None);
    assert_eq!(summary(&[(8, using(200)), (3, using(3000))]).retry, None, "they are not few");
    let close = summary(&[(9, using(200)), (1, using(399))]);
    assert_eq!((close.retry, close.outliers), (None, vec![]));
    assert_eq!(summary(&[(9, using(20)), (1, using(147))]).outliers, []);
}

#[test]
fn the_spread_is_of_each_jobs_last_run() {
    let mut cluster = Cluster::default();
    for (process, runs, mebibytes) in [(0, 2, 100), (0, 1, 900), (1, 1, 900), (1, 2, 300), (2, 1, 200)] {
        cluster.add(process, &changed(using(mebibytes), |ad| ad.runs = runs));
    }
    let summary = cluster.summary();
    let spread = summary.spread[&Figure::MemoryBytes];
    let figures = [spread.least, spread.median, spread.ninetieth_percentile, spread.most, spread.asked.unwrap()[1]];
    assert_eq!((summary.jobs, figures.map(|bytes| bytes as u64 / MIB)), (3, [100, 200, 300, 300, 8192]));
}

#[test]
fn a_digest_has_the_clusters_that_lacked_something_and_then_the_most_wasteful_five_in_all() {
    let of_cluster = |number: u64, mut job: JobView| {
        job.identity.id = Some(format!("{number}.0"));
        job
    };
    let mut jobs: Vec<_> = (1..=6).map(|number| of_cluster(number, using(500 * number))).collect();
    let evicted = changed(using(1), |ad| ad.status = QueueStatus::Evicted);
    jobs.extend([of_cluster(7, using(8000)), of_cluster(8, JobView { run_seconds: Some(1.0), ..killed() })]);
    jobs.push(of_cluster(1, JobView { interrupted: true, ..evicted }));
    let rows = digest(jobs.iter());
    let names: Vec<_> = rows.iter().map(|row| (&*row.cluster, row.jobs, row.lacking_jobs)).collect();
    assert_eq!(names, [("8", 1, 1), ("1", 1, 0), ("2", 1, 0), ("3", 1, 0), ("4", 1, 0)]);
    assert_eq!((&rows[2].changes[..], rows[2].wasted_memory_gib_hours), (&[memory(1300)][..], 7192.0 / 1024.0));
}

#[test]
fn a_cluster_that_was_given_up_for_room_gets_no_advice_from_its_later_jobs() {
    let mut tally = Tally::new(Grouping::Owner).with_digest(true);
    tally.add(&using(8000), &[]);
    let mut other = using(4000);
    for number in 100..41_000 {
        other.identity.id = Some(format!("{number}.0"));
        tally.add(&other, &[]);
    }
    tally.add(&using(1), &[]);
    assert_eq!(tally.rows()[0].clusters, []);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_clusters_request_fits_each_job_and_is_the_same_in_a_digest(peaks in prop::collection::vec(1..12_000_u64, 1..12)) {
        let jobs: Vec<_> = peaks.iter().map(|&peak| (1, using(peak))).collect();
        let summary = summary(&jobs);
        let request = if let [Change::Memory(bytes)] = summary.changes[..] { bytes } else { 8 << 30 };
        prop_assert!(peaks.iter().all(|peak| peak * MIB <= request.min(summary.retry.map_or(request, |retry| retry.most_bytes))));
        prop_assert_eq!(digest(each(&jobs)).pop().map(|row| row.changes).unwrap_or_default(), summary.changes);
    }
}
