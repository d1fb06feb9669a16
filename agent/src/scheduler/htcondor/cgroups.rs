//! Where HTCondor puts a job's cgroup, in each of its three layouts.
//!
//! | Versions | Path |
//! |---|---|
//! | up to 23.7 | `BASE/condor<execute>_<slot>` |
//! | 23.8 to 24.7 | `PARENT/BASE/condor<execute>_<slot>` |
//! | from 24.8 | `PARENT/BASE/<execute>_<slot>.slice` |
//!
//! `PARENT` is the parent of the starter's own cgroup. That is the startd's too, but with `CGROUP_ALL_DAEMONS` each
//! starter gets a `STARTER_<slot>.slice` beside it.

use crate::model::Watch;

pub const DAEMONS_CGROUP: &str = "/system.slice/condor.service";

/// Known ahead, so that jobs are caught even if HTCondor starts after the agent.
const USUAL_PARENTS: [&str; 3] = ["", "/system.slice", DAEMONS_CGROUP];

/// An empty `base` turns job cgroups off.
pub fn watches(base: &str, startd_cgroup: Option<&str>) -> Vec<Watch> {
    let (base, parent) = (base.trim_matches('/'), startd_cgroup.and_then(|path| Some(path.rsplit_once('/')?.0)));
    if base.is_empty() {
        return Vec::new();
    }
    let level = |parent: &str| parent.matches('/').count() + base.matches('/').count() + 2;
    // A job's name starts with its execute directory, slashes turned into underscores. That leaves out the daemons'
    // own cgroup where a site makes `BASE` the slice that holds them.
    let in_base = |parent| {
        ["condor_", "_"].map(|start| Watch {
            prefix: format!("{parent}/{base}/{start}"),
            level: level(parent),
            name: None,
            only_jobs: true,
        })
    };
    let of_starters = parent.filter(|parent| parent.contains("_for_")).map(|parent| Watch {
        prefix: format!("{parent}/STARTER_"),
        level: level(parent) + 1,
        name: None,
        only_jobs: true,
    });
    let parent = parent.filter(|_| of_starters.is_none());
    USUAL_PARENTS.into_iter().chain(parent).flat_map(in_base).chain(of_starters).collect()
}

/// How the path of a job on that slot can end.
pub fn endings(slot: &str) -> Vec<String> {
    ["", ".slice"].map(|suffix| format!("_{}{suffix}", slot.replace('/', "_"))).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn covers_each_layout() {
        let watches: Vec<Watch> = ["/site/pool/leaf", "/site/STARTD_for_c.slice/STARTD_for_c.scope"]
            .iter()
            .flat_map(|startd| watches("htcondor", Some(startd)))
            .collect();
        let covered = |path: &str| {
            watches.iter().any(|watch| path.starts_with(&watch.prefix) && path.matches('/').count() == watch.level)
        };
        let belongs_to_slot = |path: &str, slot| endings(slot).iter().any(|ending| path.ends_with(ending));
        for path in [
            "/htcondor/condor_var_lib_condor_execute_slot1_1@node",
            "/system.slice/condor.service/htcondor/condor_var_lib_condor_execute_slot1_1@node",
            "/site/pool/htcondor/_scratch_slot1_1@node.slice",
            "/site/STARTD_for_c.slice/STARTER_slot1_1@node.slice/htcondor/_scratch_slot1_1@node.slice",
        ] {
            assert!(covered(path) && belongs_to_slot(path, "slot1_1@node"), "{path}");
            assert!(!belongs_to_slot(path, "slot1@node") && !belongs_to_slot(path, "lot1_1@node"), "{path}");
        }
        assert!(!covered("/htcondor/condor.service") && !covered("/system.slice/condor.service/leaf"));
        assert!(!covered("/site/STARTD_for_c.slice/STARTER_slot1_1@node.slice/STARTER_slot1_1@node.scope"));
        assert!(super::watches("", None).is_empty());
    }
}
