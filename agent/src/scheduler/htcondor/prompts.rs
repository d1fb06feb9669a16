//! Makes a startd update the collector, where it takes no notice of a cron job's `update:true`.
//!
//! Any change to the machine ad does that, but needs WRITE at the startd. The relay runs as `condor`, which has no token, so
//! where it is refused the agent tries as root. Where that is refused too, the agent has the startd read its config again,
//! which needs no authorisation.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use tokio::{sync::watch, task::JoinHandle};
use tracing::{info, warn};

use super::{
    daemons::{self, Daemon},
    knobs::{self, Knobs},
};
use crate::{
    control::{self, Link, Request},
    model::NodeView,
    scheduler::tools,
};

/// Each refusal leaves lines in the StartLog, so a refused way is not tried again for this long.
const REFUSAL_LASTS: Duration = Duration::from_secs(900);
const RELAY_NOTICES_WITHIN: Duration = Duration::from_secs(5);
/// The least time between two reconfigs.
const RECONFIG_EVERY: Duration = Duration::from_secs(15);

/// With no address, this goes to the startd of the usual name.
pub async fn update_machine_ad(startd: &Daemon, address: Option<&str>) -> Result<()> {
    let mut command = startd.tool("condor_update_machine_ad");
    command.args(address.into_iter().flat_map(|address| ["-name", address]));
    tools::run(&mut command, "SlotguardRelayed = true\n").await.map(drop)
}

/// The relay's side.
#[derive(Default)]
pub struct Prompter {
    /// Gives the time of the last refusal.
    last: Option<JoinHandle<Option<Instant>>>,
}

impl Prompter {
    pub fn is_idle(&self) -> bool {
        self.last.as_ref().is_none_or(JoinHandle::is_finished)
    }

    pub fn prompt(&mut self, is_important: bool) {
        let last = self.last.take();
        self.last = Some(tokio::spawn(async move {
            let refused_at = async { last?.await.ok()? }.await.filter(|time| time.elapsed() < REFUSAL_LASTS);
            // The startd must read the records first.
            tokio::time::sleep(Duration::from_millis(300)).await;
            let ask_the_agent = async || control::call::<()>(&Request::Prompt { is_important }).await.is_ok();
            if refused_at.is_some() && ask_the_agent().await {
                return refused_at;
            }
            // A daemon gives its children its process id and its address in this variable.
            let parent = std::env::var("CONDOR_INHERIT").unwrap_or_default();
            let address = parent.split(' ').nth(1).filter(|word| word.starts_with('<'));
            let error = update_machine_ad(&Daemon::default(), address).await.err()?;
            if !ask_the_agent().await {
                warn!("the collector will lag: {error:#}");
            }
            Some(Instant::now())
        }));
    }
}

/// What the agent remembers of one startd.
#[derive(Default)]
struct Attempts {
    refused_at: Option<Instant>,
    reconfigured_at: Option<Instant>,
    last_failure: Option<String>,
}

/// The agent's side.
pub async fn serve(link: Link) {
    let (mut wanted, mut attempts) = (link.prompts.subscribe(), BTreeMap::<i32, Attempts>::new());
    while let Some(prompts) = next_prompts(&link, &mut wanted).await {
        attempts.retain(|&pid, _| daemons::describe(pid).is_some());
        for (pid, is_important) in prompts {
            let Some(startd) = daemons::describe(pid) else { continue };
            let attempts = attempts.entry(pid).or_default();
            let failure = prompt(&startd, pid, is_important, attempts).await.err().map(|error| format!("{error:#}"));
            if let Some(cause) = failure.filter(|cause| attempts.last_failure.as_ref() != Some(cause)) {
                warn!("the collector's ads of {} will lag: {cause}", startd.name());
                attempts.last_failure = Some(cause);
            }
        }
    }
}

