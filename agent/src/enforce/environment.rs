//! What a job must be told at its start, to run in a cpuset as it would on the whole machine.

use std::process::Command;

use crate::{model::IdSet, sensors::topology};

/// Open MPI starts one rank for each core that it may use, and refuses to start more. These make it count hardware
/// threads, as the scheduler does, and start as many ranks as it is asked to.
pub const OPEN_MPI: [(&str, &str); 5] = [
    // Up to version 4.
    ("OMPI_MCA_hwloc_base_use_hwthreads_as_cpus", "1"),
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    // From version 5.
    ("PRTE_MCA_prte_set_default_slots", "hwthreads"),
    ("PRTE_MCA_rmaps_default_mapping_policy", ":hwtcpus:oversubscribe"),
    // Version 6 complains of the name above unless it gets this one too.
    ("PRTE_MCA_mapby", ":hwtcpus:oversubscribe"),
];

/// `cpus` is how many the job may use. One that has set any of the variables has made its own choice.
pub fn prepare(command: &mut Command, cpus: usize) {
    let is_confined = topology::online_cpus().parse::<IdSet>().is_ok_and(|online| cpus < online.len());
    if is_confined && OPEN_MPI.iter().all(|(name, _)| std::env::var_os(name).is_none()) {
        command.envs(OPEN_MPI);
    }
}
