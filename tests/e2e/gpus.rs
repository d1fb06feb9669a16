//! GPUs, read through a mock of NVIDIA's library.

use serde_json::{Value, json};
use slotguard_tests::{
    agent::{Agent, EVERY_JOBS_SERIES, run},
    pool::Pool,
    shell::{attempt, sh, succeeds, wait_for, wait_until},
};

/// Installed until it is dropped.
pub struct Driver;

impl Driver {
    pub fn install(gpus: Value) -> Self {
        sh("cp /share/libmock_nvml.so /usr/lib/libnvidia-ml.so.1");
        let driver = Self;
        driver.set(gpus);
        driver
    }

    pub fn set(&self, gpus: Value) {
        std::fs::write("/run/mock-gpus.new", gpus.to_string()).unwrap();
        std::fs::rename("/run/mock-gpus.new", "/run/mock-gpus.json").unwrap();
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        attempt("rm /usr/lib/libnvidia-ml.so.1 /run/mock-gpus.json");
    }
}

#[test]
fn a_run_has_its_gpus_use_and_without_the_library_nothing_but_their_count() {
    let lacking = run("--gpu GPU-a", "sleep 3");
    assert_eq!(
        lacking.job["gpu"],
        json!({"count": 1, "utilization": null, "peak_memory_bytes": null, "energy_joules": null})
    );
    assert!(lacking.code == 0 && lacking.stderr.contains("libnvidia-ml.so.1"), "{}", lacking.stderr);

    let _driver = Driver::install(
        json!([{"uuid": "GPU-aa", "percent": 80, "watts": 100}, {"uuid": "GPU-bb", "percent": 20, "watts": 50}]),
    );
    let job = run("--gpu GPU-a --gpu 0000:3c:00.0", "sleep 12").job;
    assert!((0.499..0.501).contains(&job["gpu"]["utilization"].as_f64().unwrap()), "{job}");
    let watts = job["gpu"]["energy_joules"].as_f64().unwrap() / job["run_seconds"].as_f64().unwrap();
    assert!((70.0..=150.0).contains(&watts) && job["timeline"]["tracks"]["gpu_utilization"][9] == 0.5, "{job}");
}

/// HTCondor has no monitor here, and knows the first GPU by two names.
#[test]
fn jobs_have_their_parts_of_shared_and_split_gpus_and_a_hung_driver_makes_no_gpu_idle() {
    let gpus = |hangs: bool, [first, second, slice]: [u64; 3]| {
        json!([
            {"uuid": "GPU-aaaaaaaa-1", "percent": 90, "watts": 200, "hangs": hangs, "processes": [
                {"pid": first, "bytes": 1 << 30, "percent": 90}, {"pid": second, "bytes": 1 << 20, "percent": 0}]},
            {"uuid": "GPU-bbbbbbbb-2", "mig": true, "watts": 200, "processes": [{"pid": slice, "bytes": 5 << 20}]},
        ])
    };
    let driver = Driver::install(json!([]));
    let agent = Agent::start(&format!("{EVERY_JOBS_SERIES}rules.gpu_idle.after = '20s'"));
    let pool = Pool::start("MACHINE_RESOURCE_GPUs = GPU-aaaaaaaa, GPU-aaaaaaaa-1, MIG-GPU-bbbbbbbb-2/1/0");
    let has_a_helper = || succeeds("pgrep -xf 'slotguard gpus'");
    assert!(!has_a_helper());
    sh("rm -f /home/ada/finish");
    let [busy, idle, slice] = ["busy", "idle", "slice"].map(|name| {
        let id = pool.submit(name, "request_gpus = 1", "until [ -e /home/ada/finish ]; do sleep 2; done");
        let cgroup = agent.wait_for_job(&id, |job| job["gpu"]["count"] == 1)["cgroup"].clone();
        let first =
            format!("cat $(find /sys/fs/cgroup{} -name cgroup.procs) | sort -n | head -n 1", cgroup.as_str().unwrap());
        (id, wait_for("its process", || sh(&first).parse::<u64>().ok()))
    });
    let pids = [busy.1, idle.1, slice.1];
    driver.set(gpus(false, pids));
    let job = agent.wait_for_job(&idle.0, |job| job["verdict"]["rule"] == "gpu_idle");
    assert!(job["gpu"]["peak_memory_bytes"] == 1 << 20 && job["gpu"]["energy_joules"].is_null(), "{job}");
    let job = agent.wait_for_job(&slice.0, |job| job["gpu"]["peak_memory_bytes"] == 5 << 20);
    assert!(job["gpu"]["utilization"].is_null() && job["gpu"]["energy_joules"].is_null(), "{job}");
    assert!(sh(&format!("slotguard report {} --json", busy.0)).contains("0.9,"));

    driver.set(gpus(true, pids));
    wait_until("the agent to give the helper up", || agent.log().contains("the driver does not answer"));
    let verdicts = sh("slotguard history | grep -w gpu_idle");
    assert!(verdicts.lines().count() == 1 && agent.metric("healthy", &[]) == Some(1.0), "{verdicts}");
    driver.set(gpus(false, pids));
    wait_until("a new helper", has_a_helper);

    sh("touch /home/ada/finish");
    [&busy, &idle, &slice].iter().for_each(|(id, _)| pool.wait_until_completed(id));
    assert_eq!(pool.report(&busy.0)["gpu"]["peak_memory_bytes"], 1 << 30);
    wait_until("the helper to end", || !has_a_helper());
}
