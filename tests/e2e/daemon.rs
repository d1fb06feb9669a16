//! The agent over jobs that the config names by cgroup path.

use rustix::process::Signal;
use serde_json::Value;
use slotguard_tests::{
    agent::{Agent, EVERY_JOBS_SERIES},
    shell::{attempt, sh, succeeds, wait_until, write_script},
};

const UNITS: &str =
    "htcondor.enabled = false\n[[patterns]]\npath = 'system.slice/job-*.service'\nname = 'units'\ncpus = 1\n";

/// A systemd service, stopped when dropped.
struct Unit(String);

impl Unit {
    fn start(name: &str, script: &str) -> Self {
        let unit = format!("job-{name}.service");
        sh(&format!(
            "systemd-run -q --collect -u {unit} -p TasksMax=600 -p KillSignal=KILL --uid ada bash -c '{script}'"
        ));
        Self(unit)
    }

    fn read(&self, file: &str) -> String {
        sh(&format!("cat /sys/fs/cgroup/system.slice/{}/{file}", self.0))
    }
}

impl Drop for Unit {
    fn drop(&mut self) {
        attempt(&format!("systemctl stop {}", self.0));
    }
}

#[test]
fn a_job_that_ends_unseen_has_right_totals_and_then_leaves_nothing() {
    let agent = Agent::start(&format!("{EVERY_JOBS_SERIES}scrape_interval = '8s'\n{UNITS}"));
    let written = || agent.metric("job_io_bytes_total", &["job_id=\"job-a.service\"", "slot=\"units\"", "write"]);
    for kibibytes in [300, 5] {
        agent.signal(Signal::STOP);
        sh(&format!("systemd-run -q --wait -u job-a dd if=/dev/zero of=/tmp/quick bs=1K count={kibibytes}"));
        agent.signal(Signal::CONT);
        wait_until("its totals", || written() == Some(f64::from(kibibytes * 1024)));
        assert_eq!(agent.jobs(), [] as [Value; 0]);
    }
    assert_eq!(agent.map_entries(), "");
    wait_until("its series to go", || !agent.metrics().contains("job_id"));
}

#[test]
fn a_running_job_is_adopted_and_keeps_its_cpus_over_a_restart() {
    let unit = Unit::start("old", "while :; do sleep 1; done");
    let config = format!("mode = 'enforce'\n{UNITS}tasks = 500\n");
    let placed = |agent: &Agent| {
        let job =
            agent.wait_for_job(&unit.0, |job| job["forks"]["processes"].as_u64() > Some(1) && job["placed"] == true);
        assert_eq!((&job["adopted"], &job["forks"]["limit"]), (&true.into(), &500.into()));
        job["own_cpus"].as_str().unwrap().parse::<u32>().unwrap()
    };
    let agent = Agent::start(&config);
    let first = placed(&agent);
    agent.end_by(Signal::TERM);
    assert_eq!(placed(&Agent::start(&config)), first);
}

#[test]
fn the_kernel_holds_a_bomb_while_the_agent_is_stopped() {
    let agent = Agent::start(&format!("mode = 'enforce'\n{UNITS}"));
    sh("rm -f /tmp/go");
    let unit = Unit::start("bomb", "until [ -e /tmp/go ]; do sleep 1; done; workload bomb loop");
    agent.wait_for_job(&unit.0, |job| job["placed"] == true);
    assert_eq!(unit.read("pids.max"), "600", "a lower limit is not raised");
    agent.signal(Signal::STOP);
    sh("touch /tmp/go");
    wait_until("the bomb to stand still", || succeeds("pgrep -x workload && ! pgrep -x workload -r R,S,D"));
    assert_eq!(unit.read("pids.peak"), "600");
    agent.signal(Signal::CONT);
    wait_until("the bomb to go", || !succeeds("pgrep -x workload"));
    assert_eq!(agent.metric("actions_total", &["fork_bomb", "hold", "enforce"]), Some(1.0));
    wait_until("its map entries to go", || agent.map_entries().is_empty());
}

#[test]
fn a_job_whose_execs_and_exits_the_kernel_skips_is_no_bomb() {
    let agent = Agent::start(&format!("mode = 'enforce'\nrules.fork_bomb.swarm = 132\n{UNITS}"));
    wait_until("the count of skips", || agent.metric("events_skipped_total", &["\"forks\""]).is_some());
    let attached = || sh("bpftool link show | grep -cE 'sched_process_(exit|exec)' || true");
    let before: u32 = attached().parse().unwrap();
    sh("rm /sys/fs/bpf/slotguard/*/probe-forks/[01]");
    wait_until("the programs on exit and exec to be detached", || attached() == (before - 2).to_string());
    for (level, shell) in [(1, "dash"), (2, "bash"), (3, "dash")] {
        write_script(
            &format!("/tmp/level{level}"),
            &format!("for _ in 1 2; do {shell} /tmp/level{} & done; wait", level + 1),
        );
    }
    write_script("/tmp/level4", "for _ in $(seq 20); do sleep 600 & done; wait");
    for (name, script, sleepers) in [
        ("execs", "/tmp/level1", "160"),
        ("exits", "for _ in 1 2 3 4 5 6 7 8; do workload tree 2 2 2 2 3; sleep 1; done; sleep 600", "1"),
    ] {
        let unit = Unit::start(name, script);
        let verdict = || agent.jobs().into_iter().find(|job| job["id"] == unit.0).map(|job| job["verdict"].clone());
        wait_until(name, || {
            assert!(!agent.log().contains("fork_bomb"), "{name}");
            sh("pgrep -cxf 'sleep 600' || true") == sleepers
        });
        assert_eq!(verdict(), Some(Value::Null));
    }
}

#[test]
fn a_limit_that_systemd_sets_as_it_makes_the_cgroup_is_not_raised() {
    let agent = Agent::start(&format!("mode = 'enforce'\n{UNITS}"));
    let units: Vec<_> = (0..12).map(|number| Unit::start(&number.to_string(), "sleep 600")).collect();
    let unused = "/sys/fs/cgroup/system.slice/job-unused.service";
    sh(&format!("mkdir {unused}"));
    wait_until("an empty cgroup's limit", || sh(&format!("cat {unused}/pids.max")) == "4096");
    sh(&format!("rmdir {unused}"));
    for unit in &units {
        agent.wait_for_job(&unit.0, |job| job["forks"]["live"].as_u64() > Some(0));
        assert_eq!(unit.read("pids.max"), "600");
    }
}

#[test]
fn users_see_their_own_jobs_and_only_one_agent_runs() {
    let agent = Agent::start(&format!("{UNITS}owner = 'ada'\n"));
    let unit = Unit::start("mine", "sleep 300");
    agent.wait_for_job(&unit.0, |_| true);
    let sees = |user| sh(&format!("setpriv --reuid {user} slotguard status")).contains("job-mine");
    assert_eq!(["ada", "bob", "condor"].map(sees), [true, false, true]);
    assert!(attempt("slotguard agent").stderr.starts_with(b"slotguard: another agent is running; "));
}
