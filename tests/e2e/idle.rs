//! Idle time by cause.

use rustix::process::Signal;
use serde_json::Value;
use slotguard_tests::{
    agent::{Agent, EVERY_JOBS_SERIES},
    job::{Job, config, pattern},
    server::Server,
    shell::{attempt, sh, wait_until},
};

const PEER: &str = "127.0.0.1:8123";

fn report(id: &str) -> Value {
    serde_json::from_str(&sh(&format!("slotguard report {id} --json"))).unwrap()
}

fn time_on<'a>(report: &'a Value, on: &str) -> &'a Value {
    report["time"].as_array().unwrap().iter().find(|time| time["on"] == on).unwrap_or(&Value::Null)
}

fn share(report: &Value, on: &str) -> f64 {
    time_on(report, on)["share"].as_f64().unwrap_or(0.0)
}

#[test]
fn the_wait_that_holds_a_job_up_is_named_and_its_peer_is_shown_only_to_its_owner() {
    let (agent, _server) = (
        Agent::start(&config(&EVERY_JOBS_SERIES.replace(" }", ", peers.store = ['127.0.0.0/8'] }"))),
        Server::keeping_jobs_waiting(),
    );
    let mut holder = Job::start(
        "outside",
        "exec 3> '/tmp/held lock'; flock 3; rm -f /tmp/fifo; mkfifo /tmp/fifo; echo; exec sleep 999 4<> /tmp/fifo",
    );
    holder.answer();
    let heartbeat = "while sleep 30; do :; done &";
    let cases = [
        ("sleep", "timeout 999 sleep 999 | cat | cat".into()),
        ("sleep", "exec 7<> <(:); read -t 999 -u 7".into()),
        ("sleep", "workload mix 999 sleep=999000".into()),
        ("network", format!("{heartbeat} page=$(curl -s http://{PEER}/ | cat)")),
        ("network", "workload mix 999 network=999000".into()),
        ("network", "workload mix 999 network=999000 --manner epoll".into()),
        ("lock", format!("{heartbeat} flock '/tmp/held lock' true")),
        ("pipe", format!("{heartbeat} cat /tmp/fifo | cat")),
        ("suspended", "bash -c 'kill -STOP $$'; :".into()),
        ("unknown", "exec python3 -c 'import os; os.read(os.openpty()[0], 1)'".into()),
    ];
    let jobs: Vec<_> =
        cases.iter().zip(0..).map(|((_, script), number)| Job::start(&format!("job-{number}"), script)).collect();
    for ((cause, _), job) in cases.iter().zip(&jobs) {
        agent.wait_for_job(&job.id, |view| view["idle"]["now"] == *cause);
    }
    wait_until("the peer's share", || time_on(&report("job-3"), "network")["peer"] == PEER);
    assert_eq!(time_on(&report("job-6"), "lock")["file"], "/tmp/held lock");
    let waiting = agent.wait_for_job("job-3", |view| view["network"]["peers"][0]["slow"] == true);
    assert!(waiting["network"]["peers"][0]["wait_seconds"].as_f64() > Some(1.0), "{waiting}");
    wait_until("the advice", || sh("slotguard explain job-3").contains(&format!("for {PEER}, as other jobs")));
    assert!(
        sh("slotguard status").contains(&format!("{PEER} is slow")) && agent.log().contains(&format!("{PEER} is slow"))
    );

    let metrics = agent.metrics();
    assert!(!metrics.contains("127.0.0.1") && metrics.contains("slotguard_slow_peers 1"), "{metrics}");
    assert!(agent.metric("peer_wait_cpu_seconds_total", &["store"]) > Some(1.0), "{metrics}");
    assert!(agent.metric("idle_cpu_seconds_total", &["lock"]) > Some(1.0), "{metrics}");
    let sees = |user: &str, command: &str| {
        String::from_utf8_lossy(&attempt(&format!("setpriv --reuid {user} slotguard {command}")).stdout)
            .contains("8123")
    };
    assert!(sees("ada", "report job-3") && sees("ada", "report job-3 --html"));
    assert!(!["status", "status --json", "report job-3", "explain job-3"].iter().any(|command| sees("bob", command)));
}

