//! Finds the node's startds among its processes.

use std::{
    ffi::{OsStr, OsString},
    fs,
    os::unix::fs::MetadataExt,
};

use procfs::process::Process;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::process::Command;

use crate::sensors::CgroupTree;

const USUAL_CONFIG: &str = "/etc/condor/condor_config";

/// The default stands for the startd of the usual config, whether or not it runs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Daemon {
    pub pid: Option<i32>,
    pub cgroup: Option<String>,
    pub config: Option<OsString>,
    pub local_name: Option<String>,
}

impl Daemon {
    /// For messages. It outlasts a restart, and no two startds of a node have the same.
    pub fn name(&self) -> String {
        let config =
            self.config.as_deref().filter(|&file| file != USUAL_CONFIG).map(|file| format!(" of {}", file.display()));
        let local_name = self.local_name.as_ref().map(|name| format!(" {name}"));
        format!("the startd{}{}", local_name.unwrap_or_default(), config.unwrap_or_default())
    }

    /// One of HTCondor's tools, which will read this startd's config.
    pub fn tool(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.envs(self.config.iter().map(|file| ("CONDOR_CONFIG", file)));
        command
    }

    pub fn has_exited(&self) -> bool {
        self.pid.is_some_and(|pid| !has_the_name(pid))
    }
}

/// Never none. That of the usual config comes first.
pub fn startds() -> Vec<Daemon> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut startds: Vec<_> = pids.filter(|&pid| has_the_name(pid)).filter_map(describe).collect();
    startds.sort_by_key(|startd| (startd.local_name.clone(), startd.config.clone()));
    if startds.is_empty() { vec![Daemon::default()] } else { startds }
}

/// Makes the startd with that process id read its config again, if it still runs.
pub fn reconfigure(pid: i32) -> rustix::io::Result<()> {
    match Pid::from_raw(pid).map(|pid| pidfd_open(pid, PidfdFlags::empty())) {
        Some(Ok(handle)) if describe(pid).is_some() => pidfd_send_signal(handle, Signal::HUP),
        _ => Ok(()),
    }
}

fn has_the_name(pid: i32) -> bool {
    fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"condor_startd\n")
}

/// Root reads the config that it names, so it must be root's own: no pilot's, no container's, and no set-user-id
/// program that someone has started under that name.
pub fn describe(pid: i32) -> Option<Daemon> {
    let process = Process::new(pid).ok()?;
    // Not `stat`, whose reader a job can keep waiting.
    let status = process.status().ok().filter(|status| status.ruid == 0)?;
    let program = fs::metadata(format!("/proc/{pid}/exe")).ok()?;
    let is_the_program = process.exe().ok()?.file_name()?.as_encoded_bytes().starts_with(b"condor_startd");
    let is_trusted =
        is_the_program && program.mode() & libc::S_ISUID == 0 && status.nspid.is_none_or(|ids| ids.len() == 1);
    // It forks to answer a query.
    if !is_trusted || has_the_name(status.ppid) {
        return None;
    }
    Some(Daemon {
        pid: Some(pid),
        cgroup: CgroupTree::path_of(&process),
        config: process.environ().ok()?.remove(OsStr::new("CONDOR_CONFIG")),
        local_name: option(&process.cmdline().ok()?, "-local-name"),
    })
}

/// The word after `name`.
pub fn option(words: &[String], name: &str) -> Option<String> {
    words.iter().skip_while(|word| *word != name).nth(1).cloned()
}
