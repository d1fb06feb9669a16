//! What the agent itself costs.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use slotguard_tests::{
    agent::{Agent, EVERY_JOBS_SERIES},
    job::{Job, pattern},
    shell::{attempt, sh, succeeds, wait_until},
};

use super::cpu_time;

const MINUTE: Duration = Duration::from_secs(60);
/// In which every job on a full node has its deepest reading once.
const ROUND: Duration = Duration::from_secs(80);
const FILES: u64 = 1_000_000;

fn number(script: &str) -> f64 {
    sh(script).parse().unwrap()
}

fn heap_bytes(agent: &Agent) -> f64 {
    1024.0 * number(&format!("awk '/^RssAnon:/ {{ print $2 }}' /proc/{}/status", agent.pid()))
}

fn seconds_for(agent: &Agent, work: impl FnOnce()) -> f64 {
    let before = cpu_time(agent.pid());
    work();
    (cpu_time(agent.pid()) - before).as_secs_f64()
}

pub fn with_idle_jobs() {
    with_many_jobs(&[0, 256, 2560], "");
}

/// Each has new figures at each reading, as a job that works has.
pub fn with_active_jobs() {
    with_many_jobs(&[256], "2");
}

fn with_many_jobs(counts: &[usize], seconds_between_writes: &str) {
    let keys = "cpus = 1\nscratch = '/var/tmp/scratch/{id}'";
    sh("mkdir -p /var/tmp/scratch/job-{0..2559}");
    let agent = Agent::start(&format!(
        "{EVERY_JOBS_SERIES}mode = 'enforce'\nhtcondor.enabled = false\n{}",
        pattern("job", keys)
    ));
    drop(Job::shell("job-0"));
    println!(
        "\n{:>6}{:>12}{:>14}{:>10}{:>14}{:>12}{:>9}",
        "jobs", "% of a CPU", "resident MB", "maps MB", "wake-ups/s", "scrape ms", "series"
    );
    for (running, &jobs) in [0].iter().chain(counts).zip(counts) {
        sh(&format!(
            "workload idle-jobs /sys/fs/cgroup/jobs {running} {} {seconds_between_writes} > /dev/null 2>&1",
            jobs - running
        ));
        sleep(Duration::from_secs(if jobs == 0 { 10 } else { 40 }));
        let mut wake_ups = 0.0;
        let count_sleeps = format!(
            "bpftrace -e 'tracepoint:sched:sched_switch /pid == {} && args.prev_state & 3/ {{ @ = count(); }} \
             interval:s:{} {{ exit(); }}' | grep -oP '@: \\K.*'",
            agent.pid(),
            ROUND.as_secs()
        );
        let start = Instant::now();
        let busy = seconds_for(&agent, || wake_ups = number(&count_sleeps) / ROUND.as_secs_f64());
        let share = 100.0 * busy / start.elapsed().as_secs_f64();
        let mut metrics = String::new();
        let scrape = 1e3 * seconds_for(&agent, || metrics = agent.metrics());
        assert_eq!(metrics.matches("job_disk_usage_bytes{").count(), jobs);
        sleep(Duration::from_secs(7));
        let maps =
            number("bpftool map show | grep -oP 'memlock \\K[0-9]+' | awk '{ sum += $1 } END { print sum }'") / 1e6;
        // The ring buffers count among the maps.
        let sum_up = "/^[0-9a-f]+-/ { ring = /bpf-map/ } /^Rss:/ && !ring { sum += $2 } END { print sum }";
        let resident = number(&format!("awk '{sum_up}' /proc/{}/smaps", agent.pid())) * 1024.0 / 1e6;
        let series = metrics.lines().filter(|line| !line.starts_with('#')).count();
        let heap = heap_bytes(&agent) / 1e6;
        println!(
            "{jobs:6}{share:12.2}{resident:14.1}{maps:10.1}{wake_ups:14.1}{scrape:12.1}{series:9}   of it heap {heap:.1} MB"
        );
    }
    drop(agent);
    attempt("echo 1 > /sys/fs/cgroup/jobs/cgroup.kill; sleep 20; rmdir /sys/fs/cgroup/jobs/job-*");
}

pub fn with_many_files() {
    sh("mkdir -p /mnt/many; mount -t tmpfs -o nr_inodes=2M,size=1G none /mnt/many");
    sh(&format!("workload files /mnt/many {FILES}"));
    let du = number("workload timed 'du -s /mnt/many > /dev/null'") / 1e9;
    let agent = Agent::start(&format!("htcondor.enabled = false\n{}", pattern("job", "scratch = '/mnt/many'")));
    let empty = heap_bytes(&agent);
    let mut job = Job::shell("job-files");
    let walk = seconds_for(&agent, || {
        wait_until("the first walk", || {
            sleep(Duration::from_secs(5));
            agent.jobs().iter().any(|job| job["disk"]["files"].as_u64() >= Some(FILES))
        })
    });
    job.ask(&format!("workload keep-changing /mnt/many {FILES} &"));
    sleep(Duration::from_secs(10));
    let minute = seconds_for(&agent, || sleep(MINUTE));
    assert_eq!(agent.jobs()[0]["disk"]["method"], "events");
    println!("\n{FILES} files, 100 changing each second, in CPU seconds");
    println!("one du {du:.2}; du every 2 s for a minute {:.1}; the agent's first walk {walk:.2}", du * 30.0);
    println!("the agent for a minute {minute:.3}, which is {:.2}% of du's", 100.0 * minute / (du * 30.0));
    println!("bytes of memory for each file: {:.0}", (heap_bytes(&agent) - empty) / FILES as f64);
}

/// From the making of the job's cgroup, so the agent's work of finding and placing it counts. A shell stands in for the
/// starter, whose children the kernel holds.
pub fn start() {
    sh("cp /bin/bash /tmp/condor_starter");
    let _agent = Agent::start(&format!("mode = 'enforce'\n{}", pattern("job", "cpus = 1")));
    wait_until("the start keeper", || succeeds("pgrep -x start-keeper"));
    for (starter, command) in
        [("bash", "/bin/true"), ("/tmp/condor_starter", "/bin/true"), ("bash", "slotguard condor wrap /bin/true")]
    {
        let script = format!(
            "read -r; {starter} -c 'start=${{EPOCHREALTIME/.}}; job=/sys/fs/cgroup/jobs/job-$$; mkdir $job
             (echo $BASHPID > $job/cgroup.procs; exec {command}); echo $((${{EPOCHREALTIME/.}} - start))'"
        );
        let microseconds = [(); 5].map(|()| Job::start("outside", &script).ask(""));
        println!("{command} under {starter}: {microseconds:?} microseconds");
    }
    println!("the start keeper: {}", sh("grep RssAnon /proc/$(pgrep -x start-keeper)/status"));
}
