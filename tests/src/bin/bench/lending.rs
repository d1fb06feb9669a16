//! What lending gains and costs. It needs several CPUs, and so is measured in emulated time.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use slotguard_tests::{
    agent::Agent,
    job::{Job, pattern},
};

use super::seconds_until;

fn cpu_seconds(job: &Job) -> f64 {
    job.read("cpu.stat").split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1e6
}

/// The owner rests for 25 s and works for 10, twice. The borrower could always use two CPUs.
pub fn gain_and_loss() {
    println!(
        "\n{:10}{:>16}{:>24}   seconds until the owner has it back",
        "lending", "borrower, CPUs", "owner at work, CPUs"
    );
    for lending in [false, true] {
        let placement = format!("placement = {{ lending = {lending}, reserved_cpus = '2-3' }}");
        let _agent = Agent::start(&format!(
            "mode = 'enforce'\nhtcondor.enabled = false\n{placement}\n{}",
            pattern("job", "cpus = 1")
        ));
        let mut owner = Job::shell("job-owner");
        let borrower = Job::start("job-borrower", "workload threads 2");
        let (start, mut worked, mut delays) = (Instant::now(), 0.0, Vec::new());
        for _ in 0..2 {
            sleep(Duration::from_secs(25));
            owner.ask("workload threads 1 &");
            let (before, delay) = (cpu_seconds(&owner), seconds_until(|| borrower.read("cpuset.cpus").len() == 1));
            sleep(Duration::from_secs_f64((10.0 - delay).max(0.0)));
            worked += cpu_seconds(&owner) - before;
            owner.ask("kill $!");
            delays.push(delay);
        }
        println!(
            "{lending:10}{:16.2}{:24.3}   {delays:.2?}",
            cpu_seconds(&borrower) / start.elapsed().as_secs_f64(),
            worked / 20.0
        );
    }
}
