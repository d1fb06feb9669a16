//! A process that a scheduler has started for a job, and that the `starts` probe has stopped between its `exec` and its first instruction.

use std::{os::fd::OwnedFd, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use procfs::process::Process;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::{task::spawn_blocking, time::sleep};
use tracing::warn;

use crate::{
    control::Request,
    model::Hints,
    scheduler::{htcondor::start, slurm},
    sensors::{CgroupTree, processes::children, stops::is_stopped_in_an_exec},
};

const STARTER: &str = "condor_starter";
const SLURMSTEPD: &str = "slurmstepd";

/// How long a start waits for the agent, and what happens to it then.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Terms {
    pub wait: Duration,
    pub fail_closed: bool,
}

pub struct HeldStart {
    pub pid: i32,
    /// No other process that gets the same id can be reached through it.
    handle: OwnedFd,
    /// Where its starter works. A task of Slurm's has none, and Slurm has no way to send it back.
    scratch: Option<PathBuf>,
}

impl HeldStart {
    /// `None` if the process has been killed meanwhile.
    pub fn open(pid: i32) -> Option<Self> {
        let handle = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
        let parent = Process::new(pid).ok()?.status().ok()?.ppid;
        let is_of_slurm =
            Process::new(parent).and_then(|parent| parent.stat()).is_ok_and(|stat| stat.comm == SLURMSTEPD);
        Some(Self { pid, handle, scratch: (!is_of_slurm).then(|| format!("/proc/{parent}/cwd").into()) })
    }

    /// The held starts that a keeper left behind when it was killed.
    pub fn abandoned() -> impl Iterator<Item = Self> {
        let is_a_launcher = |process: &Process| {
            process.status().is_ok_and(|status| [STARTER, SLURMSTEPD].contains(&&*status.name) && status.ruid == 0)
        };
        let launchers = procfs::process::all_processes().into_iter().flatten().flatten().filter(is_a_launcher);
        launchers
            .flat_map(|launcher| children(launcher.pid))
            .filter_map(Self::open)
            .filter(|start| is_stopped_in_an_exec(start.pid))
    }

    /// Lets the job start when its limits are in force, or does as the terms say.
    pub async fn settle(self, terms: Terms) {
        if self.scratch.is_none() && cgroup_of(self.pid).is_ok_and(|path| slurm::is_for_logins(&path)) {
            // slurmstepd starts nothing there but a placeholder of its own.
            return self.resume();
        }
        while let Err(error) = start::await_limits(self.request(), terms.wait).await {
            let Some(scratch) = self.scratch.as_ref().filter(|_| terms.fail_closed) else {
                warn!(process = self.pid, "a job starts before its limits are in force: {error:#}");
                break;
            };
            let file = scratch.join(".job_wrapper_failure");
            // A death that the starter cannot tell from the job's own would take the job out of the queue.
            if let Ok(Ok(())) = spawn_blocking(move || start::report_failure(&file, &error)).await {
                return self.signal(Signal::KILL);
            }
            if !is_stopped_in_an_exec(self.pid) {
                return;
            }
            sleep(terms.wait).await;
        }
        self.resume();
    }

    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    async fn request(&self) -> Result<Request> {
        let (pid, scratch) = (self.pid, self.scratch.clone());
        let read = move || {
            let hints = scratch.map_or(Hints::default(), |scratch| {
                let [slot, job] = [".machine.ad", ".job.ad"].map(|name| start::ad_in(scratch.join(name)));
                start::hints(&slot, &job)
            });
            Ok(Request::Wrap { hints, cgroup: Some(cgroup_of(pid)?) })
        };
        spawn_blocking(read).await?
    }

    fn signal(&self, signal: Signal) {
        // It may have been killed meanwhile.
        let _ = pidfd_send_signal(&self.handle, signal);
    }
}

fn cgroup_of(pid: i32) -> Result<String> {
    CgroupTree::path_of(&Process::new(pid)?).context("the job has no cgroup")
}
