//! A job's figures in the compact form in which a scheduler's history keeps them. Every later release must read it.

mod coarse_timeline;
mod encoding;
mod final_details;

pub use encoding::{decode, encode, encode_in_full};
pub use final_details::plain;