#[test]
fn causes_and_the_timeline_outlast_a_restart_of_the_agent() {
    let (agent, job) = (Agent::start(&config("")), Job::start("job-sleeps", "sleep 999"));
    let asleep = |view: &Value| view["idle"]["seconds"]["sleep"].as_f64();
    let before = agent.wait_for_job(&job.id, |view| asleep(view) > Some(6.0));
    agent.end_by(Signal::TERM);
    let agent = Agent::start(&config(""));
    assert!(asleep(&agent.wait_for_job(&job.id, |_| true)) >= asleep(&before));
    assert_eq!(report(&job.id)["timeline"]["waiting"][3], "sleep");
    drop(job);
    agent.wait_for_end("job-sleeps");
    wait_until("no record of the job", || !sh("ls /run/slotguard/jobs").contains("profile"));
}

/// Each job prints how its own time went. What it leaves out is its start.
#[test]
fn each_share_of_a_mixed_job_is_within_five_points() {
    let keys = pattern("wide", "cpus = 4") + &pattern("pair", "cpus = 2");
    let (agent, _server) = (Agent::start(&(config("") + &keys)), Server::keeping_jobs_waiting());
    let mut worst = 0.0_f64;
    // An emulated CPU that computes delays the others' wake-ups, so only one job of a round does.
    for round in [
        &[
            ("job-all", 1.0, "workload mix 60 computing=700 sleep=1100 network=900 lock=500 pipe=800"),
            ("job-phases", 1.0, "workload mix 60 network=25000 sleep=15000 network=20000 --manner poll"),
        ][..],
        &[
            ("job-fine", 1.0, "workload mix 150 sleep=30 network=70 --manner epoll"),
            ("job-pipeline", 1.0, "workload mix 150 sleep=400 network=200 lock=400 | cat | cat"),
        ],
        &[("wide-serial", 4.0, "workload mix 60 computing=2000 network=1000")],
    ] {
        let mut jobs: Vec<_> = round.iter().map(|(id, _, script)| Job::start(id, script)).collect();
        for ((id, cpus, _), job) in round.iter().zip(&mut jobs) {
            let truth: Value = serde_json::from_str(&job.answer()).unwrap();
            agent.wait_for_end(id);
            let report = report(id);
            let of_the_run = |kind: &str| truth[kind].as_f64().unwrap_or(0.0) / report["run_seconds"].as_f64().unwrap();
            let expected = |on| match on {
                "computing" => of_the_run(on) / cpus,
                "unused" => of_the_run("computing") * (1.0 - 1.0 / cpus),
                _ => of_the_run(on),
            };
            for on in ["computing", "unused", "sleep", "network", "lock", "pipe", "unknown"] {
                let error = (share(&report, on) - expected(on)).abs();
                worst = worst.max(error);
                assert!(error <= 0.05, "{id}: {on} should be {:.3}: {}", expected(on), report["time"]);
            }
            let is_told_to_shrink = report["advice"].as_array().unwrap().iter().any(|advice| advice["topic"] == "cpu");
            assert!(!is_told_to_shrink, "{}", report["advice"]);
        }
    }
    println!("the largest error is {:.1} points", 100.0 * worst);

    let job = Job::start("pair-frozen", "workload spin 1 999 | cat");
    agent.wait_for_job(&job.id, |view| view["run_seconds"].as_f64() > Some(30.0));
    sh("echo 1 > /sys/fs/cgroup/jobs/pair-frozen/cgroup.freeze; sleep 30");
    let report = report(&job.id);
    let frozen = 30.0 / report["run_seconds"].as_f64().unwrap();
    for (on, expected) in [("suspended", frozen), ("computing", (1.0 - frozen) / 2.0), ("unused", (1.0 - frozen) / 2.0)]
    {
        assert!((share(&report, on) - expected).abs() <= 0.05, "{on} should be {expected:.3}: {}", report["time"]);
    }
    assert!(sh("slotguard report pair-frozen").contains("It was serial for the first"));
}
