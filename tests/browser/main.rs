//! What `report --html` writes, as Chromium shows it at a phone's width.

use std::{fs, path::Path, process::Command};

use serde_json::{Value, json};

/// A name of a job's choice, which is also too long for a line.
const NAME: &str = "</td><script>alert(1)</script><img/src=x>&amp;WWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWWW";

fn ad(process: u32) -> Value {
    let (seconds, bytes) = (3600 + 60 * process, u64::from(200 + process) << 20);
    let peer = |address| json!({"address": address, "port": 3128, "wait_seconds": 600, "received_bytes": 1 << 30, "sent_bytes": 9});
    let figures = json!({
        "version": 1, "job": format!("8.{process}"), "seconds": seconds, "cpu_wait": 0, "peak_used": bytes,
        "idle": [seconds, {"network": 1200, "lock": 1200, "unused": 900}], "final": {"run": 1000, "peak_possible": bytes},
        "details": {
            "programs": [{"name": NAME, "runs": 1, "cpu_seconds": 1200, "peak_memory_bytes": bytes, "peak_run_seconds": 900}],
            "network": {"received_bytes": 1_u64 << 31, "sent_bytes": 18, "peers": [peer("10.0.0.7"), peer("fd00:1111:2222:3333:4444:5555:6666:7777")]},
            "locks": [{"file": NAME, "wait_seconds": 1200}],
            "timeline": {"step": 256, "waiting": "nnnnnllllluuuu", "tracks": {"cpus": [1, "00000-0000zzzz"], "memory_bytes": [bytes, "1111111111zzzz"]}},
        },
    });
    json!({
        "ClusterId": 8, "ProcId": process, "GlobalJobId": format!("ap#8.{process}#1"), "Owner": "ada", "Cmd": "<b>fit", "JobStatus": 4,
        "ExitCode": 0, "NumJobStarts": 1, "JobCurrentStartDate": 1000, "CompletionDate": 1000 + seconds, "RemoteWallClockTime": seconds,
        "RemoteUserCpu": 1200, "RemoteSysCpu": 0, "RequestCpus": 4, "RequestMemory": 8192,
        "SlotguardFinalUsage": figures.to_string().replace('"', "'"),
    })
}

fn shown(name: &str) -> Value {
    let folder = tempfile::tempdir().unwrap();
    let file = |name| folder.path().join(name);
    fs::write(file("ads"), Value::from_iter((0..20).map(ad)).to_string()).unwrap();
    fs::write(file("frame.html"), include_str!("frame.html")).unwrap();
    let agent = Path::new(env!("CARGO_BIN_EXE_workload")).with_file_name("slotguard");
    let arguments = ["report", name, "--ads", "ads", "--html", "page.html"];
    assert!(Command::new(agent).current_dir(&folder).args(arguments).status().unwrap().success());

    let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update \
        --disable-sync --allow-file-access-from-files --dump-dom";
    let output = Command::new("chromium")
        .args(flags.split(' '))
        .args(rustix::process::geteuid().is_root().then_some("--no-sandbox"))
        .args([
            format!("--user-data-dir={}", file("profile").display()),
            format!("file://{}", file("frame.html").display()),
        ])
        .output()
        .expect("chromium is on PATH");
    let page = String::from_utf8_lossy(&output.stdout);
    let bytes = page
        .split_once("<body>FACTS ")
        .and_then(|(_, rest)| rest.split('<').next())
        .unwrap_or_else(|| panic!("{output:?}"));
    let facts: Value =
        serde_json::from_slice(&bytes.split_whitespace().map(|byte| byte.parse().unwrap()).collect::<Vec<u8>>())
            .unwrap();

    let is_planted = |tag: &Value| ["script", "img", "b"].iter().any(|name| tag == name);
    assert!(!facts["tags"].as_array().unwrap().iter().any(is_planted) && facts["requests"] == 0, "{facts}");
    assert!(facts["overflow"] == 0 && facts["smallestFont"].as_f64() >= Some(14.0), "{facts}");
    facts
}

#[test]
fn a_jobs_page_has_its_plots_and_its_advice_and_its_names_stay_text() {
    let facts = shown("8.0");
    assert_eq!(facts["plots"], json!(["CPUs", "Memory", "Waiting"]));
    for part in [NAME, "(<b>fit)", "It was serial for the last", "for the lock on", "request_memory = 300M"] {
        assert!(facts["text"].as_str().unwrap().contains(part), "{part}: {}", facts["text"]);
    }
}

#[test]
fn a_clusters_page_has_its_spread_its_peers_and_one_request() {
    let facts = shown("8");
    assert_eq!(facts["plots"], json!(["Time", "CPUs", "Memory"]));
    for part in ["(<b>fit)", "waiting for the network", "10.0.0.7:3128\t20", "request_memory = 300M"] {
        assert!(facts["text"].as_str().unwrap().contains(part), "{part}: {}", facts["text"]);
    }
}
