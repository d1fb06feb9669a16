//! Slots and daemons that break the usual assumptions. The guest has two cores of two threads.

use slotguard_tests::{
    agent::Agent,
    pool::Pool,
    shell::{sh, succeeds, wait_until},
};

use crate::{
    ENFORCE,
    shell_job::{ShellJob, complaints},
};

#[test]
fn from_25_jobs_are_found_below_their_starters_own_cgroups() {
    let (agent, pool) = (Agent::start(ENFORCE), Pool::start("CGROUP_ALL_DAEMONS = true"));
    let job = ShellJob::submit(&pool, "deep", "request_disk = 100M");
    assert!(job.assert_guarded(&agent, 200)["cgroup"].as_str().unwrap().contains("/STARTER_slot1_1@"));
    job.assert_held_as_a_bomb();
}

#[test]
fn where_htcondor_counts_cores_a_job_gets_both_threads_of_each() {
    let (agent, pool) = (Agent::start(ENFORCE), Pool::start("COUNT_HYPERTHREAD_CPUS = false"));
    let jobs = ["one", "two"].map(|name| ShellJob::submit(&pool, name, "request_disk = 100M"));
    let mut cpus = jobs.each_ref().map(|job| job.assert_guarded(&agent, 200)["own_cpus"].to_string());
    cpus.sort();
    assert_eq!(cpus, ["\"0-1\"", "\"2-3\""]);
}

#[test]
fn a_backfill_job_takes_no_cpu_from_a_primary_one() {
    let slots = "SLOT_TYPE_1 = 100%\nNUM_SLOTS_TYPE_1 = 1\nSLOT_TYPE_1_PARTITIONABLE = true\nSLOT_TYPE_1_START = TARGET.Filler =!= true\n\
        SLOT_TYPE_2 = 100%\nNUM_SLOTS_TYPE_2 = 1\nSLOT_TYPE_2_PARTITIONABLE = true\nSLOT_TYPE_2_BACKFILL = true\n\
        SLOT_TYPE_2_START = TARGET.Filler =?= true\nSLOT_TYPE_2_PREEMPT = false";
    let (agent, pool) = (Agent::start(ENFORCE), Pool::start(slots));
    let filler = ShellJob::submit(&pool, "filler", "+Filler = true\nrequest_cpus = 3");
    let view = filler.view(&agent);
    assert!(view["placed"] == false && view["forks"]["limit"] == 220 && view["gaps"][0].is_null(), "{view}");
    let primary = ShellJob::submit(&pool, "primary", "request_cpus = 2\nrequest_disk = 100M");
    primary.assert_guarded(&agent, 210);
    assert_eq!(filler.cpus(), "0-3");
    filler.assert_held_as_a_bomb();
}

#[test]
fn a_slot_with_no_cpu_takes_none_from_the_others() {
    // HTCondor's own WithinResourceLimits matches no job to such a slot.
    let slots = "SLOT_TYPE_1 = cpus=2, memory=25%, disk=25%\nNUM_SLOTS_TYPE_1 = 2\n\
        SLOT_TYPE_2 = minimal, cpus=0, memory=25%, disk=25%\nNUM_SLOTS_TYPE_2 = 1\n\
        WithinResourceLimits = TARGET.RequestCpus <= MY.Cpus && TARGET.RequestMemory <= MY.Memory";
    let (agent, pool) = (Agent::start(ENFORCE), Pool::start(slots));
    let monitor = ShellJob::submit(&pool, "monitor", "request_cpus = 0\nrequirements = SlotID == 3");
    let view = monitor.view(&agent);
    assert!(view["placed"] == false && view["forks"]["limit"] == 200 && view["gaps"][0].is_null(), "{view}");
    for name in ["left", "right"] {
        ShellJob::submit(&pool, name, "request_cpus = 2\nrequest_disk = 100M").assert_guarded(&agent, 210);
    }
    monitor.assert_held_as_a_bomb();
}

#[test]
fn a_second_startds_jobs_are_guarded_beside_the_firsts() {
    sh("install -d -o condor /var/lib/condor/second");
    let second = "DAEMON_LIST = $(DAEMON_LIST) SECOND\nDC_DAEMON_LIST = +SECOND\nSECOND = $(STARTD)\nSECOND_ARGS = -local-name SECOND\n\
        SECOND.STARTD_NAME = second\nSECOND.STARTD_LOG = $(LOG)/SecondLog\nSECOND.STARTD_ADDRESS_FILE = $(LOG)/.second_address\n\
        SECOND.EXECUTE = /var/lib/condor/second\nSECOND.STARTD_HISTORY = $(LOG)/second_history\nNUM_CPUS = 2\nMEMORY = 1500";
    let (agent, pool) = (Agent::start(ENFORCE), Pool::start(second));
    let [first, second] = [("first", "!"), ("second", "")].map(|(name, not)| {
        ShellJob::submit(
            &pool,
            name,
            &format!("requirements = {not}regexp(\"second\", Name)\nrequest_cpus = 2\nrequest_disk = 100M"),
        )
    });
    let views = [&first, &second].map(|job| job.assert_guarded(&agent, 210));
    assert!(
        views[0]["own_cpus"] != views[1]["own_cpus"] && views[1]["slot"] == "slot1_1@second@localhost",
        "{views:?}"
    );
    assert_eq!(complaints(), "");
    assert!(sh("slotguard doctor --config /tmp/slotguard.toml").contains("ok  relay SECOND"));
    second.run("fallocate -l 40M more");
    wait_until("the second startd to update the collector", || {
        succeeds("condor_status -af Name 'SlotguardDiskUsage >= 40960' | grep '^slot1_1@second@.* true'")
    });
    second.assert_held_as_a_bomb();
    first.finish(&agent);
}

/// The slices are HTCondor's own imitations, so no CPU is nearer to them than another.
#[test]
fn a_job_on_a_mig_slice_is_guarded() {
    let (agent, pool) = (Agent::start(ENFORCE), Pool::start("use feature : GPUs\nGPU_DISCOVERY_EXTRA = -simulate:5,1"));
    let job = ShellJob::submit(&pool, "sliced", "request_gpus = 1\nrequest_disk = 100M");
    job.assert_guarded(&agent, 200);
    let slot = format!(
        "condor_status -constraint 'JobId == \"{}\"' -af 'substr(AssignedGPUs, 0, 4)' GPUs_DevicePciBusId",
        job.id
    );
    // 23.9 does not publish the card's address.
    let card = if sh("condor_version").contains(": 23.") { "undefined" } else { "0000:40:00.0" };
    wait_until("the attributes that name its card", || sh(&slot) == format!("MIG- {card}"));
    job.finish(&agent);
}

#[test]
fn a_slot_whose_name_has_a_hyphen_gets_its_attributes_and_holds_a_bomb() {
    let slots = "SLOT_TYPE_1 = 100%\nNUM_SLOTS_TYPE_1 = 1\nSLOT_TYPE_1_PARTITIONABLE = true\nSLOT_TYPE_1_NAME_PREFIX = gpu-slot";
    let (agent, pool) = (Agent::start(ENFORCE), Pool::start(slots));
    let job = ShellJob::submit(&pool, "prefixed", "request_disk = 100M");
    job.assert_guarded(&agent, 200);
    wait_until("its attributes", || {
        succeeds("condor_status -af Name 'SlotguardTasks > 0' | grep '^gpu-slot1_1@.* true'")
    });
    job.assert_held_as_a_bomb();
}
