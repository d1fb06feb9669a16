//! Where HTCondor puts a job's cgroup, in each of its three layouts.
//!
//! | Versions | Path |
//! |---|---|
//! | up to 23.7 | `BASE/condor<execute>_<slot>` |
//! | 23.8 to 24.7 | `PARENT/BASE/condor<execute>_<slot>` |
//! | from 24.8 | `PARENT/BASE/<execute>_<slot>.slice` |
//!
//! `PARENT` is the parent of the startd's own cgroup.

use std::collections::BTreeSet;

use crate::sensors::{CgroupTree, Watch};

/// Known ahead, so that jobs are caught even if HTCondor starts after the agent.
const USUAL_PARENTS: [&str; 3] = ["", "/system.slice", "/system.slice/condor.service"];

/// The directories that hold jobs' cgroups. An empty `base` turns job cgroups off.
pub fn directories(base: &str, startd_cgroups: &[String]) -> BTreeSet<String> {
    let base = base.trim_matches('/');
    let found = startd_cgroups.iter().filter_map(|path| Some(path.rsplit_once('/')?.0));
    USUAL_PARENTS
        .into_iter()
        .chain(found)
        .filter(|_| !base.is_empty())
        .map(|parent| format!("{parent}/{base}"))
        .collect()
}

/// A job's name starts with its execute directory, slashes turned into underscores. That leaves out the daemons'
/// own cgroup where a site makes `BASE` the slice that holds them.
pub fn watches(directory: &str) -> [Watch; 2] {
    let level = directory.matches('/').count() + 1;
    ["condor_", "_"].map(|start| Watch { prefix: format!("{directory}/{start}"), level, only_jobs: true })
}

pub fn belongs_to_slot(path: &str, slot: &str) -> bool {
    let ends_with_slot =
        |name: &str| name.strip_suffix(&slot.replace('/', "_")).is_some_and(|rest| rest.ends_with('_'));
    ends_with_slot(path) || path.strip_suffix(".slice").is_some_and(ends_with_slot)
}

/// Only root's startds count: a pilot runs one too, and anyone can take the name.
pub fn of_running_startds() -> Vec<String> {
    let processes = procfs::process::all_processes().into_iter().flatten().flatten();
    processes
        .filter(|process| process.stat().is_ok_and(|stat| stat.comm == "condor_startd"))
        .filter(|process| process.status().is_ok_and(|status| status.ruid == 0))
        .filter_map(|process| CgroupTree::path_of(&process))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn covers_all_three_layouts() {
        let watches: Vec<Watch> =
            directories("htcondor", &["/site/pool/leaf".into()]).iter().flat_map(|d| watches(d)).collect();
        let covered = |path: &str| {
            watches.iter().any(|watch| path.starts_with(&watch.prefix) && path.matches('/').count() == watch.level)
        };
        for path in [
            "/htcondor/condor_var_lib_condor_execute_slot1_1@node",
            "/system.slice/condor.service/htcondor/condor_var_lib_condor_execute_slot1_1@node",
            "/site/pool/htcondor/_scratch_slot1_1@node.slice",
        ] {
            assert!(covered(path) && belongs_to_slot(path, "slot1_1@node"), "{path}");
            assert!(!belongs_to_slot(path, "slot1@node") && !belongs_to_slot(path, "lot1_1@node"), "{path}");
        }
        assert!(!covered("/htcondor/condor.service") && !covered("/system.slice/condor.service/leaf"));
        assert!(directories("", &[]).is_empty());
    }
}
