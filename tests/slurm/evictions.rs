//! What Slurm does with a job that slotguard has judged.

use serde_json::Value;
use slotguard_tests::{
    fleet::as_user,
    shell::{attempt, sh, wait_until},
    slurm::{BOMB, Cluster},
};

use crate::{finish, start_agent, waiting};

const CONFIG: &str = "mode = 'enforce'\ntasks = { max = 300, per_extra_cpu = 0 }\n";

#[test]
fn only_the_bomb_of_an_array_is_held_and_its_next_run_starts_afresh() {
    let (cluster, agent) = (Cluster::get(), start_agent(CONFIG));
    // The last task has the array's own number. It ignores SIGTERM, so it stays frozen for all of KillWait.
    let script = format!(
        "if [ $SLURM_ARRAY_TASK_ID$SLURM_RESTART_COUNT = 2 ]; then trap '' TERM; srun bash -c '{BOMB}'; fi; {}",
        waiting()
    );
    let array = cluster.submit("mixed", "--array=1-2", &script);
    let [honest, bomb] = [1, 2].map(|task| format!("{array}_{task}"));
    cluster.wait_until_held(&bomb);
    let first = agent.wait_for_end(&bomb);
    assert!(first["forks"]["peak"].as_u64() > Some(250) && first["eviction"] == "hold", "{first}");
    let output = cluster.output(&bomb);
    assert!(
        output.contains("slotguard on node: fork_bomb: ") && output.contains(&format!("`scontrol release {bomb}`")),
        "{output}"
    );
    assert!(cluster.queued(&bomb, "admin_comment").starts_with("slotguard ended run 1 on node: fork_bomb: "));
    assert!(
        cluster.runs(&bomb, "State,SystemComment").starts_with("REQUEUED|slotguard ended run 1 on node: fork_bomb: ")
    );
    assert!(cluster.with_sacct(&bomb, &format!("report {bomb}")).contains("Verdict fork_bomb: "));
    assert_eq!(
        cluster.runs(&bomb, "SystemComment").matches("slotguard ended").count(),
        1,
        "the next run's record has none"
    );
    assert!(cluster.with_sacct(&array, "history").contains("fork_bomb"));
    assert_eq!(cluster.queued(&honest, "State RestartCnt admin_comment"), "RUNNING|0|(null)");
    assert!(!cluster.output(&honest).contains("slotguard"));

    sh(&format!("{}; scontrol update JobId={bomb} StartTime=now", as_user("ada", &format!("scontrol release {bomb}"))));
    let second = agent.wait_for_job(&bomb, |job| job["state"] == "running" && job["started_at"] != first["started_at"]);
    assert!(second["verdict"].is_null() && second["forks"]["peak"].as_u64() < Some(5), "{second}");
    finish();
    assert_eq!([&honest, &bomb].map(|id| cluster.wait_for_end(id)), ["COMPLETED|0:0"; 2]);
    cluster.wait_until_idle();
}

#[test]
fn a_bomb_with_little_memory_is_held_as_a_bomb_and_the_sites_comments_stay() {
    let (cluster, _agent) = (Cluster::get(), start_agent("mode = 'enforce'"));
    let id = cluster.submit("small", "--mem=150M", &format!("{}; {BOMB}", waiting()));
    wait_until("the job's record", || cluster.runs(&id, "State") == "RUNNING");
    sh(&format!(
        "scontrol update JobId={id} AdminComment=JS1:H4sIAAAA; sacctmgr -i modify job jobid={id} set SystemComment='Ticket 7.'"
    ));
    finish();
    cluster.wait_until_held(&id);
    let record = cluster.runs(&id, "AdminComment,SystemComment");
    assert!(record.starts_with("JS1:H4sIAAAA|Ticket 7. slotguard ended run 1 on node: fork_bomb: "), "{record}");
    cluster.wait_until_idle();
}

#[test]
fn a_job_that_cannot_be_requeued_is_cancelled_with_the_reason() {
    let (cluster, agent) = (Cluster::get(), start_agent(CONFIG));
    let batch = cluster.submit("once", "--no-requeue", BOMB);
    let interactive = attempt(&as_user("ada", &format!("srun -D /home/ada -J live bash -c '{BOMB}'")));
    let told = String::from_utf8_lossy(&interactive.stderr);
    assert!(
        !interactive.status.success() && told.contains("fork_bomb: ") && told.contains("The job is cancelled."),
        "{told}"
    );
    for id in [sh("sacct -nPX -u ada --name live -o JobID"), batch.clone()] {
        assert!(cluster.wait_for_end(&id).starts_with("CANCELLED by 0"));
        assert_eq!(cluster.wait_for_final_figures(&id)["verdict"]["rule"], "fork_bomb");
        assert_eq!(cluster.runs(&id, "SystemComment").matches("fork_bomb: ").count(), 1);
        assert_eq!(agent.wait_for_end(&id)["eviction"], "hold");
    }
    assert!(cluster.output(&batch).contains("may not be requeued"));
    cluster.wait_until_idle();
}

#[test]
fn a_deadlock_is_held_and_a_sleeper_and_a_suspended_job_are_not() {
    let (cluster, agent) =
        (Cluster::get(), start_agent("mode = 'enforce'\nrules.hung = { after = '20s', action = 'hold' }"));
    let suspended = cluster.submit("suspended", "", "exec workload threads 1");
    agent.wait_for_job(&suspended, |_| true);
    sh(&format!("scontrol suspend {suspended}"));
    let (sleeper, stuck) =
        (cluster.submit("sleeper", "", "sleep 600"), cluster.submit("stuck", "", "workload deadlock"));
    cluster.wait_until_held(&stuck);
    assert!(cluster.output(&stuck).contains("Look for a deadlock"));
    assert_eq!(agent.wait_for_job(&sleeper, |job| !job["verdict"].is_null())["verdict"]["action"], "report");
    let job = agent.wait_for_job(&suspended, |job| job["suspended_seconds"].as_f64() > Some(20.0));
    assert_eq!((&job["verdict"], &*cluster.queued(&suspended, "State")), (&Value::Null, "SUSPENDED"));
}

#[test]
fn watch_mode_ends_nothing_and_an_admins_order_requeues_with_its_text_intact() {
    let (cluster, agent) = (Cluster::get(), start_agent("slurm.limit_tmp = true"));
    let id = cluster.submit("watched", "--tmp=1M", "head -c 120M /dev/zero > /tmp/data; sleep 600");
    agent.wait_for_job(&id, |job| job["verdict"]["action"] == "hold" && job["forks"]["limit"].is_null());
    assert_eq!((&*cluster.queued(&id, "State"), &*cluster.output(&id)), ("RUNNING", ""));
    sh(&format!(r#"slotguard evict {id} --reason "it's \"loud\" %s; JobId=1 \$(x)""#));
    wait_until("the job to wait again", || cluster.queued(&id, "State RestartCnt") == "PENDING|1");
    let output = cluster.output(&id);
    assert!(
        output.contains(r#"admin: it's "loud" %s; JobId=1 $(x)."#) && output.contains("The job is requeued."),
        "{output}"
    );
    assert!(cluster.runs(&id, "SystemComment").contains("admin: it`s `loud` %s; JobId=1 $(x) slotguard1{"));
    assert_ne!(cluster.queued(&id, "PriorityLong"), "0");
}
