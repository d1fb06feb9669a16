//! Heavy honest work on one CPU loses no fork and gets no verdict.

use serde_json::Value;
use slotguard_tests::agent::run;

/// `peak` shows that the work was as heavy as it was meant to be.
fn unharmed(peak: u64, script: &str) -> Value {
    let run = run("", &format!("set -euo pipefail\n{script}"));
    assert_eq!(run.code, 0, "{}\n{}", run.job, run.stderr);
    assert_eq!((&run.job["verdict"], &run.job["forks"]["refused"]), (&Value::Null, &0.into()));
    assert!(run.job["forks"]["peak"].as_u64().unwrap() >= peak, "{}", run.job);
    run.job
}

/// Runs `command`, in which each call of `meet` waits until `count` of them do, however slowly they start.
fn meeting(count: u32, command: &str) -> String {
    format!(
        "mkfifo here gate; exec 3<> here 4<> gate; echo 'echo > here; read -r line < gate' > meet\n\
         {{ for _ in {{1..{count}}}; do read -ru 3; done; printf '\\n%.0s' {{1..{count}}} >&4; }} &\n{command}"
    )
}

#[test]
fn recursive_make() {
    let makefile = "ifeq ($(N),7)\nall:\n\t@. ./meet | cat\nelse\nall: a b\na b:\n\t@$(MAKE) N=$(word $(N),2 3 4 5 6 7)\nendif\n\
                    .PHONY: all a b\n";
    unharmed(150, &meeting(64, &format!("cat > Makefile <<'END'\n{makefile}END\nmake -s -j64 N=1")));
}

#[test]
fn thousands_of_short_commands() {
    let job = unharmed(2, "for _ in {1..1600}; do (:); done; for _ in {1..400}; do /bin/true; done");
    assert_eq!(job["forks"]["processes"], 2000);
}

#[test]
fn two_thousand_threads_and_a_thousand_workers() {
    unharmed(2001, "workload tasks 1000 2000");
}

#[test]
fn a_pool_of_pools() {
    unharmed(600, "workload tree 24 24");
}

#[test]
fn deep_recursion() {
    unharmed(150, "f() { if (($1)); then echo \"$(f $(($1 - 1)))\"; fi; }; f 150");
    // Each level keeps a second child too, until the deepest lets them all go.
    let comb = r"f() { if (($1)); then read -ru 3 | f $(($1 - 1)); else printf '\n%.0s' {1..200} >&3; fi; }";
    unharmed(400, &format!("mkfifo gate; exec 3<> gate; {comb}; f 200"));
}

#[test]
fn wide_xargs_pipelines() {
    unharmed(300, &meeting(128, "seq 128 | xargs -P 128 -n 1 sh -c '. ./meet | cat | wc -c' > /dev/null"));
}

#[test]
fn a_64_rank_mpirun() {
    unharmed(65, &meeting(64, "mpirun --oversubscribe --bind-to none -n 64 sh meet"));
}
