//! Placement under real HTCondor daemons.

use slotguard_tests::{
    agent::{Agent, run},
    job::{Job, pattern},
    pool::Pool,
    shell::{sh, succeeds, wait_until, write_script},
};

const CPUS: &str = "grep Cpus_allowed_list /proc/$$/status | cut -f2";

#[test]
fn open_mpi_starts_as_many_ranks_as_it_does_without_a_cpuset() {
    assert_eq!(sh("cat /sys/devices/system/cpu/smt/active"), "1", "`make pool-test` gives this test its guest");
    let agent = Agent::start(&format!("mode = 'enforce'{}", pattern("", "cpus = 2")));
    let pool = Pool::start("");
    let script = format!("set -e; export PATH HOME=$PWD; {CPUS}; mpirun -np 2 true");
    let ids =
        [("one", 1), ("two", 2)].map(|(name, cpus)| pool.submit(name, &format!("request_cpus = {cpus}"), &script));
    ids.iter().for_each(|id| pool.wait_until_completed(id));
    assert!(["0-1", "2-3"].contains(&&*pool.output("two")) && pool.output("one").len() == 1);
    assert_eq!(sh("cat /home/ada/{one,two}.err"), "");
    wait_until("their CPUs to be free", || agent.jobs().is_empty());

    let run = run("--cpus 2", "mpirun --bind-to core echo rank");
    assert_eq!((run.code, &*run.stdout), (0, "rank\nrank\n"), "{}", run.stderr);
    let mut unwrapped = Job::shell("unwrapped");
    agent.wait_for_job(&unwrapped.id, |job| job["own_cpus"] == *unwrapped.read("cpuset.cpus"));
    unwrapped.ask("mpirun --allow-run-as-root -np 2 true < /dev/null");
}

#[test]
fn limits_stand_before_the_first_command_and_the_sites_wrapper_still_runs() {
    let agent = Agent::start("mode = 'enforce'\nplacement.self_managed = true");
    write_script("/usr/local/bin/site", "export SITE=wrapped; exec \"$@\"");
    let pool = Pool::start(
        "USER_JOB_WRAPPER = /usr/local/bin/site\nASSIGN_CPU_AFFINITY = true\nSTARTER_JOB_ENVIRONMENT = ONE=a b;TWO=c",
    );
    let small = pool.submit("small", "", "sleep 600");
    let script = format!(
        "{CPUS}; taskset -pc 0-3 $$ > /dev/null; {CPUS}; cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup | sed 's|/[^/]*[.]scope$||')/pids.max; echo $SITE $1 $ONE $TWO"
    );
    let large = pool.submit("large", "request_cpus = 2\narguments = --help", &script);
    let spread = pool.submit("spread", "request_cpus = 2\n+SlotguardPlacement = \"spread\"", CPUS);
    let own = pool.submit("own", "+SlotguardPlacement = \"self\"", CPUS);
    [&large, &spread, &own].into_iter().for_each(|id| pool.wait_until_completed(id));
    let seen = pool.output("large");
    assert!(["0-1", "2-3"].iter().any(|node| seen == format!("{node}\n{node}\n4608\nwrapped --help a b c")), "{seen}");
    assert!(["0,2", "0,3", "1-2", "1,3"].contains(&&*pool.output("spread")), "{}", pool.output("spread"));
    assert_eq!(pool.output("own"), "0-3");
    agent.wait_for_job(&small, |job| job["numa"]["mems"].as_str().is_some_and(|mems| mems.len() == 1));
    wait_until("the node's attributes", || {
        succeeds(
            "condor_status -af SlotguardHealthy SlotguardNumaFreeCpus 'SlotguardScratchFree > 0' 'SlotguardIoPressure >= 0' | grep 'true 2 true true'",
        )
    });
    assert!(!sh("slotguard doctor --config /tmp/slotguard.toml").contains("NO "));
    assert!(!pool.job(&small, "AutoClusterAttrs").contains("GlobalJobId"));
}
