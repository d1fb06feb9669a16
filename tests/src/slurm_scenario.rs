//! The demo on Slurm: an honest job beside a fork bomb and a disk filler. It checks what it shows.

use crate::{
    agent::Agent,
    mounts::Mount,
    scenario::{FINISH, say, show},
    server::Server,
    shell::{sh, wait_until},
    slurm::{BOMB, Cluster, OUTPUT},
};

/// An emulator takes minutes to reach the default limit of tasks.
pub const CONFIG: &str =
    "mode = 'enforce'\ntasks.max = 600\nslurm = { limit_tmp = true, min_job_age = '20s', store_peers = true }\n";

/// Gives the honest job and the filler.
pub fn play(agent: &Agent, cluster: &Cluster) -> [String; 2] {
    say("submitting an honest job, a fork bomb and a disk filler with sbatch");
    sh(&format!("rm -f {FINISH}"));
    let (_shared, _server) = (Mount::fuse("shared"), Server::keeping_jobs_waiting());
    let work = format!(
        "set -e; for n in {{1..300}}; do : > /mnt/shared/$n; done; echo done > /mnt/shared/result
        srun sh -c 'dd if=/dev/zero of=/tmp/data bs=1M count=64 && md5sum /tmp/data'
        exec 3<> /dev/tcp/127.0.0.1/8123; echo network 12000 >&3; read -rn 1 -u 3
        until [ -e {FINISH} ]; do : > /mnt/shared/1; sleep 1; done"
    );
    let honest = cluster.submit("honest", "--cpus-per-task=2 --mem=1G --tmp=200M", &work);
    let bomb = cluster.submit("bomb", "--mem=1G", BOMB);
    let filler = cluster.submit("filler", "--tmp=20M", "while :; do head -c 8M /dev/zero >> /tmp/log; done");

    say("waiting for the bomb to be stopped");
    let stopped = agent.wait_for_job(&bomb, |job| job["verdict"]["rule"] == "fork_bomb");
    show("slotguard status");
    assert!(stopped["forks"]["peak"].as_u64() <= stopped["forks"]["limit"].as_u64(), "{stopped}");

    say("Slurm holds the bomb and the filler. Their owner reads why in their output, and the admin in their records");
    [&bomb, &filler].into_iter().for_each(|id| cluster.wait_until_held(id));
    show("squeue -O JobID:6,Name:8,State:9,Reason:30");
    let outputs = show(&format!("grep -h slotguard {OUTPUT}/{{{bomb},{filler}}}"));
    assert!(outputs.contains("multiplying copies of one program") && outputs.contains("Try --tmp="), "{outputs}");
    let records = show(&format!("sacct -DX -j {bomb},{filler} -o JobID,State,SystemComment%-85"));
    assert!(records.contains("fork_bomb: ") && records.contains("disk_limit: "), "{records}");

    say("the honest job completes");
    let is_done = |job: &serde_json::Value| {
        job["run_seconds"].as_f64() > Some(30.0) && job["disk"]["bytes"].as_u64() >= Some(64 << 20)
    };
    assert!(agent.wait_for_job(&honest, is_done)["verdict"].is_null());
    show("slotguard status");
    sh(&format!("touch {FINISH}"));
    assert_eq!(cluster.wait_for_end(&honest), "COMPLETED|0:0");
    wait_until("no process of any job to be left", || sh("pgrep -cu ada || true") == "0");
    cluster.wait_until_idle();

    say("its owner asks Slurm's accounting what it should have requested");
    cluster.wait_for_final_figures(&honest);
    let report = show(&format!("sacct -j {honest} --json | slotguard report {honest} --ads -"));
    assert!(
        ["on /mnt/shared", "#SBATCH --mem=", "127.0.0.1:8123", "md5sum"].iter().all(|part| report.contains(part)),
        "{report}"
    );
    [honest, filler]
}
