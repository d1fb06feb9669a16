//! Formats a snapshot for Prometheus, the control socket, HTCondor and the terminal.

pub mod classad;
pub mod control;
pub mod http;
mod metrics;
pub mod picture;
pub mod story;
pub mod table;
pub mod top;
pub mod webhook;

/// Keeps text that a job chose from steering a terminal or starting a line of its own.
pub fn printable(text: &str) -> String {
    text.chars().map(|character| if character.is_control() { '?' } else { character }).collect()
}
