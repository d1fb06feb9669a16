//! The `.deb`, by way of the install page.

use slotguard_tests::{
    mounts::Mount,
    pool::Pool,
    shell::{attempt, sh, succeeds, wait_for, wait_until},
};

/// Puts the guest back as the other tests expect it.
struct Restore;

impl Drop for Restore {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "{}",
                String::from_utf8_lossy(&attempt("journalctl -u slotguard -n 40; slotguard doctor").stdout)
            );
        }
        attempt("systemctl stop prometheus condor; dpkg --purge slotguard; install /share/bin/slotguard /usr/bin/");
    }
}

#[test]
fn the_install_page_leads_to_an_alert_and_a_job_outlives_upgrade_and_removal() {
    std::fs::write(slotguard_tests::agent::CONFIG, "").unwrap();
    // As on an execute node under `use security:host_based`, which refuses `condor_reconfig` from the node itself.
    let (pool, _restore) = (Pool::start("DENY_ADMINISTRATOR = root@*"), Restore);
    sh("rm /usr/bin/slotguard /etc/condor/config.d/99-slotguard.conf");
    let page = concat!(include_str!("../../docs/install.md"), include_str!("../../docs/enforce.md"));
    let steps = page.split("```sh\n").skip(1).map(|block| block.split("```").next().unwrap());
    let printed: String = steps.map(|step| sh(&format!("cd /share/package\n{step}")) + "\n").collect();
    assert!(printed.contains("SlotguardDiskOverRequest") && !printed.contains("NO "), "{printed}");
    sh("systemctl stop prometheus");

    let id = pool.submit(
        "sleeper",
        "request_disk = 1G",
        "head -c 9M /dev/zero > data; until [ -e /home/ada/removed ]; do sleep 1; done",
    );
    let view =
        || serde_json::from_slice::<serde_json::Value>(&attempt(&format!("slotguard status {id} --json")).stdout).ok();
    let guarded = |job: &serde_json::Value| job["placed"] == true && job["disk"]["bytes"].as_u64() >= Some(9 << 20);
    let job = || wait_for("the job", || view().map(|listing| listing["jobs"][0].clone()).filter(guarded));
    let (before, agent) = (job(), sh("systemctl show slotguard -p MainPID"));
    sh("dpkg -i /share/package/*.deb");
    let after = job();
    assert_ne!(sh("systemctl show slotguard -p MainPID"), agent);
    assert_eq!((&after["own_cpus"], &after["adopted"]), (&before["own_cpus"], &false.into()));
    assert!(after["forks"]["processes"].as_u64() > before["forks"]["processes"].as_u64());

    let dead = Mount::fuse("dead");
    let points = "/home/dead /usr/local/dead";
    sh(&format!(
        "for point in {points}; do mkdir $point; mount --bind {} $point; done; pkill -STOP -x bindfs",
        dead.point
    ));
    let restart = attempt("timeout 100 systemctl restart slotguard");
    sh(&format!("pkill -CONT -x bindfs; umount {points}"));
    assert!(restart.status.success());
    job();

    sh("dpkg --remove slotguard");
    let limits = format!(
        "cd '/sys/fs/cgroup{}'; cat pids.max cgroup.freeze cpuset.cpus.effective",
        after["cgroup"].as_str().unwrap()
    );
    assert_eq!(sh(&limits), "max\n0\n0-3");
    assert!(!succeeds("ls /sys/fs/bpf/slotguard"));
    let next = pool.submit("next", "", "touch /home/ada/removed");
    [id, next].iter().for_each(|id| pool.wait_until_completed(id));
    wait_until("the relay to go", || !succeeds("pgrep -f 'condor rela[y]'"));
}
