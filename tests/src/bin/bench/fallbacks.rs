//! What calls cost on a node that needs the dearer hooks.

use std::{thread::sleep, time::Duration};

use slotguard_tests::{
    agent::Agent,
    job::{Job, pattern},
    shell::sh,
};

const CALLS: [&str; 4] = ["write", "read", "pipe", "socket"];

pub fn calls() {
    let command = |call| format!("cd /var/tmp/fallbacks; setarch -R workload cost {call}");
    let outside = || CALLS.map(|call| sh(&command(call)).parse::<f64>().unwrap());
    sh("mkdir -p /var/tmp/fallbacks /mnt/simple; sync; sleep 40");
    let [_, bare] = [(); 2].map(|()| outside());
    println!("\n{:36}{}", "", CALLS.map(|call| format!("{call:>8}")).concat());
    let show = |what: &str, costs: [f64; 4]| {
        println!(
            "{what:36}{}",
            costs.iter().zip(bare).map(|(cost, bare)| format!("{:+8}", cost - bare)).collect::<String>()
        );
    };
    // Each with its config, and what a second job does.
    let cases = [
        ("general hooks", "probes.general_io_hooks = true", ":"),
        ("ramfs mounted", "", "mount -t ramfs none /mnt/simple"),
    ];
    for (what, keys, script) in cases {
        let job_keys = pattern("job-measured", "scratch = '/var/tmp/fallbacks'") + &pattern("job-other", "");
        let _agent = Agent::start(&format!("htcondor.enabled = false\n{keys}\n{job_keys}"));
        let (mut job, _other) = (Job::shell("job-measured"), Job::start("job-other", script));
        sleep(Duration::from_secs(20));
        show(&format!("{what}, in a job"), CALLS.map(|call| job.ask(&command(call)).parse().unwrap()));
        show(&format!("{what}, outside one"), outside());
        sh("! mountpoint -q /mnt/simple || umount /mnt/simple");
    }
}
