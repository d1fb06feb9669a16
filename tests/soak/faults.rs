//! The machine around the agent goes wrong.

use rustix::process::Signal;
use slotguard_tests::{
    agent::Agent,
    job::{Job, pattern},
    shell::{sh, wait_until},
};

fn config(keys: &str) -> String {
    format!("mode = 'enforce'\nhtcondor.enabled = false\n{keys}\n{}", pattern("job", "cpus = 1"))
}

#[test]
fn a_full_state_disk_costs_journal_entries_and_nothing_else() {
    sh(
        "mkdir -p /var/lib/slotguard; mount -t tmpfs -o size=64K none /var/lib/slotguard; cat /dev/zero > /var/lib/slotguard/filler || true",
    );
    let agent = Agent::start(&config(""));
    for (id, is_recorded) in [("job-lost", false), ("job-kept", true)] {
        let job = Job::shell(id);
        agent.wait_for_job(id, |_| true);
        sh(&format!("slotguard evict {id} --reason test --now"));
        wait_until("the eviction", || job.read("cgroup.events").contains("populated 0"));
        wait_until("the journal", || {
            agent.metric("journal_errors_total", &[]) == Some(2.0)
                && sh("slotguard history").contains(id) == is_recorded
        });
        sh("rm -f /var/lib/slotguard/filler");
    }
    sh("umount -l /var/lib/slotguard");
}

#[test]
fn a_state_disk_that_fills_in_mid_line_leaves_every_line_whole() {
    sh("mkdir -p /var/lib/slotguard; mount -t tmpfs -o size=64K none /var/lib/slotguard");
    let agent = Agent::start(&config(""));
    let end = |id: &str| {
        let job = Job::shell(id);
        agent.wait_for_job(id, |_| true);
        drop(job);
        wait_until("its end", || agent.jobs().is_empty());
    };
    end("job-first");
    agent.wait_for_end("job-first");
    // What is left of the journal's last page takes a part of a line.
    sh("cat /dev/zero > /var/lib/slotguard/filler || true");
    let lost = || agent.metric("journal_errors_total", &[]) > Some(0.0);
    assert!((0..10).any(|number| {
        end(&format!("job-{number}"));
        lost()
    }));
    sh("rm /var/lib/slotguard/filler");
    end("job-last");
    agent.wait_for_end("job-last");
    let journal = sh("cat /var/lib/slotguard/journal.jsonl; umount -l /var/lib/slotguard");
    assert!(journal.lines().all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok()), "{journal}");
}

#[test]
fn a_clock_jump_gives_no_verdict_and_stops_no_reading() {
    let agent = Agent::start(&config("rules.hung.action = 'hold'"));
    let mut job = Job::shell("job-a");
    for (round, jump) in (1..).zip(["+1 year", "-2 years", "+1 year"]) {
        sh(&format!("date -s '{jump}'; sleep 3"));
        job.ask("/bin/true");
        assert!(
            agent.wait_for_job(&job.id, |view| view["forks"]["processes"].as_u64() >= Some(round))["verdict"].is_null()
        );
    }
}

#[test]
fn jobs_are_found_after_the_ring_buffer_overflows() {
    let agent = Agent::start(&config(""));
    drop(Job::shell("job-first"));
    agent.signal(Signal::STOP);
    sh(
        "cd /sys/fs/cgroup/jobs; for _ in 1 2 3 4; do mkdir job-{1..1000}; for d in job-*; do echo $$ > $d/cgroup.procs; done; echo $$ > ../cgroup.procs; rmdir job-*; done",
    );
    let job = Job::shell("job-last");
    agent.signal(Signal::CONT);
    agent.wait_for_job(&job.id, |view| view["placed"] == true);
    assert!(agent.metric("events_lost_total", &["jobs"]) > Some(0.0));
    drop(job);
    wait_until("the maps to empty", || agent.map_entries().is_empty());
}

#[test]
fn cgroups_that_vanish_in_mid_read_leave_nothing() {
    let agent = Agent::start(&config(""));
    drop(Job::shell("job-first"));
    sh(
        "cd /sys/fs/cgroup/jobs; for n in {1..300}; do mkdir job-$n; (echo 0 > job-$n/cgroup.procs; sleep 0.0$((n % 9))); rmdir job-$n; done",
    );
    wait_until("the maps to empty", || agent.map_entries().is_empty());
    wait_until("the records to go", || sh("ls /run/slotguard/jobs | grep -c '[0-9].json' || true") == "0");
    assert!(agent.jobs().is_empty() && !agent.log().contains("WARN"), "{}", agent.log());
}

#[test]
fn a_reused_cgroup_passes_on_no_verdict_and_no_count() {
    let agent = Agent::start(&config(""));
    let first = Job::start("job-a", "head -c 1M /dev/zero > /tmp/data; workload spin 1 2; sleep 999");
    agent.wait_for_job(&first.id, |view| view["cpu_seconds"].as_f64() > Some(1.0));
    sh("slotguard evict job-a --reason test --now");
    wait_until("its end", || agent.jobs().is_empty());
    sh("(echo 0 > /sys/fs/cgroup/jobs/job-a/cgroup.procs; exec sleep 999) &> /dev/null &");
    let next = agent.wait_for_job(&first.id, |view| view["placed"] == true);
    assert_eq!(
        (&next["state"], &next["verdict"], &next["io"]["write_bytes"]),
        (&"running".into(), &().into(), &0.into())
    );
    assert!(next["cpu_seconds"].as_f64() < Some(1.0) && first.read("cgroup.freeze") == "0", "{next}");
}
