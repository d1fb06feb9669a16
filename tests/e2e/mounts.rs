//! Operations and waits on real NFS and FUSE mounts, `io_storm`, and a mount that is slow for all.

use std::{thread::sleep, time::Duration};

use rustix::process::Signal;
use serde_json::Value;
use slotguard_tests::{
    agent::{Agent, run},
    job::{Job, config},
    mounts::Mount,
    shell::{sh, wait_until},
};

fn volume(job: &Value, mount: &str) -> Value {
    let mut volumes = job["io"]["volumes"].as_array().into_iter().flatten();
    volumes.find(|volume| volume["mount"] == mount).cloned().unwrap_or_default()
}

fn is_attached() -> bool {
    std::fs::read_dir("/sys/fs/bpf/slotguard")
        .unwrap()
        .flatten()
        .any(|build| build.path().join("probe-mounts").exists())
}

/// The emulator crashes if a path is looked up while the kernel attaches the probe, or detaches it.
fn while_stopped<T>(agent: &Agent, change: impl FnOnce() -> T) -> T {
    agent.signal(Signal::STOP);
    let outcome = change();
    agent.signal(Signal::CONT);
    sleep(Duration::from_secs(3));
    outcome
}

/// The mounts come after the agent has started, as an automounter's do.
fn counts_match_strace(mount: fn(&str) -> Mount, named: &str, has_a_server: bool) {
    let agent = Agent::start(&config(&format!("mounts = {{ ignore = ['/share'], watch = [{named}] }}")));
    assert!(!is_attached());
    let (watched, other) = while_stopped(&agent, || (mount("watched"), Mount::local("other")));
    wait_until("the probe", is_attached);
    let calls = |rounds| {
        let count = "strace -c -U calls,name -e trace=%file,getdents64 -o /dev/stdout";
        format!("{count} workload rounds {} {rounds} | sed -n 's/ *total//p'", watched.point)
    };
    let mut job = Job::shell("job");
    let [start_up, with_rounds] = [0, 100].map(|rounds| job.ask(&calls(rounds)).trim().parse::<f64>().unwrap());
    job.ask(&format!("workload rounds {0} 5; echo a > {0}/file; sleep 2", other.point));
    drop(job);

    let job = agent.wait_for_end("job");
    let (counted, uncounted) = (volume(&job, &watched.point), volume(&job, &other.point));
    let (operations, wait) = (counted["operations"].as_f64().unwrap(), counted["wait_seconds"].as_f64().unwrap());
    println!("strace {}, counted {operations}, waited {wait} s", with_rounds - start_up);
    assert!((operations / (with_rounds - start_up) - 1.0).abs() <= 0.02, "{counted}");
    assert!((wait > 0.0 || !has_a_server) && wait < job["run_seconds"].as_f64().unwrap() - 2.0, "{job}");
    assert!(uncounted["write_bytes"] == 2 && uncounted["operations"].is_null() && uncounted["wait_seconds"].is_null());
    while_stopped(&agent, || drop(watched));
    wait_until("the probe to go", || !is_attached());
}

#[test]
fn counts_on_nfs_match_strace() {
    counts_match_strace(Mount::nfs, "", true);
}

#[test]
fn counts_on_fuse_match_strace() {
    counts_match_strace(Mount::fuse, "", true);
}

#[test]
fn counts_on_a_named_mount_match_strace() {
    counts_match_strace(Mount::local, "'/mnt/wat*/'", false);
}

#[test]
fn a_storm_is_throttled_with_no_failed_call_and_git_status_is_left_alone() {
    let mount = Mount::nfs("busy");
    sh("cd /srv/busy; git init -q tree; cd tree; touch {1..300}; git add .");
    let agent = Agent::start(&config(
        "mode = 'enforce'\nplacement.enabled = false\n\
         rules.io_storm = { after = '12s', rate = 60, throttle_rate = 30, action = 'throttle' }",
    ));
    let git = Job::start("job-git", "cd /mnt/busy/tree; git status -s > /dev/null; sleep 999");
    agent.wait_for_job(&git.id, |job| volume(job, &mount.point)["operations"].as_u64() > Some(300));
    // It computes once its storm is over.
    let mut storm = Job::start("job-storm", "workload storm /mnt/busy 2 & read -r; kill $!; echo; workload threads 1");
    let job = agent.wait_for_job(&storm.id, |job| job["verdict"]["action"] == "throttle");
    assert!(job["verdict"]["reason"].as_str().unwrap().contains("a second on /mnt/busy"), "{job}");

    let totals = || {
        let job = agent.wait_for_job(&storm.id, |_| true);
        [&volume(&job, &mount.point)["operations"], &job["run_seconds"]].map(|total| total.as_f64().unwrap())
    };
    wait_until("the set rate", || {
        let (before, (), after) = (totals(), sleep(Duration::from_secs(8)), totals());
        (20.0..40.0).contains(&((after[0] - before[0]) / (after[1] - before[1])))
    });
    storm.ask("");
    agent.wait_for_job(&storm.id, |job| job["verdict"].is_null());
    wait_until("the cap to go", || storm.read("cpu.max").starts_with("max"));
    let verdicts = sh("slotguard history | grep -w verdict");
    assert!(verdicts.lines().count() == 1 && !verdicts.contains("job-git"), "{verdicts}");
}

/// Continued when dropped, since a job that waits for it cannot be killed.
struct StoppedServer;

impl StoppedServer {
    fn new() -> Self {
        sh("pkill -STOP -x bindfs");
        Self
    }
}

impl Drop for StoppedServer {
    fn drop(&mut self) {
        sh("pkill -CONT -x bindfs");
    }
}

