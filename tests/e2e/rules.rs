//! The rules about progress, the breaker and the admin's commands, on jobs that slotguard ends itself.

use serde_json::Value;
use slotguard_tests::{
    agent::{Agent, run},
    job::{Job, pattern},
    shell::{attempt, sh, wait_for, wait_until},
};

fn config(keys: &str) -> String {
    format!("htcondor.enabled = false\n{keys}\n{}", pattern("job", "name = 'slot'\nowner = 'ada'"))
}

fn is_gone(job: &Job) -> bool {
    job.read("cgroup.events").contains("populated 0")
}

#[test]
fn a_deadlock_is_evicted_until_the_breaker_opens_and_quiet_work_never_is() {
    let agent = Agent::start(&config(
        "mode = 'enforce'\nbreaker.evictions_per_hour = 1\nrules.hung = { after = '8s', action = 'requeue' }",
    ));
    let quiet = [
        Job::start("job-sleeps", "sleep 999"),
        Job::start("job-logs", "exec 7<> <(:); while :; do echo >> /tmp/log; read -t 3 -u 7 || :; done"),
        Job::start("job-sends", "exec 7<> <(:); while :; do echo > /dev/udp/127.0.0.1/9; read -t 3 -u 7 || :; done"),
    ];
    let first = Job::start("job-first", "workload deadlock");
    wait_until("the eviction", || is_gone(&first));
    let explained =
        wait_for("the journal", || Some(sh("slotguard explain job-first")).filter(|text| text.contains(": ended")));
    for part in ["Verdict (requeue) hung:", "a lock (2)", "no progress for", "under slotguard's eviction"] {
        assert!(explained.contains(part), "{explained}");
    }

    let second = Job::start("job-second", "workload deadlock");
    let spared = agent.wait_for_job(&second.id, |job| {
        job["verdict"]["reason"].as_str().is_some_and(|reason| reason.contains("breaker is open"))
    });
    assert_eq!((&spared["eviction"], agent.metric("breaker_open", &[])), (&Value::Null, Some(1.0)));
    let actions = quiet.each_ref().map(|job| agent.wait_for_job(&job.id, |_| true)["verdict"]["action"].clone());
    assert_eq!(actions, ["report".into(), Value::Null, Value::Null]);
}

#[test]
fn a_pardon_lifts_a_throttle() {
    let agent = Agent::start(&config("mode = 'enforce'\nrules.spinning = { after = '4s', action = 'throttle' }"));
    let job = Job::start("job-a", "until /bin/false; do :; done");
    wait_until("the throttle", || job.read("cpu.max") == "50000 100000");
    sh("slotguard pardon slot");
    let pardoned = agent.wait_for_job(&job.id, |_| true);
    assert_eq!(
        (&*job.read("cpu.max"), &pardoned["verdict"], &pardoned["pardoned"]),
        ("max 100000", &Value::Null, &true.into())
    );
}

#[test]
fn only_an_admin_evicts_and_can_do_so_in_watch_mode() {
    let agent = Agent::start(&config("eviction.grace = '3s'"));
    let stubborn = Job::start("job-a", "trap 'touch /tmp/asked' TERM; while :; do sleep 1 || :; done");
    let nested = Job::start(
        "job-b",
        "d=/sys/fs/cgroup/jobs/job-b/in; mkdir $d; echo $$ > $d/cgroup.procs; echo 1 > $d/cgroup.freeze",
    );
    wait_until("both jobs", || agent.jobs().len() == 2 && nested.read("in/cgroup.freeze") == "1");
    let refusal = |command: &str| String::from_utf8(attempt(command).stderr).unwrap();
    assert!(refusal("setpriv --reuid ada slotguard evict job-a --reason x").contains("only root"));
    assert!(refusal("slotguard evict slot --reason x").contains("matches 2 jobs"));

    sh("rm -f /tmp/asked; slotguard evict job-a --reason $'bad\\e[2J'; slotguard evict job-b --reason frozen --now");
    wait_until("both to go", || is_gone(&stubborn) && is_gone(&nested));
    sh("test -e /tmp/asked");
    let history = |user: &str| sh(&format!("setpriv --reuid {user} slotguard history"));
    assert!(
        history("ada").contains("(requeue) admin: bad?[2J") && !history("bob").contains("job-a"),
        "{}",
        history("ada")
    );

    let mut visitor = std::process::Command::new("slotguard").args(["run", "sleep", "999"]).spawn().unwrap();
    agent.wait_for_job(&format!("run-{}", visitor.id()), |_| true);
    sh("slotguard evict local --reason enough");
    assert_eq!(visitor.wait().unwrap().code(), Some(137));
}

#[test]
fn thrashing_is_a_verdict_and_page_cache_is_not() {
    sh("printf 'memory = { limit = true, high = \"50%%\" }\\nrules.memory_limit.after = \"4s\"' > /tmp/memory.toml");
    let script = "timeout 8 sh -c 'while :; do head -c 200M /dev/zero > data; done'; echo cached; workload spin 100 1";
    let run = run("--config /tmp/memory.toml --memory 128M", script);
    assert_eq!(
        (run.code, &*run.stdout, &run.job["verdict"]["rule"]),
        (137, "cached\n", &"memory_limit".into()),
        "{}",
        run.job
    );
}
