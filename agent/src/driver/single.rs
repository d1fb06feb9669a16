//! Drives the core over the one job of `slotguard run`.

use std::{
    ffi::OsString,
    fs::{self, File},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result};
use nix::unistd::User;
use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};

use super::event_loop::{Driver, Parts};
use crate::{
    config::{Config, RUNTIME_DIR},
    control,
    enforce::{self, launch::OwnCgroup},
    model::{Answer, Identity, JobSpec, JobState, JobView, Occupancy, Probe, Source},
    scheduler::{Local, RUN_PARENT},
};

/// A killed process in uninterruptible I/O may never go.
const GONE_WITHIN: Duration = Duration::from_secs(60);

pub enum Outcome {
    /// The exit code as a shell reports it: 128 and the number for a signal.
    Exited(u8),
    NotStarted(std::io::Error),
}

pub async fn run(
    config: Config,
    mut job: JobSpec,
    user: Option<User>,
    command: &[OsString],
    trace: Option<File>,
) -> Result<(Outcome, JobView)> {
    let id = format!("run-{}", std::process::id());
    let path = format!("{RUN_PARENT}/{id}");
    let now = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
    job.identity = Identity {
        global_id: Some(format!("{id}#{now}")),
        id: Some(id),
        slot: Some("local".into()),
        owner: Some(user.as_ref().map_or("root", |user| &user.name).into()),
        source: Source::Run,
        started_at: Some(now),
        group: None,
    };
    let memory_limit = job.request.memory_bytes;
    let mut probes = config.wanted_probes(job.scratch.is_some());
    probes.retain(|&probe| probe != Probe::Starts);
    let local = Local { path: path.clone(), job };
    let (_, news) = mpsc::unbounded_channel();
    let mut driver =
        Driver::new(Parts { config, schedulers: vec![Box::new(local)], news, probes, records: None, trace })?;
    let mut signals = Signals::catch()?;
    // Orphans come to us, so that none lingers as a zombie against the task limit.
    process::set_child_subreaper(Some(process::getpid()))?;
    let own = OwnCgroup::create(driver.tree(), &path, memory_limit)?;

    let others = control::jobs().await.unwrap_or_default();
    let holders = others.iter().filter(|job| job.state != JobState::Ended && job.identity.source != Source::Run);
    driver.keep_off(holders.filter_map(|job| job.own_cpus.as_ref()).collect());
    let placing = one_run_at_a_time()?;
    driver.start().await;
    drop(placing);
    driver.find_scratch().await;

    let outcome = match own.spawn(command, user.as_ref())? {
        Ok(child) => Outcome::Exited(signals.wait_for(child, &mut driver).await),
        Err(error) => Outcome::NotStarted(error),
    };

    // As under any batch system, the job ends with its first process.
    let deadline = Instant::now() + GONE_WITHIN;
    while own.cgroup.occupancy() == Occupancy::Populated && Instant::now() < deadline {
        enforce::cgroup::kill(&own.cgroup)?;
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    reap(None);
    let job = driver.finish(own.cgroup.id).await.context("the job's cgroup was removed under it")?;
    let _ = control::call::<Answer>(&control::Request::Report { job: Box::new(job.clone()), checks: Vec::new() }).await;
    Ok((outcome, job))
}

/// Two runs that chose their CPUs at once would choose the same.
fn one_run_at_a_time() -> Result<File> {
    fs::create_dir_all(RUNTIME_DIR)?;
    let lock = File::options().create(true).append(true).mode(0o600).open(Path::new(RUNTIME_DIR).join("run.lock"))?;
    lock.lock()?;
    Ok(lock)
}

struct Signals([tokio::signal::unix::Signal; 5]);

impl Signals {
    fn catch() -> Result<Self> {
        let kinds = [
            SignalKind::child(),
            SignalKind::terminate(),
            SignalKind::hangup(),
            SignalKind::interrupt(),
            SignalKind::quit(),
        ];
        let [a, b, c, d, e] = kinds.map(signal);
        Ok(Self([a?, b?, c?, d?, e?]))
    }

    async fn wait_for(&mut self, child: Pid, driver: &mut Driver) -> u8 {
        // A terminal sends its keys' signals to the command as well.
        let in_foreground =
            || rustix::termios::tcgetpgrp(std::io::stdin()).is_ok_and(|group| group == process::getpgrp());
        let [exited, terminate, hangup, interrupt, quit] = &mut self.0;
        loop {
            let forward = tokio::select! {
                () = driver.turn() => None,
                _ = exited.recv() => match reap(Some(child)) {
                    Some(code) => return code,
                    None => None,
                },
                _ = terminate.recv() => Some(Signal::TERM),
                _ = hangup.recv() => Some(Signal::HUP),
                _ = interrupt.recv() => (!in_foreground()).then_some(Signal::INT),
                _ = quit.recv() => (!in_foreground()).then_some(Signal::QUIT),
            };
            if let Some(signal) = forward {
                // Only we reap it, so the id is still its own.
                let _ = process::kill_process(child, signal);
            }
        }
    }
}

/// Reaps every child that has ended, and gives the exit code of `wanted` if it was among them.
fn reap(wanted: Option<Pid>) -> Option<u8> {
    let mut code = None;
    while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
        if Some(pid) == wanted {
            code =
                status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)).map(|code| code as u8);
        }
    }
    code
}
