//! What the starter of each slot is doing, from its child processes. A slot ad does not tell.

use std::collections::BTreeMap;

use procfs::process::Process;
use rustix::{
    io::Errno,
    process::{Pid, test_kill_process},
};

use super::{daemons, docker::Client};
use crate::sensors::{CgroupTree, processes::children};

/// A starter is the parent of the job's first process, and of whatever that leaves behind.
const CHILDREN_TRIED: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub enum Work {
    /// The starter transfers files, or pulls or tests an image.
    Preparing,
    Running {
        has_a_cgroup: bool,
    },
    Docker(Client),
}

/// The slot of each process that the startd has started, if that is a starter.
#[derive(Default)]
pub struct Starters(BTreeMap<i32, Option<String>>);

impl Starters {
    pub fn refresh(&mut self, startd: i32) {
        let mut known = std::mem::take(&mut self.0);
        let slot = |pid| (pid, known.remove(&pid).flatten().or_else(|| slot_of(pid)));
        self.0 = children(startd).into_iter().map(slot).collect();
    }

    /// `slot` is without its host.
    pub fn on(&self, slot: &str) -> impl Iterator<Item = i32> {
        self.0.iter().filter(move |(_, own)| own.as_deref() == Some(slot)).map(|(&pid, _)| pid)
    }

    /// `daemons_uid` is that of HTCondor's own account.
    pub fn work(&self, slot: &str, daemons_uid: u32) -> Option<Work> {
        let starter = self.on(slot).next()?;
        let work = |pid| {
            let child = Process::new(pid).ok()?;
            // A job can keep the reader of its command line waiting, and can write anything there.
            let status = child.status().ok()?;
            if ![0, daemons_uid].contains(&status.ruid) {
                let of_starter = CgroupTree::path_of(&Process::new(starter).ok()?);
                let has_a_cgroup = CgroupTree::path_of(&child) != of_starter;
                // The starter gives the job a session of its own, and none to what it runs for the job beforehand.
                let is_a_helper = !has_a_cgroup && status.nssid.is_some_and(|sessions| sessions.first() != Some(&pid));
                return (!is_a_helper).then_some(Work::Running { has_a_cgroup });
            }
            Client::of(starter, pid, &child.cmdline().ok()?).map(Work::Docker)
        };
        let found: Vec<Work> = children(starter).into_iter().take(CHILDREN_TRIED).filter_map(work).collect();
        // A login to a container is a process of the user's too.
        Some(found.into_iter().max_by_key(|work| matches!(work, Work::Docker(_))).unwrap_or(Work::Preparing))
    }
}

pub fn has_exited(starter: i32) -> bool {
    Pid::from_raw(starter).is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH))
}

fn slot_of(pid: i32) -> Option<String> {
    let words = Process::new(pid)
        .ok()?
        .cmdline()
        .ok()
        .filter(|words| words.first().is_some_and(|name| name == "condor_starter"))?;
    daemons::option(&words, "-slot-name").or_else(|| daemons::option(&words, "-a"))
}
