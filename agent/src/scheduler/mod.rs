//! The schedulers: each finds jobs, evicts them and advertises to them.

pub mod htcondor;
mod interface;
mod local;
mod pattern;
mod wording;

pub use interface::{News, Scheduler};
pub use local::{Local, RUN_PARENT};
pub use pattern::Patterns;
pub use wording::{submit_line, with_advice};
