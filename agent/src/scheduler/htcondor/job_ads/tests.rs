//! Ads that real pools wrote on their default timers. `make job-ads` records them with `tests/advice/states.rs`.

use proptest::prelude::*;

use super::*;
use crate::{
    advice::{self, Tally, cluster::rank},
    model::{Grouping, Topic, UsageRow},
    scheduler::{htcondor::ad_lists::each_job, with_advice},
};

const VERSIONS: [u32; 2] = [23, 25];

fn file(version: u32, name: &str) -> String {
    std::fs::read_to_string(format!("{}/../tests/job_ads/{version}/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn jobs(text: &str) -> Vec<JobView> {
    let mut jobs = Vec::new();
    each_job(text.as_bytes(), |job| jobs.push(with_advice(job))).unwrap();
    jobs
}

/// The ads of the job with that program, with the lines of `changes` in the place of its own.
fn ads(version: u32, name: &str, program: &str, changes: &str) -> Vec<JobView> {
    let text = file(version, name);
    let text = if name == "queue.long" {
        text.replace("\n\n", &format!("\n{changes}\n\n"))
    } else {
        text.replace("\n*** ", &format!("\n{changes}\n*** "))
    };
    let found: Vec<_> = jobs(&text.replace("\n\n\n", "\n\n").replace("\n\n*** ", "\n*** "))
        .into_iter()
        .filter(|job| job.program.as_deref() == Some(program))
        .collect();
    assert!(!found.is_empty(), "{name} of version {version} lacks {program}");
    found
}

/// The same job from each version.
fn each_version(name: &str, program: &str, changes: &str) -> [JobView; 2] {
    VERSIONS.map(|version| ads(version, name, program, changes).remove(0))
}

fn lines(job: &JobView) -> Vec<&str> {
    job.advice.iter().filter_map(|advice| advice.submit.as_deref()).collect()
}

fn facts(job: &JobView) -> &AdFacts {
    job.from_ad.as_ref().unwrap()
}

fn usage(jobs: &[JobView]) -> UsageRow {
    let mut tally = Tally::new(Grouping::Owner);
    jobs.iter().for_each(|job| tally.add(job, &advice::of(job)));
    tally.rows().remove(0)
}

const WITHOUT_FINAL_FIGURES: &str = "SlotguardFinalUsage = undefined\nSlotguardJobUsage = undefined";

#[test]
fn a_peak_in_the_last_second_is_in_final_figures_and_no_others_lower_a_request() {
    for job in each_version("history", "late", "") {
        assert!(facts(&job).is_final && (400..410).contains(&(advice::peak_memory(&job).unwrap() >> 20)));
        assert_eq!(lines(&job), ["request_memory = 600M"]);
    }
    for version in VERSIONS {
        let id = ads(version, "history", "late", "").remove(0).identity.id.unwrap();
        let of_release = format!("SlotguardJobUsage = \"{{'version':1,'job':'{id}','seconds':44,'peak_used':1000}}\"");
        for changes in [
            WITHOUT_FINAL_FIGURES.into(),
            format!("{WITHOUT_FINAL_FIGURES}\n{of_release}"),
            "JobCurrentStartDate = 5".into(),
        ] {
            let job = ads(version, "history", "late", &changes).remove(0);
            assert!(!facts(&job).is_final && job.advice.is_empty(), "{changes}");
        }
    }
}

#[test]
fn a_peak_is_never_less_than_htcondor_saw_unless_slotguards_figures_are_final() {
    let changes = format!("{WITHOUT_FINAL_FIGURES}\nResidentSetSize_RAW = 12582912\nRequestMemory = 8192");
    let [older, newer] = each_version("history", "late", &changes);
    assert_eq!([&older, &newer].map(advice::peak_memory), [Some(12 << 30); 2]);
    assert_eq!([lines(&older), lines(&newer)], [vec![], vec!["request_memory = 15G"]], "only one has no cache in it");
}

#[test]
fn a_running_jobs_cpu_time_is_unknown_until_the_starter_has_updated_it_and_is_never_advised_on() {
    for version in VERSIONS {
        let start = ads(version, "queue.long", "running", "").remove(0).identity.started_at.unwrap();
        let after = |seconds, more: &str| {
            ads(version, "queue.long", "running", &format!("ServerTime = {}\n{more}", start + seconds)).remove(0)
        };
        let stale = after(780, "");
        let row = usage(std::slice::from_ref(&stale));
        assert!(stale.sample.cpu_seconds.is_none() && row.wasted_core_hours.is_none() && row.core_hours > Some(1.7));

        let updated = after(1700, "StatsLifetimeStarter = 900\nRemoteUserCpu = 1800.0\nRemoteSysCpu = 0.0");
        assert_eq!(
            (updated.average_cpus(), usage(std::slice::from_ref(&updated)).wasted_core_hours),
            (Some(2.0), Some(1.5))
        );
        let restarted =
            |seconds| after(seconds, "StatsLifetimeStarter = 900\nNumShadowStarts = 2\nRemoteUserCpu = 9.0");
        assert_eq!([21_000, 22_000].map(|seconds| restarted(seconds).sample.cpu_seconds.is_some()), [false, true]);
        assert!(stale.advice.is_empty() && updated.advice.is_empty());
    }
}

#[test]
fn time_in_which_a_job_could_not_run_is_not_its_waste() {
    for job in each_version("history", "suspended", "") {
        assert!(
            job.suspended_seconds > Some(10.0)
                && job.runnable_seconds() < job.run_seconds.map(|seconds| seconds - 10.0)
        );
    }
    for job in each_version("queue.long", "suspended", "") {
        assert!(facts(&job).status == QueueStatus::Suspended && job.suspended_seconds > Some(10.0));
    }
    // Of five hours, half an hour each went to its input and its output, and three to suspension.
    let changes = "RequestCpus = 8\nJobCurrentStartDate = 0\nJobCurrentStartExecutingDate = 1800\n\
        JobCurrentStartTransferOutputDate = 16200\nCompletionDate = 18000\nRemoteWallClockTime = 18000.0\n\
        LastRemoteWallClockTime = 18000.0\nCumulativeSuspensionTime = 10800\nRemoteUserCpu = 28800.0\nRemoteSysCpu = 0.0";
    for job in each_version("history", "suspended", changes) {
        let row = usage(std::slice::from_ref(&job));
        assert_eq!((lines(&job), row.core_hours, row.wasted_core_hours), (vec![], Some(8.0), Some(0.0)));
    }
    // The lease ran out forty minutes after the starter's last update.
    let lost = "StatsLifetimeStarter = 600\nLastRemoteWallClockTime = 3000.0\nRemoteWallClockTime = 3000.0\nRemoteUserCpu = 600.0";
    assert_eq!(each_version("history", "removed", lost).map(|job| usage(&[job]).wasted_core_hours), [Some(0.0); 2]);
    let never_began = "JobCurrentStartExecutingDate = undefined\nNumJobStarts = 0";
    assert_eq!(each_version("history", "removed", never_began).map(|job| usage(&[job]).core_hours), [None; 2]);
}

#[test]
fn a_parallel_job_holds_its_request_on_each_host() {
    for job in each_version("history", "parallel", "") {
        assert!(job.average_cpus().is_some_and(|cpus| (0.3..1.1).contains(&cpus)) && job.advice.is_empty(), "{job:?}");
        assert_eq!(usage(std::slice::from_ref(&job)).core_hours, job.run_seconds.map(|seconds| 2.0 * seconds / 3600.0));
    }
}

#[test]
fn a_job_that_ran_twice_is_one_job_in_the_history_and_in_the_epochs_and_is_sized_by_its_last_run() {
    for version in VERSIONS {
        let (whole, runs) = (ads(version, "history", "vacated", ""), ads(version, "epoch_history", "vacated", ""));
        let statuses: Vec<_> = runs.iter().map(|run| facts(run).status).collect();
        assert_eq!(statuses, [QueueStatus::Evicted, QueueStatus::Completed]);
        assert!(rank(&runs[0]) < rank(&runs[1]) && rank(&runs[1]) < rank(&whole[0]));
        for job in [&whole[0], &runs[1]] {
            assert!(facts(job).runs == 2 && facts(job).is_final && job.failed.is_none() && job.advice.is_empty());
            assert!(
                job.run_seconds.is_some_and(|seconds| (24.0..40.0).contains(&seconds))
                    && job.average_cpus() > Some(0.3)
            );
        }
        let [of_whole, of_runs] = [usage(&whole), usage(&runs)];
        assert_eq!((of_whole.jobs, of_runs.jobs), (1, 1));
        assert!((of_whole.core_hours.unwrap() - of_runs.core_hours.unwrap()).abs() < 30.0 / 3600.0);
    }
}

#[test]
fn the_epochs_give_each_finished_job_the_advice_that_the_history_does() {
    for version in VERSIONS {
        for program in ["late", "fitting", "failed", "released", "removed", "killed-then-removed", "suspended"] {
            let [whole, last_run] =
                ["history", "epoch_history"].map(|name| ads(version, name, program, "").pop().unwrap());
            assert_eq!((lines(&whole), whole.failed), (lines(&last_run), last_run.failed), "{program} on {version}");
        }
    }
}

#[test]
fn a_hold_tells_what_the_job_lacked_until_it_runs_again() {
    let killed = [each_version("queue.long", "killed", ""), each_version("history", "killed-then-removed", "")];
    for job in killed.iter().flatten() {
        assert_eq!((job.sample.memory.oom_kills, lines(job)), (Some(1), vec!["request_memory = 600M"]));
    }
    for job in each_version("queue.long", "filler", "") {
        let reason = job.verdict.as_ref().map(|verdict| &verdict.reason).unwrap();
        assert!(
            reason.starts_with("disk_limit: ") && reason.ends_with(&format!(" Try {}.", lines(&job)[0])),
            "{reason}"
        );
        assert!(job.sample.disk.peak_bytes >= Some(120 << 20));
    }
    let lacked = |changes: &str| each_version("queue.long", "released", changes).map(|job| advice::ran_out_of(&job));
    let of_release = "HoldReason = \"disk_limit: the job holds 2.0 GiB in its scratch directory\"";
    for (changes, topic) in [
        ("", None),
        (of_release, Some(Topic::Disk)),
        ("HoldReasonCode = 34\nHoldReason = \"Job has exceeded request_disk\"", Some(Topic::Disk)),
        ("HoldReasonCode = 34\nHoldReasonSubCode = 104", Some(Topic::Disk)),
        ("HoldReasonCode = 21\nHoldReasonSubCode = 102", Some(Topic::Memory)),
        ("HoldReasonCode = 21\nHoldReason = \"fork_bomb: the job used up its memory\"", None),
    ] {
        assert_eq!(lacked(changes), [topic; 2], "{changes}");
    }
    assert_eq!(lines(&each_version("queue.long", "released", of_release)[0]), ["request_disk = 6G"]);
    for job in each_version("history", "released", "LastHoldReasonCode = 34") {
        assert_eq!(lines(&job), ["request_memory = 100M"]);
    }
}

#[test]
fn a_job_that_failed_or_was_removed_says_so_and_is_advised_nothing_smaller() {
    for job in each_version("history", "failed", "") {
        assert_eq!((job.failed, facts(&job).status, lines(&job)), (Some(Failed::Code(2)), QueueStatus::Failed, vec![]));
    }
    for job in each_version("history", "removed", "") {
        assert_eq!((job.failed, facts(&job).status, lines(&job)), (None, QueueStatus::Removed, vec![]));
    }
}

#[test]
fn an_ad_that_was_cut_down_to_its_totals_gives_its_waste_and_advice_on_its_averages() {
    let text = "ClusterId = 8\nProcId = 0\nJobStatus = 4\nRemoteWallClockTime = 3600.0\nRemoteUserCpu = 1000.0\n\
        CumulativeRemoteUserCpu = 3600.0\nrequestcpus = 8\nRequestMemory = 4096\nResidentSetSize = 204800\n\
        RequestGpus = 1\nGPUsAverageUsage = 0.25";
    let (jobs, row) = (jobs(text), usage(&jobs(text)));
    assert_eq!(
        (lines(&jobs[0]), row.wasted_core_hours, row.wasted_gpu_hours),
        (vec!["request_cpus = 1"], Some(7.0), Some(0.75))
    );
    assert_eq!((row.measured_jobs, row.mount_operations, row.oom_kills), (0, None, None));
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn no_value_of_any_attribute_makes_a_figure_negative_or_not_a_number(
        name in proptest::sample::select(ATTRIBUTES.split(' ').filter(|name| !name.ends_with("Type")).collect::<Vec<_>>()),
        value in r#"0|-?[1-9][0-9]{0,25}(e[0-9]{1,2})?|"[a-z@:, .0-9]*"|undefined|true|\{\}"#,
        file_name in proptest::sample::select(&["history", "epoch_history"][..]),
    ) {
        let text = file(23, file_name);
        let first_ad = text.split_once("\n*** ").unwrap().0;
        let jobs = jobs(&format!("{first_ad}\n{name} = {value}"));
        prop_assert!(advice::wasted_cores(&usage(&jobs)) >= 0.0);
    }
}
