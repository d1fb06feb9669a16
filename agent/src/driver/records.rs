//! The files that hold the core's records. They live under `/run`, because all that they tell of ends with the boot.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    fs::{self, File},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::from_slice;
use tracing::warn;

use super::spare_records;
use crate::{
    config::RUNTIME_DIR,
    core::record::{Record, RecordName, Records},
    export::journal,
    model::{CgroupId, JobKey, Stored},
    paths,
    sensors::{Cgroup, CgroupTree},
};

const VERSION: u32 = 2;

/// The folder of records, which only one process may hold at a time.
pub struct RecordFiles {
    directory: PathBuf,
    /// Where spare records are looked for.
    tree: Option<CgroupTree>,
    /// The cgroups that have one, which is then newer than their file.
    spares: RefCell<BTreeMap<CgroupId, Cgroup>>,
    _lock: File,
}

#[derive(Deserialize)]
struct Header {
    version: u32,
}

impl RecordFiles {
    pub fn lock() -> Result<Self> {
        Ok(Self { tree: CgroupTree::find().ok(), ..Self::lock_in(Path::new(RUNTIME_DIR))? })
    }

    fn lock_in(runtime: &Path) -> Result<Self> {
        let directory = runtime.join("jobs");
        fs::create_dir_all(&directory).with_context(|| format!("cannot create {}", directory.display()))?;
        fs::set_permissions(runtime, fs::Permissions::from_mode(0o755))?;
        fs::set_permissions(&directory, fs::Permissions::from_mode(0o700))?;
        // Whoever can open the file can take the lock.
        let lock = File::options().create(true).append(true).mode(0o600).open(runtime.join("agent.lock"))?;
        ensure!(lock.try_lock().is_ok(), "another agent is running; `systemctl status slotguard` shows it");
        Ok(Self { directory, tree: None, spares: RefCell::default(), _lock: lock })
    }

    /// The directory of the journal entries that are not yet on disk.
    pub fn spool(&self) -> PathBuf {
        self.directory.join("spool")
    }

    fn file(&self, name: RecordName) -> PathBuf {
        self.directory.join(match name {
            RecordName::Job(key) => format!("job-{}.json", key.0),
            RecordName::Profile(key) => format!("profile-{}.json", key.0),
            RecordName::Cgroup(id) => format!("{}.json", id.0),
            RecordName::Node => "node.json".into(),
        })
    }

