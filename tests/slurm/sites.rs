//! Setting a cluster up, and sites that differ from the usual.

use rustix::process::Signal;
use serde_json::Value;
use slotguard_tests::{
    agent::{Agent, CONFIG},
    fleet::as_user,
    pool::Pool,
    shell::{sh, wait_until},
    slurm::{BOMB, Cluster},
};

use crate::{finish, start_agent, waiting};

/// The names of the checks of Slurm that fail.
fn failing_checks() -> Vec<String> {
    let report: Value = serde_json::from_str(&sh(&format!("slotguard doctor --json --config {CONFIG} || :"))).unwrap();
    let checks = report["checks"].as_array().unwrap().iter().filter(|check| check["ok"] == false);
    checks.filter_map(|check| check["name"].as_str()?.strip_prefix("slurm ")).map(String::from).collect()
}

#[test]
fn doctor_names_what_a_bare_cluster_lacks_and_the_printed_lines_mend_it() {
    let cluster = Cluster::changed_by(
        "/^(JobContainerType|NamespaceType|TaskPlugin|JobAcctGather)/d; s/^PrologFlags.*/PrologFlags=Alloc/; s|proctrack/cgroup|proctrack/linuxproc|",
    );
    let agent = start_agent("mode = 'enforce'\ntasks = { max = 300, per_extra_cpu = 0 }");
    assert_eq!(
        (failing_checks().join(", "), agent.metric("healthy", &[])),
        ("cgroups, extern steps, scratch".into(), Some(0.0))
    );

    sh("slotguard slurm config >> /etc/slurm/slurm.conf");
    cluster.restart();
    agent.wait_until_healthy();
    assert_eq!(failing_checks(), ["scratch"]);
    assert_eq!(sh("slotguard slurm config | grep -vc '^#' || :"), "0");
    let bomb = cluster.submit("bomb", "", BOMB);
    cluster.wait_until_held(&bomb);
    cluster.wait_until_idle();
}

#[test]
fn without_extern_steps_a_job_ends_with_its_script_or_after_its_last_step() {
    let cluster = Cluster::changed_by("/^(JobContainerType|NamespaceType|PrologFlags)/d");
    let agent = start_agent("mode = 'enforce'");
    let batch = cluster.submit("batch", "", "srun workload tasks 20 0");
    let id = sh(&as_user(
        "ada",
        "salloc -Q -D /home/ada sh -c 'echo $SLURM_JOB_ID; for _ in 1 2; do srun workload tasks 20 0; sleep 3; done'",
    ));
    assert!(agent.wait_for_end(&batch)["forks"]["processes"].as_u64() > Some(20));
    assert_eq!(agent.wait_for_end(&id)["forks"]["processes"], 42);
}

#[test]
fn a_running_job_that_a_pattern_has_guarded_becomes_slurms() {
    let cluster = Cluster::get();
    let config = "mode = 'enforce'\ntasks = { max = 300, per_extra_cpu = 0 }\npatterns = [{ path = 'system.slice/*slurmstepd.scope/[js][0-9A-Zo]*' }]";
    let earlier = start_agent(&format!("{config}\nslurm.enabled = false"));
    let id = cluster.submit("old", "", &waiting());
    wait_until("the pattern's job", || {
        earlier.jobs().iter().any(|job| job["source"] == "pattern" && job["forks"]["limit"] == 300)
    });
    earlier.end_by(Signal::TERM);

    let agent = start_agent(config);
    agent.wait_for_job(&id, |job| job["source"] == "slurm" && job["forks"]["limit"] == 300 && job["gaps"][0].is_null());
    let limits =
        || sh("cd /sys/fs/cgroup/system.slice/*slurmstepd.scope; grep -rvx max --include=pids.max . | cut -d/ -f3-");
    wait_until("the pattern's limit to go", || limits() == "step_batch/user/pids.max:300");
    finish();
    assert_eq!((&*cluster.wait_for_end(&id), &agent.wait_for_end(&id)["source"]), ("COMPLETED|0:0", &"slurm".into()));
}

/// Only the guest with Slurm 24.11 has HTCondor.
#[test]
fn one_agent_guards_the_jobs_of_both_schedulers() {
    let (cluster, agent) = (Cluster::get(), Agent::start("mode = 'enforce'\ntasks.max = 300"));
    let pool = Pool::start("");
    let (of_htcondor, of_slurm) = (pool.submit("bomb", "", BOMB), cluster.submit("bomb", "", BOMB));
    assert!(pool.wait_until_held(&of_htcondor).contains("fork_bomb"));
    cluster.wait_until_held(&of_slurm);
    assert_eq!([&of_htcondor, &of_slurm].map(|id| agent.wait_for_end(id)["source"].clone()), ["htcondor", "slurm"]);
    agent.wait_until_healthy();
    // The two know this guest by different names.
    wait_until("both lists of nodes", || sh("slotguard pool status").ends_with("Nodes: 2 healthy"));
    drop(pool);
    sh("systemctl stop condor");
}
