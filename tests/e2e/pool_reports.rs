//! Reports and usage, on the node and from the pool's history, and imitated GPUs.

use serde_json::{Value, from_str};
use slotguard_tests::{
    agent::{Agent, EVERY_JOBS_SERIES},
    monitoring::Monitoring,
    mounts::Mount,
    pool::{Pool, submit_lines},
    server::Server,
    shell::{attempt, sh, wait_until, write_script},
};

fn as_user(user: &str, command: &str) -> String {
    sh(&format!("setpriv --reuid {user} --regid {user} --init-groups bash -o pipefail -c '{command}'"))
}

#[test]
fn by_default_a_jobs_ad_has_its_wait_for_the_network_and_only_the_node_names_its_peer() {
    let (agent, pool, _server) = (Agent::start(""), Pool::start(""), Server::keeping_jobs_waiting());
    let id = pool.submit("waits", "", "exec 3<> /dev/tcp/127.0.0.1/8123; echo network 25000 >&3; read -rn 1 -u 3");
    pool.wait_until_completed(&id);
    agent.wait_for_end(&id);
    assert!(as_user("ada", &format!("slotguard report {id}")).contains("waiting for 127.0.0.1:8123"));
    wait_until("the history", || !sh(&format!("condor_history {id} -limit 1 -af ProcId")).is_empty());
    let report = pool.report(&id);
    let wait = report["time"].as_array().unwrap().iter().find(|time| time["on"] == "network").unwrap();
    assert!(wait["share"].as_f64() > Some(0.5) && wait["peer"].is_null(), "{report}");
    let ours = sh(&format!("condor_history {id} -long | grep ^Slotguard"));
    assert!(!ours.contains("127.0.0.1") && ours.contains(" for one server"), "{ours}");
    assert!(report["advice"].to_string().contains(" for one server"), "{report}");
}

#[test]
fn an_owner_gets_advice_from_the_history_alone_and_the_job_finishes_with_it() {
    let _mount = Mount::fuse("shared");
    let agent = Agent::start("mode = 'enforce'");
    let pool = Pool::around_drop_in("", &sh("slotguard condor config --access-point"));
    sh("rm -f /home/ada/finish; install -d -m 777 /srv/shared/work");
    let script = "set -e; workload rounds /mnt/shared/work 200; echo result > /mnt/shared/result; \
        head -c 100M /dev/zero > cached; workload peak 200 1000; until [ -e /home/ada/finish ]; do sleep 1; done; workload peak 280 0";
    let id = pool.submit(
        "oversized",
        "log = oversized.log\nrequest_cpus = 3\nrequest_memory = 2000\nrequest_disk = 2G",
        script,
    );
    let report = |source: &str| {
        from_str::<Value>(&as_user("ada", &format!("{source} {id} -json | slotguard report {id} --ads - --json")))
            .unwrap()
    };
    let so_far = agent.wait_for_job(&id, |job| {
        job["run_seconds"].as_f64() > Some(21.0) && job["memory"]["peak_used_bytes"].as_u64() >= Some(200 << 20)
    });
    assert!(so_far["advice"][0].is_null(), "{so_far}");
    wait_until("the figures in the job's ad", || {
        report("condor_q")["memory"]["peak_used_bytes"].as_u64() >= Some(190 << 20)
    });
    sh("touch /home/ada/finish");
    pool.wait_until_completed(&id);
    let on_the_node = agent.wait_for_end(&id);
    assert_eq!(on_the_node["program"], "oversized");

    let rows = |user, command| from_str::<Value>(&as_user(user, command)).unwrap()["rows"].clone();
    assert_eq!(rows("bob", "slotguard usage --json"), Value::Array(vec![]));
    assert_eq!(rows("ada", "slotguard usage --by program --since 1h --json")[0]["key"], "oversized");
    assert!(as_user("ada", &format!("slotguard report {id}")).contains("For the submit file"));
    assert!(!attempt(&format!("setpriv --reuid bob slotguard report {id}")).status.success());

    drop(agent);
    wait_until("the history", || !sh(&format!("condor_history {id} -limit 1 -af ProcId")).is_empty());
    let job = report("condor_history");
    let volume = &job["io"]["volumes"][0];
    assert!(volume["operations"].as_u64() > Some(1400) && volume["outside_scratch"] == true, "{job}");
    let usage = rows("ada", "condor_history -json | slotguard usage --by program --ads - --json");
    let row = usage.as_array().unwrap().iter().find(|row| row["key"] == "oversized").unwrap();
    assert!(row["measured_jobs"] == 1 && row["wasted_core_hours"].as_f64() > Some(0.0), "{row}");

    let advised = submit_lines(&job).join("\n");
    assert_eq!(advised, "request_cpus = 1\nrequest_memory = 400M\nrequest_disk = 200M", "{job}");
    let log = sh("cat /home/ada/oversized.log");
    assert!(job["from_ad"]["final"] == true && advised.lines().all(|line| log.contains(line)), "{log}");
    let _agent = Agent::start("mode = 'enforce'");
    pool.wait_until_completed(&pool.submit("advised", &advised, script));
}

