//! The cgroup and first process of a job that slotguard starts itself.

use std::{
    ffi::{CString, OsString},
    fs::{self, File},
    io::{self, Write},
    os::unix::process::CommandExt,
    path::PathBuf,
    process::Command,
};

use anyhow::{Context, Result};
use nix::unistd::{self, User};
use rustix::process::Pid;

use super::{cgroup, environment};
use crate::sensors::{Cgroup, CgroupTree};

/// Removed when dropped.
pub struct OwnCgroup {
    pub cgroup: Cgroup,
    directory: PathBuf,
}

impl OwnCgroup {
    pub fn create(tree: &CgroupTree, path: &str, memory_limit: Option<u64>) -> Result<Self> {
        let directory = tree.directory(path);
        // A run that was killed may have left one under the same process id.
        let _ = fs::remove_dir(&directory);
        let parent = directory.parent().context("a job's cgroup has a parent")?;
        fs::create_dir_all(parent)
            .and_then(|()| fs::create_dir(&directory))
            .with_context(|| format!("cannot create {}", directory.display()))?;
        let own = Self { cgroup: tree.open(path)?, directory };
        // Without these the job runs all the same, and their readings are null.
        let _ = ["memory", "io"].map(|controller| cgroup::enable(&own.cgroup, controller));
        if let Some(bytes) = memory_limit {
            cgroup::limit_memory(&own.cgroup, bytes).context("cannot apply --memory")?;
        }
        Ok(own)
    }

    /// The process joins the cgroup before its first instruction. The inner error is the command's own.
    pub fn spawn(&self, words: &[OsString], user: Option<&User>) -> Result<io::Result<Pid>> {
        let mut members = File::options().write(true).open(self.directory.join("cgroup.procs"))?;
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]);
        environment::prepare(&mut command, self.cgroup.effective("cpus").map_or(usize::MAX, |cpus| cpus.len()));
        let mut credentials = None;
        if let Some(user) = user {
            command.env("HOME", &user.dir).env("USER", &user.name).env("LOGNAME", &user.name);
            credentials = Some((unistd::getgrouplist(&CString::new(&*user.name)?, user.gid)?, user.gid, user.uid));
            cgroup::delegate(&self.cgroup, user.uid.as_raw(), user.gid.as_raw())?;
        }
        let enter = move || {
            members.write_all(b"0")?;
            if let Some((groups, gid, uid)) = &credentials {
                unistd::setgroups(groups).and_then(|()| unistd::setgid(*gid)).and_then(|()| unistd::setuid(*uid))?;
            }
            Ok(())
        };
        // SAFETY: between fork and exec, `enter` only makes system calls; it takes no lock and allocates nothing.
        Ok(unsafe { command.pre_exec(enter) }.spawn().map(|child| Pid::from_child(&child)))
    }
}

impl Drop for OwnCgroup {
    fn drop(&mut self) {
        if let Err(error) = cgroup::remove(&self.cgroup, &self.directory) {
            tracing::warn!("cannot remove {}: {error:#}", self.directory.display());
        }
    }
}
