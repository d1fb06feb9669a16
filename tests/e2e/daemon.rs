//! The agent over jobs that the config names by cgroup path.

use rustix::process::Signal;
use serde_json::Value;
use slotguard_tests::{
    agent::Agent,
    shell::{attempt, sh, succeeds, wait_until},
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
    let agent = Agent::start(&format!("scrape_interval = '8s'\n{UNITS}"));
    let written = || agent.metric("job_io_bytes_total", &["job_id=\"job-a.service\"", "slot=\"units\"", "write"]);
    for kibibytes in [300, 5] {
        agent.signal(Signal::STOP);
        sh(&format!("systemd-run -q --wait -u job-a dd if=/dev/zero of=/tmp/quick bs=1K count={kibibytes}"));
        agent.signal(Signal::CONT);
        wait_until("its totals", || written() == Some(f64::from(kibibytes * 1024)));
        assert_eq!(agent.jobs(), [] as [Value; 0]);
    }
    assert_eq!(agent.map_entries(), "[][][][]");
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
    assert!(unit.read("pids.peak").parse::<u32>().unwrap() <= 512);
    agent.signal(Signal::CONT);
    wait_until("the bomb to go", || !succeeds("pgrep -x workload"));
    assert_eq!(agent.metric("actions_total", &["fork_bomb", "hold", "enforce"]), Some(1.0));
    wait_until("its map entries to go", || agent.map_entries() == "[][][][]");
}

#[test]
fn a_pilot_is_capped_and_reported_but_not_evicted() {
    let agent = Agent::start(&format!("mode = 'enforce'\n{UNITS}tasks = 400\npilot = true\n"));
    let unit = Unit::start("pilot", "sleep 3; workload bomb binary");
    let job =
        agent.wait_for_job(&unit.0, |job| job["forks"]["refused"].as_u64() > Some(0) && !job["verdict"].is_null());
    assert_eq!(
        (&job["verdict"]["action"], &job["state"], &job["forks"]["peak"]),
        (&"report".into(), &"running".into(), &400.into())
    );
}

#[test]
fn users_see_their_own_jobs_and_only_one_agent_runs() {
    let agent = Agent::start(&format!("{UNITS}owner = 'ada'\n"));
    let unit = Unit::start("mine", "sleep 300");
    agent.wait_for_job(&unit.0, |_| true);
    let sees = |user| sh(&format!("setpriv --reuid {user} slotguard status")).contains("job-mine");
    assert_eq!(["ada", "bob", "condor"].map(sees), [true, false, true]);
    assert_eq!(attempt("slotguard agent").stderr, b"slotguard: another agent is running\n");
}
