//! What is published about the jobs and the node: only what has been read, and what has been applied.

mod gaps;
mod health;
pub mod job_view;
pub mod publisher;
pub mod snapshot;
#[cfg(test)]
mod tests;
