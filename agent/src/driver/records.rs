//! The files that hold the core's records. They live under `/run`, because all that they tell of ends with the boot.

use std::{
    fs::{self, File},
    io::ErrorKind,
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::from_slice;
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
        let bytes = fs::read(self.file(name))?;
        match (from_slice::<Header>(&bytes)?.version, name) {
            (VERSION, RecordName::Job(key)) => _ = records.jobs.insert(key, from_slice(&bytes)?),
            (VERSION, RecordName::Cgroup(id)) => _ = records.cgroups.insert(id, from_slice(&bytes)?),
            (VERSION, RecordName::Node) => records.node = from_slice(&bytes)?,
            (1, RecordName::Node) => records.node = from_slice::<records_v1::Node>(&bytes)?.into(),
            (1, RecordName::Cgroup(id)) => {
                // The job is named after its cgroup and saved first, so a crash in between only makes this happen again.
                let (key, (job, cgroup)) = (JobKey(id.0), from_slice::<records_v1::Job>(&bytes)?.split(id));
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::model::{Action, Control, Rule};

    /// In the form that 3af705a wrote.
    const JOB_V1: &str = r#"{"version":1,"cgroup":"/jobs/a","identity":{"id":"a","global_id":"/jobs/a","slot":"jobs/*",
        "owner":"ada","group":null,"source":"pattern","started_at":null},"first_seen":1798546139,"mode":"enforce",
        "verdicts":[{"rule":"fork_bomb","action":"hold","reason":"why"}],"by_admin":false,"at_once":false,
        "evicting_since":70,"pardoned":false,"cpuset":{"cpus":"1","mems":"0-1"},"anchored":true,"moved_at":null,
        "throttled_tasks":null,"frozen_at":7000,"marks":{"touched":["tasks","cpuset"],"task_limits":[300],
        "first_weight":null},"claims":[],"inherited":[1,2.5,3,4,null,null,null],"peak_disk_bytes":45056}"#;
    const NODE_V1: &str = r#"{"version":1,"breaker":{"evictions":[],"open_until":0},"hangs":{"jobs":0,"latest":0},
        "moves":3,"actions":[[["admin","requeue","enforce"],2]]}"#;

    fn files_with(contents: &[(&str, &str)]) -> (tempfile::TempDir, RecordFiles) {
        let runtime = tempfile::tempdir().unwrap();
        let files = RecordFiles::lock_in(runtime.path()).unwrap();
        contents.iter().for_each(|(name, text)| fs::write(files.directory.join(name), text).unwrap());
        (runtime, files)
    }

    #[test]
    fn version_1_is_read_whole_and_the_same_once_it_has_been_rewritten() {
        let (_runtime, files) = files_with(&[("2058.json", JOB_V1), ("node.json", NODE_V1)]);
        let records = files.load();
        let (job, cgroup) = (&records.jobs[&JobKey(2058)], &records.cgroups[&CgroupId(2058)]);
        assert_eq!(job.identity.as_ref().unwrap().owner.as_deref(), Some("ada"));
        assert_eq!(
            (job.judgement.verdicts[0].action, job.evicting_since),
            (Action::Hold, Some(Duration::from_secs(70)))
        );
        assert!(job.placement.is_immovable && job.placement.cpuset.as_ref().unwrap().cpus.to_string() == "1");
        assert_eq!(
            (job.members[0].baseline.as_ref().unwrap().cpu_seconds, job.peak_disk_bytes),
            (Some(2.5), Some(45056))
        );
        assert_eq!((&cgroup.limits, cgroup.frozen_at), (&[Control::Tasks, Control::Cpuset].into(), job.evicting_since));
        assert_eq!(cgroup.originals.own_task_limits, [300].into());
        let action = &records.node.actions[0];
        assert_eq!((records.node.moves, &action.rule, action.count), (3, &Rule::ADMIN, 2));

        files.save(RecordName::Node, Some(&Record::Node(records.node.clone().into()))).unwrap();
        for name in files.names() {
            assert!(fs::read_to_string(files.file(name)).unwrap().starts_with(r#"{"version":2,"#), "{name:?}");
        }
        assert_eq!(files.load(), records);
    }

    #[test]
    fn a_cut_record_and_one_of_a_later_version_cost_only_themselves_and_stay() {
        let (_runtime, files) =
            files_with(&[("1.json", &JOB_V1[..90]), ("2.json", r#"{"version":3}"#), ("3.json", JOB_V1)]);
        assert_eq!(files.load().cgroups.into_keys().collect::<Vec<_>>(), [CgroupId(3)]);
        assert!([1, 2].iter().all(|&id| files.file(RecordName::Cgroup(CgroupId(id))).exists()));
    }

    #[test]
    fn only_one_process_has_them() {
        let (runtime, _files) = files_with(&[]);
        assert_eq!(RecordFiles::lock_in(runtime.path()).err().unwrap().to_string(), "another agent is running");
    }
}
