//! Decides which CPUs and memory nodes each job gets. `placement` does the arithmetic.

pub mod arrangement;
pub mod binding;
mod demands;
pub mod lending;
