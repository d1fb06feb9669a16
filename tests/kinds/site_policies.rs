//! Policies older than the drop-in, in the manner of those that sites publish. Each must keep its own effect.

use slotguard_tests::{
    agent::Agent,
    pool::Pool,
    shell::{sh, succeeds, wait_until, write_script},
};

use crate::{
    ENFORCE,
    shell_job::{ShellJob, complaints},
};

/// A campus pool: holds of its own, and days of retirement.
const CAMPUS: &str = r#"MAXJOBRETIREMENTTIME = 72 * 3600
OVER_TIME = (TARGET.Limit =!= undefined && time() - JobStart > TARGET.Limit)
use POLICY : WANT_HOLD_IF(OVER_TIME, 42, the job ran past its limit)
PREEMPT_VANILLA = $(OVER_TIME)
WANT_VACATE_VANILLA = true"#;
/// A grid site: a wrapper, a health check, one slot for the whole node, and jobs that are never preempted.
const GRID: &str = "SLOT_TYPE_1 = 100%\nNUM_SLOTS_TYPE_1 = 1\nSLOT_TYPE_1_PARTITIONABLE = true\nNodeIsHealthy = true\n\
    STARTD_ATTRS = $(STARTD_ATTRS) NodeIsHealthy\nSTARTD.START = NodeIsHealthy =?= true\nSTARTD.PREEMPT = false\n\
    STARTD.MAXJOBRETIREMENTTIME = 116 * 86400\nUSER_JOB_WRAPPER = /usr/local/bin/site-wrapper";
/// A department's static slots: two for its owner, with a policy of their own, and two for guests who can be suspended.
const DEPARTMENT: &str = r#"SLOT_TYPE_1 = cpus=1
NUM_SLOTS_TYPE_1 = 2
SLOT_TYPE_1_START = TARGET.Guest =!= true
SLOT_TYPE_1_PREEMPT = false
SLOT_TYPE_1_WANT_HOLD = false
SLOT_TYPE_1_WANT_VACATE = true
SLOT_TYPE_1_MAXJOBRETIREMENTTIME = 14 * 86400
SLOT_TYPE_2 = cpus=1
NUM_SLOTS_TYPE_2 = 2
SLOT_TYPE_2_START = TARGET.Guest =?= true
SLOT_TYPE_2_WANT_SUSPEND = true
SLOT_TYPE_2_PREEMPT_VANILLA = Activity == "Suspended" && time() - EnteredCurrentActivity > 600
SLOT_TYPE_2_WANT_HOLD_REASON = "the owner came back"
SLOT_TYPE_2_WANT_HOLD_SUBCODE = 7"#;

#[test]
fn a_sites_own_hold_stands_and_a_hung_job_does_not_get_its_days_of_retirement() {
    let agent = Agent::start(&format!(
        "{ENFORCE}rules.hung = {{ after = '8s', action = 'hold' }}\neviction.max_retirement = '15s'"
    ));
    let pool = Pool::start(CAMPUS);
    sh("rm -f /home/ada/soft");
    let stuck = pool.submit("stuck", "", "trap 'touch /home/ada/soft; exit' TERM; workload deadlock & wait");
    let [late, ordered] =
        [("late", "+Limit = 5"), ("ordered", "")].map(|(name, commands)| pool.submit(name, commands, "sleep 600"));
    agent.wait_for_job(&ordered, |job| job["state"] == "running");
    sh(&format!("slotguard evict {ordered} --reason 'in its own time'"));
    assert!(pool.wait_until_held(&late).contains("the job ran past its limit"));
    assert_eq!(pool.job(&late, "HoldReasonSubCode"), "42");

    assert!(pool.wait_until_held(&stuck).contains("hung: ") && succeeds("test -e /home/ada/soft"));
    let ordered = agent.wait_for_job(&ordered, |job| job["retiring"] == true);
    assert_eq!((&ordered["eviction_retired"], &*complaints()), (&false.into(), ""));
}

#[test]
fn a_sites_wrapper_still_runs_and_its_ban_on_preemption_spares_no_bomb() {
    write_script("/usr/local/bin/site-wrapper", "export SITE=wrapped; exec \"$@\"");
    let (agent, pool) = (Agent::start(ENFORCE), Pool::start(GRID));
    let job = ShellJob::submit(&pool, "gridded", "request_disk = 100M");
    job.assert_guarded(&agent, 200);
    assert_eq!((&*job.output("echo $SITE"), &*complaints()), ("wrapped", ""));
    job.assert_held_as_a_bomb();

    let pool = Pool::start(&format!("{GRID}\nSTARTER.USER_JOB_WRAPPER = /usr/local/bin/site-wrapper"));
    let job = ShellJob::submit(&pool, "direct", "request_disk = 100M");
    job.assert_guarded(&agent, 200);
    assert_eq!((&*job.output("echo $SITE"), &*complaints()), ("wrapped", ""));
}

#[test]
fn static_slots_with_a_policy_for_each_type_hold_a_bomb_and_heed_a_pending_restart() {
    let (agent, pool) = (Agent::start(ENFORCE), Pool::start(DEPARTMENT));
    let [own, guest] =
        [("own", ""), ("guest", "+Guest = true")].map(|(name, commands)| ShellJob::submit(&pool, name, commands));
    for (job, slots) in
        [(&own, ["slot1@localhost", "slot2@localhost"]), (&guest, ["slot3@localhost", "slot4@localhost"])]
    {
        assert!(slots.contains(&job.assert_guarded(&agent, 200)["slot"].as_str().unwrap()));
    }
    assert_eq!(complaints(), "");
    own.assert_held_as_a_bomb();
    guest.assert_held_as_a_bomb();

    sh("slotguard restart-pending on");
    wait_until("each slot to say so", || sh("condor_status -af SlotguardRestartPending | uniq") == "true");
    let [long, short] =
        [("long", ""), ("short", "+SlotguardShort = true")].map(|(name, commands)| pool.submit(name, commands, "true"));
    pool.wait_until_completed(&short);
    let waiting = pool.job(&long, "JobStatus NumShadowStarts");
    sh("slotguard restart-pending off");
    assert_eq!(waiting, "1 undefined");
}

#[test]
fn from_25_a_job_that_asks_to_be_retried_with_more_is_and_any_other_stays_held() {
    let config =
        "memory = { limit = true, high = '50%' }\nrules.memory_limit.after = '4s'\neviction.max_retirement = '1s'";
    let _agent = Agent::start(&format!("{ENFORCE}{config}"));
    let pool = Pool::start("MachineMaxVacateTime = 2");
    let write = "head -c 60M /dev/zero > data; sleep 20";
    let disk = pool.submit("disk", "request_disk = 20M\nretry_request_disk = 200M", write);
    let memory = pool.submit("memory", "request_memory = 128\nretry_request_memory = 512", "workload spin 100 1");
    let other = pool.submit("other", "request_disk = 20M\nretry_request_memory = 1024", write);
    for (id, rule, request, more) in
        [(&disk, "disk_limit", "RequestDisk", 200 << 10), (&memory, "memory_limit", "RequestMemory", 512)]
    {
        wait_until("the retry", || pool.job(id, "JobStatus") == "4");
        assert_eq!(pool.job(id, &format!("ExitCode NumShadowStarts {request}")), format!("0 2 {more}"));
        assert!(sh(&format!("slotguard history {id}")).contains(&format!("eviction ({rule}, hold)")));
    }
    ShellJob::of(&pool, "other", other).assert_held_for("disk_limit: ");
}
