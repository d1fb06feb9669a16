//! Finds cgroups in the v2 tree. Paths start with `/` at its root, as in `/proc/PID/cgroup`.

use std::{
    fs::{self, Metadata},
    io,
    os::unix::fs::{DirEntryExt, MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::{Cgroup, mounts};
use crate::model::{CgroupId, Watch};

#[derive(Clone, Debug)]
pub struct CgroupTree {
    root: PathBuf,
}

impl CgroupTree {
    pub fn find() -> Result<Self> {
        let mounts = mounts::of("self");
        let mount = mounts.iter().find(|mount| mount.kind == "cgroup2" && mount.root == Path::new("/"));
        Ok(Self::at(&mount.context("cgroup v2 is not mounted; boot with systemd.unified_cgroup_hierarchy=1")?.point))
    }

    pub fn at(root: &Path) -> Self {
        Self { root: root.to_owned() }
    }

    pub fn directory(&self, path: &str) -> PathBuf {
        self.root.join(path.trim_start_matches('/'))
    }

    pub fn open(&self, path: &str) -> io::Result<Cgroup> {
        Cgroup::open(&self.directory(path), path)
    }

    /// `None` if the cgroup is gone, even if another has its path by now.
    pub fn reopen(&self, path: &str, id: CgroupId) -> Option<Cgroup> {
        self.open(path).ok().filter(|cgroup| cgroup.id == id)
    }

    /// The path and id of every cgroup that the watch covers.
    pub fn list(&self, watch: &Watch) -> Vec<(String, CgroupId)> {
        let start = watch.prefix.rsplit_once('/').map_or("", |(directory, _)| directory);
        let mut found = vec![(start.to_owned(), CgroupId(0))];
        for level in start.matches('/').count() + 1..=watch.level {
            found = match watch.name.filter(|_| level == watch.level) {
                Some(name) => found.iter().filter_map(|(path, _)| self.at_path(format!("{path}/{name}"))).collect(),
                None => found.iter().flat_map(|(path, _)| self.children(path)).collect(),
            };
            found.retain(|(path, _)| path.starts_with(&watch.prefix));
        }
        found
    }

    fn at_path(&self, path: String) -> Option<(String, CgroupId)> {
        let id = fs::metadata(self.directory(&path)).ok().filter(Metadata::is_dir)?.ino();
        Some((path, CgroupId(id)))
    }

    pub fn children(&self, path: &str) -> Vec<(String, CgroupId)> {
        let entries = fs::read_dir(self.directory(path)).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .filter_map(|entry| Some((format!("{path}/{}", entry.file_name().to_str()?), CgroupId(entry.ino()))))
            .collect()
    }

    /// The v2 cgroup that a process is in.
    pub fn path_of(process: &procfs::process::Process) -> Option<String> {
        process.cgroups().ok()?.into_iter().find(|cgroup| cgroup.hierarchy == 0).map(|cgroup| cgroup.pathname)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_only_the_watched_level_and_prefix() {
        let root = tempfile::tempdir().unwrap();
        for path in ["a/job1/x/deep", "a/job2/y", "a/other/z", "b/job3/x"] {
            fs::create_dir_all(root.path().join(path)).unwrap();
        }
        fs::write(root.path().join("a/job.file"), "").unwrap();
        let list = |prefix: &str, level| {
            let watch = Watch { prefix: prefix.into(), level, name: None, only_jobs: false };
            let mut paths: Vec<_> =
                CgroupTree::at(root.path()).list(&watch).into_iter().map(|(path, _)| path).collect();
            paths.sort();
            paths
        };
        assert_eq!(list("/a/job", 2), ["/a/job1", "/a/job2"]);
        assert_eq!(list("/a/job", 3), ["/a/job1/x", "/a/job2/y"]);
        assert_eq!(list("/", 1), ["/a", "/b"]);
        assert!(list("/missing/", 2).is_empty());

        let (tree, watch) =
            (CgroupTree::at(root.path()), Watch { prefix: "/a/".into(), level: 3, name: Some("x"), only_jobs: true });
        assert_eq!(tree.list(&watch), tree.children("/a/job1"));
    }
}
