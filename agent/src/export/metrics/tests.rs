use proptest::prelude::*;

use super::*;
use crate::model::{JobView, Verdict, VolumeIo};

const EVERY_JOB: &str = "metrics = { job_series = 100000, min_job_age = '0s' }";

fn exporter(keys: &str) -> Exporter {
    let mut exporter = Exporter::default();
    exporter.configure(&Config::parse(keys).unwrap());
    exporter
}

/// Ada's job, which has kept one of its four CPUs busy. It has five series.
fn job(number: usize, age: u64) -> JobView {
    let mut job = JobView { run_seconds: Some(age as f64), ..JobView::default() };
    job.identity.id = Some(number.to_string());
    job.identity.slot = Some("s".into());
    job.identity.owner = Some("ada".into());
    job.request.cpus = Some(4);
    job.sample.cpu_seconds = Some(age as f64);
    job.sample.forks.live = Some(3);
    job
}

fn with_verdict(action: Action, job: JobView) -> JobView {
    JobView { verdicts: vec![Verdict { rule: Rule::named("hung"), action, reason: String::new() }], ..job }
}

fn scrape(exporter: &mut Exporter, second: u64, jobs: impl IntoIterator<Item = JobView>) -> String {
    let snapshot = Snapshot { jobs: jobs.into_iter().map(Into::into).collect(), ..Snapshot::default() };
    exporter.text(&snapshot, Duration::from_secs(second))
}

fn values(text: &str, start: &str) -> Vec<f64> {
    let lines = text.lines().filter(|line| line.starts_with(&format!("slotguard_{start}")));
    lines.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect()
}

/// The jobs that have a series of that family.
fn ids(text: &str, family: &str) -> BTreeSet<usize> {
    let start = format!("slotguard_job_{family}{{job_id=\"");
    text.lines().filter_map(|line| line.strip_prefix(&start)?.split('"').next()?.parse().ok()).collect()
}

#[test]
fn unknown_values_have_no_series_and_names_stay_text() {
    let mut odd = job(1, 1);
    odd.identity.id = Some("a\"}\nb".into());
    let text = scrape(&mut exporter(EVERY_JOB), 9, [odd]);
    assert!(text.contains("slotguard_job_tasks{job_id=\"a\\\"}\\nb\",slot=\"s\"} 3\n"), "{text}");
    assert!(
        ["job_forks_total", "locality", "owner_io", "spare_memory"].iter().all(|name| !text.contains(name)),
        "{text}"
    );
}

#[test]
fn a_family_stays_together_under_one_heading_however_many_jobs_there_are() {
    let numbers = 0..2 * JOBS_AT_A_TIME + 1;
    let text = scrape(&mut exporter(EVERY_JOB), 9, numbers.clone().map(|number| job(number, 1)));
    let series: String = numbers.map(|id| format!("slotguard_job_tasks{{job_id=\"{id}\",slot=\"s\"}} 3\n")).collect();
    let heading = "# HELP slotguard_job_tasks Processes and threads now.\n# TYPE slotguard_job_tasks gauge\n";
    assert!(text.contains(&format!("{heading}{series}")), "{text}");
}

#[test]
fn short_jobs_make_no_series_and_their_owners_counters_outlive_them() {
    let mut exporter = exporter("");
    for number in 1..=100 {
        let ended = JobView { state: JobState::Ended, ..job(number, 10) };
        let text = scrape(&mut exporter, 10 * number as u64, [ended, job(number + 1, 0)]);
        assert!(!text.contains("job_id"), "{text}");
    }
    let text = scrape(&mut exporter, 1400, []);
    let counters = ["cpu_seconds", "requested_cpu_seconds"]
        .map(|name| values(&text, &format!("owner_{name}_total{{owner=\"ada\"}}")));
    assert_eq!(counters, [[1000.0], [4000.0]]);
    assert!(!scrape(&mut exporter, 1420, []).contains("owner"));
}

#[test]
fn no_second_is_counted_twice_after_a_restart_or_a_gap_in_the_snapshots() {
    let mut exporter = exporter("");
    let mut unread = job(1, 5000);
    unread.sample.cpu_seconds = None;
    let seen =
        [(10, Some(unread)), (20, Some(job(1, 5010))), (30, Some(job(1, 5020))), (40, None), (50, Some(job(1, 5040)))];
    let counted = seen.map(|(second, job)| values(&scrape(&mut exporter, second, job), "owner_cpu_seconds"));
    assert_eq!(counted.concat(), [0.0, 10.0, 10.0, 30.0]);
}

