//! Reads the kernel: probes, cgroup files, mounts and the machine's topology. Changes no job.

mod cgroup;
mod cgroup_tree;
mod disk;
mod locality;
mod meter;
pub mod mounts;
mod probes;
pub mod topology;

pub use cgroup::Cgroup;
pub use cgroup_tree::{CgroupTree, Watch};
pub use disk::DiskMeter;
pub use meter::Meter;
pub use probes::{Change, KernelEvent, Probes};
