//! The control socket and the HTTP port: requests in, answers out.

pub mod admins;
mod client;
pub mod http;
mod link;
mod port;
mod protocol;
mod relays;
pub mod remote;
mod server;
mod this_node;
pub mod web;
pub mod webhook;

pub use client::{Agent, Refusal, call, jobs, no_running_job, only, running_job, running_jobs};
pub use link::{Link, Received};
pub use port::{Credentials, Port};
pub use protocol::Request;
pub use relays::{RELAY_HEARD_WITHIN, Relays};
pub use server::{Server, listen};
pub use this_node::host_of;
