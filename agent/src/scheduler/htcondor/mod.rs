//! HTCondor: its cgroups, its daemons, its ClassAds and its configuration.

mod ad;
mod ads;
mod attributes;
mod cgroups;
pub mod checkup;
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
mod records;
pub mod relay;
mod run_records;
mod scheduler;
mod scratch;
mod slot_policy;
mod slot_records;
mod start_log;
mod startd;
mod starters;
mod table;
pub mod tools;
pub mod wrapper;

pub use cgroups::DAEMONS_CGROUP;
pub use outlook::outlook;
pub use scheduler::Htcondor;
