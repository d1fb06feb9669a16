//! Formats a snapshot for Prometheus, and keeps the journal.

pub mod journal;
pub mod metrics;
