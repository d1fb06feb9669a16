//! Reads the kernel: probes, cgroup files, mounts and the machine's topology. Changes no job.

mod cgroup;
mod cgroup_tree;
mod locality;
mod meter;
mod mounts;
mod probes;
pub mod topology;

pub use cgroup::Cgroup;
pub use cgroup_tree::{CgroupTree, Watch};
pub use meter::Meter;
pub use probes::{KernelEvent, Probes};
