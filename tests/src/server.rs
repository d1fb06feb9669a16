//! A server that runs outside every job, until it is dropped.

use std::process::{Child, Command};

use crate::shell::{succeeds, wait_until};

pub struct Server(Child);

impl Server {
    /// `launcher` is a command that runs another, or nothing. `kind` is the workload that listens on the port.
    pub fn start(launcher: &str, kind: &str, port: u16) -> Self {
        let server = Self(
            Command::new("bash").args(["-c", &format!("exec {launcher} workload {kind} {port}")]).spawn().unwrap(),
        );
        wait_until("the server", || succeeds(&format!("{launcher} ss -Htln sport = {port} | grep -q .")));
        server
    }

    /// The one for `workload mix`.
    pub fn keeping_jobs_waiting() -> Self {
        Self::start("", "serve", 8123)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}
