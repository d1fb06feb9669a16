//! Which jobs may start on a node, and claims, under real HTCondor daemons.

use slotguard_tests::{
    agent::{Agent, CONFIG},
    pool::Pool,
    shell::{sh, succeeds, wait_until},
};

const POLICY: &str =
    "mode = 'enforce'\nclaims.allowed = ['seat']\n[[classes]]\nname = 'heavy'\nmax = 2\njobs = 'Sweeps =?= true'";

/// With the access point's part, and the manual's recipe for preferring a group.
fn start() -> (Agent, Pool) {
    let agent = Agent::start(POLICY);
    let recipe =
        include_str!("../../docs/site-policy.md").split("```condor\n").nth(1).unwrap().split("```").next().unwrap();
    let transforms = sh(&format!("slotguard condor config --access-point --config {CONFIG}"));
    (agent, Pool::start(&format!("SEAT_LIMIT = 1\nMAXJOBRETIREMENTTIME = 0\n{recipe}\n{transforms}")))
}

/// Once a later job has run, the negotiator has passed over every earlier one that is still idle.
fn let_a_cycle_pass(pool: &Pool) {
    pool.wait_until_completed(&pool.submit("control", "+SlotguardShort = true", "true"));
}

#[test]
fn a_class_is_capped_within_one_cycle_and_a_pending_restart_admits_only_short_jobs() {
    let (agent, pool) = start();
    pool.submit("heavy", "+Sweeps = true\nqueue 4", "sleep 600");
    wait_until("two of the class", || agent.jobs().len() == 2);
    let_a_cycle_pass(&pool);
    assert_eq!(sh("condor_q -allusers -af JobStatus | sort | xargs"), "1 1 2 2");

    sh("slotguard restart-pending on");
    agent.end_by(rustix::process::Signal::TERM);
    let _agent = Agent::start(POLICY);
    wait_until("the attribute", || {
        succeeds("condor_status -af SlotguardRestartPending SlotguardHealthy | grep 'true true'")
    });
    let long = pool.submit("long", "", "true");
    let_a_cycle_pass(&pool);
    let status = sh("slotguard status; slotguard restart-pending off");
    assert_eq!(pool.job(&long, "JobStatus NumShadowStarts"), "1 undefined");
    assert!(status.starts_with("A restart is pending") && status.matches("running").count() == 2, "{status}");
    wait_until("the attribute to go", || {
        succeeds("condor_status -af SlotguardRestartPending | grep false && condor_reschedule")
    });
    pool.wait_until_completed(&long);
}

#[test]
fn a_claim_waits_is_counted_and_ends_with_its_job() {
    let (agent, pool) = start();
    let holder = pool.submit(
        "holder",
        "",
        "slotguard claim other -- true; echo $? > /home/ada/refused; slotguard claim seat -- sleep 600",
    );
    agent.wait_for_job(&holder, |job| job["claims"][0]["state"] == "held");
    let waiter = pool.submit("waiter", "", "slotguard claim SEAT --timeout 2s -- true; echo $?; touch /home/ada/waits; slotguard claim seat -- echo licensed");
    let submitted = pool.submit("submitted", "concurrency_limits = seat", "true");
    let_a_cycle_pass(&pool);
    agent.wait_for_job(&waiter, |job| job["claims"][0]["state"] == "waiting" && succeeds("test -e /home/ada/waits"));
    assert_eq!(
        (&*pool.job(&submitted, "JobStatus NumShadowStarts"), &*sh("cat /home/ada/refused")),
        ("1 undefined", "125")
    );
    assert!(sh(&format!("slotguard explain {waiter}")).contains("Waiting for a free seat"));

    sh(&format!("condor_rm {submitted} {holder}"));
    pool.wait_until_completed(&waiter);
    assert_eq!(pool.output("waiter"), "124\nlicensed");
}

#[test]
fn a_preferred_group_gets_the_next_free_slot_and_preempts_nobody() {
    let (_agent, pool) = start();
    let whole = "request_cpus = 4";
    sh("rm -f /home/ada/may-end");
    let running = pool.submit("running", whole, "until [ -e /home/ada/may-end ]; do sleep 1; done");
    pool.wait_until_running(&running);
    let other = pool.submit("other", &format!("{whole}\naccounting_group = chemistry"), "sleep 600");
    let preferred = pool.submit("preferred", &format!("{whole}\naccounting_group = physics"), "sleep 600");
    wait_until("its turn to be booked", || succeeds("condor_status -af Activity | grep Retiring"));
    // Several of the startd's policy evaluations.
    sh("sleep 5; touch /home/ada/may-end");
    pool.wait_until_completed(&running);
    pool.wait_until_running(&preferred);
    wait_until("its end to be explained", || sh(&format!("slotguard explain {running}")).contains("did not end it;"));
    assert_eq!(pool.job(&other, "JobStatus NumShadowStarts"), "1 undefined");
}
