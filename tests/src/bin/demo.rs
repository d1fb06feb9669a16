//! `make demo`. With `--keep`, the pool stays up with some jobs to look at.

use slotguard_tests::{
    agent::{Agent, EVERY_JOBS_SERIES},
    fleet::Fleet,
    fleet_scenario,
    pool::Pool,
    scenario::{self, say},
    slurm::Cluster,
    slurm_scenario,
};

fn main() {
    let keeps_running = std::env::args().any(|word| word == "--keep");
    if std::env::var("GUEST_NODES").is_ok_and(|nodes| nodes != "0") {
        return on_several_hosts(keeps_running);
    }
    let listen = if keeps_running { "listen = '0.0.0.0:9765'" } else { "" };
    if std::env::args().any(|word| word == "--slurm") {
        return on_slurm(keeps_running, listen);
    }
    say("starting the agent in enforce mode, and HTCondor with slotguard's drop-in");
    // An emulator takes minutes to reach the default cap.
    let agent = Agent::start(&format!(
        "{EVERY_JOBS_SERIES}mode = 'enforce'\nhtcondor.peers_in_ads = true\ntasks.max = 1000\nrules.hung.after = '90s'\n{listen}"
    ));
    let pool = Pool::start("");
    scenario::play(&agent, &pool);
    if keeps_running {
        pool.submit("solver", "request_cpus = 2", "workload threads 2");
        pool.submit(
            "writer",
            "request_disk = 1G",
            "while :; do head -c $((RANDOM % 40))M /dev/zero > data; sleep 1; done",
        );
        pool.submit("stuck", "", "exec workload deadlock");
        say("the pool is up, and http://127.0.0.1:9765/metrics leads to it. Try `slotguard top`; `exit` ends it");
        std::process::Command::new("bash").arg("--login").status().expect("bash starts");
    }
}

fn on_several_hosts(keeps_running: bool) {
    say("installing the package on a central manager and on each execute node, and starting their pool");
    let fleet = Fleet::get();
    let monitoring = fleet.monitor();
    fleet_scenario::play(fleet, &monitoring);
    if keeps_running {
        say("the pool is up, and this is its access point. Try `slotguard pool status`; `exit` ends it");
        std::process::Command::new("bash").arg("--login").status().expect("bash starts");
    }
}

fn on_slurm(keeps_running: bool, listen: &str) {
    say("starting slurmdbd, slurmctld and slurmd, and the agent in enforce mode");
    let cluster = Cluster::get();
    let agent =
        Agent::start(&format!("{EVERY_JOBS_SERIES}htcondor.enabled = false\n{}{listen}", slurm_scenario::CONFIG));
    slurm_scenario::play(&agent, &cluster);
    if keeps_running {
        cluster.submit("solver", "--cpus-per-task=2", "workload threads 2");
        say("the cluster is up, and http://127.0.0.1:9765/metrics leads to it. Try `slotguard top`; `exit` ends it");
        std::process::Command::new("bash").arg("--login").status().expect("bash starts");
    }
}
