//! Commands and waits, each bounded.

use std::{
    fmt::Display,
    process::{Command, Output},
    thread::sleep,
    time::{Duration, Instant},
};

/// Generous, since emulated time is slow and uneven. No test asserts on speed.
const PATIENCE: Duration = Duration::from_secs(150);

pub fn attempt(script: &str) -> Output {
    crate::require_guest();
    Command::new("timeout").args(["-k", "5", "400", "bash", "-euc", script]).output().expect("bash starts")
}

/// Standard output of a script that must succeed.
#[track_caller]
pub fn sh(script: &str) -> String {
    let output = attempt(script);
    assert!(output.status.success(), "`{script}` gave {}: {}", output.status, String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim_end().to_owned()
}

pub fn succeeds(script: &str) -> bool {
    attempt(script).status.success()
}

#[track_caller]
pub fn wait_for<T>(what: impl Display, look: impl FnMut() -> Option<T>) -> T {
    wait_up_to(PATIENCE, what, look)
}

#[track_caller]
pub fn wait_up_to<T>(patience: Duration, what: impl Display, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        let began = Instant::now();
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < patience, "gave up waiting for {what}");
        // A look takes the emulator's time from whatever it waits for.
        sleep((began.elapsed() * 3).clamp(Duration::from_millis(200), Duration::from_secs(2)));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

pub fn write_script(path: &str, body: &str) {
    std::fs::write(path, format!("#!/bin/bash\n{body}\n")).unwrap();
    sh(&format!("chmod 755 {path}"));
}

/// Of those that have been waited for.
pub fn children_usage() -> libc::rusage {
    // SAFETY: all zeros is a valid `rusage`, and the call only fills it in.
    unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &raw mut usage);
        usage
    }
}