#[test]
fn a_job_that_ends_at_once_keeps_its_peak_and_one_that_is_killed_for_memory_its_victim() {
    let (agent, pool) = (Agent::start(""), Pool::start(""));
    let [brief, killed] = [("brief", 300), ("killed", 100)]
        .map(|(name, mebibytes)| pool.submit(name, &format!("request_memory = {mebibytes}"), "workload peak 200 0"));
    let memory = agent.wait_for_end(&brief)["memory"].clone();
    assert!((185 << 20..215 << 20).contains(&memory["peak_used_bytes"].as_u64().unwrap()), "{memory}");
    let memory = agent.wait_for_end(&killed)["memory"].clone();
    assert!(memory["oom_kills"].as_u64() >= Some(1) && memory["oom_victim"]["name"] == "workload", "{memory}");
    assert!(sh(&format!("slotguard report {killed}")).contains("the kernel killed workload"));
}

/// The script stands in for `condor_gpu_utilization`, and prints records of the same form.
#[test]
fn an_idle_gpu_is_reported_and_a_busy_one_and_one_whose_job_loads_its_data_are_not() {
    write_script(
        "/usr/bin/imitated-monitor",
        r#"while sleep 3; do for gpu in 0 1 2; do
            echo "SlotMergeConstraint = StringListMember(\"CUDA$gpu\", AssignedGPUs)"
            [ -e /dev/gpu-use/CUDA$gpu ] && echo "UptimeGPUsSeconds = 3" || echo "UptimeGPUsSeconds = 0"
            printf 'UptimeGPUsMemoryPeakUsage = 100\n- GPUsSlot%s\n' $gpu
        done; done"#,
    );
    sh("rm -rf /dev/gpu-use; install -d -m 777 /dev/gpu-use");
    let agent = Agent::start(&format!("{EVERY_JOBS_SERIES}rules.gpu_idle.after = '40s'"));
    let monitoring = Monitoring::start("");
    let pool = Pool::start(
        "MACHINE_RESOURCE_GPUs = CUDA0, CUDA1, CUDA2\n\
         GPU_MONITOR = /usr/bin/imitated-monitor\nuse feature : GPUsMonitor",
    );
    let work = "touch /dev/gpu-use/$_CONDOR_AssignedGPUs; sleep 999";
    let load = "head -c 16M /dev/zero > data; while :; do cat data > /dev/null; sleep 2; done";
    let [loading, busy, idle] =
        [("loading", load), ("busy", work), ("idle", "until [ -e /dev/gpu-use/finish ]; do sleep 2; done")]
            .map(|(name, script)| pool.submit(name, "request_gpus = 1", script));
    agent.wait_for_job(&idle, |job| job["gpu"]["utilization"] == 0.0);
    let job = agent.wait_for_job(&idle, |job| job["verdict"]["rule"] == "gpu_idle");
    assert!(job["gpu"]["count"] == 1 && job["advice"][0].is_null(), "{job}");
    agent.wait_for_job(&busy, |job| job["gpu"]["utilization"].as_f64() > Some(0.5));
    let verdicts = sh("slotguard history | grep -w verdict");
    assert_eq!(verdicts.lines().count(), 1, "{loading} loads, and {busy} is busy: {verdicts}");

    let queries: Vec<_> = slotguard_dashboards::queries_by_dashboard()
        .into_iter()
        .flat_map(|(_, queries)| queries)
        .filter(|query| query.contains("gpu"))
        .collect();
    wait_until("the panels of GPUs", || monitoring.have_data(&queries, &idle) == vec![true; queries.len()]);
    assert!(!queries.is_empty());

    sh("touch /dev/gpu-use/finish");
    assert_eq!(submit_lines(&agent.wait_for_end(&idle))[0], "request_gpus = 0");
}
