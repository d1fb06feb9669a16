//! Graceful evictions through real HTCondor daemons, and what `explain` says of them.

use slotguard_tests::{
    agent::Agent,
    monitoring::Monitoring,
    pool::Pool,
    shell::{sh, succeeds, wait_for, wait_until},
};

const ONCE: &str = "requirements = NumJobStarts =?= 0";
const RETIREMENT: u64 = 45;
const EVICT_BOB: &str = "groups: [{name: site, rules: [{alert: Unwanted, labels: {evict: 'true'}, expr: 'slotguard_job_info{group=~\"unwanted.*\"}'}]}]";

fn explained(id: &str, part: &str) -> String {
    wait_for(format!("`{part}` for job {id}"), || {
        Some(sh(&format!("slotguard explain {id} || true"))).filter(|text| text.contains(part))
    })
}

#[test]
fn a_deadlock_and_an_alert_each_requeue_a_job_and_explain_accounts_for_both() {
    sh("echo sixteen-or-more-characters > /etc/prometheus/slotguard.token");
    let agent = Agent::start(
        "mode = 'enforce'\nhtcondor.poll_interval = '4s'\nrules.hung = { after = '10s', action = 'requeue' }\ngate.hung_jobs = 1\n\
         metrics = { job_series = 1000, min_job_age = '0s' }\n\
         webhook.token_file = '/etc/prometheus/slotguard.token'",
    );
    // A job that ended with no verdict would open the gate again.
    let pool = Pool::start("PREEMPT = TARGET.Doomed =?= true && isString(MY.SlotguardVerdict)");
    let _monitoring = Monitoring::start(EVICT_BOB).with_alertmanager();
    let soft = "trap 'touch /home/ada/soft; exit' TERM; workload deadlock & wait";
    let stuck =
        pool.submit("stuck", &format!("{ONCE}\nmax_job_retirement_time = {RETIREMENT}\njob_max_vacate_time = 5"), soft);
    let at_once = format!("{ONCE}\nmax_job_retirement_time = 0");
    let unwanted = pool.submit("unwanted", &format!("{at_once}\naccounting_group = unwanted"), "sleep 600");
    let doomed = pool.submit("doomed", &format!("{at_once}\n+Doomed = true"), "sleep 600");
    let held = pool.submit("held", &at_once, "sleep 600");

    agent.wait_for_job(&held, |_| true);
    let retiring = agent.wait_for_job(&stuck, |job| job["retiring"] == true);
    assert_eq!((&retiring["state"], &retiring["eviction"]), (&"running".into(), &"requeue".into()));
    explained(&stuck, "Waiting for its retirement time");
    wait_until("the gate to close", || succeeds("condor_status -af SlotguardClosed Start | grep 'true false'"));
    sh(&format!("slotguard evict {held} --hold --reason 'it said \"no\"'"));
    assert!(pool.wait_until_held(&held).ends_with("admin: it said 'no'"));
    explained(&doomed, "slotguard did not end it: HTCondor evicted it under the site's PREEMPT policy");

    for id in [&stuck, &unwanted] {
        wait_until("the requeue", || pool.job(id, "JobStatus NumShadowStarts") == "1 1");
    }
    // HTCondor fits the soft kill into the retirement time.
    let soft_kill: u64 = sh("stat -c %Y /home/ada/soft").parse().unwrap();
    assert!(soft_kill + 6 >= retiring["started_at"].as_u64().unwrap() + RETIREMENT);
    assert!(explained(&stuck, "eviction (hung, requeue)").contains("a lock (2)"));
    assert!(
        explained(&unwanted, "eviction (admin, requeue)")
            .contains("alertmanager  (requeue) admin: the alert Unwanted fired")
    );
}

#[test]
fn explain_names_the_cause_when_htcondor_ends_a_job() {
    let agent = Agent::start("htcondor.poll_interval = '4s'");
    let pool = Pool::start("RANK = TARGET.Favourite =?= true");
    let start = |name, commands: &str| {
        let id = pool.submit(name, &format!("{ONCE}\nmax_job_retirement_time = 0\n{commands}"), "sleep 600");
        agent.wait_for_job(&id, |job| job["state"] == "running");
        id
    };
    let startd = sh("head -1 /var/log/condor/.startd_address");
    let outranked = start("outranked", "request_cpus = 4");
    let vacated = start("vacated", "request_cpus = 4\n+Favourite = true");
    explained(&outranked, "slotguard did not end it: HTCondor preempted it for a job that the machine ranks higher");
    sh(&format!("condor_vacate -addr '{startd}'"));
    explained(&vacated, "slotguard did not end it: HTCondor evicted it on condor_vacate");
    let drained = start("drained", "");
    sh(&format!("condor_drain '{startd}'"));
    explained(&drained, "slotguard did not end it: HTCondor evicted it to drain the machine");
    sh(&format!("condor_drain -cancel '{startd}'"));
}
