//! What the next agent needs in order to carry on.

pub mod record;
pub mod store;
