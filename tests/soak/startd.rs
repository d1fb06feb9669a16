//! HTCondor's side goes wrong.

use slotguard_tests::{
    agent::Agent,
    pool::Pool,
    shell::{sh, succeeds, wait_until, write_script},
};

const CONFIG: &str = "mode = 'enforce'\nhtcondor.poll_interval = '2s'\neviction.overdue_after = '5s'\n";

#[test]
fn a_startd_that_hangs_talks_nonsense_or_restarts_harms_no_job() {
    let agent = Agent::start(CONFIG);
    let pool = Pool::start("");
    let [honest, evicted] =
        ["honest", "evicted"].map(|name| pool.submit(name, "", "until [ -e /home/ada/done ]; do sleep 1; done"));
    let placed =
        |id: &str| agent.wait_for_job(id, |job| job["placed"] == true && job["verdict"].is_null())["own_cpus"].clone();
    let (cpus, _) = (placed(&honest), placed(&evicted));

    sh(&format!("pkill -STOP -x condor_startd; slotguard evict {evicted} --hold --now --reason test"));
    wait_until("the alert", || agent.metric("job_eviction_overdue", &[&evicted]) == Some(1.0));
    agent.wait_for_job(&evicted, |job| job["state"] == "frozen" && job["forks"]["live"].as_u64() > Some(0));
    sh("pkill -f 'condor rela[y]'; pkill -CONT -x condor_startd");
    assert!(pool.wait_until_held(&evicted).contains("admin: test"));

    write_script("/usr/local/bin/condor_status", "echo '[{\"Name\": 7}, nonsense'");
    wait_until("the complaint", || agent.log().contains("not a JSON list of ads"));
    sh("rm /usr/local/bin/condor_status");
    assert_eq!(placed(&honest), cpus);
    sh("touch /home/ada/done");
    pool.wait_until_completed(&honest);

    sh("systemctl restart condor");
    wait_until("the pool", || succeeds("condor_status -af Name | grep slot && condor_q -allusers"));
    let next = pool.submit("next", "", "sleep 600");
    placed(&next);

    agent.reload(&format!("{CONFIG}eviction.kill_when_overdue = true"));
    sh(&format!("pkill -STOP -x condor_startd; slotguard evict {next} --reason test"));
    wait_until("the kill", || !succeeds("pgrep -u ada sleep"));
}
