//! The demo: honest jobs, a fork bomb and a disk filler on a real pool. It checks what it shows.

use serde_json::Value;

use crate::{
    agent::Agent,
    mounts::Mount,
    pool::Pool,
    server::Server,
    shell::{sh, wait_until},
};

/// Jobs that must stay until they have been looked at wait for this file. It is not in /tmp, which is private to each.
pub const FINISH: &str = "/home/ada/finish";
const WRITTEN_BYTES: u64 = 64 << 20;

pub fn say(text: &str) {
    println!("\n==> {text}");
}

pub fn show(command: &str) -> String {
    let output = sh(command);
    println!("\n$ {command}\n{output}");
    output
}

/// Gives the I/O job and the filler. The agent needs `htcondor.peers_in_ads`.
pub fn play(agent: &Agent, pool: &Pool) -> [String; 2] {
    say("submitting an I/O job, a fork bomb, a disk filler, a merge sort and a compile with condor_submit");
    sh(&format!("rm -f {FINISH}"));
    let wait = format!("until [ -e {FINISH} ]; do sleep 1; done");
    let (_shared, _server) = (Mount::fuse("shared"), Server::keeping_jobs_waiting());
    let ask = "exec 3<> /dev/tcp/127.0.0.1/8123; echo network 12000 >&3; read -rn 1 -u 3";
    let small_files = "for n in {1..300}; do : > /mnt/shared/$n; done; echo done > /mnt/shared/result";
    let busy_wait = wait.replace("sleep", ": > /mnt/shared/1; sleep");
    let copy =
        format!("set -e; {small_files}; dd if=/dev/zero of=data bs=1M count=64; md5sum data; {ask}; {busy_wait}");
    let io = pool.submit("io", "request_disk = 2G\nrequest_memory = 1G", &copy);
    let bomb = pool.submit("bomb", "", ":(){ :|:& };:; sleep 3600");
    let filler = pool.submit("filler", "request_disk = 20M", "while :; do head -c 8M /dev/zero >> log; done");
    // Each of the 256 leaves waits for a line, which comes when the last has started.
    let sort = "half() { if (($1)); then half $(($1 - 1)) & half $(($1 - 1)) & wait; else echo >&3; read -ru 4; fi; }\n\
                mkfifo here gate; exec 3<> here 4<> gate\n\
                { for _ in {1..256}; do read -ru 3; done; printf '\\n%.0s' {1..256} >&4; } & half 8";
    let sort = pool.submit("merge-sort", "", sort);
    // The node has four CPUs, so this starts when one of the others has gone.
    let sources = "for n in 1 2 3 4 5 6; do echo \"int f$n(void) { return $n; }\" > f$n.c; done";
    let compile = pool.submit("compile", "", &format!("export PATH; set -e; {sources}; make -j4 f{{1..6}}.o; {wait}"));

    say("waiting for the bomb to be stopped");
    let stopped = agent.wait_for_job(&bomb, |job| job["verdict"]["rule"] == "fork_bomb");
    show("slotguard status");
    assert!(stopped["forks"]["peak"].as_u64() <= stopped["forks"]["limit"].as_u64(), "{stopped}");

    say("waiting for the honest jobs' work");
    agent.wait_for_job(&compile, |job| {
        job["forks"]["processes"].as_u64() >= Some(18) && job["numa"]["locality"].is_f64()
    });
    let copied = agent.wait_for_job(&io, |job| job["io"]["read_bytes"].as_u64() >= Some(WRITTEN_BYTES));
    show("slotguard status");
    show(
        "curl -s localhost:9765/metrics | grep -E '^slotguard_(job_(forks_total.*process|io_bytes|disk_usage|numa_loc|verdict)|actions.* 1$)'",
    );
    assert_eq!((&copied["owner"], &copied["verdict"]), (&"ada".into(), &().into()));
    assert!((WRITTEN_BYTES..WRITTEN_BYTES + 4096).contains(&copied["io"]["write_bytes"].as_u64().unwrap()), "{copied}");
    wait_until("status and /metrics to agree", || {
        let scraped = agent.metric("job_io_bytes_total", &[&format!("job_id=\"{io}\""), "write", "mount=\"/\""]);
        scraped == agent.wait_for_job(&io, |_| true)["io"]["volumes"][0]["write_bytes"].as_f64()
    });

    wait_until("the usage in the collector", || {
        sh("condor_status -af 'SlotguardDiskUsage / 1024'").lines().any(|line| line == "64")
    });
    show("condor_status -constraint JobId=!=undefined -af:h JobId SlotguardDiskUsage DiskUsage SlotguardForks");

    say("HTCondor holds the bomb and the filler, although the pool allows an hour of retirement");
    assert!(pool.wait_until_held(&filler).contains("disk_limit: the job holds"));
    let reason = pool.wait_until_held(&bomb);
    assert!(show("condor_q -allusers -hold -wide").contains("fork_bomb"));
    assert!(reason.contains("multiplying copies of one program"), "{reason}");
    assert_eq!(pool.job(&bomb, "HoldReasonCode HoldReasonSubCode"), "21 701");
    wait_until("the last of the bomb", || sh("pgrep -cx 'bomb|condor_exec.exe' -r T || true") == "0");

    say("the honest jobs complete");
    // A very short job gets no advice.
    agent.wait_for_job(&io, |job| job["run_seconds"].as_f64() > Some(22.0));
    sh(&format!("touch {FINISH}"));
    [&compile, &io, &sort].into_iter().for_each(|id| pool.wait_until_completed(id));
    show("condor_history -limit 3 -af:jh Cmd ExitCode");
    let sorted = agent.wait_for_end(&sort);
    println!("\nThe merge sort had {} tasks at once, and no verdict.", sorted["forks"]["peak"]);
    assert!(sorted["forks"]["peak"].as_u64() >= Some(511) && sorted["verdict"].is_null(), "{sorted}");
    show(&format!("slotguard explain {bomb}"));
    wait_until("no process of any job to be left", || sh("pgrep -cu ada || true") == "0");

    say("the owner of the I/O job asks the pool's history what it should have requested");
    wait_until("the history", || !sh(&format!("condor_history {io} -limit 1 -af ProcId")).is_empty());
    show("condor_history -json | slotguard usage --by program --ads -");
    let report = show(&format!("condor_history {io} -json | slotguard report {io} --ads -"));
    assert!(report.contains("on /mnt/shared") && report.contains("request_memory = "), "{report}");
    assert!(["waiting for 127.0.0.1:8123", "Over time", "md5sum"].iter().all(|part| report.contains(part)), "{report}");
    let time = pool.report(&io)["time"].clone();
    let is_explained =
        |time: &Value| !["idle", "unknown"].iter().any(|on| time["on"] == *on) || time["share"].as_f64() < Some(0.15);
    assert!(time.as_array().unwrap().iter().all(is_explained), "{report}");
    assert!(!sh("condor_status -long").contains(":8123"), "a slot's ad names a peer");
    [io, filler]
}
