//! The hold on a job's start: it leaves HTCondor's `exec` alone, and it ends whatever happens to the agent.

use rustix::process::Signal;
use slotguard_tests::{
    agent::Agent,
    pool::Pool,
    shell::{sh, succeeds, wait_for, wait_until},
};

const OPEN_ANYWAY: &str = "/etc/condor/config.d/99-test.conf";
const KEEPERS: &str = "pgrep -x start-keeper -r S,R,D || true";

/// Gives its id once the kernel has stopped it.
fn submit_and_see_held(pool: &Pool, name: &str) -> String {
    let id = pool.submit(name, "", "true");
    wait_until("the hold", || succeeds("pgrep -u ada -r T"));
    id
}

#[test]
fn a_missing_executable_is_held_by_htcondor_and_no_start_waits_for_a_stopped_or_dead_agent() {
    let agent = Agent::start("mode = 'enforce'");
    let pool = Pool::start("");
    let id = pool.submit("missing", "executable = /cvmfs/absent\ntransfer_executable = false", "");
    assert!(pool.wait_until_held(&id).contains("Failed to execute '/cvmfs/absent'"));
    assert_eq!(pool.job(&id, "HoldReasonCode HoldReasonSubCode"), "6 2");

    agent.signal(Signal::STOP);
    let id = submit_and_see_held(&pool, "stalled");
    pool.wait_until_completed(&id);
    let id = submit_and_see_held(&pool, "orphaned");
    agent.end_by(Signal::KILL);
    pool.wait_until_completed(&id);
    wait_until("the keeper to go", || sh(KEEPERS).is_empty());
    sh("slotguard release");
}

#[test]
fn a_start_that_a_killed_keeper_has_left_is_found_by_the_next_and_by_release() {
    let agent = Agent::start("mode = 'enforce'\nwrapper.wait = '10m'");
    let pool = Pool::start("");
    let abandon = |agent: &Agent, name| {
        let keeper = wait_for("a keeper", || Some(sh(KEEPERS)).filter(|pid| !pid.is_empty()));
        agent.signal(Signal::STOP);
        let id = submit_and_see_held(&pool, name);
        sh(&format!("kill -KILL {keeper}"));
        id
    };
    let id = abandon(&agent, "replaced");
    agent.signal(Signal::CONT);
    pool.wait_until_completed(&id);

    let id = abandon(&agent, "released");
    agent.end_by(Signal::KILL);
    pool.wait_until_completed(&pool.submit("unheld", "", "true"));
    sh("slotguard release");
    pool.wait_until_completed(&id);
}

#[test]
fn a_node_that_fails_closed_starts_no_job_without_its_agent() {
    let agent = Agent::start("mode = 'enforce'\nwrapper = { wait = '1s', fail_closed = true }");
    let pool = Pool::start("");
    agent.wait_until_healthy();
    agent.end_by(Signal::TERM);
    wait_until("the node to close", || succeeds("condor_status -af Start | grep false"));
    // As for a job that was matched just before the agent stopped.
    sh(&format!("echo 'START = true' > {OPEN_ANYWAY}; systemctl reload condor"));
    let once = "requirements = NumShadowStarts =!= 1";
    let id = pool.submit("turned-away", &format!("{once}\nlog = turned-away.log"), "touch /home/ada/ran");
    wait_until("the refusal", || succeeds("grep 'slotguard cannot guard the job' /home/ada/turned-away.log"));
    wait_until("the job to be idle", || pool.job(&id, "JobStatus") == "1");
    assert!(!succeeds("test -e /home/ada/ran"));
    sh(&format!("rm {OPEN_ANYWAY}; slotguard release"));
    assert_eq!(sh(KEEPERS), "");
}

#[test]
fn the_drop_in_keeps_a_sites_job_environment_in_each_syntax() {
    let expected = [
        ("", r#""OURS""#),
        ("X =", r#""OURS""#),
        (r#"X = """#, r#""OURS""#),
        (r#"X = "A='b, (c)' D=""e"" F=$(FILESYSTEM_DOMAIN)""#, r#""OURS A='b, (c)' D=""e"" F=site""#),
        (r#"X = "'A=b c'""#, r#""OURS 'A=b c'""#),
        ("X = A=b c;D=/e", "OURS;A=b c;D=/e"),
        ("X = $(X);A=b", "OURS;;A=b"),
        (r#"X = A="b""#, r#"A="b""#),
    ];
    sh(
        "echo 'mode = \"enforce\"' > /tmp/enforce.toml; slotguard condor config --config /tmp/enforce.toml > /tmp/drop-in",
    );
    for (site, merged) in expected {
        let site = site.replace('X', "STARTER_JOB_ENVIRONMENT");
        std::fs::write("/tmp/site", format!("FILESYSTEM_DOMAIN = site\n{site}\ninclude : /tmp/drop-in\n")).unwrap();
        let value =
            sh("CONDOR_CONFIG=/tmp/site condor_config_val STARTER_JOB_ENVIRONMENT | sed 's/OMPI.*oversubscribe/OURS/'");
        assert_eq!(value, merged, "{site}");
    }
}
