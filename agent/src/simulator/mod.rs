//! Drives the real core through a model of a node, with seeded faults, and checks what must hold after each step.
//!
//! `SEEDS=n` runs that many, and `SEED=n` replays one and prints what happens.

mod agent;
mod checks;
mod cpus;
mod evidence;
mod handovers;
mod hooks;
mod job_kinds;
mod kernel;
mod orders;
mod pool;
mod random;
mod scenarios;
mod sharing;
mod simulation;
mod workload;
