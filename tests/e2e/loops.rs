//! Jobs that go nowhere behind a growing log. The recorded traces have more of their honest look-alikes.

use slotguard_tests::{
    agent::{Agent, run},
    job::{Job, config},
    shell::{sh, write_script},
};

#[test]
fn a_crash_loop_and_a_deadlock_are_named_through_their_logs_and_a_script_that_polls_is_not() {
    let rule = "{ after = '9s', action = 'hold' }";
    let agent =
        Agent::start(&config(&format!("mode = 'enforce'\nrules = {{ crash_loop = {rule}, stalled = {rule} }}")));
    write_script("/tmp/fails", "echo 'no such input' >&2; exit 1");
    let polls =
        Job::start("job-polls", "until grep -qs done /tmp/absent; do echo waiting; sleep 1; done > /tmp/polls.log");
    let stalled = Job::start("job-stalled", "workload deadlock --heartbeat > /tmp/stalled.log");
    let fails = Job::start("job-fails", "while :; do /tmp/fails 2>> /tmp/fails.log || :; done");
    for (job, rule) in [(&fails, "crash_loop"), (&stalled, "stalled")] {
        let job = agent.wait_for_job(&job.id, |job| job["verdict"]["rule"] == rule);
        assert_eq!(job["verdict"]["action"], "report");
    }
    drop(fails);
    let crashes =
        Job::start("job-crashes", "ulimit -c 0; while :; do sh -c 'kill -SEGV $$' || :; done 2>> /tmp/crashes.log");
    let ended = agent.wait_for_end(&crashes.id);
    assert_eq!((&ended["verdict"]["rule"], &ended["eviction"]), (&"crash_loop".into(), &"hold".into()));
    assert!(!sh("slotguard history").contains(&polls.id));
}

#[test]
fn a_program_that_starts_itself_until_it_is_refused_is_named_as_a_chain() {
    let job = run("--tasks 80", "workload chain 2> /dev/null").job;
    let reason = job["verdict"]["reason"].as_str().unwrap_or_default();
    assert!(reason.contains("a chain of 64 or more processes") && reason.contains("last was workload"), "{job}");
    assert!(run("--tasks 80", "workload refusals 3").job["verdict"].is_null());
}

#[test]
fn a_search_whose_input_changes_is_no_crash_loop() {
    let agent = Agent::start(&config("rules.crash_loop.after = '6s'"));
    let searches = [
        Job::start("job-file", "cd /tmp; while :; do echo $((++i)) > in; grep -q x in || echo none >> out; done"),
        Job::start("job-pipe", "cd /tmp; while :; do echo $((++i)) | grep -q x || echo none >> out; done"),
    ];
    for search in &searches {
        agent.wait_for_job(&search.id, |job| job["run_seconds"].as_f64() > Some(6.0));
    }
    let same = Job::start("job-same", "cd /tmp; echo 1 > same; while :; do grep -q x same || echo none >> out; done");
    agent.wait_for_job(&same.id, |job| job["verdict"]["rule"] == "crash_loop");
    let history = sh("slotguard history");
    assert!(searches.iter().all(|job| !history.contains(&job.id)), "{history}");
}
