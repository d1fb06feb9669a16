//! Counts stay exact whichever hooks make them, and the dear ones are attached only while they are needed.

use rustix::process::Signal;
use serde_json::Value;
use slotguard_tests::{
    agent::{Agent, run_command},
    job::{Job, config},
    mounts::Mount,
    shell::{attempt, sh, succeeds, wait_until},
};

fn is_pinned(group: &str) -> bool {
    succeeds(&format!("ls /sys/fs/bpf/slotguard/*/probe-{group}"))
}

fn bytes_on(job: &Value, mount: &str) -> [u64; 2] {
    let volume = job["io"]["volumes"].as_array().into_iter().flatten().find(|volume| volume["mount"] == mount);
    ["read_bytes", "write_bytes"].map(|field| volume.and_then(|volume| volume[field].as_u64()).unwrap_or(0))
}

/// Ends the job's small calls, which must all have been counted once. If the kernel has skipped some, the job must say so.
#[track_caller]
fn assert_exact(agent: &Agent, mut job: Job, mount: &str) {
    let times: u64 = job.ask("").parse().unwrap();
    let has_skipped = || agent.metric("events_skipped_total", &["\"io\""]) > Some(0.0);
    agent.wait_for_job(&job.id, |view| bytes_on(view, mount)[0] >= times || has_skipped());
    let id = job.id.clone();
    drop(job);
    let ended = agent.wait_for_end(&id);
    let counted = bytes_on(&ended, mount);
    let is_a_lower_bound = ended["io"]["lower_bound"] == true && counted.iter().all(|&bytes| bytes <= times);
    assert!(counted == [times; 2] || (is_a_lower_bound && has_skipped()), "{times} on {mount}: {ended}");
}

fn small_calls(id: &str, before: &str, directory: &str) -> Job {
    Job::start(id, &format!("{before}; workload small-calls {directory}; read -r"))
}

#[test]
fn the_general_hooks_count_the_same() {
    let mount = Mount::local("general");
    sh("echo 'probes.general_io_hooks = true' > /tmp/general.toml");
    let run = run_command(&format!("--config /tmp/general.toml workload every-call {}", mount.point));
    assert_eq!(bytes_on(&run.job, &mount.point), [2047, 67479]);
    let report = sh("slotguard doctor --config /tmp/general.toml || true");
    assert!(report.contains("NO  io hooks            the general ones: probes.general_io_hooks"), "{report}");
}

#[test]
fn a_busy_volumes_slot_is_exact_and_is_empty_for_the_next_job() {
    let (mount, agent) = (Mount::local("busy"), Agent::start(&config("")));
    let slots = || sh("bpftool -j map dump pinned /sys/fs/bpf/slotguard/*/SLOT_OWNERS");
    let job = small_calls("job", ":", &mount.point);
    wait_until("a slot", || slots() != "[]");
    assert_exact(&agent, job, &mount.point);
    wait_until("no slot", || slots() == "[]");
    assert_eq!(
        sh("bpftool map dump pinned /sys/fs/bpf/slotguard/*/CPU_TOTALS | grep ^value | grep -c ': .*[1-9a-f]' || :"),
        "0"
    );
    assert!(!is_pinned("general_io"));
}

#[test]
fn later_kinds_are_exact_while_the_hooks_change_under_running_calls() {
    let (mount, agent) = (Mount::local("layers"), Agent::start(&config("")));
    let top = &mount.point;
    assert!(!succeeds("grep overlay /proc/filesystems") && !is_pinned("general_io"));
    sh(&format!("cd {top}; mkdir lower upper work overlay simple unknown; truncate -s 8M disk; mkfs.ext2 -q disk"));
    let throughout = small_calls("job-throughout", ":", top);

    // The job's own mount loads the module.
    let overlay = format!("{top}/overlay");
    let layers = format!("cd {top}; mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work none overlay");
    let job = small_calls("job-overlay", &layers, &overlay);
    wait_until("its own hooks alone", || is_pinned("own_io-ovl_write_iter") && !is_pinned("general_io"));
    assert_exact(&agent, job, &overlay);

    for (kind, command, is_known) in [("simple", "-t ramfs none", true), ("unknown", "-t ext2 disk", false)] {
        sh(&format!("cd {top}; mount {command} {kind}"));
        wait_until("the general hooks", || is_pinned("general_io"));
        let directory = format!("{top}/{kind}");
        let job = small_calls(&format!("job-{kind}"), ":", &directory);
        wait_until("one sort of hooks", || !is_pinned(if is_known { "general_io" } else { "own_io-*" }));
        assert_exact(&agent, job, &directory);
    }
    assert_exact(&agent, throughout, top);
    sh(&format!("cd {top}; umount overlay simple unknown"));
    let report = String::from_utf8(attempt("slotguard doctor").stdout).unwrap();
    assert!(report.contains("the general ones: ext2 is mounted") && report.contains("instructions more"), "{report}");
}

#[test]
fn a_device_number_that_is_used_again_starts_from_zero_under_its_own_name() {
    let (agent, mut job) = (Agent::start(&config("")), Job::shell("job-remounts"));
    let mut devices = Vec::new();
    for (name, bytes) in [("first", 1000), ("second", 50_000), ("first", 7)] {
        let point = format!("/mnt/{name}");
        sh(&format!("mkdir -p {point}; mount -t tmpfs none {point}"));
        devices.push(job.ask(&format!("head -c {bytes} /dev/zero > {point}/file; stat -c %d {point}")));
        sh(&format!("umount {point}"));
    }
    assert_eq!(devices, [&*devices[0]; 3]);
    let view = agent.wait_for_job(&job.id, |view| bytes_on(view, "/mnt/first")[1] >= 1007);
    assert_eq!(
        ["/mnt/first", "/mnt/second", "other"].map(|mount| bytes_on(&view, mount)[1]),
        [1007, 50_000, 0],
        "{view}"
    );
}

#[test]
fn calls_on_a_mount_that_came_before_its_hooks_make_the_counts_a_lower_bound() {
    let (agent, mut job) = (Agent::start(&config("")), Job::shell("job-early"));
    agent.wait_for_job(&job.id, |view| view["io"]["lower_bound"] == false && view["cpu_seconds"].is_number());
    agent.signal(Signal::STOP);
    job.ask("mkdir -p /mnt/early; mount -t ramfs none /mnt/early; echo unseen > /mnt/early/file; umount /mnt/early");
    agent.signal(Signal::CONT);
    agent.wait_for_job(&job.id, |view| view["io"]["lower_bound"] == true);
}
