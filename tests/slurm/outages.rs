//! Jobs while the agent, slurmctld or slurmdbd is away.

use rustix::process::Signal;
use slotguard_tests::{
    shell::{sh, wait_until},
    slurm::{BOMB, Cluster},
};

use crate::{finish, start_agent, waiting};

const CONFIG: &str = "mode = 'enforce'\ntasks.max = 300\nslurm.min_job_age = '0s'";

#[test]
fn a_job_keeps_its_counts_through_a_crash_of_the_agent_while_slurmctld_is_down() {
    let (cluster, first) = (Cluster::get(), start_agent(CONFIG));
    let id =
        cluster.submit("lasting", "", &format!("srun workload tasks 20 0; srun bash -c 'echo ready; {}'", waiting()));
    wait_until("the second step", || cluster.output(&id).contains("ready"));
    let before = first.wait_for_job(&id, |job| job["forks"]["processes"].as_u64() > Some(22));
    sh("systemctl stop slurmctld");
    first.end_by(Signal::KILL);

    let agent = start_agent(CONFIG);
    wait_until("the cause", || sh("slotguard doctor || :").contains("Unable to contact slurm controller"));
    assert_eq!(agent.metric("healthy", &[]), Some(0.0));
    assert_eq!(sh("cat /sys/fs/cgroup/system.slice/*slurmstepd.scope/*/step_{batch,1}/user/pids.max"), "300\n300");
    sh("systemctl start slurmctld");
    agent.wait_until_healthy();
    let after = agent.wait_for_job(&id, |job| job["gaps"] == serde_json::json!([]));
    assert!(
        after["forks"]["processes"].as_u64() >= before["forks"]["processes"].as_u64() && after["adopted"] == false,
        "{after}"
    );
    finish();
    cluster.wait_for_final_figures(&id);
    assert_eq!(sh("slotguard history --json").matches(r#""event": "ended""#).count(), 1);
}

#[test]
fn a_bomb_stays_frozen_until_slurmctld_is_back_and_a_pardon_meanwhile_holds() {
    let (cluster, agent) = (Cluster::get(), start_agent(CONFIG));
    let bomb = cluster.submit("bomb", "", &format!("{}; {BOMB}", waiting()));
    let honest = cluster.submit("honest", "", "while :; do sleep 1; done");
    [&bomb, &honest].into_iter().for_each(|id| _ = agent.wait_for_job(id, |_| true));
    sh(&format!("systemctl stop slurmctld; slotguard evict {honest} --now --reason mistake"));
    finish();
    [&bomb, &honest]
        .into_iter()
        .for_each(|id| _ = agent.wait_for_job(id, |job| job["state"] == "frozen" && job["failures"][0].is_object()));
    sh(&format!("slotguard pardon {honest}"));
    agent.wait_for_job(&honest, |job| job["state"] == "running");
    sh("systemctl start slurmctld");
    cluster.wait_until_held(&bomb);
    assert_eq!((&*cluster.queued(&honest, "State RestartCnt"), &*cluster.output(&honest)), ("RUNNING|0", ""));
}

#[test]
fn figures_wait_for_slurmdbd_through_a_restart_of_the_agent() {
    let (cluster, first) = (Cluster::get(), start_agent(CONFIG));
    sh("systemctl stop slurmdbd");
    let id = cluster.submit("unseen", "", "workload peak 50 100; sleep 3");
    first.wait_for_end(&id);
    wait_until("the warning", || first.log().contains("wait for slurmdbd"));
    first.end_by(Signal::TERM);
    sh("systemctl start slurmdbd");
    wait_until("slurmdbd", || slotguard_tests::shell::succeeds("sacctmgr show cluster"));
    let _agent = start_agent(CONFIG);
    assert!(cluster.wait_for_final_figures(&id)["memory"]["peak_used_bytes"].as_u64() >= Some(50 << 20));
}
