//! A pilot's payloads, in sub-cgroups that the test makes. `tests/kinds/pilots.rs` has a real glidein.

use slotguard_tests::{
    agent::Agent,
    job::{Job, pattern},
    shell::{sh, succeeds, wait_until},
};

/// Starts a script in the background, in a sub-cgroup of that name.
fn start_payload(pilot: &mut Job, name: &str, script: &str) {
    let cgroup = format!("/sys/fs/cgroup/jobs/{}/{name}", pilot.id);
    pilot.ask(&format!(
        "mkdir {cgroup}; (set +e; echo 0 > {cgroup}/cgroup.procs; {script}) < /dev/null &> /tmp/{name}.log &"
    ));
}

#[test]
fn a_finite_tree_below_the_pilots_limit_finishes_and_a_bomb_is_killed_before_a_fork_is_refused() {
    let agent = Agent::start(&format!(
        "mode = 'enforce'\nhtcondor.enabled = false{}",
        pattern("job", "pilot = true\ntasks = 120")
    ));
    let mut pilot = Job::shell("job-pilot");
    agent.wait_for_job(&pilot.id, |job| job["forks"]["limit"] == 120);
    start_payload(
        &mut pilot,
        "threads",
        "exec python3 -Sc 'import _thread as t, time; [t.start_new_thread(time.sleep, (999,)) for _ in range(49)]; time.sleep(999)'",
    );
    agent.wait_for_job(&pilot.id, |job| job["forks"]["live"] == 51);
    // The 47 shells of a tree with 24 leaves, all alive at once.
    let tree = "cd /tmp; rm -f here gate; mkfifo here gate; exec 3<> here 4<> gate; \
        tree() { if (($1 > 1)); then tree $(($1 / 2)) & tree $(($1 - $1 / 2)) & wait; else echo >&3; read -ru 4; fi; }; \
        tree 24 & for _ in {1..24}; do read -ru 3; done; printf '\\n%.0s' {1..24} >&4; wait; echo finished";
    start_payload(&mut pilot, "tree", tree);
    wait_until("the tree's end", || {
        succeeds("grep finished /tmp/tree.log") || sh("slotguard history").contains("payload")
    });
    let job = agent.wait_for_job(&pilot.id, |job| job["forks"]["peak"].as_u64() > Some(90));
    assert_eq!((&*sh("cat /tmp/tree.log"), &job["payload_bombs"]), ("finished", &0.into()), "{job}");

    agent.wait_for_job(&pilot.id, |job| job["forks"]["live"] == 51);
    start_payload(&mut pilot, "bomb", "exec workload bomb loop");
    let job = agent.wait_for_job(&pilot.id, |job| job["payload_bombs"] == 1 && job["forks"]["live"] == 51);
    assert!(job["verdict"].is_null() && pilot.read("pids.events").starts_with("max 0"), "{job}");
}
