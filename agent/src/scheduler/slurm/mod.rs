//! Slurm: its cgroups, its controller, its accounting and its configuration.
//!
//! slotguard has no Prolog, Epilog or TaskProlog. A hook that is missing on one node drains that node, whatever the hook
//! would have done, and a site can have only one TaskProlog. The probes see each step's cgroup and hold its start instead.

mod accounting;
mod allocation;
mod cgroups;
pub mod checkup;
mod comments;
mod eviction;
mod identity;
mod node_comment;
pub mod nodes;
mod parts;
mod record;
mod runs;
pub mod sacct;
mod scheduler;
mod scratch;
pub mod settings;
mod spool;
mod surveyor;
mod tools;
pub mod upkeep;
mod views;
pub mod wording;

pub use cgroups::{SCOPE, is_for_logins};
pub use scheduler::Slurm;
pub use tools::Tools;
