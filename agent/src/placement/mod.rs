//! Chooses each job's CPUs and memory nodes. Pure: no I/O and no clock.

#![cfg_attr(not(test), forbid(clippy::disallowed_macros, clippy::disallowed_methods, clippy::disallowed_types))]

mod arrange;
pub mod churn;
mod fit;
mod job;
pub mod lending;
pub mod memory;
mod regroup;
mod supply;
#[cfg(test)]
mod tests;

pub use arrange::{arrange, is_split};
pub use job::{Placement, move_cost};
