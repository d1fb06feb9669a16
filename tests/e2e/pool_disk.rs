//! Disk usage and shared volumes under real HTCondor daemons.

use std::process::{Child, Command};

use slotguard_tests::{
    agent::{Agent, CONFIG},
    mounts::Mount,
    pool::Pool,
    shell::{attempt, sh, wait_until},
};

/// Of one job's slot, from the collector.
fn slot(id: &str, attributes: &str) -> String {
    sh(&format!("condor_status -constraint 'JobId == \"{id}\"' -af {attributes}"))
}

/// The relay keeps back a change of less than 1 MiB, such as the rest of a file that was measured just before its end.
fn wait_for_mebibytes(agent: &Agent, id: &str, mebibytes: u64) {
    agent.wait_for_job(id, |job| job["disk"]["bytes"].as_u64().map(|bytes| bytes >> 20) == Some(mebibytes));
    let near_enough = mebibytes - 1..=mebibytes;
    wait_until(&format!("{mebibytes} MiB in the collector"), || {
        slot(id, "SlotguardDiskUsage").parse::<u64>().is_ok_and(|kibibytes| near_enough.contains(&(kibibytes >> 10)))
    });
}

#[test]
fn the_ads_follow_writes_and_deletes_and_an_unstated_request_is_held_only_when_space_is_short() {
    let config = "mode = 'enforce'\nrules.disk_limit.min_margin = '5MiB'\n";
    let agent = Agent::start(config);
    let pool = Pool::start("");
    sh("cd /home/ada; rm -f step*; head -c 10M /dev/zero > input");
    let steps = "after() { until [ -e /home/ada/step$1 ]; do sleep 1; done; }\n\
                 after 1; head -c 30M /dev/zero > /tmp/private; after 2; rm /tmp/private; after 3";
    let stated = pool.submit("stated", "request_disk = 1G\ntransfer_input_files = input", steps);
    // From HTCondor 25.2, a job that states no request gets 1 GiB.
    let unstated = pool.submit("unstated", "", "fallocate -l 1200M data; sleep 600");
    wait_for_mebibytes(&agent, &stated, 10);
    sh("touch /home/ada/step1");
    wait_for_mebibytes(&agent, &stated, 40);
    let others = "'SlotguardForks > 0' 'SlotguardTasks > 0' 'SlotguardReadBytes > 0' 'SlotguardWriteBytes >= 30 * 1048576' \
                  'isReal(SlotguardNumaLocality * 1.0)' SlotguardVerdict";
    wait_until("the other attributes", || slot(&stated, others) == "true true true true true undefined");
    sh("touch /home/ada/step2");
    wait_for_mebibytes(&agent, &stated, 10);
    let usage = "'int(SlotguardScratchUsage / 1024)' 'int(RecentSlotguardScratchUsage / 1024)'";
    wait_until("the job ad", || pool.job(&stated, usage) == "40 10");

    let job = agent.wait_for_job(&unstated, |job| job["verdict"]["rule"] == "disk_limit");
    assert_eq!((&job["verdict"]["action"], &job["state"]), (&"report".into(), &"running".into()));
    agent.end_by(rustix::process::Signal::TERM);
    wait_until("a dead agent's values to go", || {
        slot(&stated, "SlotguardDiskUsage SlotguardTasks") == "undefined undefined"
    });

    let _agent = Agent::start(&format!("{config}rules.disk_limit.nearly_full = '1%'"));
    assert!(pool.wait_until_held(&unstated).contains("the volume is nearly full"));
    sh("touch /home/ada/step3");
    pool.wait_until_completed(&stated);
}

/// An NFS volume of 200 MiB, and `condor limits`.
struct Site {
    limits: Child,
    _volume: Mount,
}

impl Site {
    fn start() -> Self {
        let _volume = Mount::nfs("out");
        sh("echo 3 > /tmp/seats");
        let limits = Command::new("slotguard").args(["condor", "limits", "--every", "2s", "--config", CONFIG]).spawn();
        Self { limits: limits.unwrap(), _volume }
    }

    fn limit(&self, name: &str) -> Option<f64> {
        sh(&format!("sed -n 's/^{name}_LIMIT = //p' /etc/condor/config.d/98-* || true")).parse().ok()
    }

    fn threads(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/task", self.limits.id())).unwrap().count()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        self.limits.kill().unwrap();
        attempt("rm /etc/condor/config.d/98-*");
        self.limits.wait().unwrap();
    }
}

#[test]
fn a_shared_volume_counts_output_once_and_a_hung_one_delays_only_itself() {
    let agent = Agent::start(
        "mode = 'enforce'\n[[volumes]]\nname = 'out'\npath = '/mnt/out'\nunit = '1MiB'\nmargin = '10MiB'\n\
         [[licences]]\nname = 'seat'\nfree_command = ['cat', '/tmp/seats']",
    );
    let pool = Pool::start("");
    let site = Site::start();
    wait_until("the first limits", || (site.limit("OUT"), site.limit("SEAT")) == (Some(190.0), Some(3.0)));
    let write = "cd /mnt/out; head -c 20M /dev/zero > gone; rm gone; head -c 90M /dev/zero > result; \
                 dd if=/dev/zero of=result bs=1M count=9 conv=notrunc; cd; sleep 600";
    let first = pool.submit("first", "concurrency_limits = out:100, seat:2", write);
    agent.wait_for_job(&first, |job| {
        job["growth"]["out"] == 90 << 20 && job["io"]["write_bytes"].as_u64() >= Some(119 << 20)
    });
    wait_until("the growth to count", || site.limit("OUT") > Some(188.0) && site.limit("SEAT") == Some(5.0));

    let [second, third] = ["second", "third"].map(|name| pool.submit(name, "concurrency_limits = out:80", "sleep 600"));
    let control = pool.submit("control", "", "true");
    wait_until("the second job", || pool.job(&second, "JobStatus") == "2");
    pool.wait_until_completed(&control);
    assert_eq!(pool.job(&third, "JobStatus NumShadowStarts"), "1 undefined");

    sh("systemctl stop nfs-server");
    let threads = [7, 8, 9].map(|seats| {
        sh(&format!("echo {seats} > /tmp/seats"));
        wait_until("the licence limit", || site.limit("SEAT") == Some(f64::from(seats + 2)));
        site.threads()
    });
    assert!(threads.iter().all(|&count| count <= 3), "{threads:?}");
    assert!(site.limit("OUT") > Some(188.0));
    agent.wait_for_job(&first, |job| job["growth"]["out"] == 90 << 20);
}