/// Does once what the agent would, after it has stopped, so that the collector does not go on showing a healthy node.
pub async fn in_the_agents_place() -> Result<()> {
    tokio::time::sleep(RELAY_NOTICES_WITHIN).await;
    if control::call::<NodeView>(&Request::Node).await.is_ok() {
        return Ok(());
    }
    let mut outcome = Ok(());
    for startd in daemons::startds() {
        if let Some(pid) = startd.pid
            && Knobs::read(&startd).await.is_ok_and(|knobs| knobs.needs_prompts())
        {
            outcome = outcome.and(prompt(&startd, pid, true, &mut Attempts::default()).await);
        }
    }
    outcome
}

async fn next_prompts(link: &Link, wanted: &mut watch::Receiver<BTreeMap<i32, bool>>) -> Option<BTreeMap<i32, bool>> {
    wanted.wait_for(|prompts| !prompts.is_empty()).await.ok().map(drop)?;
    Some(link.prompts.send_replace(BTreeMap::new()))
}

async fn prompt(startd: &Daemon, pid: i32, is_important: bool, attempts: &mut Attempts) -> Result<()> {
    let is_refused = attempts.refused_at.is_some_and(|time| time.elapsed() < REFUSAL_LASTS);
    if is_refused && !is_important {
        return Ok(());
    }
    let knobs = Knobs::read(startd).await?;
    if !is_refused {
        let Err(error) = update_machine_ad(startd, Some(&knobs.startd_address()?)).await else { return Ok(()) };
        if attempts.refused_at.replace(Instant::now()).is_none() {
            info!("{} gives root no WRITE, so a reconfig will make it update the collector: {error:#}", startd.name());
        }
    }
    if is_important {
        let pause = attempts.reconfigured_at.map(|time| RECONFIG_EVERY.saturating_sub(time.elapsed()));
        tokio::time::sleep(pause.unwrap_or_default()).await;
        ensure_config_is_as_read(startd, &knobs).await?;
        attempts.reconfigured_at = Some(Instant::now());
        daemons::reconfigure(pid).context("cannot signal it")?;
    }
    Ok(())
}

/// A reconfig that nobody has asked for must change nothing. The startd writes its address file at each.
async fn ensure_config_is_as_read(startd: &Daemon, knobs: &Knobs) -> Result<()> {
    let changed_at = |path: &Path| fs::metadata(path).map(|status| (status.ctime(), status.ctime_nsec()));
    let read_at = changed_at(knobs.get("STARTD_ADDRESS_FILE").as_ref())?;
    let listing = knobs::ask(startd, "STARTD", &["-dump", "-verbose"]).await?;
    let sources = sources_of(&listing);
    ensure!(!sources.is_empty(), "condor_config_val names no file");
    for source in sources {
        let is_as_read = |path: &Path| changed_at(path).is_ok_and(|time| time <= read_at);
        // A folder changes when a file is taken out of it.
        let folder = source.parent().filter(|folder| !folder.starts_with(crate::config::RUNTIME_DIR));
        ensure!(
            is_as_read(source) && folder.is_none_or(is_as_read),
            "root has no WRITE there, and a reconfig could load a change to {} or its folder",
            source.display()
        );
    }
    Ok(())
}

/// The files and commands that `condor_config_val -dump -verbose` names.
fn sources_of(listing: &str) -> BTreeSet<&Path> {
    let source = |line| {
        let place = str::split_once(line, "# at: ")?.1;
        Some(place.split_once(", line ").map_or(place, |(source, _)| source))
    };
    listing.lines().filter_map(source).filter(|source| !source.starts_with('<')).map(Path::new).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_configs_sources_are_its_files_and_commands_and_not_the_defaults() {
        let listing = "A = 1\n # at: <Default>\nB = 2\n # at: /etc/condor/a b, line 3, use ROLE:Execute+1\n # expanded: 2\n\
                       C = 3\n # at: /usr/bin/site-config |, line 1\n";
        assert_eq!(Vec::from_iter(sources_of(listing)), ["/etc/condor/a b", "/usr/bin/site-config |"].map(Path::new));
    }
}
