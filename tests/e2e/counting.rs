//! The probes' figures are exact.

use serde_json::{Value, json};
use slotguard_tests::{
    agent::{run, run_command},
    shell::sh,
};

#[test]
fn processes_threads_and_peak() {
    let job = run_command("workload tasks 30 50").job;
    assert_eq!(
        job["forks"],
        json!({"processes": 30, "threads": 50, "refused": 0, "live": 0, "peak": 51, "limit": 4096})
    );
}

#[test]
fn refusals_at_the_cap_are_counted_and_are_no_bomb() {
    let run = run_command("--tasks 20 workload refusals 7");
    assert_eq!(
        run.job["forks"],
        json!({"processes": 19, "threads": 0, "refused": 7, "live": 0, "peak": 20, "limit": 20})
    );
    assert_eq!((run.code, &run.job["verdict"]), (0, &Value::Null));
}

#[test]
fn each_byte_counts_once_on_its_own_mount() {
    sh("mkdir -p '/mnt/a b'; mountpoint -q '/mnt/a b' || mount -t tmpfs none '/mnt/a b'");
    let run = run_command("workload every-call '/mnt/a b'");
    assert_eq!(run.stdout, "2047 67479\n", "{}", run.stderr);
    let volumes = run.job["io"]["volumes"].as_array().unwrap();
    assert_eq!(volumes.iter().map(|volume| volume["mount"].as_str().unwrap()).collect::<Vec<_>>(), ["/", "/mnt/a b"]);
    assert_eq!(
        volumes[1],
        json!({"mount": "/mnt/a b", "read_bytes": 2047, "write_bytes": 67479, "operations": null, "wait_seconds": null, "outside_scratch": null})
    );
    assert_eq!(run.job["io"]["write_bytes"], 67479);
    assert_eq!(run_command("workload every-call /var/tmp").job["io"]["write_bytes"], 67479);
}

#[test]
fn block_io_cpu_and_pressure_come_from_the_cgroup() {
    let job = run("", "dd if=/dev/zero of=data bs=1M count=8 oflag=direct").job;
    assert!(job["block"]["write_bytes"].as_u64() >= Some(8 << 20), "{job}");
    assert!(job["cpu_seconds"].as_f64() > Some(0.0) && job["pressure"]["io_seconds"].is_f64(), "{job}");
}

#[test]
fn direct_io_to_a_logical_volume_counts_once() {
    sh("truncate -s 32M /dev/shm/disk; modprobe -a loop dm_mod; \
        dmsetup create volume --table \"0 65536 linear $(losetup --show -f /dev/shm/disk) 0\"; dmsetup mknodes");
    let write = "dd if=/dev/zero of=/dev/mapper/volume bs=1M count=16 oflag=direct";
    let run = run_command(&format!("bash -c '{write}; cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/io.stat'"));
    sh("dmsetup remove --retry volume; losetup -d $(losetup -nO name -j /dev/shm/disk); rm /dev/shm/disk");
    assert_eq!(run.stdout.matches("wbytes=16777216").count(), 2, "the kernel counts it twice: {}", run.stdout);
    assert_eq!(run.job["block"]["write_bytes"], 16 << 20);
}

#[test]
fn locality_tells_near_memory_from_far() {
    let locality = |node| {
        let run = run("--cpus 4", &format!("exec numactl --cpunodebind 0 --membind {node} workload spin 100 4"));
        assert!(run.job["numa"]["cpu_seconds"][0].as_f64() > Some(1.0), "{}", run.job);
        run.job["numa"]["locality"].as_f64().unwrap()
    };
    let (near, far) = (locality(0), locality(1));
    assert!(near > 0.9 && far < 0.2, "{near} {far}");
}

#[test]
fn a_probe_that_is_down_leaves_nulls() {
    sh("echo \"probes.disable = ['jobs', 'forks', 'io', 'numa']\" > /tmp/bare.toml");
    let job = run_command("--config /tmp/bare.toml workload tasks 3 0").job;
    assert_eq!(
        job["forks"],
        json!({"processes": null, "threads": null, "refused": 0, "live": 0, "peak": 4, "limit": 4096})
    );
    assert_eq!((&job["io"]["read_bytes"], &job["numa"]["locality"]), (&Value::Null, &Value::Null));
    assert!(
        sh("slotguard doctor --config /tmp/bare.toml || true")
            .contains("NO  probe aio           it needs the io probe")
    );
}
