//! A job that is not fully guarded is never silent, and `doctor` can prove a node.

use slotguard_tests::{
    agent::{Agent, CONFIG, EVERY_JOBS_SERIES},
    pool::Pool,
    shell::{attempt, sh, wait_until},
};

use crate::{
    ENFORCE,
    shell_job::{ShellJob, complaints},
};

const ACCESS_POINT: &str = "SCHEDD_NAME = ap@localhost";

#[track_caller]
fn assert_shown_everywhere(agent: &Agent, id: &str, kind: &str, cause: &str, fix: &str) {
    let job = agent.wait_for_job(id, |job| job["gaps"][0]["cause"].as_str().is_some_and(|own| own.contains(cause)));
    assert_eq!(job["gaps"][0]["kind"], kind);
    for text in [sh("slotguard status"), sh(&format!("slotguard explain {id}")), complaints()] {
        assert!([id, cause, fix].iter().all(|part| text.contains(part)), "{text}");
    }
    let kind = format!("kind=\"{kind}\"");
    assert_eq!([agent.metric("jobs_with_gap", &[&kind]), agent.metric("job_gap", &[&kind, id])], [Some(1.0); 2]);
}

#[test]
fn a_job_with_no_cgroup_is_shown_with_the_cause_and_the_fix() {
    let (agent, pool) = (Agent::start(&format!("{EVERY_JOBS_SERIES}{ENFORCE}")), Pool::start("BASE_CGROUP ="));
    let job = ShellJob::submit(&pool, "bare", "");
    assert_shown_everywhere(&agent, &job.id, "cgroup", "BASE_CGROUP is empty", "set BASE_CGROUP");
}

#[test]
fn a_later_file_that_overrules_the_drop_in_for_one_slot_type_is_found_by_what_it_does() {
    let agent = Agent::start(&format!("{EVERY_JOBS_SERIES}{ENFORCE}"));
    let slots = "SLOT_TYPE_1 = cpus=2\nNUM_SLOTS_TYPE_1 = 1\nSLOT_TYPE_2 = cpus=2\nNUM_SLOTS_TYPE_2 = 1";
    // It still names slotguard's attributes.
    let pool = Pool::around_drop_in(slots, "SLOT_TYPE_2_PREEMPT = ($(PREEMPT)) && TARGET.Owner =?= \"bob\"");
    let jobs =
        [1, 2].map(|slot| ShellJob::submit(&pool, &format!("on{slot}"), &format!("requirements = SlotID == {slot}")));
    assert_shown_everywhere(
        &agent,
        &jobs[1].id,
        "eviction",
        "overrules slotguard in PREEMPT",
        "systemctl reload condor",
    );
    assert_eq!(agent.metric("problem", &["policy"]), Some(1.0));
    assert!(complaints().contains("missing from PREEMPT on slot2@localhost\n"));
    jobs[0].assert_guarded(&agent, 210);

    sh("sed -i '/\"bob\"/d' /etc/condor/config.d/99-slotguard.conf; condor_reconfig");
    wait_until("the gap to close", || agent.metric("jobs_with_gap", &["eviction"]) == Some(0.0));
}

#[test]
fn a_job_that_finds_no_free_cpu_is_shown() {
    let (agent, pool) =
        (Agent::start(&format!("{EVERY_JOBS_SERIES}{ENFORCE}placement.reserved_cpus = '0'")), Pool::start(""));
    let job = ShellJob::submit(&pool, "wide", "request_cpus = 4");
    assert_shown_everywhere(&agent, &job.id, "cpus", "too few CPUs are free", "placement.reserved_cpus");
}

#[test]
fn the_exercise_proves_a_node_and_names_the_step_that_fails() {
    let exercise = |flags| {
        let output = attempt(&format!("slotguard doctor --config {CONFIG} --exercise {flags}"));
        let text = String::from_utf8(output.stdout).unwrap();
        let steps = text.lines().filter_map(|line| line.split_once("  exercise "));
        let steps: Vec<_> =
            steps.map(|(verdict, rest)| format!("{verdict} {}", rest.split(' ').next().unwrap())).collect();
        assert!(text.contains("ok  drop-in order"), "{text}");
        (output.status.code().unwrap(), steps.join(", "))
    };
    let agent = Agent::start(&format!("{EVERY_JOBS_SERIES}{ENFORCE}"));
    let pool = Pool::start(ACCESS_POINT);
    assert_eq!(exercise(""), (0, "ok job, ok found, ok counted, ok placed, ok advertised, ok removed".into()));
    assert_eq!(exercise("--schedd nowhere"), (1, "NO job".into()));
    wait_until("its job to go", || agent.jobs().is_empty() && sh("condor_q -allusers -af JobStatus").is_empty());

    drop(pool);
    let _pool = Pool::around_drop_in(ACCESS_POINT, "STARTD_CRON_SLOTGUARDRELAY_ARGS = --version");
    sh("pkill -u condor -f ads-per-minut[e]");
    let steps = "ok job, ok found, ok counted, ok placed, NO advertised, ok removed";
    assert_eq!(exercise("--user ada --schedd ap@localhost"), (1, steps.into()));
}
