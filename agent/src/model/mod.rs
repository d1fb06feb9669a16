//! The data that the other modules pass to each other.

mod id_set;
mod job;
mod journal;
mod limits;
mod node;
mod order;
mod pulse;
mod sample;
mod snapshot;
mod topology;
mod verdict;

pub use id_set::IdSet;
pub use job::*;
pub use journal::*;
pub use limits::*;
pub use node::*;
pub use order::*;
pub use pulse::*;
pub use sample::*;
pub use snapshot::*;
pub use topology::*;
pub use verdict::*;
