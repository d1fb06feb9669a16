//! Drives the real core through a model of a node, with seeded faults, and checks what must hold after each step.
//!
//! `SEEDS=n` runs that many, and `SEED=n` replays one and prints what happens.

mod agent;
mod checks;
mod evidence;
mod handovers;
mod job_kinds;
mod kernel;
mod pool;
mod random;
mod scenarios;
mod simulation;
mod workload;
