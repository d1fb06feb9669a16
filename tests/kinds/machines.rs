//! Large and older nodes. `make machine-test` boots a guest with room for 512 CPUs, and with no pressure figures.

use slotguard_tests::{
    agent::{Agent, run},
    job::{Job, pattern},
    shell::{attempt, sh, succeeds},
};

#[test]
fn with_512_cpus_a_jobs_counts_are_exact_and_the_agent_takes_little_memory() {
    assert_eq!(sh("cat /sys/devices/system/cpu/possible"), "0-511");
    let available_kib = || sh("awk '/MemAvailable/ { print $2 }' /proc/meminfo").parse::<i64>().unwrap();
    let before = available_kib();
    let agent = Agent::start(&pattern("job", ""));
    let taken_kib = before - available_kib();
    println!("The agent and its maps take {taken_kib} KiB.");
    assert!(taken_kib < 512 * 512);

    let map = |name: &str| -> serde_json::Value {
        serde_json::from_str(&sh(&format!("bpftool -j map show pinned /sys/fs/bpf/slotguard/*/{name}"))).unwrap()
    };
    assert!(map("REPORTED")["max_entries"].as_u64() > Some(128 * 512));
    assert!(map("PROCESSES")["max_entries"].as_u64() >= Some(1024 * 512));
    // Jobs grow with the CPUs, so a value for each job and CPU would grow with their square.
    for name in ["JOBS", "VOLUMES", "PAYLOADS"] {
        assert_eq!(map(name)["type"], "hash", "{name}");
    }

    let mut jobs: Vec<Job> = (0..16).map(|number| Job::shell(&format!("job{number}"))).collect();
    for job in &mut jobs {
        job.ask("for cpu in 0 1 2 3; do taskset -c $cpu head -c 1000 /dev/zero > /tmp/data; done");
    }
    for job in &jobs {
        agent.wait_for_job(&job.id, |job| job["io"]["write_bytes"] == 4000);
    }
}

#[test]
fn without_pressure_figures_thrashing_is_a_verdict_and_page_cache_and_a_full_sleeper_are_not() {
    assert!(!succeeds("cat /proc/pressure/memory"));
    sh("printf 'memory = { limit = true, high = \"50%%\" }\\nrules.memory_limit.after = \"6s\"' > /tmp/memory.toml");
    let script = "timeout 10 sh -c 'while :; do head -c 200M /dev/zero > data; done'; echo cached
        python3 -c 'import time
kept = bytearray(b\"x\") * (56 << 20)
for _ in range(20): open(\"log\", \"a\").write(\"x\" * 500000); time.sleep(1)'; echo slept
        workload spin 100 1";
    let run = run("--config /tmp/memory.toml --memory 128M", script);
    assert_eq!(
        (run.code, &*run.stdout, &run.job["verdict"]["rule"]),
        (137, "cached\nslept\n", &"memory_limit".into()),
        "{}",
        run.job
    );
    assert!(String::from_utf8(attempt("slotguard doctor").stdout).unwrap().contains("boot with psi=1"));
}
