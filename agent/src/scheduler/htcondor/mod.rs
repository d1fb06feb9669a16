//! HTCondor: its cgroups, its daemons, its ClassAds and its configuration.

mod ad;
mod ads;
mod cgroups;
pub mod checkup;
mod classad;
mod daemons;
mod docker;
pub mod drop_in;
pub mod exercise;
mod figures;
pub mod job_ads;
mod knobs;
pub mod limits;
mod outlook;
mod poller;
mod pool_limits;
pub mod relay;
mod scheduler;
mod scratch;
mod slot_policy;
mod start_log;
mod startd;
mod starters;
pub mod tools;
pub mod wrapper;

pub use cgroups::DAEMONS_CGROUP;
pub use classad::Audience;
pub use outlook::outlook;
pub use scheduler::Htcondor;
