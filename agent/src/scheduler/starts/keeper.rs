//! The start keeper: a small process beside the agent that continues each job which the `starts` probe has stopped.
//!
//! It is a process of its own so that `wrapper.wait` holds while the agent is stopped or dead. Its standard input is the
//! only copy of the probe's link, so the probe goes when the keeper does. One keeper at a time holds a lock, by which the
//! next one and `release` find it.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    os::{fd::OwnedFd, unix::fs::OpenOptionsExt},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result};
use rustix::{
    fs::{FlockOperation, fcntl_lock},
    process::{self, FlockType, Pid, PidfdFlags, Signal},
    thread::{MembarrierCommand, membarrier},
};
use tokio::{
    io::{Interest, unix::AsyncFd},
    signal::unix::{SignalKind, signal},
    task::{JoinSet, spawn_blocking},
    time::{sleep, timeout},
};

use super::held_start::{HeldStart, Terms};
use crate::{
    config::RUNTIME_DIR,
    sensors::{CgroupTree, HeldStarts},
};

const LOCK_TRIED_EVERY: Duration = Duration::from_millis(50);

/// The starts that wait now.
struct Waiting {
    terms: Terms,
    pids: BTreeSet<i32>,
    /// Each task ends with the process id of its start.
    tasks: JoinSet<i32>,
}

impl Waiting {
    fn add(&mut self, starts: impl Iterator<Item = HeldStart>) {
        for start in starts.filter(|start| self.pids.insert(start.pid)) {
            let (pid, settled) = (start.pid, start.settle(self.terms));
            self.tasks.spawn(async move {
                settled.await;
                pid
            });
        }
    }
}

/// Runs until the next keeper or `release` dismisses it, or for `terms.wait` after its agent, which covers a restart. On
/// a node that fails closed it outlasts the agent for good.
pub async fn run(agent: Pid, events_id: u32, terms: Terms) -> Result<()> {
    let mut dismissal = signal(SignalKind::terminate())?;
    stand_apart();
    let mut events = HeldStarts::open(events_id)?;
    let mut waiting = Waiting { terms, pids: BTreeSet::new(), tasks: JoinSet::new() };
    let lock = lock_file()?;
    let mut has_the_lock = false;
    let orphaned = async {
        // Once the agent has gone, its id may be another process's, but that one is not the keeper's parent.
        exit_of(process::pidfd_open(agent, PidfdFlags::empty()).ok().filter(|_| process::getppid() == Some(agent)))
            .await;
        sleep(terms.wait).await;
    };
    tokio::pin!(orphaned);
    loop {
        waiting.add(events.take().into_iter().filter_map(HeldStart::open));
        if !has_the_lock
            && dismiss_holder(&lock).is_none()
            && fcntl_lock(&lock, FlockOperation::NonBlockingLockExclusive).is_ok()
        {
            has_the_lock = true;
            waiting.add(HeldStart::abandoned());
        }
        tokio::select! {
            outcome = events.activity() => outcome?,
            Some(settled) = waiting.tasks.join_next() => drop(waiting.pids.remove(&settled?)),
            () = sleep(LOCK_TRIED_EVERY), if !has_the_lock => {}
            () = &mut orphaned, if !terms.fail_closed => break,
            _ = dismissal.recv() => break,
        }
    }
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    // This waits for any call of the probe that is under way. Where the kernel refuses, the next keeper finds that start.
    let _ = membarrier(MembarrierCommand::Global);
    waiting.add(events.take().into_iter().filter_map(HeldStart::open));
    // A start that can neither go on nor be sent back is left to the next keeper, or to `release`.
    let _ = timeout(2 * terms.wait, waiting.tasks.join_all()).await;
    Ok(())
}

/// Whatever stops, freezes or kills the agent's name, process group or service must not reach the keeper too.
fn stand_apart() {
    // Without any of these, the keeper still covers an agent that fails by itself.
    let _ = rustix::thread::set_name(c"start-keeper");
    let _ = process::setsid();
    let _ = CgroupTree::find().map(|tree| fs::write(tree.directory("cgroup.procs"), "0"));
}

/// Returns at once without a handle.
async fn exit_of(process: Option<OwnedFd>) {
    // SAFETY: the handle owns its descriptor, and keeps the same one open until it is dropped.
    let watch = |handle| unsafe { AsyncFd::register_with_interest(handle, Interest::READABLE) };
    if let Some(Ok(process)) = process.map(watch) {
        let _ = process.readable().await;
    }
}

fn lock_file() -> Result<File> {
    let path = Path::new(RUNTIME_DIR).join("keeper.lock");
    let file = File::options().create(true).append(true).mode(0o600).open(&path);
    file.with_context(|| format!("cannot open {}", path.display()))
}

/// Tells the keeper that has the lock to finish, and gives a handle on it.
fn dismiss_holder(lock: &File) -> Option<OwnedFd> {
    let holder = process::fcntl_getlk(lock, &FlockType::WriteLock.into()).ok()??.pid?;
    let handle = process::pidfd_open(holder, PidfdFlags::empty()).ok()?;
    [Signal::TERM, Signal::CONT].into_iter().try_for_each(|signal| process::pidfd_send_signal(&handle, signal)).ok()?;
    Some(handle)
}

/// Ends any keeper, and then continues the jobs that one has left stopped.
pub async fn dismiss() -> Result<()> {
    exit_of(dismiss_holder(&lock_file()?)).await;
    spawn_blocking(|| HeldStart::abandoned().for_each(|start| start.resume())).await?;
    Ok(())
}
