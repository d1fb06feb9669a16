//! Decides which cgroups are jobs, who each job is, and when it has ended.

pub mod discovery;
pub mod last_look;
pub mod leaving;
pub mod listings;
mod lives;
pub mod naming;
pub mod phases;
pub mod recovery;
pub mod runs;
pub mod turns;

pub use lives::Lives;
