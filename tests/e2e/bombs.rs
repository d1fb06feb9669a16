//! Fork bombs are stopped early, and nothing of them is left.

use slotguard_tests::{
    agent::{Run, run},
    shell::sh,
};

fn stopped(flags: &str, script: &str) -> (u64, Run) {
    let run = run(flags, script);
    assert_eq!(
        (run.code, &run.job["verdict"]["rule"]),
        (137, &"fork_bomb".into()),
        "{script}: {}\n{}",
        run.job,
        run.stderr
    );
    assert_eq!(sh("pgrep -cu ada || true; find /sys/fs/cgroup/slotguard -mindepth 1 -type d"), "0", "{script}");
    let peak = run.job["forks"]["peak"].as_u64().unwrap();
    println!("peak {peak:4}  {script}");
    (peak, run)
}

fn stopped_early(flags: &str, scripts: &[&str]) {
    let peaks: Vec<u64> = scripts.iter().map(|script| stopped(flags, script).0).collect();
    assert!(peaks.iter().all(|&peak| peak <= 512), "{peaks:?}");
}

#[test]
fn c_bombs_peak_at_512_tasks_or_fewer() {
    stopped_early(
        "",
        &["workload bomb loop", "workload bomb sessions", "workload bomb binary", "workload bomb orphans"],
    );
}

#[test]
fn shell_bombs_peak_at_512_tasks_or_fewer() {
    stopped_early(
        "",
        &[
            ":(){ :|:& };:; sleep 300",
            "set -m; f(){ f & f & wait; }; f",
            "f(){ for _ in {1..10}; do f & done; wait; }; f",
        ],
    );
}

#[test]
fn bombs_that_exec_themselves_peak_at_512_tasks_or_fewer() {
    stopped_early("", &["$0 & $0 & wait", "setsid $0 & setsid $0 & wait"]);
}

#[test]
fn a_sub_cgroup_is_no_hiding_place() {
    let hide = "d=/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/a/b; mkdir -p $d; echo $$ > $d/cgroup.procs";
    stopped_early("", &[&format!("set -e; {hide}; workload bomb loop")]);
}

#[test]
fn the_tracepoint_alone_stops_a_bomb() {
    sh("echo \"probes.disable = ['fork_gate']\" > /tmp/bare.toml");
    stopped_early("--config /tmp/bare.toml", &["workload bomb loop", ":(){ :|:& };:; sleep 300"]);
}

#[test]
fn a_slow_bomb_that_reaches_the_cap_is_a_bomb() {
    let (peak, run) = stopped("--tasks 100", "workload bomb slow");
    assert_eq!(peak, 100);
    assert!(run.job["verdict"]["reason"].as_str().unwrap().contains("its limit of 100 tasks"));
}

#[test]
fn thresholds_grow_with_cpus() {
    let (_, run) = stopped("--cpus 2", "workload bomb loop");
    assert!(run.job["verdict"]["reason"].as_str().unwrap().contains("2-CPU job is 164"), "{}", run.job);
    assert_eq!(run.job["forks"]["limit"], 4608);
}
