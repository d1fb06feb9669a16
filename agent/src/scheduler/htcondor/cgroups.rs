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

use crate::{model::Watch, sensors::CgroupTree};

pub const DAEMONS_CGROUP: &str = "/system.slice/condor.service";

/// Known ahead, so that jobs are caught even if HTCondor starts after the agent.
const USUAL_PARENTS: [&str; 3] = ["", "/system.slice", DAEMONS_CGROUP];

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

/// How the path of a job on that slot can end.
pub fn endings(slot: &str) -> Vec<String> {
    ["", ".slice"].map(|suffix| format!("_{}{suffix}", slot.replace('/', "_"))).into()
}

/// Only root's startds count: a pilot runs one too, and anyone can take the name.
pub fn of_running_startds() -> Vec<String> {
    let processes = procfs::process::all_processes().into_iter().flatten().flatten();
    processes
        // Not `stat`, whose reader a job can keep waiting.
        .filter(|process| process.status().is_ok_and(|status| status.name == "condor_startd" && status.ruid == 0))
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
        let belongs_to_slot = |path: &str, slot| endings(slot).iter().any(|ending| path.ends_with(ending));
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
