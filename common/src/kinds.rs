//! The map that says which kinds of file system the agent has provided for.

/// A kind's name up to its subtype, filled up with zeros. The empty one is there while the agent has news to take.
pub type KindName = [u8; 16];

pub mod kind_state {
    /// Its calls are counted, or need not be.
    pub const PROVIDED_FOR: u32 = 1;
    pub const MOUNTED: u32 = 2;
}
