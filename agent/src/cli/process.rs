//! This process: who runs it, and what it becomes.

use std::{
    ffi::OsString,
    io::ErrorKind,
    os::unix::process::CommandExt,
    process::{self, ExitCode},
};

use anyhow::{Result, ensure};

pub fn require_root(command: &str) -> Result<()> {
    ensure!(
        rustix::process::geteuid().is_root(),
        "`{command}` must run as root, to load eBPF probes and manage cgroups"
    );
    Ok(())
}

/// Returns only if the command cannot be run.
pub fn replace_with(words: &[OsString], prepare: impl FnOnce(&mut process::Command)) -> ExitCode {
    let mut command = process::Command::new(&words[0]);
    prepare(command.args(&words[1..]));
    not_started(&words[0], &command.exec())
}

pub fn not_started(program: &OsString, error: &std::io::Error) -> ExitCode {
    eprintln!("slotguard: cannot run {program:?}: {error}");
    ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 })
}
