//! Every decision. [`step`] takes an [`Input`] and the time, and returns [`Effect`]s. It has no I/O and no clock.
//!
//! | Folder | Decides |
//! |---|---|
//! | `messages` | Nothing: it holds the inputs and the effects |
//! | `job` | Nothing: it holds a job and the parts that the job owns |
//! | `life` | Which cgroups are jobs, who each job is, and when it has ended |
//! | `limits` | What a job may use, and which writes bring that about |
//! | `cpus` | Which CPUs and memory nodes a job gets |
//! | `verdicts` | What is held against a job, and how it is evicted |
//! | `saved` | What the next agent needs in order to carry on |
//! | `shown` | What is published about the jobs and the node |
//!
//! Only `step` and `tick` take the whole [`State`] to change it. Every other function takes the parts that it needs.

#![cfg_attr(not(test), forbid(clippy::disallowed_macros, clippy::disallowed_methods, clippy::disallowed_types))]

mod cpus;
#[cfg(test)]
mod fixtures;
mod job;
mod life;
mod limits;
mod messages;
mod node;
mod saved;
mod shown;
mod state;
mod step;
mod tick;
mod verdicts;

#[cfg(test)]
pub use fixtures::BATCH;
#[cfg(test)]
pub use limits::thresholds::limits as limits_of;
#[cfg(test)]
pub use messages::Mark;
pub use messages::{Effect, Input, Level, Now, Ticket};
pub use saved::record;
pub use state::State;
pub use step::step;
