//! Keeps the negotiator's limits for shared volumes and licences current, from the central manager.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use tokio::{task::JoinHandle, time::Instant};
use tracing::{info, warn};

use super::{ads, attributes::GROWTH_PREFIX, pool_limits, tools};
use crate::{
    config::{CommandLine, Config, Licence, Volume},
    paths,
};

/// A round waits this long for all its figures together.
const ANSWERS_WITHIN: Duration = Duration::from_secs(5);

#[derive(Clone)]
enum Resource {
    Volume(Volume),
    Licence(Licence),
}

struct Limit {
    name: String,
    resource: Resource,
    /// A call to a dead server may never return, so no second one is made.
    call: Option<JoinHandle<Result<u64>>>,
    /// 0 until it is first known, so that no job starts on a guess.
    value: f64,
    failure: Option<String>,
}

pub struct Updater {
    limits: Vec<Limit>,
    file: PathBuf,
    negotiator_rereads: bool,
}

impl Updater {
    pub fn new(config: &Config, file: PathBuf) -> Result<Self> {
        let volumes = config.volumes.iter().map(|volume| (&volume.name, Resource::Volume(volume.clone())));
        let licences = config.licences.iter().map(|licence| (&licence.name, Resource::Licence(licence.clone())));
        let limits: Vec<_> = volumes
            .chain(licences)
            .map(|(name, resource)| Limit { name: name.0.clone(), resource, call: None, value: 0.0, failure: None })
            .collect();
        ensure!(
            !limits.is_empty(),
            "the config names no [[volumes]] and no [[licences]]; copy those entries from the execute nodes' config"
        );
        Ok(Self { limits, file, negotiator_rereads: false })
    }

    pub fn is_current(&self) -> bool {
        self.limits.iter().all(|limit| limit.failure.is_none())
    }

    pub fn assignments(&self) -> String {
        let line =
            |limit: &Limit| format!("{}_LIMIT = {}\n", limit.name.to_uppercase(), (limit.value * 1e3).floor() / 1e3);
        self.limits.iter().map(line).collect()
    }

    /// The slots are read before the free space, so that a job which writes in between makes a limit low, not high.
    pub async fn round(&mut self) -> Result<()> {
        let growth: String = self.limits.iter().map(|limit| format!(",{GROWTH_PREFIX}{}", limit.name)).collect();
        let slots = holders(&growth).await?;
        for limit in &mut self.limits {
            limit.call.get_or_insert_with(|| tokio::spawn(limit.resource.clone().free()));
        }
        let deadline = Instant::now() + ANSWERS_WITHIN;
        for limit in &mut self.limits {
            let outcome = limit.update(&slots, deadline).await;
            let failure = outcome.err().map(|error| format!("{error:#}"));
            match &failure {
                _ if failure == limit.failure => {}
                Some(cause) => warn!(limit = limit.name, "it stays at {:.3}: {cause}", limit.value),
                None => info!(limit = limit.name, "it is current again"),
            }
            limit.failure = failure;
        }
        self.save()?;
        if !self.negotiator_rereads {
            tools::output("condor_reconfig", &["-daemon", "negotiator"]).await?;
            self.negotiator_rereads = true;
        }
        Ok(())
    }

    fn save(&self) -> Result<()> {
        let text = format!(
            "# Kept current by `slotguard condor limits`.\nNEGOTIATOR_READ_CONFIG_BEFORE_CYCLE = true\n{}",
            self.assignments()
        );
        if fs::read_to_string(&self.file).is_ok_and(|old| old == text) {
            return Ok(());
        }
        paths::replace_whole(&self.file, &text)
    }
}

/// The collector's ads of the slots that hold any limit. `more_attributes` starts with a comma.
pub(super) async fn holders(more_attributes: &str) -> Result<String> {
    let attributes = format!("Name,ConcurrencyLimits,PreemptingConcurrencyLimits{more_attributes}");
    let holders = "isString(ConcurrencyLimits) || isString(PreemptingConcurrencyLimits)";
    tools::output("condor_status", &["-json", "-attributes", &attributes, "-constraint", holders]).await
}

impl Limit {
    async fn update(&mut self, slots: &str, deadline: Instant) -> Result<()> {
        let call = self.call.as_mut().context("no call was made")?;
        let answer = tokio::time::timeout_at(deadline, call).await.ok().context("no answer yet about what is free")?;
        self.call = None;
        let (free, holdings) = (answer??, ads::holdings(slots, &self.name)?);
        self.value = match &self.resource {
            Resource::Volume(volume) => pool_limits::of_volume(volume, free, &holdings),
            Resource::Licence(_) => pool_limits::of_licence(free, &holdings),
        };
        Ok(())
    }
}

impl Resource {
    async fn free(self) -> Result<u64> {
        match self {
            Self::Licence(Licence { free_command: command, .. })
            | Self::Volume(Volume { free_command: Some(command), .. }) => number_from(&command).await,
            Self::Volume(Volume { path, .. }) => {
                let ask = move || free_bytes(&path.0).with_context(|| format!("cannot measure {}", path.0.display()));
                tokio::task::spawn_blocking(ask).await?
            }
        }
    }
}

fn free_bytes(path: &Path) -> Result<u64> {
    let volume = rustix::fs::statvfs(path)?;
    // An empty mount point would answer for the disk below it.
    let is_mounted = path.parent().is_none() || fs::metadata(path)?.dev() != fs::metadata(path.join(".."))?.dev();
    ensure!(is_mounted, "nothing is mounted there");
    Ok(volume.f_bavail.saturating_mul(volume.f_frsize))
}

async fn number_from(command: &CommandLine) -> Result<u64> {
    let arguments: Vec<&str> = command.arguments.iter().map(String::as_str).collect();
    let text = tools::output(&command.program, &arguments).await?;
    text.trim()
        .parse()
        .ok()
        .with_context(|| format!("{} printed {:.80?}, not a whole number", command.program, text.trim()))
}
