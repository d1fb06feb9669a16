//! Delays and disk figures on the pool, in emulated time.

use std::{
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

use slotguard_tests::{
    agent::Agent,
    pool::Pool,
    shell::{sh, succeeds, wait_until},
};

use super::seconds_until;

pub fn delays() {
    let agent = Agent::start("mode = 'enforce'");
    let pool = Pool::start("SLOTGUARD_ADS_PER_MINUTE =");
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

pub fn hard_cases() {
    let cases = [
        ("an empty sparse file of 10 GiB", "truncate -s 10G data"),
        ("100 MiB deleted and still open", "exec 7> data; rm data; head -c 100M /dev/zero >&7"),
        ("20 MiB under five names", "head -c 20M /dev/zero > data; for n in 1 2 3 4; do ln data $n; done"),
        ("100 MiB preallocated", "touch data; fallocate -n -l 100M data"),
    ];
    let (_agent, pool) = (Agent::start("mode = 'enforce'"), Pool::start(""));
    let ids = [0, 1, 2, 3].map(|n| {
        pool.submit(
            &format!("case{n}"),
            "request_disk = 1G",
            &format!("{}; ln -s $PWD /home/ada/at{n}; sleep 999", cases[n].1),
        )
    });
    wait_until("the jobs", || succeeds("ls /home/ada/at{0..3}"));
    sleep(Duration::from_secs(30));
    println!("\nKiB: SlotguardDiskUsage, DiskUsage, du");
    for (n, id) in ids.iter().enumerate() {
        let ads = sh(&format!(
            "condor_status -direct \"$(head -1 /var/log/condor/.startd_address)\" -constraint 'JobId == \"{id}\"' -af SlotguardDiskUsage DiskUsage"
        ));
        println!("{}: {ads} {}", cases[n].0, sh(&format!("du -sk /home/ada/at{n}/ | cut -f1")));
    }
}
