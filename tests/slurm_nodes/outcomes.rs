//! An honest job cannot tell that slotguard is there, nor that it has failed or gone.

use slotguard_tests::{
    shell::{sh, wait_until},
    slurm::{Cluster, OUTPUT},
};

use crate::{
    cases::{CASES, MPI_PROGRAM},
    cluster, install, remove, wait_for_node,
};

/// The job's output, without its id, the times and the ids of its processes.
fn output(cluster: &Cluster, id: &str) -> String {
    let plain = format!(
        r"s/[0-9-]{{10}}T[0-9:.]+/TIME/g; s/job0*{id}\b/jobID/g; s/(JOB |STEP |StepId=){id}\b/\1ID/g; s/: +[0-9]+ (Killed|Terminated)/: PID \1/"
    );
    cluster.nodes[0].sh(&format!("cd {OUTPUT}; shopt -s extglob\ncat {id}?(_*) | sed -E '{plain}'"))
}

fn run_all(cluster: &Cluster) -> Vec<(String, String, String)> {
    let ids = CASES.map(|case| cluster.submit(case.name, &format!("--nodelist=exec1 {}", case.options), case.script));
    ids.into_iter().map(|id| (cluster.wait_for_end(&id), output(cluster, &id), id)).collect()
}

#[test]
fn each_script_ends_in_the_same_state_with_the_same_output() {
    let cluster = cluster();
    remove(&cluster);
    for node in &cluster.nodes {
        node.write("/tmp/sum.c", MPI_PROGRAM);
        node.sh("mpicc -o /usr/local/bin/sum /tmp/sum.c");
    }
    let bare = run_all(&cluster);
    install(&cluster, "");
    let guarded = run_all(&cluster);

    let mut faults = Vec::new();
    let journal = cluster.nodes[0].sh("slotguard history");
    for (case, (bare, guarded)) in CASES.iter().zip(bare.iter().zip(&guarded)) {
        println!("{:22}{}", case.name, guarded.0.replace('\n', " "));
        let is_as_meant = bare.0 == case.ends && bare.1.contains(case.prints);
        let was_seen = journal.split([' ', '_']).any(|word| word == guarded.2);
        if !is_as_meant || !was_seen || (&bare.0, &bare.1) != (&guarded.0, &guarded.1) {
            faults.push(format!(
                "{}, in the journal: {was_seen}\n  without: {bare:?}\n  with:    {guarded:?}",
                case.name
            ));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    cluster.wait_until_idle();
}

#[test]
fn jobs_run_and_no_node_drains_with_the_agent_hung_dead_or_removed() {
    let cluster = cluster();
    sh("scontrol update NodeName=exec1 Comment='Rack 7.'");
    install(&cluster, "wrapper.fail_closed = true");
    let node = &cluster.nodes[0];
    let targets = sh("slotguard pool targets");
    assert!(targets.contains("exec1:9765") && targets.contains("exec2:9765"), "{targets}");
    assert!(sh("curl -fsS exec2:9765/metrics").contains("slotguard_healthy 1"));
    assert!(node.sh("slotguard doctor").contains("ok  slurm accounting"));

    let lasting = cluster.submit("lasting", "-N 2", "srun sh -c 'until [ -e /home/ada/finish ]; do sleep 1; done'");
    wait_until("the lasting job", || node.sh("slotguard status").contains("ada"));
    let runs_a_job =
        || assert_eq!(cluster.wait_for_end(&cluster.submit("short", "-N 2", "srun true")), "COMPLETED|0:0");
    node.sh("systemctl kill --signal=STOP slotguard");
    runs_a_job();
    node.sh("systemctl kill --signal=KILL slotguard || :; systemctl stop slotguard");
    runs_a_job();
    wait_for_node(node, |shown| shown["problem"] == "the agent is not running");
    remove(&cluster);
    runs_a_job();
    assert_eq!(sh("sinfo -hNO Comment:"), "Rack 7.\n(null)");
    wait_for_node(node, |shown| shown["state"] == "without");
    cluster.nodes.iter().for_each(|node| _ = node.sh("touch /home/ada/finish"));
    assert_eq!(cluster.wait_for_end(&lasting), "COMPLETED|0:0");
    cluster.wait_until_idle();
}
