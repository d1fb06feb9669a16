//! A job, and the parts that it owns. Each part holds its own state, and knows nothing of other jobs.

mod assessment;
mod cpus;
mod eviction;
mod gpu_monitor;
mod gpu_tally;
mod last_look;
mod member;
mod mount_loads;
mod phase;
mod pilot;
mod profile;
mod recorder;
mod scratch;
mod table;
mod whole;

pub use assessment::Assessment;
pub use cpus::{JobCpus, Loan};
pub use eviction::JobEviction;
pub use gpu_tally::GpuPart;
pub use last_look::{LastDisk, LastLook};
pub use member::{Member, Stretch};
pub use mount_loads::MountLoad;
pub use phase::Phase;
pub use pilot::{Pilot, Stage};
pub use profile::ProfileRecord;
pub use scratch::FollowedScratch;
pub use table::Jobs;
pub use whole::Job;
