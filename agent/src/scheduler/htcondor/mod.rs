//! HTCondor: its cgroups, its daemons, its ClassAds and its configuration.

mod ads;
mod cgroups;
pub mod checkup;
mod classad;
pub mod drop_in;
pub mod limits;
mod outlook;
mod pool_limits;
pub mod relay;
mod scheduler;
mod start_log;
mod startd;
mod starter;
pub mod tools;
pub mod wrapper;

pub use cgroups::DAEMONS_CGROUP;
pub use classad::Audience;
pub use outlook::outlook;
pub use scheduler::Htcondor;
