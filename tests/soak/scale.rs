//! Very many jobs, at once and in a row.

use slotguard_tests::{
    agent::Agent,
    job::{Job, pattern},
    shell::{sh, wait_until},
};

#[test]
fn ten_thousand_short_jobs_are_all_seen_and_leave_nothing() {
    let agent = Agent::start(&format!(
        "mode = 'enforce'\nhtcondor.enabled = false\nscrape_interval = '1s'\n{}",
        pattern("job", "cpus = 1")
    ));
    drop(Job::shell("job-first"));
    let after = |from: u32, count: u32| {
        for first in (from..from + count).step_by(1000) {
            sh(&format!("workload short-jobs /sys/fs/cgroup/jobs {first} 1000"));
        }
        wait_until("the series to go", || !agent.metrics().contains("job_id") && agent.map_entries().is_empty());
        // The agent returns free memory every five seconds.
        sh("sleep 7");
        let count = |command: &str| sh(&format!("cd /proc/{}; {command}", agent.pid())).parse::<u64>().unwrap();
        // The agent has more open now and then, as for the second in which it times the probes.
        let descriptors = (0..5).map(|_| count("sleep 1; ls fd | wc -l")).min().unwrap();
        (count("awk '/RssAnon/ { print $2 }' status"), descriptors)
    };
    let (warm, end) = (after(0, 1000), after(1000, 9000));
    println!("KiB and descriptors after 1,000 jobs: {warm:?}; after 10,000: {end:?}");
    assert!(end.1 == warm.1 && end.0 <= warm.0 + 2048, "{warm:?} {end:?}");
    assert_eq!(sh("slotguard history --limit 20000 | grep -c 'job-[0-9].* written 1 B'"), "10000");
}

#[test]
fn a_tree_of_nine_tenths_of_the_default_cap_is_a_suspicion_for_a_while_and_no_more() {
    let agent = Agent::start(&format!("mode = 'enforce'\nhtcondor.enabled = false\n{}", pattern("job", "cpus = 1")));
    let mut job = Job::shell("job-tree");
    wait_until("its cap", || job.read("pids.max") == "4096");
    job.ask("workload tree 2 2 2 2 2 2 2 2 13 &");
    agent.wait_for_job(&job.id, |view| view["swarming"] == true);
    job.ask("wait $!");
    let view = agent.wait_for_job(&job.id, |view| view["swarming"] == false);
    assert!(view["forks"]["peak"].as_u64() > Some(3686) && view["forks"]["refused"] == 0, "{view}");
    assert!(!sh("slotguard history").contains("fork_bomb"));
}

#[test]
fn a_job_past_the_maximum_is_capped_counted_and_named_in_the_log() {
    let agent = Agent::start(&format!(
        "mode = 'enforce'\nhtcondor.enabled = false\nprobes.max_jobs = 2\n{}",
        pattern("job", "cpus = 1")
    ));
    let jobs = ["job-a", "job-b", "job-c"].map(Job::shell);
    wait_until("every cap", || jobs.iter().all(|job| job.read("pids.max") == "4096"));
    wait_until("the metric", || agent.metric("jobs_unprobed", &[]) == Some(1.0));
    assert!(agent.log().contains("they hold 2 jobs (probes.max_jobs)"), "{}", agent.log());
}
