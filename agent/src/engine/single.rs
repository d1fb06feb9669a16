//! Drives an engine over the one job of `slotguard run`.

use std::{
    ffi::OsString,
    fs::{self, File},
    os::unix::fs::OpenOptionsExt,
    path::Path,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result};
use nix::unistd::User;
use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
};

use super::{Desk, Engine};
use crate::{
    config::{Config, RUNTIME_DIR},
    enforce::{self, launch::OwnCgroup, records::Records},
    export::control,
    model::{Answer, Identity, JobSpec, JobState, JobView, Order, Snapshot, Source},
    scheduler::{Local, RUN_PARENT},
    sensors::Depth,
};

/// A killed process in uninterruptible I/O may never go.
const GONE_WITHIN: Duration = Duration::from_secs(60);

pub enum Outcome {
    /// As a shell reports it: 128 and the number for a signal.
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
    let (memory_limit, probes) = (job.request.memory_bytes, config.wanted_probes(job.scratch.is_some()));
    let local = Local { path: path.clone(), job };
    let mut engine = Engine::new(config, vec![Box::new(local)], &probes, Records(None), Arc::default())?;
    let mut signals = Signals::catch()?;
    // Orphans come to us, so that none lingers as a zombie against the task limit.
    process::set_child_subreaper(Some(process::getpid()))?;
    let own = OwnCgroup::create(&engine.tree, &path, memory_limit)?;

    engine.trace = trace;
    let others = control::jobs().await.unwrap_or_default();
    let holders = others.iter().filter(|job| job.state != JobState::Ended && job.identity.source != Source::Run);
    engine.floor.taken_elsewhere = holders.filter_map(|job| job.own_cpus.as_ref()).collect();
    let placing = one_run_at_a_time()?;
    engine.settle().await;
    drop(placing);

    let reporter = tokio::spawn(report_to_agent(engine.snapshots(), engine.desk()));
    let outcome = match own.spawn(command, user.as_ref())? {
        Ok(child) => Outcome::Exited(signals.wait_for(child, &mut engine).await),
        Err(error) => Outcome::NotStarted(error),
    };
    reporter.abort();

    // As under any batch system, the job ends with its first process.
    let deadline = Instant::now() + GONE_WITHIN;
    while own.cgroup.is_populated() == Some(true) && Instant::now() < deadline {
        enforce::cgroup::kill(&own.cgroup)?;
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    reap(None);
    engine.read_scratch_a_last_time().await;
    let job = engine.finish(own.cgroup.id).context("the job's cgroup was removed under it")?;
    engine.journal.flushed().await;
    let _ = control::call::<Answer>(&control::Request::Report { job: Box::new(job.clone()), checks: Vec::new() }).await;
    Ok((outcome, job))
}

impl Engine {
    fn finish(&mut self, id: u64) -> Option<JobView> {
        let Some(mut job) = self.jobs.remove(&id) else { return self.ended.pop().map(|job| job.view()) };
        self.measure(&mut job, Depth::Everything, Instant::now());
        self.decide(&mut job);
        job.meter.close();
        job.ended = Some(Instant::now());
        self.sum_up(&job);
        Some(job.view())
    }
}

/// Two runs that chose their CPUs at once would choose the same.
fn one_run_at_a_time() -> Result<File> {
    fs::create_dir_all(RUNTIME_DIR)?;
    let lock = File::options().create(true).append(true).mode(0o600).open(Path::new(RUNTIME_DIR).join("run.lock"))?;
    lock.lock()?;
    Ok(lock)
}

async fn report_to_agent(mut snapshots: watch::Receiver<Arc<Snapshot>>, desk: Desk) {
    while snapshots.changed().await.is_ok() {
        let Some(job) = snapshots.borrow_and_update().jobs.first().map(|job| JobView::clone(job)) else { continue };
        let Ok(Answer::Checks(checks)) = desk.ask(Order::Checks { job: job.identity.clone() }).await else { continue };
        // There need be no agent.
        if let Ok(Answer::Orders(orders)) =
            control::call(&control::Request::Report { job: Box::new(job), checks }).await
        {
            for order in orders {
                let _ = desk.ask(order).await;
            }
        }
    }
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

    async fn wait_for(&mut self, child: Pid, engine: &mut Engine) -> u8 {
        // A terminal sends its keys' signals to the command as well.
        let in_foreground =
            || rustix::termios::tcgetpgrp(std::io::stdin()).is_ok_and(|group| group == process::getpgrp());
        let [exited, terminate, hangup, interrupt, quit] = &mut self.0;
        loop {
            let forward = tokio::select! {
                () = engine.step() => None,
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
