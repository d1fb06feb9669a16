//! This agent takes over from an earlier release, with jobs running. `make upgrade-test` builds that release.

use rustix::process::Signal;
use serde_json::Value;
use slotguard_tests::{
    agent::Agent,
    job::{Job, pattern},
    journal::entries,
    pool::Pool,
    shell::{sh, wait_until},
};

const OLD: &str = "/share/slotguard-old";

fn journal(program: &str) -> Vec<Value> {
    entries(&sh(&format!("{program} history --json")))
}

/// Later releases add fields, and change none.
fn is_within(old: &Value, new: &Value) -> bool {
    match (old, new) {
        (Value::Object(old), _) => old.iter().all(|(key, value)| is_within(value, &new[key])),
        (Value::Array(old), Value::Array(new)) => {
            old.len() == new.len() && old.iter().zip(new).all(|(old, new)| is_within(old, new))
        }
        _ => old == new,
    }
}

#[test]
fn running_jobs_keep_their_counts_limits_and_verdicts_and_the_journal_is_read_whole() {
    let config = format!(
        "mode = 'enforce'\ntasks.max = 300\neviction.grace = '1h'\nrules.spinning = {{ after = '4s', action = 'throttle' }}\n{}",
        pattern("job", "cpus = 1")
    );
    let old = Agent::start_program(OLD, &config);
    let pool = Pool::start("");
    let script = "for _ in {1..30}; do /bin/true; done; exec 7<> <(:); until [ -e /home/ada/upgraded ]; do read -t 1 -u 7 || :; done";
    let batch = pool.submit("batch", "", script);
    let mut quiet = Job::shell("job-quiet");
    let spinning = Job::start("job-spins", "until /bin/false; do :; done");
    let leaving = Job::start("job-leaving", "trap '' TERM; sleep 600");
    old.wait_for_job(&leaving.id, |_| true);
    sh(&format!("{OLD} evict job-leaving --reason 'in its own time'"));
    let evicted = Job::shell("job-evicted");
    old.wait_for_job(&evicted.id, |_| true);
    sh(&format!("{OLD} evict job-evicted --reason test --now; {OLD} pardon job-quiet"));
    old.wait_for_end(&evicted.id);
    quiet.ask("head -c 5000 /dev/zero > /tmp/before");
    wait_until("the throttle", || spinning.read("cpu.max") == "50000 100000");
    let before = [
        old.wait_for_job(&quiet.id, |job| job["placed"] == true && job["io"]["write_bytes"] == 5000),
        old.wait_for_job(&batch, |job| job["placed"] == true && job["forks"]["processes"].as_u64() > Some(30)),
    ];
    let verdict = old.wait_for_job(&leaving.id, |job| job["eviction"] == "requeue")["verdict"].clone();
    let entries = journal(OLD);
    old.end_by(Signal::TERM);

    let agent = Agent::start(&config);
    for old in &before {
        let new = agent.wait_for_job(old["id"].as_str().unwrap(), |job| job["placed"] == true);
        let kept =
            ["/forks/processes", "/forks/limit", "/io/write_bytes", "/own_cpus", "/owner", "/pardoned", "/adopted"];
        assert_eq!(kept.map(|field| new.pointer(field)), kept.map(|field| old.pointer(field)), "{kept:?}");
    }
    assert_eq!(agent.wait_for_job(&leaving.id, |job| job["eviction"] == "requeue")["verdict"], verdict);
    assert_eq!(quiet.read("pids.max"), "300");
    assert_eq!(agent.metric("actions_total", &["admin", "requeue", "enforce"]), Some(2.0));
    let read = journal("slotguard");
    assert!(
        entries.len() >= 4 && is_within(&entries.clone().into(), &read[..entries.len()].into()),
        "{entries:?}\n{read:?}"
    );
    assert!(!agent.log().contains("ignoring"), "{}", agent.log());

    quiet.ask("head -c 70 /dev/zero > /tmp/after");
    agent.wait_for_job(&quiet.id, |job| job["io"]["write_bytes"] == 5070);
    sh("slotguard pardon job-spins; touch /home/ada/upgraded");
    assert_eq!(spinning.read("cpu.max"), "max 100000");
    pool.wait_until_completed(&batch);
    assert!(agent.wait_for_end(&batch)["forks"]["processes"].as_u64() > Some(30));
}
