//! Decides what is held against each job, and sees its eviction through. `policy` has the rules themselves.

pub mod breaker;
pub mod disks;
pub mod evictions;
pub mod judging;
pub mod mounts;
pub mod orders;
mod payloads;
pub mod replies;
pub mod review;
