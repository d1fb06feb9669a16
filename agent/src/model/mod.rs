//! The data that the other modules pass to each other.

#![cfg_attr(not(test), deny(clippy::disallowed_macros, clippy::disallowed_methods, clippy::disallowed_types))]

mod abilities;
mod advice;
mod cgroup;
mod finding;
mod gap;
mod id_set;
mod job;
mod journal;
mod limits;
mod listing;
mod memory;
mod mount;
mod node;
mod observation;
mod order;
mod payload;
mod permit;
mod probe;
mod problem;
mod sample;
mod setting;
mod snapshot;
mod sums;
mod text;
mod topology;
mod usage;
mod verdict;

pub use abilities::*;
pub use advice::*;
pub use cgroup::*;
pub use finding::Finding;
pub use gap::*;
pub use id_set::IdSet;
pub use job::*;
pub use journal::*;
pub use limits::*;
pub use listing::*;
pub use memory::*;
pub use mount::*;
pub use node::*;
pub use observation::*;
pub use order::*;
pub use payload::*;
pub use permit::*;
pub use probe::*;
pub use problem::*;
pub use sample::*;
pub use setting::*;
pub use snapshot::*;
pub use sums::*;
pub use text::{in_brief, printable};
pub use topology::*;
pub use usage::*;
pub use verdict::*;
