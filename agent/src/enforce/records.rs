//! What was decided for each running job, so that a restarted agent carries on from there.
//!
//! The files are named by cgroup id and live under `/run`, because both end with the boot.

use std::{fmt::Display, fs, io::ErrorKind, path::PathBuf};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tracing::warn;

use super::{Marks, Stored};
use crate::{
    model::{Action, Claim, Cpuset, Identity, Mode, Rule, Verdict},
    policy::node::{Breaker, Hangs},
    sensors::CgroupTotals,
};

const VERSION: u32 = 1;

/// Times are seconds since boot, unless they say otherwise.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub cgroup: String,
    /// `None` while the scheduler has not said who the job is.
    pub identity: Option<Identity>,
    /// In seconds since the epoch.
    pub first_seen: Option<u64>,
    /// In which the verdicts were given.
    pub mode: Mode,
    pub verdicts: Vec<Verdict>,
    /// The admin's verdict is a person's, and so holds in watch mode.
    pub by_admin: bool,
    pub at_once: bool,
    pub evicting_since: Option<u64>,
    pub pardoned: bool,
    /// The breaker has kept it from an eviction.
    pub spared: bool,
    /// Its own CPUs, without those that it borrows.
    pub cpuset: Option<Cpuset>,
    /// It has set its affinity or pinned memory, so it stays where it is.
    pub anchored: bool,
    pub ran_unplaced: bool,
    pub moved_at: Option<u64>,
    /// The task limit that a throttle set.
    pub throttled_tasks: Option<u64>,
    /// In clock ticks since boot, like a process's start time.
    pub frozen_at: Option<u64>,
    pub marks: Marks,
    pub claims: Vec<Claim>,
    pub inherited: Option<CgroupTotals>,
    pub peak_disk_bytes: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeRecord {
    pub breaker: Breaker,
    pub hangs: Hangs,
    pub moves: u64,
    pub actions: Vec<((Rule, Action, Mode), u64)>,
}

pub const NODE: &str = "node";

/// With no directory, nothing is kept.
pub struct Records(pub Option<PathBuf>);

impl Records {
    fn file(&self, name: impl Display) -> Option<PathBuf> {
        Some(self.0.as_ref()?.join(format!("{name}.json")))
    }

    pub fn load<R: DeserializeOwned + Default>(&self, name: impl Display) -> R {
        let Some(file) = self.file(name) else { return R::default() };
        match fs::read(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(R::default()),
            other => other.map_err(Into::into).and_then(|bytes| decode(&bytes)),
        }
        .inspect_err(|error| warn!("ignoring {}: {error:#}", file.display()))
        .unwrap_or_default()
    }

    pub fn save(&self, name: impl Display, record: &impl Serialize) {
        let Some(file) = self.file(name) else { return };
        let partial = file.with_extension("partial");
        let bytes = serde_json::to_vec(&Stored { version: VERSION, content: record }).expect("a record is plain data");
        if let Err(error) = fs::write(&partial, bytes).and_then(|()| fs::rename(&partial, &file)) {
            warn!("cannot write {}: {error}", file.display());
        }
    }

    pub fn remove(&self, name: impl Display) {
        if let Some(file) = self.file(name) {
            // Neither need exist.
            let _ = [file.with_extension("partial"), file].map(fs::remove_file);
        }
    }

    pub fn jobs(&self) -> Vec<u64> {
        let entries = self.0.iter().flat_map(fs::read_dir).flatten().flatten();
        entries.filter_map(|entry| entry.path().file_stem()?.to_str()?.parse().ok()).collect()
    }
}

fn decode<R: DeserializeOwned>(bytes: &[u8]) -> Result<R> {
    let stored: Stored<R> = serde_json::from_slice(bytes)?;
    ensure!(
        stored.version <= VERSION,
        "its format is version {}, and this agent reads up to {VERSION}",
        stored.version
    );
    Ok(stored.content)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every later release must read this text unchanged.
    const VERSION_1: &str = r#"{"version":1,"identity":{"id":"8.0","global_id":"ap#8.0#5","slot":"slot1@node",
        "owner":"ada","group":null,"source":"htcondor","started_at":9},
        "verdicts":[{"rule":"fork_bomb","action":"hold","reason":"why"}],
        "cpuset":{"cpus":"2-3","mems":"1"},"throttled_tasks":null,"frozen_at":77}"#;

    #[test]
    fn reads_version_1_and_what_it_writes() {
        let record: Record = decode(VERSION_1.as_bytes()).unwrap();
        assert_eq!((record.verdicts[0].action, record.frozen_at), (Action::Hold, Some(77)));
        assert_eq!(record.cpuset.as_ref().unwrap().cpus.to_string(), "2-3");

        let directory = tempfile::tempdir().unwrap();
        let records = Records(Some(directory.path().into()));
        records.save(5, &record);
        assert_eq!((records.jobs(), records.load(5)), (vec![5], record));
        records.remove(5);
        assert_eq!(records.load::<Record>(5), Record::default());
    }

    #[test]
    fn refuses_a_later_version() {
        assert!(decode::<Record>(br#"{"version":2}"#).unwrap_err().to_string().contains("version 2"));
    }
}
