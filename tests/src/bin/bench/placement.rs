//! Gains and delays that need several CPUs, and so are measured in emulated time.

use std::{
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

use slotguard_tests::{
    agent::Agent,
    job::{Job, pattern},
    pool::Pool,
    shell::{sh, succeeds, wait_until},
};

fn cpu_seconds(job: &Job) -> f64 {
    job.read("cpu.stat").split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1e6
}

fn seconds_until(mut holds: impl FnMut() -> bool) -> f64 {
    let start = Instant::now();
    while !holds() && start.elapsed().as_secs() < 60 {
        sleep(Duration::from_millis(20));
    }
    start.elapsed().as_secs_f64()
}

/// The owner rests for 25 s and works for 10, three times. The borrower could always use two CPUs.
pub fn lending() {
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
        for _ in 0..3 {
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
            worked / 30.0
        );
    }
}

pub fn pool() {
    let agent = Agent::start("mode = 'enforce'");
    let pool = Pool::start("");
    let script = "time { for _ in {1..20}; do slotguard condor wrap /bin/true; done; } 2>&1\ntime { for _ in {1..20}; do /bin/true; done; } 2>&1";
    let timed = pool.submit("timed", "", &format!("TIMEFORMAT=%R; exec 2>&1\n{script}"));
    pool.wait_until_completed(&timed);
    let [wrapped, bare] =
        [0, 1].map(|line| pool.output("timed").lines().nth(line).unwrap().parse::<f64>().unwrap() * 50.0);
    println!("\nstarting /bin/true in a job: {bare:.0} ms bare, {wrapped:.0} ms through the wrapper");

    let id = pool.submit("writer", "request_disk = 1G", "ln -sf $PWD /home/ada/scratch; sleep 999");
    wait_until("the job", || succeeds("test -e /home/ada/scratch") && !agent.jobs().is_empty());
    for mebibytes in [10, 30, 5, 20, 40] {
        sleep(Duration::from_millis(4300));
        fs::write("/home/ada/scratch/data", vec![0; mebibytes << 20]).unwrap();
        let start = Instant::now();
        seconds_until(|| {
            agent.wait_for_job(&id, |_| true)["disk"]["bytes"].as_u64().map(|bytes| bytes >> 20)
                == Some(mebibytes as u64)
        });
        let in_status = start.elapsed().as_secs_f64();
        seconds_until(|| {
            sh("condor_status -af 'SlotguardDiskUsage / 1024'").lines().any(|line| line == mebibytes.to_string())
        });
        println!(
            "a change to {mebibytes} MiB: in status after {in_status:.1} s, in condor_status after {:.1} s",
            start.elapsed().as_secs_f64()
        );
    }
}
