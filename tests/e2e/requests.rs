//! Slow, oversized and malformed requests on the agent's port and socket.

use std::{
    io::{Read, Write},
    net::TcpStream,
    os::unix::net::UnixStream,
    time::Duration,
};

use serde_json::json;
use slotguard_tests::{
    agent::Agent,
    job::{Job, pattern},
    shell::{sh, wait_until},
};

const PORT: &str = "127.0.0.1:9765";
const SOCKET: &str = "/run/slotguard/control.sock";
const TOKEN: &str = "sixteen-or-more-characters";

/// What the agent says before it hangs up.
fn answer(mut stream: impl Read + Write, request: &[u8]) -> String {
    let (_, mut reply) = (stream.write_all(request), Vec::new());
    if let Err(error) = stream.read_to_end(&mut reply) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    String::from_utf8_lossy(&reply).into()
}

fn over_tcp(request: &str) -> String {
    let stream = TcpStream::connect(PORT).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    answer(stream, request.as_bytes())
}

fn post(token: &str, body: &str) -> String {
    over_tcp(&format!(
        "POST /webhook HTTP/1.1\r\nHost: node\r\nAuthorization: Bearer {token}\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    ))
}

fn config(keys: &str) -> String {
    format!("htcondor.enabled = false\n{keys}\n{}", pattern("job", "name = 'slot'"))
}

#[test]
fn bad_requests_are_refused_while_scrapes_and_enforcement_go_on() {
    let agent = Agent::start(&config("mode = 'enforce'"));
    let _idle: Vec<_> =
        (0..200).map(|_| (TcpStream::connect(PORT).unwrap(), UnixStream::connect(SOCKET).unwrap())).collect();
    assert!(agent.metrics().contains("slotguard_probe_up"));
    let job = Job::shell("job-a");
    wait_until("its task limit", || job.read("pids.max").parse::<u32>().is_ok());

    assert!(over_tcp("\0\x01 nonsense\r\n\r\n").starts_with("HTTP/1.1 400"));
    assert!(!over_tcp(&format!("GET /metrics HTTP/1.1\r\nX: {}\r\n\r\n", "x".repeat(1 << 20))).contains("slotguard_"));
    assert!(!over_tcp("GET /metr").contains("slotguard_"));
    for request in [b"{]\n".to_vec(), vec![b'['; 1 << 20], b"{\"command\":\"reboot\"}\n".to_vec()] {
        assert!(answer(UnixStream::connect(SOCKET).unwrap(), &request).contains("not one line of JSON"));
    }
    assert_eq!(answer(UnixStream::connect(SOCKET).unwrap(), b"{\"comm"), "");
}

#[test]
fn the_webhook_evicts_only_for_a_fresh_firing_alert_with_the_token() {
    let agent = Agent::start(&config(""));
    let job = Job::start("job-a", "trap '' TERM; sleep 999");
    agent.wait_for_job(&job.id, |_| true);
    let alert = |status: &str, year: u32| {
        let labels = json!({"alertname": "Test", "job_id": "job-a", "slot": "slot"});
        json!({"alerts": [{"status": status, "labels": labels, "startsAt": format!("{year}-01-01T00:00:00Z")}]})
            .to_string()
    };
    let firing = alert("firing", 2999);
    assert!(post(TOKEN, &firing).starts_with("HTTP/1.1 404"));

    std::fs::write("/tmp/token", format!("{TOKEN}\n")).unwrap();
    agent.reload(&config("webhook.token_file = '/tmp/token'"));
    assert!(post(TOKEN, &firing).contains("recorded only, in watch mode"));
    agent.reload(&config("mode = 'enforce'\nwebhook.token_file = '/tmp/token'\neviction.grace = '1h'"));
    for (token, body, expected) in [
        ("wrong", "{}".into(), "HTTP/1.1 401"),
        (TOKEN, "[".into(), "HTTP/1.1 400"),
        (TOKEN, " ".repeat((256 << 10) + 1), "HTTP/1.1 413"),
        (TOKEN, alert("resolved", 2999), "content-length: 0"),
        (TOKEN, alert("firing", 2001), "ignored: it is about an earlier run"),
    ] {
        assert!(post(token, &body).contains(expected), "{expected}");
    }
    assert!(agent.jobs()[0]["eviction"].is_null());
    assert!(post(TOKEN, &firing).contains("Test about job-a: requeue"));
    assert!(post(TOKEN, &firing).contains("ignored"));
    assert!(sh("slotguard explain job-a").contains("alertmanager"));
    assert!((0..120).any(|_| post(TOKEN, "{}").starts_with("HTTP/1.1 429")));
}
