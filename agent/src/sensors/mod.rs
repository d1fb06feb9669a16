//! Reads the kernel: probes, cgroup files, mounts and the machine's topology. Changes no job.

mod background;
mod block;
pub mod census;
mod cgroup;
mod cgroup_tree;
pub mod clock;
pub mod cost;
mod disk;
pub mod gpus;
mod host_mounts;
mod idle;
mod locality;
mod memory;
mod meter;
mod mount_names;
pub mod mounts;
mod network;
pub mod node;
mod pace;
pub mod payloads;
mod probes;
pub mod processes;
mod programs;
pub mod stops;
pub mod topology;
mod volumes;
mod waiting;
mod working_files;

pub use cgroup::Cgroup;
pub use cgroup_tree::CgroupTree;
pub use disk::{DiskMeter, Location};
pub use host_mounts::HostMounts;
pub use idle::IdleSampler;
pub use meter::Meter;
pub use probes::{Change, FreshTrees, HeldStarts, JobEvent, MainExits, Probes, StartHook, detach_all as detach_probes};
