//! The rules about progress, the breaker and the admin's commands, on jobs that slotguard ends itself.

use serde_json::Value;
use slotguard_tests::{
    agent::{Agent, run},
    job::{Job, config},
    shell::{attempt, sh, wait_for, wait_until},
};

#[test]
fn only_a_job_whose_tasks_wait_for_each_other_is_evicted_as_hung() {
    let agent = Agent::start(&config("mode = 'enforce'\nrules.hung = { after = '6s', action = 'hold' }"));
    let python = |lines: &str| format!("exec python3 -S -c 'import _signal as signal, _thread, os; {lines}'");
    let deadlock = "lock = _thread.allocate_lock(); lock.acquire(); lock.acquire()";
    let outsider = std::fs::File::create("/tmp/shared.lock").unwrap();
    outsider.lock().unwrap();
    sh("rm -f /tmp/{,own.}fifo; mkfifo /tmp/{,own.}fifo");
    let waiting = [
        ("timeout", "timeout 600 cat /tmp/fifo".into()),
        ("alarm", python("signal.alarm(600); signal.pause()")),
        ("interval-timer", python(&format!("signal.setitimer(signal.ITIMER_REAL, 600, 600); {deadlock}"))),
        ("socket", "workload listen".into()),
        ("input", "cat | wc".into()),
        ("shared-lock", "flock /tmp/shared.lock true | cat".into()),
        ("stopped", "kill -STOP $$".into()),
        ("fifo", "cat /tmp/fifo | wc".into()),
        ("own-fifo", "exec cat <> /tmp/own.fifo".into()),
        ("shared-memory", "exec workload shared-lock".into()),
    ];
    let deadlocked = [
        ("cancelled-alarm", python(&format!("signal.alarm(600); signal.alarm(0); {deadlock}"))),
        ("own-lock", "flock /tmp/own.lock flock /tmp/own.lock true".into()),
        ("full-pipe", python("os.write(os.pipe()[1], bytes(1 << 20))")),
    ];
    let start = |(name, script): (&str, String)| Job::start(&format!("job-{name}"), &script);
    let (waiting, deadlocked) = (waiting.map(start), deadlocked.map(start));
    for job in &deadlocked {
        assert_eq!(agent.wait_for_end(&job.id)["verdict"]["rule"], "hung");
    }
    for job in &waiting {
        assert!(!job.is_gone(), "{}", job.id);
        let view = agent.wait_for_job(&job.id, |view| view["verdict"]["rule"] == "hung");
        assert!(view["verdict"]["action"] == "report" && !agent.log().contains("breaker"), "{view}");
    }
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
    wait_until("the eviction", || first.is_gone());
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
    wait_until("both to go", || stubborn.is_gone() && nested.is_gone());
    sh("test -e /tmp/asked");
    let history = |user: &str| sh(&format!("setpriv --reuid {user} slotguard history"));
    assert!(
        history("ada").contains("(requeue) admin: bad?[2J") && !history("bob").contains("job-a"),
        "{}",
        history("ada")
    );

    let mut local = std::process::Command::new("slotguard").args(["run", "sleep", "999"]).spawn().unwrap();
    agent.wait_for_job(&format!("run-{}", local.id()), |_| true);
    sh("slotguard evict local --reason enough");
    assert_eq!(local.wait().unwrap().code(), Some(137));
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
