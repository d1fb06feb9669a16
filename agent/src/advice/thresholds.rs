//! Each piece of advice on both sides of its thresholds.

use super::{
    tests::{MIB, changes, job, on_a_mount},
    *,
};
use crate::model::{Action, AdFacts, Change, GpuUse, Grouping, Rule, TimeUse, Topic, Verdict};

fn with(change: impl FnOnce(&mut JobView)) -> JobView {
    let mut job = job();
    change(&mut job);
    job
}

fn first(change: impl FnOnce(&mut JobView)) -> Option<Change> {
    changes(change).into_iter().next().flatten()
}

fn measured_for(seconds: f64, peak_memory_bytes: Option<u64>) -> Option<Box<AdFacts>> {
    Some(AdFacts { measured_seconds: Some(seconds), peak_memory_bytes, ..AdFacts::default() }.into())
}

#[test]
fn only_a_whole_run_of_twenty_seconds_can_be_sized() {
    let lasting = |seconds| sizing(&with(|job| job.run_seconds = seconds));
    assert_eq!([None, Some(19.9), Some(20.0)].map(lasting), [Sizing::Unknown, Sizing::TooShort, Sizing::Possible]);
    let failures: [fn(&mut JobView); 3] = [
        |job| job.eviction = Some(Action::Hold),
        |job| job.sample.memory.oom_kills = Some(1),
        |job| job.interrupted = true,
    ];
    assert_eq!(failures.map(|failure| sizing(&with(failure))), [Sizing::CutShort; 3]);
    let oversized = |job: &mut JobView| {
        job.sample.memory.oom_kills = Some(0);
        job.request.memory_bytes = Some(8 << 30);
    };
    assert_eq!(first(oversized), Some(Change::Memory(900 * MIB)));
}

#[test]
fn the_schedulers_peak_stands_in_for_figures_that_are_not_final_and_bounds_the_advice_where_it_has_no_cache() {
    let seen = |is_final, peak_memory_lacks_cache, runs, asked: u64| {
        let peak_memory_bytes = Some(2000 * MIB);
        let job = with(|job| {
            job.request.memory_bytes = Some(asked * MIB);
            job.from_ad = Some(
                AdFacts { is_final, peak_memory_bytes, peak_memory_lacks_cache, runs, ..AdFacts::default() }.into(),
            );
        });
        let advised = of(&job)
            .first()
            .map(|advice| if let Some(Change::Memory(bytes)) = advice.change { bytes / MIB } else { 0 });
        (peak_memory(&job).unwrap() / MIB, advised)
    };
    assert_eq!(
        [seen(true, false, 1, 9000), seen(true, true, 1, 9000), seen(true, false, 2, 9000)],
        [(700, Some(900)), (700, Some(2500)), (700, Some(2500))]
    );
    assert_eq!(
        [seen(false, true, 1, 9000), seen(false, true, 1, 1000), seen(false, false, 1, 1000)],
        [(2000, None), (2000, Some(2500)), (2000, None)]
    );
}

#[test]
fn a_job_that_has_run_out_is_advised_four_times_as_much_and_a_large_one_twice() {
    let advised = |asked: u64, had: Option<u64>| {
        first(|job| {
            job.request.memory_bytes = Some(asked * MIB);
            job.sample.memory = crate::model::Memory {
                oom_kills: Some(1),
                limit_bytes: had.map(|had| had * MIB),
                ..Default::default()
            };
        })
    };
    let expected = [400, 4000, 6144, 16_384].map(|mebibytes| Some(Change::Memory(mebibytes * MIB)));
    assert_eq!([100, 1000, 2048, 8192].map(|asked| advised(asked, None)), expected);
    assert_eq!([advised(100, Some(128)), advised(600, Some(128))], [Some(Change::Memory(600 * MIB)), None]);
}

#[test]
fn a_peak_that_may_have_been_higher_is_advised_for_and_named_from_a_quarter_more() {
    let advised = |possible: u64| {
        let job = with(|job| {
            job.request.memory_bytes = Some(8 << 30);
            job.sample.memory.peak_possible_bytes = Some(possible * MIB);
        });
        (doubt_about_memory(&job).map(|bytes| bytes / MIB), of(&job)[0].change)
    };
    assert_eq!(
        [875, 876].map(advised),
        [(None, Some(Change::Memory(1100 * MIB))), (Some(876), Some(Change::Memory(1100 * MIB)))]
    );
}

