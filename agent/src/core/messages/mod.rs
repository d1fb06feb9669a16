//! What the core is told, and what it asks for.

mod effect;
mod input;
mod marks;
mod outbox;
mod tracked;

pub use effect::{Effect, Level, Ticket};
pub use input::{Input, Now};
pub use marks::Mark;
pub use outbox::{Alarm, Need, Note, OURSELVES, Outbox};
pub use tracked::Tracked;