#[test]
fn a_suspended_job_holds_no_cpu_time_and_only_what_is_unused_is_spare() {
    let mut job = JobView { suspended_seconds: Some(60.0), ..job(1, 100) };
    job.request.memory_bytes = Some(10);
    job.request.disk_bytes = Some(10);
    job.sample.memory.peak_used_bytes = Some(3);
    job.sample.disk.bytes = Some(12);
    let text = scrape(&mut exporter(""), 100, [job]);
    let names = ["owner_requested_cpu", "owner_spare_memory", "owner_spare_disk", "owner_disk"];
    assert_eq!(names.map(|name| values(&text, name)[0]), [160.0, 700.0, 0.0, 1200.0]);
}

#[test]
fn owners_and_mounts_beyond_their_bounds_are_summed_and_not_lost() {
    let of_owner = |number| {
        let mut job = job(number, 1);
        let volume = |mount| VolumeIo { mount: format!("/{mount}"), operations: Some(1), ..VolumeIo::default() };
        job.identity.owner = Some(format!("user{number}"));
        job.sample.io.volumes = Some((0..20).map(volume).collect());
        job
    };
    let text = scrape(&mut exporter(""), 9, (0..100).map(of_owner));
    let sums = ["owner_cpu", "owner_mount_operations"].map(|name| values(&text, name));
    assert_eq!(sums.map(|values| (values.len(), values.iter().sum())), [(65, 100.0), (65 * 9, 2000.0)]);
}

#[test]
fn a_job_keeps_its_series_until_another_stands_out_and_it_has_had_its_time() {
    let mut exporter = exporter("metrics.job_series = 9");
    let chosen = [(299, 0), (300, 0), (1190, 1 << 40), (1200, 1 << 41), (9000, 1 << 41)].map(|(second, bytes)| {
        let mut flooding = job(2, second);
        flooding.sample.io.read_bytes = Some(bytes);
        flooding.sample.io.write_bytes = Some(0);
        Vec::from_iter(ids(&scrape(&mut exporter, second, [job(1, second), flooding]), "tasks"))
    });
    assert_eq!(chosen, [vec![], vec![1], vec![1], vec![2], vec![2]]);
}

#[test]
fn on_a_node_of_many_owners_only_a_job_that_stands_out_has_series() {
    let of_owner = |number: usize| {
        let mut job = job(number, 600);
        job.identity.owner = Some(format!("user{number}"));
        job.request.cpus = Some(if number == 7 { 16 } else { 1 });
        job
    };
    assert_eq!(ids(&scrape(&mut exporter(""), 600, (0..48).map(of_owner)), "info"), [7].into());
    assert_eq!(ids(&scrape(&mut exporter(""), 600, (0..4).map(of_owner)), "info").len(), 4);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn only_verdicts_pass_the_bound_and_each_has_its_series(jobs in prop::collection::vec((0..600u64, 0..12usize), 0..60)) {
        let view = |(number, &(age, kind)): (usize, &(u64, usize))| match Action::TAKEN.get(kind) {
            Some(&action) => with_verdict(action, job(number, age)),
            None => job(number, age),
        };
        let text = scrape(&mut exporter("metrics.job_series = 40"), 600, jobs.iter().enumerate().map(view));
        let those = |holds: fn(u64, usize) -> bool| -> BTreeSet<_> {
            (0..jobs.len()).filter(|&number| holds(jobs[number].0, jobs[number].1)).collect()
        };
        let (judged, acted_on) = (those(|_, kind| kind < 4), those(|_, kind| (1..4).contains(&kind)));
        prop_assert_eq!(ids(&text, "verdict"), judged.clone());
        prop_assert!(judged.is_subset(&ids(&text, "info")) && acted_on.is_subset(&ids(&text, "tasks")));
        prop_assert!(ids(&text, "info").is_disjoint(&those(|age, kind| age < 300 && kind >= 4)));
        prop_assert!(values(&text, "job_").len() <= (6 * acted_on.len()).max(40) + 2 * (judged.len() - acted_on.len()));
        prop_assert_eq!(values(&text, "jobs_without_series"), [(jobs.len() - ids(&text, "info").len()) as f64]);
    }
}
