//! Whether a job breaks a rule. Pure: no I/O and no clock.

#![cfg_attr(not(test), forbid(clippy::disallowed_macros, clippy::disallowed_methods, clippy::disallowed_types))]

mod detector;
mod judge;
#[cfg(test)]
mod look_alikes;
pub mod permits;
#[cfg(test)]
mod replay;
mod rules;
mod streak;
#[cfg(test)]
mod thresholds;

pub use detector::{Case, Throttle};
pub use judge::{carry_over, checks, judge};
pub use rules::{History, RULES, Rules, disk_limit, fork_bomb, hung, traits};
