//! The control socket and the HTTP port: requests in, answers out.

mod client;
pub mod http;
mod link;
mod protocol;
mod relays;
mod server;
mod this_node;
pub mod webhook;

pub use client::{Refusal, call, jobs, only, running_job, running_jobs};
pub use link::{Link, Received};
pub use protocol::Request;
pub use relays::{RELAY_HEARD_WITHIN, Relays};
pub use server::{Server, listen};
