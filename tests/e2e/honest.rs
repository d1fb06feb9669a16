//! Heavy honest work on one CPU loses no fork and gets no verdict.

use serde_json::Value;
use slotguard_tests::agent::run;

/// `peak` shows that the work was as heavy as it was meant to be.
fn unharmed(peak: u64, script: &str) -> Value {
    unharmed_with("", peak, script)
}

/// The tree has a bomb's shape, and takes nine tenths of its cap.
fn unharmed_near_the_cap(peak: u64, script: &str) {
    unharmed_with(&format!("--tasks {}", peak * 10 / 9), peak, script);
}

fn unharmed_with(flags: &str, peak: u64, script: &str) -> Value {
    let run = run(flags, &format!("set -euo pipefail\n{script}"));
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
    unharmed_with(
        "--tasks 360",
        150,
        &meeting(64, &format!("cat > Makefile <<'END'\n{makefile}END\nmake -s -j64 N=1")),
    );
}

#[test]
fn a_merge_sort_of_511_shells() {
    let half = "half() { if (($1)); then half $(($1 - 1)) & half $(($1 - 1)) & wait; else . ./meet; fi; }; half 8";
    unharmed_near_the_cap(511, &meeting(256, half));
}

#[test]
fn a_sweep_of_four_nested_loops() {
    let sweep = "for a in 1 2 3; do (for b in 1 2 3; do (for c in 1 2 3 4; do (for d in 1 2 3 4 5; do (. ./meet) & \
                 done; wait) & done; wait) & done; wait) & done; wait";
    unharmed_near_the_cap(229, &meeting(180, sweep));
}

#[test]
fn recursion_in_python() {
    let program = "import os\nreader, writer = os.pipe()\nfor depth in range(5):\n    \
                   if all(os.fork() for _ in range(3)): break\nos.close(writer); os.read(reader, 1)\n\
                   try:\n    while True: assert os.wait()[1] == 0\nexcept ChildProcessError: os._exit(0)";
    unharmed_near_the_cap(364, &format!("exec python3 -S -c '{program}'"));
}

#[test]
fn recursion_in_c() {
    let program = "#include <sys/wait.h>\n#include <unistd.h>\nint ends[2], status;\n\
                   int grow(int depth) { for (int n = 0; depth && n < 2; n++) if (!fork()) _exit(grow(depth - 1));\n\
                   close(ends[1]); read(ends[0], &status, 1); while (wait(&status) > 0) if (status) return 1; return 0; }\n\
                   int main() { return pipe(ends) || grow(8); }";
    unharmed_near_the_cap(511, &format!("gcc -x c - <<< '{program}'; exec ./a.out"));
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
