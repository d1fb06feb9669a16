//! slotguard measures and guards the jobs on an execute node.
//!
//! The `driver` gathers inputs from `scheduler`, `sensors` and `control`, the `core` decides, and its effects go to
//! `enforce`, `scheduler` and `export`. docs/contributing/architecture.md follows one job through them.

mod advice;
pub mod cli;
mod config;
mod control;
mod core;
mod driver;
mod enforce;
mod export;
mod model;
mod paths;
mod placement;
mod policy;
mod scheduler;
mod sensors;
#[cfg(test)]
mod simulator;
mod units;

/// Not part of the interface.
#[doc(hidden)]
pub mod for_benchmarks {
    pub use crate::{
        config::Config,
        export::metrics::Exporter,
        model::{Action, DiskUsage, IdSet, JobState, JobView, NodeView, Probe, ProbeStatus, Snapshot, Topology},
        placement::{Placement, churn::Node, is_split},
        scheduler::htcondor::{publisher::Publisher, pushes::Terms},
        sensors::topology::synthetic,
    };
}

/// Property tests draw the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(0x5107), failure_persistence: None, ..Config::default() }
}
