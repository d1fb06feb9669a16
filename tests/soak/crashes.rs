//! The agent dies, or gives way to another version.

use std::{thread::sleep, time::Duration};

use rustix::process::Signal;
use slotguard_tests::{
    agent::Agent,
    job::{Job, pattern},
    shell::{sh, succeeds, wait_until},
};

fn config(keys: &str) -> String {
    format!("mode = 'enforce'\nhtcondor.enabled = false\n{keys}\n{}", pattern("job", "cpus = 1"))
}

fn counts(agent: &Agent, job: &Job) -> [u64; 2] {
    let view = agent.wait_for_job(&job.id, |view| view["placed"] == true);
    [&view["forks"]["processes"], &view["io"]["write_bytes"]].map(|count| count.as_u64().unwrap())
}

#[test]
fn fifty_kills_harm_no_job_and_lose_no_count() {
    let (config, mut random) = (config(""), fastrand::Rng::with_seed(7));
    let began = std::time::Instant::now();
    let mut agent = Agent::start(&config);
    let start_up = began.elapsed().as_millis() as u64;
    // Each line costs it one fork and 1,000 bytes.
    let mut honest = Job::start("job-honest", "while read -r; do (printf %1000s >> /tmp/honest); echo; done");
    let mut bomb = Job::start("job-bomb", "read -r; echo; exec workload bomb loop");
    counts(&agent, &bomb);
    let (first, cpus) = (counts(&agent, &honest), honest.read("cpuset.cpus"));
    for round in 0..50 {
        agent.end_by(Signal::KILL);
        honest.ask("");
        assert_eq!(
            [honest.read("pids.max"), honest.read("cpuset.cpus"), honest.read("cgroup.freeze")],
            ["4096", &cpus, "0"]
        );
        if round == 25 {
            bomb.ask("");
            wait_until("the gate to hold the bomb", || succeeds("pgrep -x workload && ! pgrep -x workload -r R,S,D"));
            assert_eq!(bomb.read("pids.peak"), "4096");
        }
        agent = Agent::spawn(&config);
        sleep(Duration::from_millis(random.u64(..start_up * 3 / 2)));
    }
    agent.end_by(Signal::KILL);
    let agent = Agent::start(&config);
    assert_eq!(counts(&agent, &honest), [first[0] + 50, first[1] + 50_000]);
    wait_until("the verdict", || {
        bomb.read("cgroup.events").contains("populated 0") && sh("slotguard history").contains("(hold) fork_bomb")
    });
    assert!(!sh("slotguard history").contains("job-honest"));
}

#[test]
fn another_build_of_the_probes_takes_over_with_the_counts() {
    let agent = Agent::start(&config(""));
    let mut job = Job::shell("job-a");
    counts(&agent, &job);
    job.ask("head -c 5000 /dev/zero > /tmp/before");
    agent.wait_for_job(&job.id, |view| view["io"]["write_bytes"] == 5000);
    let before = counts(&agent, &job);
    let (cpus, old) = (job.read("cpuset.cpus"), sh("ls /sys/fs/bpf/slotguard"));
    agent.end_by(Signal::TERM);
    let agent = Agent::start(&config("probes.max_jobs = 77\ntasks.max = 200"));
    let new = sh("ls /sys/fs/bpf/slotguard");
    assert!(new != old && new.lines().count() == 1, "{new}");
    assert_eq!(counts(&agent, &job), before);
    job.ask("head -c 70 /dev/zero > /tmp/after");
    let view = agent.wait_for_job(&job.id, |view| view["io"]["write_bytes"] == 5070);
    assert!(view["forks"]["processes"].as_u64() > Some(before[0]) && view["own_cpus"] == *cpus, "{view}");
    job.ask("workload bomb loop &");
    wait_until("the bomb to go", || {
        job.read("pids.current") == "1" && job.read("cgroup.events").contains("populated 0")
    });
}
