//! Writes and reads that fail or hang, and freezes and stops that are not slotguard's.

use std::{fs::File, io};

use rustix::{
    fs::{Mode, OFlags, open},
    process::Signal,
};
use slotguard_tests::{
    agent::{Agent, CONFIG, EVERY_JOBS_SERIES},
    job::{Job, pattern},
    shell::{attempt, sh, succeeds, wait_until},
};

fn config(keys: &str) -> String {
    format!("mode = 'enforce'\nhtcondor.enabled = false\n{keys}\n{}", pattern("job", "cpus = 1\nscratch = '/tmp/{id}'"))
}

/// A file that another hides until this is dropped.
struct Hidden {
    path: String,
    _pipe: Option<File>,
}

impl Hidden {
    fn behind(other: &str, path: String) -> Self {
        sh(&format!("mount --bind {other} {path}"));
        Self { path, _pipe: None }
    }

    /// Whoever reads or writes it waits. The pipe is full, so a write can only fail: none seems to have been applied.
    fn behind_a_pipe(path: String) -> Self {
        sh("rm -f /tmp/silent; mkfifo /tmp/silent");
        let mut pipe =
            File::from(open("/tmp/silent", OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty()).unwrap());
        assert_eq!(io::copy(&mut io::repeat(b'\n'), &mut pipe).unwrap_err().kind(), io::ErrorKind::WouldBlock);
        let mut hidden = Self::behind("/tmp/silent", path);
        hidden._pipe = Some(pipe);
        hidden
    }
}

impl Drop for Hidden {
    fn drop(&mut self) {
        attempt(&format!("umount -l {}", self.path));
    }
}

fn waits_at_the_pipe(agent: &Agent) -> bool {
    succeeds(&format!("for fd in /proc/{}/fd/*; do [ $fd -ef /tmp/silent ] && exit; done; false", agent.pid()))
}

#[test]
fn a_cpuset_that_fails_or_hangs_is_shown_and_tried_again_and_delays_no_other() {
    let agent = Agent::start(&config(EVERY_JOBS_SERIES));
    agent.signal(Signal::STOP);
    let [failing, hanging] = ["job-fails", "job-hangs"].map(Job::shell);
    let cpuset = |job: &Job| format!("/sys/fs/cgroup/jobs/{}/cpuset.cpus", job.id);
    sh("cd /sys/fs/cgroup; for d in . jobs; do echo +cpuset > $d/cgroup.subtree_control; done");
    let hidden = [Hidden::behind("/dev/full", cpuset(&failing)), Hidden::behind_a_pipe(cpuset(&hanging))];
    agent.signal(Signal::CONT);
    wait_until("the write to hang", || waits_at_the_pipe(&agent));

    let other = Job::shell("job-other");
    agent.wait_for_job(&other.id, |view| view["placed"] == true && view["own_cpus"] == *other.read("cpuset.cpus"));
    for (job, cause) in [(&failing, "No space left"), (&hanging, "no answer")] {
        let view = agent.wait_for_job(&job.id, |view| view["failures"][0]["change"] == "cpuset");
        assert!(view["placed"] == false && view["failures"].to_string().contains(cause), "{view}");
    }
    let doctor = String::from_utf8(attempt(&format!("slotguard doctor --config {CONFIG}")).stdout).unwrap();
    assert!(["change cpuset", "job-fails"].iter().all(|part| doctor.contains(part)), "{doctor}");
    assert_eq!(agent.metric("job_failed_change", &["job-fails", "\"cpuset\""]), Some(1.0));

    drop(hidden);
    for job in [&failing, &hanging] {
        let view = agent.wait_for_job(&job.id, |view| view["placed"] == true);
        assert_eq!((&view["own_cpus"], &view["failures"][0]), (&job.read("cpuset.cpus").into(), &().into()));
    }
}

#[test]
fn a_mount_table_that_cannot_be_read_delays_no_other_job() {
    let agent = Agent::start(&config(""));
    sh("mkdir -p /tmp/job-blocks /tmp/job-other");
    // It writes to a mount that only its own table names.
    let script = "read -r; echo; exec unshare -m bash -c 'mount -t tmpfs none /mnt; echo > /mnt/file; exec sleep 600'";
    let mut blocking = Job::start("job-blocks", script);
    agent.wait_for_job(&blocking.id, |view| view["placed"] == true);
    let _hidden = Hidden::behind_a_pipe(format!("/proc/{}/mountinfo", blocking.read("cgroup.procs")));
    blocking.ask("");
    wait_until("the read to hang", || waits_at_the_pipe(&agent));

    let mut other = Job::shell("job-other");
    agent.wait_for_job(&other.id, |view| view["placed"] == true);
    other.ask("head -c 3M /dev/zero > /tmp/job-other/data");
    agent.wait_for_job(&other.id, |view| view["disk"]["bytes"].as_u64() >= Some(3 << 20));
    sh("slotguard evict job-blocks --reason test --now");
    wait_until("the eviction", || blocking.is_gone());
}

#[test]
fn a_restart_a_pardon_and_release_undo_only_what_slotguard_did() {
    let config = config("rules.spinning = { after = '4s', action = 'throttle' }");
    let agent = Agent::start(&config);
    let stopped = Job::start("job-stopped", "kill -STOP $$");
    let suspended = Job::start("job-suspended", "until /bin/false; do :; done");
    wait_until("the throttle", || suspended.read("cpu.max") == "50000 100000");
    sh("echo 1 > /sys/fs/cgroup/jobs/job-suspended/cgroup.freeze");
    sh("slotguard pardon job-suspended");
    assert_eq!(suspended.read("cpu.max"), "max 100000");
    agent.end_by(Signal::KILL);

    let agent = Agent::start(&config);
    let pardoned = agent.wait_for_job(&suspended.id, |_| true);
    assert!(pardoned["verdict"].is_null() && pardoned["pardoned"] == true, "{pardoned}");
    drop(agent);
    assert_eq!([suspended.read("pids.max"), suspended.read("cgroup.freeze")], ["max", "1"]);
    assert_eq!(sh(&format!("ps -o state= -p {}", stopped.read("cgroup.procs"))), "T");
}

#[test]
fn what_was_done_to_a_job_while_run_was_full_is_undone_by_release() {
    // On a file system of its own, since the guest needs its own /run.
    sh("mkdir -p /run/slotguard; mount -t tmpfs -o size=1M none /run/slotguard");
    let agent = Agent::start(&config("tasks.max = 50"));
    sh("cat /dev/zero > /run/slotguard/filler || true");
    let job = Job::shell("job-unrecorded");
    wait_until("its limit", || job.read("pids.max") == "50");
    agent.wait_for_job(&job.id, |_| true);
    assert_eq!(sh("ls /run/slotguard/jobs | grep -c '^[0-9]' || true"), "0");
    agent.end_by(Signal::KILL);
    sh("slotguard release; umount -l /run/slotguard");
    assert_eq!(job.read("pids.max"), "max");
}

#[test]
fn a_cpu_that_comes_back_is_sampled_again() {
    let agent = Agent::start(&slotguard_tests::job::config(""));
    sh("echo 0 > /sys/devices/system/cpu/cpu3/online; echo 1 > /sys/devices/system/cpu/cpu3/online");
    let job = Job::start("job-returned", "taskset -p 8 $$ > /dev/null; while :; do :; done");
    agent.wait_for_job(&job.id, |job| job["numa"]["cpu_seconds"][1].as_f64() > Some(1.0));
}
