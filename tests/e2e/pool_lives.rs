//! An HTCondor job whose life is not that of its cgroup.

use rustix::process::Signal;
use slotguard_tests::{
    agent::Agent,
    pool::Pool,
    shell::{attempt, sh, succeeds, wait_until},
};

const ENFORCE: &str = "mode = 'enforce'\ntasks = { max = 200, per_extra_cpu = 10 }\n";

/// Whoever writes to it cannot be killed until this is dropped.
struct FrozenVolume;

impl FrozenVolume {
    fn mount() -> Self {
        sh("mkdir -p /mnt/frozen; truncate -s 16M /tmp/frozen.img; mkfs.ext4 -qF /tmp/frozen.img; \
            mount -o loop /tmp/frozen.img /mnt/frozen; chmod 777 /mnt/frozen; fsfreeze -f /mnt/frozen");
        Self
    }
}

impl Drop for FrozenVolume {
    fn drop(&mut self) {
        attempt("fsfreeze -u /mnt/frozen; umount -l /mnt/frozen");
    }
}

#[test]
fn the_job_after_one_that_left_an_unkillable_child_has_its_own_name_limits_and_counts() {
    let agent = Agent::start(ENFORCE);
    let pool = Pool::start("");
    let _volume = FrozenVolume::mount();
    sh("rm -f /home/ada/stuck");
    let script =
        "for _ in {1..40}; do /bin/true; done; touch /mnt/frozen/file & until [ -e /home/ada/stuck ]; do sleep 1; done";
    let first = pool.submit("first", "request_cpus = 4", script);
    let old = agent.wait_for_job(&first, |job| job["forks"]["limit"] == 230);
    wait_until("the child", || succeeds("pgrep -x touch -r D"));
    sh("touch /home/ada/stuck");
    pool.wait_until_completed(&first);

    let next = pool.submit_as("bob", "next", "", "exec sleep 600");
    let new = agent.wait_for_job(&next, |job| job["forks"]["limit"] == 200 && job["placed"] == true);
    assert!(succeeds(&format!("grep -qF '{}' /proc/$(pgrep -x touch)/cgroup", old["cgroup"].as_str().unwrap())));
    assert_eq!((&new["slot"], &new["owner"], &new["request"]["cpus"]), (&old["slot"], &"bob".into(), &1.into()));
    assert!(new["forks"]["processes"].as_u64() < Some(10), "{new}");
    let ended = agent.wait_for_end(&first);
    assert!(ended["owner"] == "ada" && ended["forks"]["processes"].as_u64() > Some(40), "{ended}");
}

#[test]
fn a_suspended_job_stays_so_over_a_restart_and_a_pardon() {
    let agent = Agent::start(ENFORCE);
    let pool = Pool::start("");
    sh("rm -f /home/ada/resumed");
    let id = pool.submit("paused", "", "until [ -e /home/ada/resumed ]; do sleep 1; done");
    let job = agent.wait_for_job(&id, |job| job["placed"] == true);
    let is_frozen = || sh(&format!("cat /sys/fs/cgroup{}/cgroup.freeze", job["cgroup"].as_str().unwrap())) == "1";
    pool.wait_until_running(&id);
    sh(&format!("condor_suspend {id}"));
    wait_until("the suspension", is_frozen);
    agent.end_by(Signal::KILL);

    let agent = Agent::start(ENFORCE);
    agent.wait_for_job(&id, |job| job["placed"] == true);
    sh(&format!("slotguard pardon {id}; touch /home/ada/resumed"));
    assert!(is_frozen());
    wait_until("the job to be continued", || succeeds(&format!("condor_continue {id}")));
    pool.wait_until_completed(&id);
}
