//! `make demo`. With `--keep`, the pool stays up with some jobs to look at.

use slotguard_tests::{
    agent::Agent,
    pool::Pool,
    scenario::{self, say},
};

fn main() {
    let keeps_running = std::env::args().any(|word| word == "--keep");
    say("starting the agent in enforce mode, and HTCondor with slotguard's drop-in");
    let listen = if keeps_running { "listen = '0.0.0.0:9765'" } else { "" };
    // An emulator takes minutes to reach the default cap.
    let agent = Agent::start(&format!("mode = 'enforce'\ntasks.max = 1000\nrules.hung.after = '90s'\n{listen}"));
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
