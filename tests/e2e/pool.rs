//! The agent under real HTCondor daemons.

use rustix::process::Signal;
use serde_json::Value;
use slotguard_tests::{
    agent::{Agent, EVERY_JOBS_SERIES},
    pool::Pool,
    shell::{sh, succeeds, wait_for, wait_until},
};

const ENFORCE: &str = "mode = 'enforce'\ntasks = { max = 200, per_extra_cpu = 10 }\n";

#[test]
fn a_verdict_survives_a_restart_and_never_reaches_the_next_job() {
    let agent = Agent::start(ENFORCE);
    // So that the eviction waits for the relay.
    let pool = Pool::around_drop_in("", "SLOTGUARD_UNRELAYED =");
    // The first agent may have read the startd's settings before that change.
    agent.end_by(Signal::TERM);
    let agent = Agent::start(ENFORCE);
    let relay =
        wait_for("the relay", || Some(sh("pgrep -u condor -f ads-per-minut[e] || true")).filter(|pid| !pid.is_empty()));
    sh(&format!("kill -STOP {relay}"));
    let bomb = pool.submit("bomb", "request_cpus = 4", "workload bomb loop");
    let frozen = agent.wait_for_job(&bomb, |job| job["state"] == "frozen" && job["eviction"] == "hold");
    agent.end_by(Signal::KILL);

    let agent = Agent::start(ENFORCE);
    let next = pool.submit("next", "request_cpus = 4", "until [ -e /home/ada/next-seen ]; do sleep 1; done");
    agent.wait_for_job(&bomb, |job| job["verdict"] == frozen["verdict"]);
    // The relay publishes the verdict and is then stopped again, so the record goes stale on the slot.
    sh(&format!(
        "kill -CONT {relay}; until condor_status -af SlotguardVerdict | grep fork_bomb || ! pgrep workload; do :; done; kill -STOP {relay}"
    ));
    assert_eq!(
        pool.wait_until_held(&bomb),
        format!("Error from slot1_1@localhost: {}", frozen["verdict"]["reason"].as_str().unwrap())
    );
    let job = agent.wait_for_job(&next, |_| true);
    assert_eq!((&job["slot"], &job["verdict"]), (&frozen["slot"], &Value::Null));
    assert!(job["forks"]["peak"].as_u64() <= Some(2), "{job}");
    // Several of the startd's policy evaluations, which leave no trace to wait for.
    sh("sleep 5; touch /home/ada/next-seen");
    pool.wait_until_completed(&next);
    sh(&format!("kill -CONT {relay}"));
    assert!(!succeeds("pgrep workload"));
}

#[test]
fn identity_comes_from_the_startd_even_for_a_job_that_exits_at_once() {
    let agent = Agent::start(&format!("{EVERY_JOBS_SERIES}{ENFORCE}pilots.groups = ['glidein.*']"));
    let pool = Pool::start("");
    let forge = "rm -f .job.ad .machine.ad; echo 'Cpus = 64' | tee .machine.ad > .job.ad; sleep 300";
    let forger = pool.submit("forger", "request_cpus = 2\naccounting_group = glidein", forge);
    let job = agent.wait_for_job(&forger, |job| job["placed"] == true && job["forks"]["limit"] == 210);
    assert_eq!(
        (&job["request"]["cpus"], &job["group"], &job["pilot"]),
        (&2.into(), &"glidein.ada".into(), &true.into())
    );
    wait_until("one NUMA node", || {
        ["0-1", "2-3"].map(Value::from).contains(&agent.wait_for_job(&forger, |_| true)["numa"]["cpus"])
    });

    agent.signal(Signal::STOP);
    let quick = pool.submit("quick", "", "head -c 100000 /dev/zero > data");
    pool.wait_until_completed(&quick);
    agent.signal(Signal::CONT);
    wait_until("its totals", || {
        // The starter's child logs a line from inside the cgroup.
        let written = agent.metric("job_io_bytes_total", &[&format!("job_id=\"{quick}\""), "write"]);
        written.is_some_and(|bytes| (100_000.0..101_000.0).contains(&bytes))
    });
}

#[test]
fn requeue_sends_a_bomb_back_to_the_queue() {
    let _agent = Agent::start(&format!("{ENFORCE}rules.fork_bomb.action = 'requeue'"));
    let pool = Pool::start("");
    let bomb = pool.submit("bomb", "requirements = NumJobStarts =?= 0", "workload bomb loop");
    wait_until("the job to be idle again", || pool.job(&bomb, "JobStatus NumShadowStarts") == "1 1");
    wait_until("the bomb to go", || !succeeds("pgrep workload"));
}

