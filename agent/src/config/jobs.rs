//! The tables that say which jobs exist, and which of them are pilots.

use std::{num::NonZeroU32, time::Duration};

use serde::Deserialize;

use super::{glob::Glob, storage::AbsolutePath};
use crate::model::Identity;
use crate::units;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Htcondor {
    pub enabled: bool,
    /// The account that runs the relay, and may read every job.
    pub user: String,
    #[serde(deserialize_with = "units::interval")]
    pub poll_interval: Duration,
    /// How many slot ads the relay may make the startd send to the collector. With `None`, fewer than it sends anyway.
    pub ads_per_minute: Option<NonZeroU32>,
    /// Whether a starter waits at its job's end for the job's final figures.
    pub final_figures: bool,
    /// Whether those figures and the advice name the job's peers. Most pools let any user read any job's ad.
    pub peers_in_ads: bool,
}

impl Default for Htcondor {
    fn default() -> Self {
        Self {
            enabled: true,
            user: "condor".into(),
            poll_interval: Duration::from_secs(15),
            ads_per_minute: None,
            final_figures: true,
            peers_in_ads: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Slurm {
    pub enabled: bool,
    /// The folder of Slurm's commands, if they are not on `PATH`.
    pub bin: Option<AbsolutePath>,
    /// `{id}` and `{user}` stand for the job's. With `None`, a job's scratch is its private `/tmp`, if it has one.
    pub scratch: Option<AbsolutePath>,
    /// Whether a job may store no more in scratch than its `--tmp`.
    pub limit_tmp: bool,
    /// The limit of a job for which `--tmp` sets none.
    #[serde(deserialize_with = "units::some_size")]
    pub disk: Option<u64>,
    /// Whether a job's figures go into its accounting record.
    pub store_figures: bool,
    /// A shorter job's figures are stored only if it had a verdict, or ran out of memory.
    #[serde(deserialize_with = "units::delay")]
    pub min_job_age: Duration,
    /// Whether those figures name the job's peers. Most clusters let any user read any job's record.
    pub store_peers: bool,
    /// Whether the node's health goes into its `Comment`, where `pool status` finds it.
    pub node_comment: bool,
}

impl Default for Slurm {
    fn default() -> Self {
        Self {
            enabled: true,
            bin: None,
            scratch: None,
            limit_tmp: false,
            disk: None,
            store_figures: true,
            min_job_age: Duration::from_secs(60),
            store_peers: false,
            node_comment: true,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pattern {
    pub path: CgroupPattern,
    pub name: Option<String>,
    pub owner: Option<String>,
    pub cpus: Option<NonZeroU32>,
    #[serde(default, deserialize_with = "units::some_size")]
    pub memory: Option<u64>,
    pub tasks: Option<NonZeroU32>,
    /// `{id}` stands for the job's id.
    pub scratch: Option<AbsolutePath>,
    #[serde(default, deserialize_with = "units::some_size")]
    pub disk: Option<u64>,
    #[serde(default)]
    pub pilot: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pilots {
    pub owners: Vec<Glob>,
    pub groups: Vec<Glob>,
    pub slots: Vec<Glob>,
    /// Treat a pilot like any other job, at the cost of all its payloads.
    pub evict: bool,
    /// Kill a sub-cgroup that is a fork bomb, and let the rest go on.
    pub kill_payloads: bool,
    /// With this many payload bombs in an hour, the pilot itself gets the verdict.
    pub bombs_per_hour: NonZeroU32,
}

impl Default for Pilots {
    fn default() -> Self {
        Self {
            owners: Vec::new(),
            groups: Vec::new(),
            slots: Vec::new(),
            evict: false,
            kill_payloads: true,
            bombs_per_hour: const { NonZeroU32::new(3).unwrap() },
        }
    }
}

impl Pilots {
    pub fn include(&self, job: &Identity) -> bool {
        selects(&self.owners, &self.groups, &self.slots, job)
    }
}

/// Any match will do. A slot matches with or without its `@host`.
pub fn selects(owners: &[Glob], groups: &[Glob], slots: &[Glob], job: &Identity) -> bool {
    [
        (owners, job.owner.as_deref()),
        (groups, job.group.as_deref()),
        (slots, job.slot.as_deref()),
        (slots, job.short_slot()),
    ]
    .iter()
    .any(|(globs, name)| name.is_some_and(|name| globs.iter().any(|glob| glob.matches(name))))
}

/// A glob over cgroup paths, which start with `/` at the root of the v2 tree.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct CgroupPattern(pub Glob);

impl CgroupPattern {
    /// The text before the first wildcard.
    pub fn literal_prefix(&self) -> &str {
        self.0.text().split(['*', '?', '[', '{']).next().unwrap_or_default()
    }
}

impl TryFrom<String> for CgroupPattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let relative = text.strip_prefix("/sys/fs/cgroup/").unwrap_or(&text).trim_matches('/');
        if relative.contains("**") {
            return Err("`**` is not supported: write one `*` for each level".into());
        }
        if relative.split('/').any(|part| matches!(part, "" | "." | "..")) {
            return Err(format!("{text:?} is not a cgroup path like \"system.slice/batch-*.service\""));
        }
        Glob::try_from(format!("/{relative}")).map(Self)
    }
}
