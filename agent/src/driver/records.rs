//! The files that hold the core's records. They live under `/run`, because all that they tell of ends with the boot.

use std::{
    fs::{self, File},
    io::ErrorKind,
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, de::DeserializeOwned};
use tracing::warn;

use super::records_v1;
use crate::{
    config::RUNTIME_DIR,
    core::record::{Record, RecordName, Records},
    export::journal,
    model::{CgroupId, JobKey, Stored},
};

const VERSION: u32 = 2;

/// Only one process has them at a time.
pub struct RecordFiles {
    directory: PathBuf,
    _lock: File,
}

#[derive(Deserialize)]
struct Header {
    version: u32,
}

impl RecordFiles {
    pub fn lock() -> Result<Self> {
        Self::lock_in(Path::new(RUNTIME_DIR))
    }

    fn lock_in(runtime: &Path) -> Result<Self> {
        let directory = runtime.join("jobs");
        fs::create_dir_all(&directory).with_context(|| format!("cannot create {}", directory.display()))?;
        fs::set_permissions(runtime, fs::Permissions::from_mode(0o755))?;
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o700))?;
        // Whoever can open the file can take the lock.
        let lock = File::options().create(true).append(true).mode(0o600).open(runtime.join("agent.lock"))?;
        ensure!(lock.try_lock().is_ok(), "another agent is running");
        Ok(Self { directory, _lock: lock })
    }

    /// For the journal.
    pub fn spool(&self) -> PathBuf {
        self.directory.join("spool")
    }

    fn file(&self, name: RecordName) -> PathBuf {
        self.directory.join(match name {
            RecordName::Job(key) => format!("job-{}.json", key.0),
            RecordName::Cgroup(id) => format!("{}.json", id.0),
            RecordName::Node => "node.json".into(),
        })
    }

    fn names(&self) -> Vec<RecordName> {
        let name = |file: &str| match file.strip_suffix(".json")? {
            "node" => Some(RecordName::Node),
            stem => match stem.strip_prefix("job-") {
                Some(key) => key.parse().ok().map(JobKey).map(RecordName::Job),
                None => stem.parse().ok().map(CgroupId).map(RecordName::Cgroup),
            },
        };
        fs::read_dir(&self.directory)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|file| name(file.file_name().to_str()?))
            .collect()
    }

    /// With no `record`, it is removed.
    pub fn save(&self, name: RecordName, record: Option<&Record>) -> Result<()> {
        let file = self.file(name);
        let Some(record) = record else {
            return match fs::remove_file(&file) {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                outcome => outcome.with_context(|| format!("cannot remove {}", file.display())),
            };
        };
        let (partial, bytes) =
            (self.directory.join("partial"), serde_json::to_vec(&Stored { version: VERSION, content: record })?);
        fs::write(&partial, bytes)
            .and_then(|()| fs::rename(&partial, &file))
            .with_context(|| format!("cannot write {}", file.display()))
    }

    /// Brings those of an earlier version up to this one. One that cannot be read is passed over.
    pub fn load(&self) -> Records {
        for key in journal::spooled_ends(&self.spool()) {
            // If this fails, the job ends a second time.
            let _ = self.save(RecordName::Job(key), None);
        }
        let mut records = Records::default();
        for name in self.names() {
            if let Err(error) = self.load_into(&mut records, name) {
                warn!("ignoring {}: {error:#}", self.file(name).display());
            }
        }
        records
    }

    fn load_into(&self, records: &mut Records, name: RecordName) -> Result<()> {
        fn content<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
            Ok(serde_json::from_slice(bytes)?)
        }

        let bytes = fs::read(self.file(name))?;
        match (content::<Header>(&bytes)?.version, name) {
            (VERSION, RecordName::Job(key)) => _ = records.jobs.insert(key, content(&bytes)?),
            (VERSION, RecordName::Cgroup(id)) => _ = records.cgroups.insert(id, content(&bytes)?),
            (VERSION, RecordName::Node) => records.node = content(&bytes)?,
            (1, RecordName::Node) => records.node = content::<records_v1::Node>(&bytes)?.into(),
            (1, RecordName::Cgroup(id)) => {
                // The job is named after its cgroup and saved first, so a crash in between only makes this happen again.
                let (key, (job, cgroup)) = (JobKey(id.0), content::<records_v1::Job>(&bytes)?.split(id));
                let saved = self.save(RecordName::Job(key), Some(&Record::Job(job.clone().into())));
                let saved = saved.and_then(|()| self.save(name, Some(&Record::Cgroup(cgroup.clone().into()))));
                saved.err().into_iter().for_each(|error| warn!("{error:#}"));
                records.jobs.insert(key, job);
                records.cgroups.insert(id, cgroup);
            }
            (other, _) => bail!("its format is version {other}, and this agent reads up to {VERSION}"),
        }
        Ok(())
    }

    /// `kept` are the cgroups whose limits are still to be lifted.
    pub fn remove_all_but(&self, kept: &[CgroupId]) -> Result<()> {
        let mut names =
            self.names().into_iter().filter(|name| !matches!(name, RecordName::Cgroup(id) if kept.contains(id)));
        names.try_for_each(|name| self.save(name, None))
    }
}