#[test]
fn a_bomb_with_little_memory_is_held_as_a_bomb_and_one_large_process_is_not() {
    let _agent = Agent::start("mode = 'enforce'");
    let pool = Pool::start("MODIFY_REQUEST_EXPR_REQUESTMEMORY = RequestMemory");
    let [bomb, large] = [("bomb", "f(){ f & f & wait; }; f"), ("large", "workload spin 200 9")]
        .map(|(name, script)| pool.submit(name, "request_memory = 48\nrequirements = NumJobStarts =?= 0", script));
    let reason = pool.wait_until_held(&bomb);
    assert!(reason.contains("fork_bomb: the job used up its memory of 48.0 MiB"), "{reason}");
    wait_until("the OOM killer", || sh("slotguard history").contains(&format!("  {large}  ")));
    assert!(!sh(&format!("slotguard history {large}")).contains("fork_bomb"));
    wait_until("both to go", || !succeeds("pgrep -u ada"));
}

#[test]
fn watch_mode_on_static_slots_records_and_changes_nothing() {
    let agent = Agent::start("htcondor.poll_interval = '3s'\ntasks.max = 200");
    let pool = Pool::start("SLOT_TYPE_1 = cpus=1\nNUM_SLOTS_TYPE_1 = 4\nSLOT_TYPE_1_PARTITIONABLE = false");
    let bomb = pool.submit("bomb", "", "ulimit -u 300; workload bomb binary");
    let job = agent.wait_for_job(&bomb, |job| job["forks"]["refused"].as_u64() > Some(0) && !job["verdict"].is_null());
    assert_eq!(
        (&job["verdict"]["action"], &job["eviction"], &job["state"]),
        (&"hold".into(), &Value::Null, &"running".into())
    );
    assert!(!job["slot"].as_str().unwrap().contains('_'), "{job}");
    wait_until("the verdict in the slot ad", || succeeds("condor_status -af SlotguardVerdict | grep fork_bomb"));
    pool.wait_until_completed(&pool.submit("later", "", "true"));
    let cgroup = format!("/sys/fs/cgroup{}", job["cgroup"].as_str().unwrap());
    assert_eq!(
        sh(&format!(
            "cd '{cgroup}'; cat pids.max cgroup.freeze; {{ grep -s . cpuset.cpus; pgrep -c -r T workload; }} || true"
        )),
        "max\n0\n0"
    );
    assert_eq!(pool.job(&bomb, "JobStatus"), "2");
    assert_eq!(agent.metric("actions_total", &["fork_bomb", "hold", "watch"]), Some(1.0));
    sh(&format!("echo 1 > '{cgroup}/cgroup.kill'"));
}

/// Its start is held, limited and placed like any other, since its owner is not known yet.
#[test]
fn a_bomb_that_an_override_puts_in_watch_mode_runs_on_once_it_is_named() {
    let agent = Agent::start("mode = 'enforce'\ntasks.max = 100\n[[overrides]]\nowners = ['ada']\nmode = 'watch'");
    let pool = Pool::start("");
    let bomb = pool.submit("bomb", "", "ulimit -u 200; workload bomb binary");
    let job = agent.wait_for_job(&bomb, |job| job["forks"]["peak"].as_u64() > Some(150) && !job["verdict"].is_null());
    assert_eq!((&job["eviction"], &job["state"], &job["placed"]), (&Value::Null, &"running".into(), &false.into()));
    let cgroup = format!("/sys/fs/cgroup{}", job["cgroup"].as_str().unwrap());
    let limits =
        format!("cd '{cgroup}'; cat pids.max cgroup.freeze cpuset.cpus.effective; pgrep -c -r T workload || true");
    wait_until("every limit to be lifted", || sh(&limits) == "max\n0\n0-3\n0");
    let counted = ["watch", "enforce"].map(|mode| agent.metric("actions_total", &["fork_bomb", "hold", mode]));
    assert_eq!((counted, &*pool.job(&bomb, "JobStatus")), ([Some(1.0), Some(0.0)], "2"));
    sh(&format!("echo 1 > '{cgroup}/cgroup.kill'"));
}

/// A real job is moved to where other versions of HTCondor would have put it.
#[test]
fn a_job_is_unguarded_without_a_cgroup_and_found_in_the_other_layouts() {
    let agent = Agent::start(&format!("{ENFORCE}htcondor.poll_interval = '3s'\nscrape_interval = '1s'"));
    let pool = Pool::start("STARTER.BASE_CGROUP = elsewhere");
    let id = pool.submit("sleeper", "", "exec sleep 300");
    let job = agent.wait_for_job(&id, |job| job["state"] == "unguarded");
    assert_eq!((&job["owner"], &job["forks"]["live"]), (&"ada".into(), &Value::Null));

    let name = "_var_lib_condor_execute_slot1_1@localhost";
    for (cgroup, inner) in [
        (format!("/htcondor/condor{name}"), String::new()),
        (format!("/system.slice/condor.service/htcondor/{name}.slice"), format!("{name}.scope")),
    ] {
        sh(&format!("d=/sys/fs/cgroup{cgroup}/{inner}; mkdir -p $d; pgrep -u ada -x sleep > $d/cgroup.procs"));
        agent.wait_for_job(&id, |job| {
            job["cgroup"] == *cgroup && job["forks"]["limit"] == 200 && job["forks"]["live"] == 1
        });
    }
    sh("pkill -u ada -x sleep");
}
