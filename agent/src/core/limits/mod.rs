//! Decides what a job may use, and which writes to its cgroups bring that about.

mod cgroup;
pub mod cgroups;
pub mod claims;
pub mod plan;
#[cfg(test)]
mod tests;
pub mod thresholds;
pub mod watch_mode;
