//! The schedulers: each finds jobs, evicts them and advertises to them.

pub mod ad_verdicts;
mod figures;
pub mod htcondor;
mod interface;
pub mod job_lists;
mod last_failure;
mod local;
mod node;
mod pattern;
pub mod pool;
mod sentences;
pub mod slurm;
pub mod starts;
mod tools;
mod wording;

pub use interface::{News, Scheduler};
pub use local::{Local, RUN_PARENT};
pub use node::{Node, NodeState};
pub use pattern::Patterns;
pub use wording::{Vocabulary, submit_lines, with_advice};
