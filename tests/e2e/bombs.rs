//! Fork bombs are stopped at their task limit or their memory limit, and nothing of them is left.

use serde_json::Value;
use slotguard_tests::{
    agent::{Agent, run},
    job::{Job, pattern},
    shell::{sh, wait_until, write_script},
};

/// The soak tests run a bomb into the default cap, which takes an emulator a minute.
const CAP: u64 = 200;

fn reason(job: &Value) -> &str {
    assert_eq!(job["verdict"]["rule"], "fork_bomb", "{job}");
    job["verdict"]["reason"].as_str().unwrap()
}

fn stopped_at_the_cap(keys: &str, scripts: &[&str]) {
    let limits = pattern("", &format!("cpus = 1\ntasks = {CAP}"));
    let agent = Agent::start(&format!("mode = 'enforce'\nhtcondor.enabled = false\n{keys}{limits}"));
    for (number, script) in scripts.iter().enumerate() {
        write_script("/tmp/bomb", script);
        let mut bomb = Job::start(&format!("bomb{number}"), "read -r; echo; exec /tmp/bomb 2> /dev/null");
        wait_until("its cap", || bomb.read("pids.max") == CAP.to_string());
        bomb.ask("");
        let job = agent.wait_for_end(&bomb.id);
        assert!(reason(&job).contains(&format!("its limit of {CAP} tasks")), "{script}: {job}");
        assert!(bomb.is_gone(), "{script}");
    }
}

fn stopped(flags: &str, script: &str) -> Value {
    let run = run(flags, script);
    assert_eq!(run.code, 137, "{script}: {}\n{}", run.job, run.stderr);
    assert_eq!(sh("pgrep -cu ada || true; find /sys/fs/cgroup/slotguard -mindepth 1 -type d"), "0", "{script}");
    run.job
}

#[test]
fn c_bombs_are_stopped_also_in_a_sub_cgroup() {
    let hide = "d=/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup); mkdir -p $d/a/b; echo $$ > $d/a/b/cgroup.procs; \
                echo +pids | tee $d/{,a/}cgroup.subtree_control > /dev/null && workload bomb loop";
    let styles =
        ["workload bomb loop", "workload bomb sessions", "workload bomb binary", "workload bomb orphans", hide];
    stopped_at_the_cap("", &styles);
}

#[test]
fn shell_bombs_are_stopped_also_if_they_exec_themselves() {
    stopped_at_the_cap(
        "",
        &[
            ":(){ :|:& };:; sleep 300",
            "set -m; f(){ f & f & wait; }; f",
            "f(){ for _ in 1 2 3 4; do f & done; wait; }; f",
            "$0 & $0 & wait",
            "setsid $0 & setsid $0 & wait",
        ],
    );
}

#[test]
fn the_tracepoint_alone_stops_a_bomb() {
    stopped_at_the_cap("probes.disable = ['fork_gate']", &["workload bomb loop", ":(){ :|:& };:; sleep 300"]);
}

#[test]
fn a_slow_bomb_that_reaches_the_cap_is_a_bomb() {
    let job = stopped("--tasks 100", "workload bomb slow");
    assert!(reason(&job).contains("its limit of 100 tasks") && job["forks"]["peak"] == 100, "{job}");
}

fn stopped_out_of_memory(script: &str) {
    let job = stopped("--memory 32M", script);
    assert!(reason(&job).contains("used up its memory of 32.0 MiB"), "{job}");
}

#[test]
fn a_bomb_that_runs_out_of_memory_first_is_a_bomb() {
    stopped_out_of_memory("f(){ f & f & wait; }; f");
}

/// This needs the stack of a fork, which probes can read from Linux 5.15.
#[test]
fn a_bomb_that_runs_out_of_memory_while_its_tree_is_shallow_is_a_bomb() {
    stopped_out_of_memory("workload bomb loop");
}

#[test]
fn a_swarm_limit_stops_a_bomb_early_and_grows_with_cpus() {
    sh("echo 'rules.fork_bomb.swarm = 132' > /tmp/swarm.toml");
    let job = stopped("--cpus 2 --config /tmp/swarm.toml", "workload bomb binary");
    assert!(reason(&job).contains("2-CPU job is 164") && job["forks"]["peak"].as_u64() <= Some(512), "{job}");
    assert_eq!(job["forks"]["limit"], 4608);
}

#[test]
fn a_switch_to_enforce_judges_a_job_on_what_it_does_now() {
    let config = |mode| {
        let jobs = pattern("", "cpus = 1\ntasks = 100");
        let throttled = "[[overrides]]\nslots = ['slowed']\nrules.fork_bomb.action = 'throttle'";
        let slowed = pattern("slowed", "name = 'slowed'\ncpus = 1\ntasks = 100");
        format!("mode = '{mode}'\nhtcondor.enabled = false\n{throttled}{slowed}{jobs}")
    };
    let agent = Agent::start(&config("watch"));
    let mut jobs = ["held", "slowed"].map(Job::shell);
    for job in &mut jobs {
        agent.wait_for_job(&job.id, |_| true);
        job.ask("workload tree 2 2 2 2 2 2 2");
        wait_until("its verdict", || sh(&format!("slotguard history {}", job.id)).contains("fork_bomb"));
    }
    agent.reload(&config("enforce"));
    for job in &mut jobs {
        wait_until("its cap", || job.read("pids.max") == "100");
        job.ask("workload tree 2 2 2 2");
        let view = agent.wait_for_job(&job.id, |view| view["forks"]["processes"].as_u64() > Some(280));
        assert_eq!((&view["verdict"], &view["forks"]["refused"]), (&Value::Null, &0.into()), "{view}");
    }
    jobs[0].ask("workload bomb loop &");
    assert!(reason(&agent.wait_for_end("held")).contains("its limit of 100 tasks"));
}