#[test]
fn memory_is_raised_past_the_peak_and_lowered_only_for_a_real_saving() {
    let advised = |asked: u64, peak: u64| {
        let change = first(|job| {
            job.request.memory_bytes = Some(asked * MIB);
            job.sample.memory.peak_used_bytes = Some(peak * MIB);
        });
        change.map(|change| if let Change::Memory(bytes) = change { bytes / MIB } else { 0 })
    };
    assert_eq!(
        [advised(1000, 1000), advised(1000, 1001), advised(30, 64), advised(30, 65)],
        [None, Some(1300), None, Some(200)]
    );
    assert_eq!(
        [advised(2000, 880), advised(1999, 880), advised(356, 10), advised(355, 10)],
        [Some(1100), None, Some(100), None]
    );
    // With their headroom, these come to 4,096 MiB and to a little more.
    assert_eq!([advised(1, 3276), advised(1, 3277), advised(1, 3200)], [Some(4100), Some(5120), Some(4000)]);
}

#[test]
fn reused_files_are_named_from_a_quarter_of_the_peak() {
    let named = |cache: u64| {
        let job = with(|job| {
            job.request.memory_bytes = Some(8 << 30);
            job.sample.memory.peak_reused_cache_bytes = Some(cache * MIB);
        });
        matches!(of(&job)[0].finding, Finding::TooMuchMemory { reused_files: Some(_), .. })
    };
    assert_eq!([1, 175, 176].map(named), [false, false, true]);
}

#[test]
fn disk_is_multiplied_for_a_job_that_was_stopped_and_lowered_only_after_a_whole_measured_run() {
    let advised = |asked: u64, peak: u64, change: fn(&mut JobView)| {
        let change = first(|job| {
            job.request.disk_bytes = Some(asked * MIB);
            job.sample.disk.peak_bytes = Some(peak * MIB);
            change(job);
        });
        change.map(|change| if let Change::Disk(bytes) = change { bytes / MIB } else { 0 })
    };
    let whole = |asked, peak| advised(asked, peak, |_| {});
    assert_eq!([whole(1000, 1000), whole(1000, 1001), whole(1, 64), whole(1, 65)], [None, Some(1300), None, Some(200)]);
    assert_eq!([whole(1124, 10), whole(1123, 10)], [Some(100), None]);
    let evicted = |peak| {
        advised(1000, peak, |job| {
            job.eviction = Some(Action::Hold);
            job.verdict =
                Some(Verdict { rule: Rule::named("disk_limit"), action: Action::Hold, reason: String::new() });
        })
    };
    assert_eq!([1500, 1000].map(evicted), [Some(6144), Some(4000)]);
    assert_eq!(advised(1000, 1500, |job| job.eviction = Some(Action::Hold)), Some(1900));
    assert_eq!(advised(9000, 10, |job| job.from_ad = measured_for(60.0, None)), None);
}

#[test]
fn cpus_are_raised_from_a_quarter_more_and_lowered_to_what_was_used_or_waited_for() {
    let advised = |asked, used: f64, waited: f64| {
        let job = with(|job| {
            job.request.cpus = Some(asked);
            job.sample.cpu_seconds = Some(used * 3600.0);
            job.sample.pressure.memory_seconds = Some(waited * 3600.0);
        });
        of(&job).first().map(|advice| (advice.change.unwrap(), advice.worth))
    };
    assert_eq!([advised(4, 5.0, 0.0), advised(4, 5.25, 0.0)], [None, Some((Change::Cpus(6), 1.25))]);
    assert_eq!(
        [advised(8, 1.0625, 0.0), advised(8, 1.125, 0.0), advised(8, 2.0, 1.0)],
        [(1, 7.0), (2, 6.0), (4, 4.0)].map(|(cpus, worth)| Some((Change::Cpus(cpus), worth)))
    );
    assert_eq!([advised(7, 3.0, 0.0), advised(20, 8.5, 0.0)], [None, Some((Change::Cpus(11), 9.0))]);
    let thrashing = |job: &mut JobView| {
        job.request.cpus = Some(8);
        job.sample.memory.needed_bytes = Some(880 * MIB);
    };
    assert_eq!(changes(thrashing), [Some(Change::Memory(1100 * MIB))]);
}

#[test]
fn gpus_are_lowered_to_what_was_busy_with_headroom() {
    let advised = |count, utilization| {
        first(|job| job.sample.gpu = Some(GpuUse { count, utilization: Some(utilization), ..GpuUse::default() }))
    };
    assert_eq!(
        [advised(1, 0.049), advised(1, 0.05), advised(4, 0.3), advised(4, 0.5)],
        [Some(Change::Gpus(0)), None, Some(Change::Gpus(2)), None]
    );
}

