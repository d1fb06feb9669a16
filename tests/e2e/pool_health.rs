//! A node is healthy only on evidence, and an eviction needs neither the relay nor any authorisation.

use slotguard_tests::{
    agent::{Agent, CONFIG},
    pool::Pool,
    shell::{attempt, sh, succeeds, wait_until},
};

const ENFORCE: &str = "mode = 'enforce'\nhtcondor.poll_interval = '3s'";
const SHOWN: &str = "condor_status -af SlotguardHealthy SlotguardProblem";

/// Its exit code, and what it prints.
fn doctor() -> (Option<i32>, String) {
    let output = attempt(&format!("slotguard doctor --config {CONFIG}"));
    (output.status.code(), String::from_utf8_lossy(&output.stdout).into())
}

#[test]
fn a_startd_that_refuses_the_agent_makes_the_node_unhealthy_in_the_ad_the_metric_and_doctor() {
    let agent = Agent::start(ENFORCE);
    let _pool = Pool::start("");
    wait_until("health", || succeeds(&format!("{SHOWN} | grep -x 'true undefined'")));
    assert_eq!(doctor().0, Some(0));

    let _refusing = Pool::start("STARTD.DENY_READ = *");
    let cause = "the agent cannot ask the startd for its jobs";
    wait_until("the problem", || succeeds(&format!("{SHOWN} | grep '^false {cause}'")));
    assert_eq!([agent.metric("healthy", &[]), agent.metric("problem", &["scheduler"])], [Some(0.0), Some(1.0)]);
    let (code, text) = doctor();
    assert!(code == Some(1) && text.contains(cause), "{code:?}: {text}");

    let _mended = Pool::start("");
    agent.wait_until_healthy();
}

#[test]
fn a_job_is_evicted_during_a_peaceful_shutdown_under_host_based_security() {
    let agent = Agent::start(ENFORCE);
    // This node is the central manager too, and so would get what an execute node is refused.
    let pool = Pool::start("use security:host_based\nSTARTD.ALLOW_WRITE = nobody.invalid\nSTARTD.ALLOW_DAEMON = *");
    agent.wait_until_healthy();
    assert_eq!(sh("condor_status -long | grep -i 'slotguard.* = error' || true"), "", "before the first job");
    let [evicted, spared] =
        ["evicted", "spared"].map(|name| pool.submit(name, "", "until [ -e /home/ada/off ]; do sleep 1; done"));
    for id in [&evicted, &spared] {
        agent.wait_for_job(id, |job| job["state"] == "running");
    }

    sh("condor_off -startd -peaceful");
    wait_until("the relay to go", || !succeeds("pgrep -f 'condor rela[y]'"));
    let direct =
        "condor_status -direct \"$(head -1 /var/log/condor/.startd_address)\" -af SlotguardHealthy SlotguardProblem";
    wait_until("its last word", || succeeds(&format!("{direct} | grep '^false the relay has been stopped'")));
    sh(&format!("slotguard evict {evicted} --hold --now --reason 'for $(LOG)'"));
    assert!(pool.wait_until_held(&evicted).ends_with("admin: for $(LOG)"));
    assert_eq!((&*pool.job(&evicted, "HoldReasonSubCode"), &*pool.job(&spared, "JobStatus")), ("701", "2"));
    assert_eq!(agent.metric("problem", &["relay"]), Some(1.0));

    sh("touch /home/ada/off");
    pool.wait_until_completed(&spared);
    wait_until("the shutdown", || !succeeds("pgrep -x condor_startd || test -e /run/slotguard/evictions.conf"));
    Pool::stop();
}
