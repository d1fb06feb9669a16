//! Every decision: [`step`] takes an [`Input`] and the time, and gives [`Effect`]s. Pure: no I/O and no clock.
//!
//! [`State`] is a set of parts, each of which keeps its own fields private. `lifecycle`, `review`, `cpus` and `orders`
//! pass results from one part to the next.

#![cfg_attr(not(test), forbid(clippy::disallowed_macros, clippy::disallowed_methods, clippy::disallowed_types))]

mod action;
mod binding;
mod breaker;
mod cgroups;
mod cpus;
mod discovery;
mod disks;
mod effect;
mod evictions;
mod gaps;
mod gpu_monitor;
mod health;
mod input;
mod job;
mod jobs;
mod lending;
mod lifecycle;
mod limits;
mod listings;
mod member;
mod mounts;
mod orders;
mod outbox;
mod payloads;
mod permits;
mod placements;
mod publisher;
pub mod record;
mod recovery;
mod replies;
mod review;
mod runs;
mod state;
mod step;
mod store;
mod tracked;
mod turns;
mod verdicts;
mod view;
mod watch_mode;

pub use effect::{Effect, Level, Ticket};
pub use input::{Input, Now};
#[cfg(test)]
pub use limits::limits;
pub use state::State;
pub use step::step;