    fn names(&self) -> Vec<RecordName> {
        let name = |file: &str| match file.strip_suffix(".json")? {
            "node" => Some(RecordName::Node),
            stem => match stem.split_once('-') {
                Some(("job", key)) => key.parse().ok().map(JobKey).map(RecordName::Job),
                Some(("profile", key)) => key.parse().ok().map(JobKey).map(RecordName::Profile),
                Some(_) => None,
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

    /// Saves the record, or with `None` removes it.
    pub fn save(&self, name: RecordName, record: Option<&Record>) -> Result<()> {
        let file = self.file(name);
        let bytes = record.map(|content| serde_json::to_vec(&Stored { version: VERSION, content })).transpose()?;
        let partial = self.directory.join("partial");
        let outcome = match &bytes {
            Some(bytes) => fs::write(&partial, bytes).and_then(|()| fs::rename(&partial, &file)),
            None => paths::remove_if_present(&file),
        };
        match (name, record, &outcome, &bytes) {
            (RecordName::Cgroup(id), Some(Record::Cgroup(record)), Err(_), Some(bytes)) => {
                self.save_spare(id, &record.path, bytes)
            }
            (RecordName::Cgroup(id), ..) => self.spares.borrow_mut().remove(&id).iter().for_each(spare_records::remove),
            _ => {}
        }
        outcome.with_context(|| format!("cannot write {}", file.display()))
    }

    fn save_spare(&self, id: CgroupId, path: &str, bytes: &[u8]) {
        let cgroup = self.tree.as_ref().and_then(|tree| tree.reopen(path, id));
        // The caller reports the first failure, and tries again.
        let saved = cgroup.filter(|cgroup| spare_records::save(cgroup, bytes).is_ok());
        self.spares.borrow_mut().extend(saved.map(|cgroup| (id, cgroup)));
    }

    /// Reads all records. A record that cannot be read is passed over with a warning.
    pub fn load(&self) -> Records {
        for key in journal::spooled_ends(&self.spool()) {
            // If this fails, the job ends a second time.
            let _ = self.save(RecordName::Job(key), None);
        }
        let mut records = Records::default();
        for name in self.names() {
            if let Err(error) = fs::read(self.file(name))
                .map_err(Into::into)
                .and_then(|bytes| Self::load_into(&mut records, name, &bytes))
            {
                warn!("ignoring {}: {error:#}", self.file(name).display());
            }
        }
        for (cgroup, bytes) in self.tree.iter().flat_map(spare_records::find) {
            if let Err(error) = Self::load_into(&mut records, RecordName::Cgroup(cgroup.id), &bytes) {
                warn!("ignoring the spare record of {}: {error:#}", cgroup.path);
            }
            self.spares.borrow_mut().insert(cgroup.id, cgroup);
        }
        records
    }

    fn load_into(records: &mut Records, name: RecordName, bytes: &[u8]) -> Result<()> {
        match (from_slice::<Header>(bytes)?.version, name) {
            (VERSION, RecordName::Job(key)) => _ = records.jobs.insert(key, from_slice(bytes)?),
            (VERSION, RecordName::Profile(key)) => _ = records.profiles.insert(key, from_slice(bytes)?),
            (VERSION, RecordName::Cgroup(id)) => _ = records.cgroups.insert(id, from_slice(bytes)?),
            (VERSION, RecordName::Node) => records.node = from_slice(bytes)?,
            (other, _) => bail!(
                "its format is version {other}, and this agent reads only {VERSION}. What it tells of stays in force until \
                 its job ends, or `slotguard release` of the version that wrote it is run"
            ),
        }
        Ok(())
    }

    /// `kept` are the cgroups whose limits are still to be lifted.
    pub fn remove_all_but(&self, kept: &[CgroupId]) -> Result<()> {
        let spares: Vec<_> = self.spares.borrow().keys().copied().map(RecordName::Cgroup).collect();
        let mut names = self
            .names()
            .into_iter()
            .chain(spares)
            .filter(|name| !matches!(name, RecordName::Cgroup(id) if kept.contains(id)));
        names.try_for_each(|name| self.save(name, None))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::model::Control;

    /// A cgroup's record in the form that 6552acd wrote.
    const CGROUP: &str = r#"{"version":2,"path":"/jobs/a","limits":["tasks"],"originals":{"own_task_limits":[300],
        "weight":null},"frozen_at":{"secs":70,"nanos":0},"is_suspended":false,"kill_older":null,"must_open_gate":false,
        "vacancy":null}"#;

    fn files_with(contents: &[(&str, &str)]) -> (tempfile::TempDir, RecordFiles) {
        let runtime = tempfile::tempdir().unwrap();
        let files = RecordFiles::lock_in(runtime.path()).unwrap();
        contents.iter().for_each(|(name, text)| fs::write(files.directory.join(name), text).unwrap());
        (runtime, files)
    }

    #[test]
    fn a_cut_record_and_those_of_other_versions_cost_only_themselves_and_stay() {
        let others = [("1.json", &CGROUP[..90]), ("2.json", r#"{"version":3}"#), ("3.json", r#"{"version":1}"#)];
        let (_runtime, files) = files_with(&[&others[..], &[("4.json", CGROUP)]].concat());
        let cgroups: Vec<_> = files.load().cgroups.into_iter().collect();
        let [(CgroupId(4), record)] = &cgroups[..] else { panic!("{cgroups:?}") };
        assert_eq!((&record.limits, record.frozen_at), (&[Control::Tasks].into(), Some(Duration::from_secs(70))));
        assert!([1, 2, 3].iter().all(|&id| files.file(RecordName::Cgroup(CgroupId(id))).exists()));
    }

    #[test]
    fn only_one_process_has_them() {
        let (runtime, _files) = files_with(&[]);
        assert_eq!(
            RecordFiles::lock_in(runtime.path()).err().unwrap().to_string(),
            "another agent is running; `systemctl status slotguard` shows it"
        );
    }
}