#[test]
fn a_mount_that_most_jobs_wait_for_is_slow_and_no_job_is_blamed() {
    let mount = Mount::fuse("stuck");
    sh("cd /srv/stuck; mkfifo fifo; echo line | tee file > unread");
    let agent = Agent::start(&config(
        "mode = 'enforce'\nplacement.enabled = false\nrules.hung.after = '16s'\ngate.hung_jobs = 3",
    ));
    let scripts = [
        "read -r; stat /mnt/stuck/absent",
        "exec 3< /mnt/stuck/unread; echo; read -r; read -ru 3",
        "exec 3> /mnt/stuck/new; echo; read -r; exec 3>&-",
    ];
    let start = |(number, script)| Job::start(&format!("job-{number}"), &format!("{script} || :; sleep 999"));
    let mut jobs: Vec<Job> = scripts.into_iter().enumerate().map(start).collect();
    jobs[1..].iter_mut().for_each(|job| _ = job.answer());
    let others = [
        "ls /mnt/stuck > /dev/null; cat /mnt/stuck/fifo",
        "[ -e /mnt/stuck/file ]; sleep 999",
        "exec 3< /mnt/stuck/file; read -ru 3; read -r",
    ];
    let others: Vec<Job> = (3..).zip(others).map(start).collect();
    for job in &others {
        agent.wait_for_job(&job.id, |job| volume(job, &mount.point)["operations"].as_u64() > Some(0));
    }
    agent.wait_for_job("job-5", |job| volume(job, &mount.point)["read_bytes"] == 5);
    let stopped = StoppedServer::new();
    jobs.iter().for_each(|job| job.tell(""));

    wait_until("the notice", || sh("slotguard status").contains("/mnt/stuck (/srv/stuck) is slow: 3 of the 3 jobs"));
    assert_eq!(agent.metric("mount_slow", &["mount=\"/mnt/stuck\""]), Some(1.0));
    let waited = |job: &Value| volume(job, &mount.point)["wait_seconds"].as_f64().unwrap_or(0.0);
    for job in &jobs {
        let job = agent.wait_for_job(&job.id, |job| waited(job) > 19.0);
        assert!(
            job["verdict"].is_null() && job["advice"][0]["text"].as_str().unwrap().contains("slow for most"),
            "{job}"
        );
    }
    // Only two of the others are hung with no timer.
    wait_until("the node to close", || agent.metric("node_closed", &[]) == Some(1.0));
    // They sleep as long, on a FIFO, a timer and a pipe.
    others.iter().for_each(|job| assert!(waited(&agent.wait_for_job(&job.id, |_| true)) < 8.0, "{}", job.id));
    drop(stopped);
    wait_until("the notice to go", || !sh("slotguard status").contains("is slow"));
}

#[test]
fn a_report_names_each_mount_that_was_written_outside_scratch() {
    let _mount = Mount::local("home");
    let outside = |script| {
        let job = run("--scratch .", &format!("echo a > own; {script}")).job;
        let report = sh(&format!("slotguard report {}", job["id"]));
        (["/", "/mnt/home"].map(|mount| volume(&job, mount)["outside_scratch"].as_bool()), report)
    };
    let (flags, report) = outside("echo ab > /mnt/home/left");
    assert_eq!(flags, [Some(false), Some(true)]);
    assert!(report.contains("outside scratch on: /mnt/home (3 B") && report.contains("too short"), "{report}");
    assert_eq!(outside("echo a > /home/ada/left").0, [Some(true), None]);
}

#[test]
fn folders_of_one_export_that_are_mounted_apart_are_named_by_the_folder_that_holds_them() {
    let (mount, agent) = (Mount::nfs("homes"), Agent::start(&config("")));
    sh(&format!(
        "umount {}; for name in al bob; do mkdir -pm 777 /srv/homes/$name /homes/$name; \
         mount -t nfs -o vers=3,nolock 127.0.0.1:/srv/homes/$name /homes/$name; done",
        mount.point
    ));
    let mut job = Job::shell("job-bob");
    job.ask("head -c 1000 /dev/zero > /homes/bob/file");
    let names = |job: &Value| {
        let volumes = job["io"]["volumes"].as_array().into_iter().flatten();
        volumes.filter(|volume| volume["write_bytes"] == 1000).map(|volume| volume["mount"].clone()).collect::<Vec<_>>()
    };
    let view = agent.wait_for_job(&job.id, |job| !names(job).is_empty());
    sh("umount /homes/{al,bob}");
    assert_eq!(names(&view), ["/homes"]);
}

#[test]
fn a_wait_for_a_page_of_a_mapped_file_is_a_wait_for_its_mount() {
    let (mount, agent) = (Mount::nfs("mapped"), Agent::start(&config("")));
    sh("head -c 8M /dev/zero > /srv/mapped/table");
    let scan =
        "import mmap; table = mmap.mmap(3, 0, prot=mmap.PROT_READ); print(flush=True); input(); table[::4096]; print()";
    let mut job = Job::start("job-mapped", &format!("exec python3 -c '{scan}' 3< /mnt/mapped/table"));
    job.answer();
    sh("ip link set lo down");
    job.tell("");
    agent.wait_for_job(&job.id, |job| volume(job, &mount.point)["wait_seconds"].as_f64() > Some(10.0));
    let report: Value = serde_json::from_str(&sh("slotguard report job-mapped --json")).unwrap();
    sh("ip link set lo up");
    job.answer();
    let share =
        |on: &str| report["time"].as_array().unwrap().iter().find(|time| time["on"] == on).unwrap()["share"].as_f64();
    assert!(share("mount_wait") > Some(0.5) && share("disk_wait") < Some(0.1), "{report}");
}
