use proptest::prelude::*;

use super::*;
use crate::model::{Action, Change, GpuUse, Grouping, JobState, Request, Rule, Verdict, VolumeIo};

pub const MIB: u64 = 1 << 20;

/// An hour of one busy CPU, in a slot that fits.
pub fn job() -> JobView {
    let request = Request {
        cpus: Some(1),
        memory_bytes: Some(1000 * MIB),
        disk_bytes: Some(1000 * MIB),
        disk_stated: true,
        ..Request::default()
    };
    let mut job = JobView {
        request,
        run_seconds: Some(3600.0),
        state: JobState::Ended,
        is_final: true,
        placed: true,
        ..JobView::default()
    };
    job.sample.cpu_seconds = Some(3590.0);
    job.sample.pressure.cpu_seconds = Some(0.0);
    job.sample.memory.peak_used_bytes = Some(700 * MIB);
    job.sample.memory.peak_possible_bytes = Some(0);
    job.sample.disk.peak_bytes = Some(500 * MIB);
    job
}

pub fn changes(change: impl FnOnce(&mut JobView)) -> Vec<Option<Change>> {
    let mut job = job();
    change(&mut job);
    of(&job).into_iter().map(|advice| advice.change).collect()
}

pub fn on_a_mount(operations: u64, wait_seconds: f64) -> Option<Vec<VolumeIo>> {
    let (operations, wait_seconds) = (Some(operations), Some(wait_seconds));
    Some(vec![VolumeIo { mount: "/home".into(), operations, wait_seconds, ..VolumeIo::default() }])
}

fn oversize(job: &mut JobView) {
    job.request.cpus = Some(4);
    job.request.memory_bytes = Some(64 << 30);
    job.request.disk_bytes = Some(50 << 30);
    job.sample.gpu = Some(GpuUse { count: 2, utilization: Some(0.0), ..GpuUse::default() });
}

#[test]
fn the_most_valuable_advice_comes_first_and_a_short_or_fitting_job_gets_none() {
    let expected =
        [Some(Change::Gpus(0)), Some(Change::Memory(900 * MIB)), Some(Change::Cpus(1)), Some(Change::Disk(700 * MIB))];
    assert_eq!(changes(oversize), expected);
    assert_eq!(changes(|_| {}), []);
    assert_eq!(changes(|job| (oversize(job), job.run_seconds = Some(4.9)).0), []);
    assert_eq!(changes(|job| (oversize(job), job.run_seconds = Some(5.0)).0), [expected[1], expected[3]]);
}

#[test]
fn a_job_that_ran_out_is_told_to_ask_for_more_and_to_shrink_nothing() {
    assert_eq!(
        changes(|job| (oversize(job), job.sample.memory.oom_kills = Some(1)).0),
        [Some(Change::Memory(128 << 30))]
    );
    assert_eq!(changes(|job| job.sample.memory.needed_bytes = Some(3000 * MIB)), [Some(Change::Memory(3800 * MIB))]);
    assert_eq!(changes(|job| job.sample.disk.peak_bytes = Some(2000 * MIB)), [Some(Change::Disk(2500 * MIB))]);
    assert_eq!(changes(|job| job.sample.cpu_seconds = Some(3.5 * 3600.0)), [Some(Change::Cpus(4))]);
}

#[test]
fn nothing_is_lowered_unless_the_job_ran_to_its_end_and_that_was_measured() {
    let doubts: [fn(&mut JobView); 4] = [
        |job| job.is_final = false,
        |job| job.state = JobState::Running,
        |job| job.interrupted = true,
        |job| job.failed = Some(crate::model::Failed::Code(2)),
    ];
    for doubt in doubts {
        assert_eq!(changes(|job| (oversize(job), doubt(job)).0), []);
    }
    let topics = |doubt: fn(&mut JobView)| changes(|job| (oversize(job), doubt(job)).0).len();
    assert_eq!(
        [topics(|job| job.sample.memory.peak_possible_bytes = None), topics(|job| job.sample.disk.lower_bound = true)],
        [3, 3]
    );
    // The scheduler's own averages are final, and its peaks are not.
    let of_an_ad = changes(|job| (oversize(job), job.from_ad = Some(Box::default())).0);
    assert_eq!(of_an_ad, [Some(Change::Gpus(0)), Some(Change::Cpus(1))]);
}

