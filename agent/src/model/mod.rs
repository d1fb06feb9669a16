//! The data that the other modules pass to each other.

mod id_set;
mod job;
mod limits;
mod sample;
mod snapshot;
mod topology;
mod verdict;

pub use id_set::IdSet;
pub use job::*;
pub use limits::*;
pub use sample::*;
pub use snapshot::*;
pub use topology::*;
pub use verdict::*;
