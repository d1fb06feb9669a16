//! What was decided for each running job, so that a restarted agent carries on from there.
//!
//! The files are named by cgroup id and live under `/run`, because both end with the boot.

use std::{fs, io::ErrorKind, path::PathBuf};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::model::{Cpuset, Identity, Verdict};

const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// `None` while the scheduler has not said who the job is.
    pub identity: Option<Identity>,
    pub verdicts: Vec<Verdict>,
    pub cpuset: Option<Cpuset>,
    /// The task limit that a throttle set.
    pub throttled_tasks: Option<u64>,
    /// In clock ticks since boot, like a process's start time.
    pub frozen_at: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct Stored<R> {
    version: u32,
    #[serde(flatten)]
    record: R,
}

/// With no directory, nothing is kept.
pub struct Records(pub Option<PathBuf>);

impl Records {
    fn file(&self, job: u64) -> Option<PathBuf> {
        Some(self.0.as_ref()?.join(format!("{job}.json")))
    }

    pub fn load(&self, job: u64) -> Record {
        let Some(file) = self.file(job) else { return Record::default() };
        match fs::read(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Record::default()),
            other => other.map_err(Into::into).and_then(|bytes| decode(&bytes)),
        }
        .inspect_err(|error| warn!("ignoring {}: {error:#}", file.display()))
        .unwrap_or_default()
    }

    pub fn save(&self, job: u64, record: &Record) {
        let Some(file) = self.file(job) else { return };
        let partial = file.with_extension("partial");
        let bytes = serde_json::to_vec(&Stored { version: VERSION, record }).expect("a record is plain data");
        if let Err(error) = fs::write(&partial, bytes).and_then(|()| fs::rename(&partial, &file)) {
            warn!("cannot write {}: {error}", file.display());
        }
    }

    pub fn remove(&self, job: u64) {
        if let Some(file) = self.file(job) {
            // A job for which nothing was decided has no file.
            let _ = fs::remove_file(file);
        }
    }

    pub fn jobs(&self) -> Vec<u64> {
        let entries = self.0.iter().flat_map(fs::read_dir).flatten().flatten();
        entries.filter_map(|entry| entry.path().file_stem()?.to_str()?.parse().ok()).collect()
    }
}

fn decode(bytes: &[u8]) -> Result<Record> {
    let stored: Stored<Record> = serde_json::from_slice(bytes)?;
    ensure!(
        stored.version <= VERSION,
        "its format is version {}, and this agent reads up to {VERSION}",
        stored.version
    );
    Ok(stored.record)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Action;

    /// Every later release must read this text unchanged.
    const VERSION_1: &str = r#"{"version":1,"identity":{"id":"8.0","global_id":"ap#8.0#5","slot":"slot1@node",
        "owner":"ada","group":null,"source":"htcondor","started_at":9},
        "verdicts":[{"rule":"fork_bomb","action":"hold","reason":"why"}],
        "cpuset":{"cpus":"2-3","mems":"1"},"throttled_tasks":null,"frozen_at":77}"#;

    #[test]
    fn reads_version_1_and_what_it_writes() {
        let record = decode(VERSION_1.as_bytes()).unwrap();
        assert_eq!((record.verdicts[0].action, record.frozen_at), (Action::Hold, Some(77)));
        assert_eq!(record.cpuset.as_ref().unwrap().cpus.to_string(), "2-3");

        let directory = tempfile::tempdir().unwrap();
        let records = Records(Some(directory.path().into()));
        records.save(5, &record);
        assert_eq!((records.jobs(), records.load(5)), (vec![5], record));
        records.remove(5);
        assert_eq!(records.load(5), Record::default());
    }

    #[test]
    fn refuses_a_later_version() {
        assert!(decode(br#"{"version":2}"#).unwrap_err().to_string().contains("version 2"));
    }
}