#[test]
fn suspension_whole_cores_and_bursts_do_not_make_a_busy_job_look_otherwise() {
    let of_eight = |change: fn(&mut JobView)| changes(|job| (job.request.cpus = Some(8), change(job)).0);
    let suspended = |job: &mut JobView| {
        job.run_seconds = Some(4.0 * 3600.0);
        job.suspended_seconds = Some(3.0 * 3600.0);
        job.sample.cpu_seconds = Some(8.0 * 3600.0);
    };
    let fills_its_cores = |job: &mut JobView| {
        job.threads_per_cpu = Some(2);
        job.sample.cpu_seconds = Some(16.0 * 3600.0);
    };
    assert_eq!([of_eight(suspended), of_eight(fills_its_cores)], [[], []]);
    assert_eq!(of_eight(|job| job.busy_cpus = Some(1.05)), [Some(Change::Cpus(1))]);
    assert_eq!(of_eight(|job| job.busy_cpus = Some(8.0)), [Some(Change::Cpus(3))]);
    let in_an_older_ad =
        |cpus: f64| changes(|job| (job.from_ad, job.sample.cpu_seconds) = (Some(Box::default()), Some(cpus * 3600.0)));
    assert_eq!([2.1, 2.2].map(in_an_older_ad), [vec![], vec![Some(Change::Cpus(3))]]);
    let last_seconds_unread = |job: &mut JobView| job.sample.numa.cpu_seconds = Some(vec![14_000.0; 2]);
    assert_eq!(of_eight(last_seconds_unread), []);
}

#[test]
fn what_only_looks_spare_is_kept() {
    let mapped_database = |job: &mut JobView| {
        job.sample.memory.peak_used_bytes = Some(20 * MIB);
        job.sample.memory.peak_reused_cache_bytes = Some(700 * MIB);
    };
    let kept_from_its_cpus =
        |job: &mut JobView| (job.request.cpus, job.sample.pressure.cpu_seconds) = (Some(2), Some(3000.0));
    let no_monitor = |job: &mut JobView| job.sample.gpu = Some(GpuUse { count: 1, ..GpuUse::default() });
    let default_disk = |job: &mut JobView| (job.request.disk_bytes, job.request.disk_stated) = (Some(50 << 30), false);
    for change in [mapped_database, kept_from_its_cpus, no_monitor, default_disk] {
        assert_eq!(changes(change), []);
    }
}

#[test]
fn a_wait_for_a_mount_is_the_jobs_to_mend_unless_the_mount_was_slow_for_all() {
    let waits =
        |job: &mut JobView| (job.sample.cpu_seconds, job.sample.io.volumes) = (Some(1000.0), on_a_mount(9000, 2000.0));
    assert_eq!(changes(waits), [Some(Change::WorkInScratch)]);
    assert_eq!(changes(|job| (waits(job), job.slow_mounts.insert("/home".into())).0), [None]);
    assert_eq!(changes(|job| job.sample.io.volumes = on_a_mount(9000, 6.0)), []);
}

#[test]
fn each_piece_of_advice_has_its_figure_and_its_worth_in_cores() {
    let first = |change: fn(&mut JobView)| {
        let mut job = job();
        change(&mut job);
        of(&job).first().map(|advice| (advice.change, (advice.worth * 1000.0).round() / 1000.0))
    };
    fn gpus(count: u32, utilization: f64) -> Option<GpuUse> {
        Some(GpuUse { count, utilization: Some(utilization), ..GpuUse::default() })
    }
    assert_eq!(first(|job| job.sample.gpu = gpus(8, 0.375)), Some((Some(Change::Gpus(4)), 64.0)));
    assert_eq!(first(|job| job.sample.gpu = gpus(2, 0.5)), Some((Some(Change::Gpus(1)), 16.0)));
    assert_eq!(first(|job| job.sample.gpu = gpus(1, 0.06)), None);
    assert_eq!(
        first(|job| job.request.memory_bytes = Some((8192 + 900) * MIB)),
        Some((Some(Change::Memory(900 * MIB)), 2.0))
    );
    assert_eq!(
        first(|job| job.request.disk_bytes = Some((51_200 + 700) * MIB)),
        Some((Some(Change::Disk(700 * MIB)), 0.5))
    );
    assert_eq!(first(|job| job.sample.cpu_seconds = Some(2.5 * 3600.0)), Some((Some(Change::Cpus(3)), 1.5)));
    assert_eq!(first(|job| job.sample.numa.locality = Some(0.4)), Some((Some(Change::OneNumaNode), 0.1)));
    assert_eq!(first(|job| job.sample.numa.locality = Some(0.5)), None);
    assert_eq!(
        first(|job| job.sample.io.volumes = on_a_mount(1_800_000, 1.0)),
        Some((Some(Change::WorkInScratch), 0.2))
    );
    let overuses = |job: &mut JobView| {
        job.verdicts.push(Verdict { rule: Rule::named("cpu_overuse"), action: Action::Report, reason: String::new() });
    };
    assert_eq!(first(overuses), Some((None, 0.25)));
}

