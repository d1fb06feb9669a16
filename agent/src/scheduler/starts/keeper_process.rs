//! The agent's side of the start keeper: it keeps one running on the config's terms.

use std::{
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result, bail};
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions};
use tracing::warn;

use super::{held_start::Terms, keeper};
use crate::{
    config::Config,
    model::{Mode, Problem, ProblemKind},
    scheduler::last_failure::LastFailure,
    sensors::{Probes, StartHook},
};

#[derive(Default)]
pub struct KeeperProcess {
    /// `None` where no start is to be held.
    wanted: Option<Terms>,
    running: Option<(Child, Terms)>,
    /// The keepers that have been dismissed. They finish the starts that they hold, and are then reaped.
    dismissed: Vec<Child>,
    /// Why starts went unheld before the last review.
    failure: LastFailure,
}

impl KeeperProcess {
    /// The first review starts the keeper.
    pub fn new(config: &Config) -> Self {
        let mut process = Self::default();
        process.reconfigure(config);
        if process.wanted.is_none() {
            // In the background, since an earlier agent's keeper may be waiting for this agent's answer.
            tokio::spawn(async { keeper::dismiss().await.inspect_err(|error| warn!("{error:#}")) });
        }
        process
    }

    pub fn reconfigure(&mut self, config: &Config) {
        let terms = Terms { wait: config.wrapper.wait, fail_closed: config.wrapper.fail_closed };
        self.wanted = (config.mode == Mode::Enforce && config.wrapper.enabled).then_some(terms);
    }

    pub fn problem(&self) -> Option<Problem> {
        Some(ProblemKind::Starts.because(self.failure.cause()?))
    }

    /// Whether some jobs do not start without the agent. The probes must then go on finding jobs after it has stopped.
    pub fn fails_closed(&self) -> bool {
        self.wanted.is_some_and(|terms| terms.fail_closed)
    }

    /// Starts, replaces or dismisses the keeper. Call it before the agent is ready, and then once a second.
    pub fn review(&mut self, probes: &mut Probes) {
        let error = self.keep_running(probes).err();
        if let Some(cause) = self.failure.note(error) {
            warn!("jobs may start before their limits are in force: {cause}");
        }
    }

    /// An error says that starts went unheld since the last call.
    fn keep_running(&mut self, probes: &mut Probes) -> Result<()> {
        self.dismissed.retain_mut(|keeper| matches!(keeper.try_wait(), Ok(None)));
        let failure = self.running.as_mut().and_then(|(keeper, _)| failure_of(keeper));
        if let Some((mut keeper, _)) = self.running.take_if(|_| failure.is_some()) {
            // Its successor finds the starts that it held.
            let _ = keeper.kill();
            self.dismissed.push(keeper);
        }
        if let Some((keeper, _)) = self.running.take_if(|(_, terms)| Some(*terms) != self.wanted) {
            // A successor dismisses it once that is ready, so that no start falls between the two.
            if self.wanted.is_none() {
                let _ = process::kill_process(Pid::from_child(&keeper), Signal::TERM);
            }
            self.dismissed.push(keeper);
        }
        if let Some(terms) = self.wanted.filter(|_| self.running.is_none())
            && let Some(hook) = probes.hold_starts()
        {
            self.running = Some((spawn(hook, terms).context("cannot run the start keeper")?, terms));
        }
        match failure {
            Some(failure) => bail!("the start keeper {failure}"),
            None => Ok(()),
        }
    }
}

fn failure_of(keeper: &mut Child) -> Option<&'static str> {
    if !matches!(keeper.try_wait(), Ok(None)) {
        return Some("has exited");
    }
    let stop = process::waitid(WaitId::Pid(Pid::from_child(keeper)), WaitIdOptions::STOPPED | WaitIdOptions::NOHANG);
    matches!(stop, Ok(Some(_))).then_some("was stopped")
}

/// Starts a keeper from the agent's own binary, even if an upgrade has replaced the file.
fn spawn(StartHook { link, events_id }: StartHook, Terms { wait, fail_closed }: Terms) -> std::io::Result<Child> {
    Command::new("/proc/self/exe")
        .arg0("start-keeper")
        .arg("keep-starts")
        .args([format!("--agent={}", std::process::id()), format!("--events={events_id}")])
        .arg(format!("--wait={}ms", wait.as_millis()))
        .args(fail_closed.then_some("--fail-closed"))
        .env_remove("NOTIFY_SOCKET")
        .stdin(link)
        .stdout(Stdio::null())
        .spawn()
}