#[test]
fn a_mount_is_worth_advice_for_a_long_wait_or_for_many_quick_operations() {
    let advised = |seconds, operations, wait, is_slow: bool| {
        let job = with(|job| {
            job.run_seconds = Some(seconds);
            job.request.cpus = Some(2);
            job.sample.cpu_seconds = Some(1.25 * seconds);
            job.sample.io.volumes = on_a_mount(operations, wait);
            job.slow_mounts.extend(is_slow.then(|| "/home".into()));
        });
        of(&job).first().map(|advice| (advice.change.is_some(), advice.worth))
    };
    assert_eq!(
        [advised(100.0, 1, 50.0, false), advised(100.0, 1, 20.0, true), advised(100.0, 1, 19.0, false)],
        [Some((true, 0.5)), Some((false, 0.2)), None]
    );
    assert_eq!([advised(10.0, 1, 5.0, false), advised(10.0, 1, 4.9, false)], [Some((true, 0.5)), None]);
    assert_eq!(
        [advised(200.0, 100_000, 0.0, true), advised(201.0, 100_000, 0.0, false), advised(100.0, 99_999, 0.0, false)],
        [Some((true, 0.2)), None, None]
    );
}

#[test]
fn remote_memory_matters_only_to_a_busy_job_that_has_run_for_long_enough() {
    let advised = |seconds: f64, busy: f64| {
        first(|job| {
            job.run_seconds = Some(seconds);
            job.sample.cpu_seconds = Some(busy * seconds);
            job.sample.numa.locality = Some(0.1);
        })
    };
    assert_eq!(
        [advised(100.0, 0.5), advised(100.0, 0.49), advised(10.0, 1.0)],
        [Some(Change::OneNumaNode), None, None]
    );
    let of_size = |mebibytes: u64, placed| {
        first(|job| {
            job.placed = placed;
            job.request.memory_bytes = Some(300 * MIB);
            job.sample.memory.peak_used_bytes = Some(mebibytes * MIB);
            job.sample.numa.locality = Some(0.1);
        })
    };
    assert_eq!([of_size(256, true), of_size(255, true), of_size(256, false)], [Some(Change::OneNumaNode), None, None]);
}

#[test]
fn each_wait_is_counted_once_over_the_measured_time_and_scaled_down_where_they_overlap() {
    let shares = |cpu: f64, measured: Option<f64>| {
        let job = with(|job| {
            job.run_seconds = Some(384.0);
            job.request.cpus = Some(2);
            job.sample.cpu_seconds = Some(cpu);
            job.sample.pressure =
                crate::model::Pressure { cpu_seconds: Some(24.0), memory_seconds: Some(48.0), io_seconds: Some(168.0) };
            job.sample.io.volumes = on_a_mount(1, 24.0);
            job.from_ad = measured.and_then(|seconds| measured_for(seconds, None));
        });
        time_spent(&job).iter().map(|time| (time.share * 64.0).round() as u32).collect::<Vec<_>>()
    };
    // In 64ths: computing; the waits for a CPU, memory, a disk and the mount; and idle.
    assert_eq!([shares(192.0, None), shares(672.0, None)], [[16, 2, 4, 8, 2, 32], [56, 1, 2, 4, 1, 0]]);
    assert_eq!([shares(0.0, Some(192.0)), shares(0.0, Some(1.0))], [[0, 4, 8, 16, 4, 32], [0, 6, 12, 24, 6, 16]]);
    assert_eq!(time_spent(&with(|job| job.run_seconds = Some(0.0))), []);
    assert_eq!(
        time_spent(&with(|job| job.sample.pressure.cpu_seconds = None)).pop().map(|time| time.on),
        Some(TimeUse::Unknown)
    );
}

#[test]
fn a_row_counts_advice_by_topic_and_a_job_with_no_time_holds_nothing() {
    let (job, mut tally) = (with(|job| job.run_seconds = Some(0.0)), Tally::new(Grouping::Group));
    (0..3)
        .for_each(|_| tally.add(&job, &[Finding::RemoteMemory { locality: 0.1 }.calls_for(Change::OneNumaNode, 1.0)]));
    let row = tally.rows().remove(0);
    assert_eq!((row.advice, row.core_hours), ([(Topic::Numa, 3)].into(), None));
}
