//! Reads the kernel: probes, cgroup files, mounts and the machine's topology. Changes no job.

mod background;
mod block;
pub mod census;
mod cgroup;
mod cgroup_tree;
pub mod clock;
mod disk;
mod locality;
mod meter;
pub mod mounts;
pub mod node;
mod probes;
pub mod topology;
mod waiting;

pub use background::Background;
pub use cgroup::Cgroup;
pub use cgroup_tree::{CgroupTree, Watch};
pub use disk::DiskMeter;
pub use meter::{CgroupTotals, Depth, Meter};
pub use probes::{Change, GateChange, KernelEvent, Probes, detach_all as detach_probes};
