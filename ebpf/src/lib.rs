//! The probes' logic that needs no kernel, so that it can be tested without one.
#![no_std]

pub mod bomb;
pub mod lineage;
