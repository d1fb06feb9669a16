//! slotguard measures and guards the jobs on an execute node.
//!
//! The `engine` takes each job through `scheduler`, `sensors`, `policy` and `placement`, `enforce` and
//! `export`, in that order.

pub mod cli;
mod config;
mod enforce;
mod engine;
mod export;
mod model;
mod paths;
mod placement;
mod policy;
mod scheduler;
mod sensors;

/// Not part of the interface.
#[doc(hidden)]
pub mod for_benchmarks {
    pub use crate::{
        model::{IdSet, Topology},
        placement::{Seat, churn::Node, is_split},
        sensors::topology::synthetic,
    };
}

/// Property tests draw the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(0x5107), failure_persistence: None, ..Config::default() }
}
