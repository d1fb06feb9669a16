//! Holds each job's start until its limits are in force, for every scheduler that declares it.

mod held_start;
pub mod keeper;
mod keeper_process;

pub use held_start::Terms;
pub use keeper_process::KeeperProcess;
