//! A glidein: HTCondor's own daemons as the job, which give each payload a sub-cgroup.

use serde_json::Value;
use slotguard_tests::{
    agent::Agent,
    journal::events,
    pool::Pool,
    shell::{sh, succeeds, wait_for, wait_until, write_script},
};

use crate::{
    MIB,
    shell_job::{ShellJob, number},
};

/// Up to 24.7 a job starts in the cgroup that it owns, and must leave that for one below.
fn glidein() -> String {
    let (set_up, _) = include_str!("../programs/glidein.sh").split_once("END\nexport").unwrap();
    format!(
        r#"own=/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)
[[ $own == *.scope ]] || {{ mkdir $own/daemons; echo $PPID > $own/daemons/cgroup.procs; echo $$ > $own/daemons/cgroup.procs; }}
{set_up}BASE_CGROUP = htcondor
CREATE_CGROUP_WITHOUT_ROOT = true
DOCKER =
SINGULARITY =
MEMORY = 1500
END
condor_master -f &"#
    )
}

const CONFIG: &str = "mode = 'enforce'\ntasks = { max = 400, per_extra_cpu = 0 }\nhtcondor.poll_interval = '4s'\n\
    pilots = { owners = ['ada'], bombs_per_hour = 2, evict = true }";

fn submit_payload(pilot: &ShellJob, name: &str, script: &str) {
    write_script(&format!("/home/ada/{name}"), script);
    let submit =
        format!("condor_submit executable=/home/ada/{name} request_memory=400 log=events -queue 1 < /dev/null");
    pilot.run(&format!("until {submit}; do sleep 2; done"));
}

#[test]
fn a_payloads_bomb_costs_only_that_payload_until_it_happens_again() {
    let (agent, pool) = (Agent::start(CONFIG), Pool::start(""));
    let pilot = ShellJob::submit(&pool, "pilot", "request_cpus = 4\nrequest_memory = 2000\nrequest_disk = 500M");
    write_script("/home/ada/glidein", &glidein());
    sh("rm -f /home/ada/{ready,may-end,ended}");
    pilot.run("export CONDOR_CONFIG=$PWD/config; /home/ada/glidein");
    // A tree with a bomb's shape, and a loop that would exit at the first fork that fails.
    let honest = "set -e; half() { if (($1)); then half $(($1 - 1)) & half $(($1 - 1)) & wait; else sleep 1; fi; }
        head -c 5M /dev/zero > /home/ada/ready
        until [ -e /home/ada/may-end ]; do half 3; done; touch /home/ada/ended";
    submit_payload(&pilot, "honest", &format!("exec 2> /home/ada/honest.err; {honest}"));
    let is_at_work = |payload: &&Value| payload["is_pilot"] == false && payload["forks"].as_u64() > Some(20);
    let payload = wait_for("the payload", || {
        agent.wait_for_job(&pilot.id, |_| true)["payloads"].as_array()?.iter().find(is_at_work).cloned()
    });
    assert_eq!(number(&payload, "/write_bytes") / MIB, 5);
    assert!(payload["cpu_seconds"].as_f64() > Some(0.0) && number(&payload, "/memory_bytes") > 0, "{payload}");
    for command in ["status", "explain"] {
        let text = sh(&format!("slotguard {command} {}", pilot.id));
        assert!(
            ["2 of its 2 sub-cgroups", "(the pilot)", "slot1_1", "5.0 MiB"].iter().all(|part| text.contains(part)),
            "{text}"
        );
    }

    submit_payload(&pilot, "bomb", "exec workload bomb loop");
    let entry = wait_for("the bomb's end", || events(&pilot.id, "payload").pop());
    assert!(entry["detail"].as_str().unwrap().contains("slot1_2"), "{entry}");
    wait_until("its starter to notice", || succeeds(&format!("grep 'signal 9' {}/events", pilot.directory())));
    sh("touch /home/ada/may-end");
    wait_until("the honest payload's end", || succeeds("test -e /home/ada/ended"));
    let job = agent.wait_for_job(&pilot.id, |job| job["payload_bombs"] == 1);
    assert!(
        job["verdict"].is_null()
            && job["gaps"][0].is_null()
            && number(&job, "/forks/peak") < 400
            && !succeeds("pgrep workload"),
        "{job}"
    );
    assert_eq!(sh("cat /home/ada/honest.err"), "");

    submit_payload(&pilot, "again", "f() { f & f & wait; }; f");
    pilot.assert_held_for("2 payloads of this pilot were fork bombs");
}