#[test]
fn a_row_adds_up_each_kind_of_waste_in_hours() {
    let mut job = job();
    job.run_seconds = Some(7200.0);
    job.request.cpus = Some(4);
    job.request.memory_bytes = Some(8 << 30);
    job.sample.cpu_seconds = Some(7200.0);
    job.sample.memory.peak_used_bytes = Some(2 << 30);
    job.sample.gpu = Some(GpuUse { count: 2, utilization: Some(0.25), ..GpuUse::default() });
    job.sample.io.volumes = on_a_mount(50, 1800.0);
    let mut tally = Tally::new(Grouping::Owner);
    (0..2).for_each(|_| tally.add(&job, &[]));
    let row = tally.rows().remove(0);
    let held = [row.core_hours, row.memory_gib_hours, row.gpu_hours, row.mount_wait_hours];
    let wasted = [row.wasted_core_hours, row.wasted_memory_gib_hours, row.wasted_gpu_hours];
    assert_eq!((held, wasted), ([16.0, 32.0, 8.0, 1.0].map(Some), [12.0, 24.0, 6.0].map(Some)));
    assert_eq!((row.jobs, row.measured_jobs, row.mount_operations, wasted_cores(&row)), (2, 2, Some(100), 114.0));
}

#[test]
fn keys_past_the_limit_share_a_row_and_no_job_is_lost() {
    let mut tally = Tally::new(Grouping::Program);
    (0..20_100).for_each(|number| tally.add(&JobView { program: Some(number.to_string()), ..JobView::default() }, &[]));
    tally.add(&JobView { program: Some("0".into()), ..JobView::default() }, &[]);
    let rows = tally.rows();
    assert_eq!((rows.len(), rows.iter().map(|row| row.jobs).sum::<u64>()), (20_001, 20_101));
    assert_eq!([0, 1].map(|row| (rows[row].key.as_deref(), rows[row].jobs)), [(Some("(others)"), 100), (Some("0"), 2)]);
}

proptest! {
    #![proptest_config(crate::seeded())]
    #[test]
    fn an_advised_request_has_headroom_and_is_not_advised_against_in_turn(asked in 1..200_000_u64, peak in 1..200_000_u64) {
        let advised = |asked| {
            let mut job = job();
            job.request.memory_bytes = Some(asked);
            job.sample.memory.peak_used_bytes = Some(peak * MIB);
            of(&job).into_iter().find_map(|advice| if let Change::Memory(bytes) = advice.change? { Some(bytes) } else { None })
        };
        if let Some(bytes) = advised(asked * MIB) {
            prop_assert!(bytes >= peak * MIB * 5 / 4 && bytes >= (peak + 64) * MIB);
            prop_assert_eq!(advised(bytes), None);
        }
    }

    #[test]
    fn fewer_cpus_lengthen_no_job_by_half(asked in 1..64_u32, phases in prop::collection::vec((0.0..1.0_f64, 1.0..3600.0_f64), 1..6)) {
        // Each phase has the CPUs that it keeps busy, and its seconds.
        let phases: Vec<_> = phases.into_iter().map(|(share, seconds)| (share.powi(4) * f64::from(asked), seconds)).collect();
        let sum = |of: &dyn Fn(f64) -> f64| phases.iter().map(|&(cpus, seconds)| of(cpus) * seconds).sum::<f64>();
        let advice = changes(|job| {
            job.request.cpus = Some(asked);
            job.run_seconds = Some(sum(&|_| 1.0));
            job.sample.cpu_seconds = Some(sum(&|cpus| cpus));
            job.busy_cpus = Some(sum(&|cpus| cpus * cpus) / sum(&|cpus| cpus));
        });
        if let [Some(Change::Cpus(advised))] = advice[..] {
            prop_assert!(sum(&|cpus| (cpus / f64::from(advised)).max(1.0)) < 1.32 * sum(&|_| 1.0));
        }
    }

    #[test]
    fn the_shares_of_a_jobs_time_add_up_to_one(cpus in 1..64_u32, seconds in prop::array::uniform5(0.0..20_000.0)) {
        let (mut job, [cpu, for_cpu, for_memory, for_io, for_mount]) = (job(), seconds);
        job.request.cpus = Some(cpus);
        job.sample.cpu_seconds = Some(cpu);
        job.sample.io.volumes = on_a_mount(1, for_mount);
        let pressure = &mut job.sample.pressure;
        pressure.cpu_seconds = Some(for_cpu);
        pressure.memory_seconds = Some(for_memory);
        pressure.io_seconds = Some(for_io);
        let shares: Vec<f64> = time_spent(&job).iter().map(|time| time.share).collect();
        prop_assert!(shares.iter().all(|&share| share >= 0.0) && (shares.iter().sum::<f64>() - 1.0).abs() < 1e-9);
    }
}
