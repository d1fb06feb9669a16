//! The docker universe, under a real dockerd.

use rustix::process::Signal;
use slotguard_tests::{
    agent::Agent,
    pool::Pool,
    shell::{attempt, sh, succeeds, wait_until},
};

use crate::{
    ENFORCE, MIB,
    shell_job::{ShellJob, image_folder, number},
};

const DOCKER: &str = "universe = docker\ndocker_image = busybox:guest\ndocker_network_type = none\n";

/// With no bridge, whose address HTCondor would take for the machine's.
fn start() -> (Agent, Pool) {
    if !succeeds("systemctl is-active docker") {
        sh(&format!(
            r#"mkdir -p /etc/docker; echo '{{"bridge": "none", "iptables": false, "ip6tables": false}}' > /etc/docker/daemon.json
               systemctl start docker; usermod -aG docker condor; tar -C {} -c . | docker import - busybox:guest"#,
            image_folder()
        ));
    }
    (Agent::start(ENFORCE), Pool::start("DOCKER = /usr/bin/docker\nDOCKER_TRUST_LOCAL_IMAGES = true"))
}

#[test]
fn a_container_is_counted_and_placed_and_stays_so_over_a_restart_a_reload_and_a_suspension() {
    let (agent, pool) = start();
    let job = ShellJob::submit(&pool, "boxed", &format!("{DOCKER}request_cpus = 2\nrequest_disk = 200M"));
    let view = job.assert_guarded(&agent, 210);
    let cgroup = view["cgroup"].as_str().unwrap();
    assert!(cgroup.starts_with("/system.slice/docker-") && view["adopted"] == false, "{view}");
    // Nothing can tell Open MPI in there to count threads, so each CPU is on a core of its own.
    assert!(!["0-1", "2-3"].contains(&view["own_cpus"].as_str().unwrap()), "{view}");
    assert_eq!(job.cost(&agent, "/bin/cat /library > /opt/layer"), [1, 4 * MIB, 4 * MIB, 4]);
    assert_eq!(job.cost(&agent, "/bin/cat /library >> /opt/layer"), [1, 4 * MIB, 4 * MIB, 4]);

    agent.end_by(Signal::KILL);
    let agent = Agent::start(ENFORCE);
    assert_eq!(number(&job.view(&agent), "/disk/bytes") / MIB, 16);
    sh("systemctl daemon-reload");
    let limits = format!("cd /sys/fs/cgroup{cgroup}; cat cpuset.cpus pids.max");
    wait_until("its limits", || sh(&limits) == format!("{}\n210", view["own_cpus"].as_str().unwrap()));

    sh(&format!("condor_suspend {}", job.id));
    wait_until("the suspension", || sh(&format!("cat /sys/fs/cgroup{cgroup}/cgroup.freeze")) == "1");
    // The schedd refuses until it has heard of the suspension, which comes after the freeze.
    wait_until("the job to be continued", || succeeds(&format!("condor_continue {}", job.id)));
    job.run(":");
    assert_eq!(number(&job.finish(&agent), "/io/write_bytes") / MIB, 16);
}

#[test]
fn a_bomb_and_a_full_writable_layer_are_held() {
    let (agent, pool) = start();
    let [bomb, writer] =
        ["bomb", "writer"].map(|name| ShellJob::submit(&pool, name, &format!("{DOCKER}request_disk = 20M")));
    agent.wait_for_job(&bomb.id, |job| job["forks"]["limit"] == 200);
    bomb.assert_held_as_a_bomb();
    writer.start("head -c 60000000 /dev/zero > /opt/layer");
    writer.assert_held_for("disk_limit: ");
    wait_until("both containers to go", || sh("docker ps -q").is_empty() && !succeeds("pgrep -u ada"));
}

#[test]
fn a_container_with_a_jobs_name_gains_nothing_and_is_left_alone() {
    let (agent, pool) = start();
    let victim = ShellJob::submit(&pool, "victim", "");
    let before = victim.view(&agent);
    let starter = victim.directory().split('/').nth(2).unwrap().to_owned();
    let name = format!("HTCJob{}_slot1_1_PID{starter}", victim.id.replace('.', "_"));
    let id = sh(&format!(
        "docker run -d --network none --label org.htcondorproject=True --name {name} busybox:guest sleep 600"
    ));
    let cgroup = format!("/sys/fs/cgroup/system.slice/docker-{id}.scope");
    // The job itself cannot vouch for it either.
    victim.run(&format!("(exec -a docker sh -c 'sleep 600; :' start -a {name}) &"));
    let real = ShellJob::submit(&pool, "real", DOCKER);
    real.assert_guarded(&agent, 200);
    let is_counted = "bpftool map dump pinned /sys/fs/bpf/slotguard/*/JOBS | grep -c ^key";
    wait_until("the probes to drop it", || sh(is_counted) == "2");

    let after = victim.view(&agent);
    let limits = sh(&format!("cat {cgroup}/cpuset.cpus {cgroup}/pids.max"));
    attempt(&format!("docker rm -f {name}"));
    assert_eq!((&after["cgroup"], number(&after, "/forks/live"), agent.jobs().len()), (&before["cgroup"], 3, 2));
    assert!(limits.starts_with('\n') && limits != "\n200", "{limits}");
}
