//! What is published about the jobs and the node: only what has been read, and what has been applied.

mod gaps;
pub mod gpus;
mod health;
pub mod job_view;
pub mod profiles;
pub mod publisher;
pub mod snapshot;
#[cfg(test)]
mod tests;
