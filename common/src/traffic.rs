//! What the network probe counts for one cgroup, in one direction.

pub const TRAFFIC_PEERS: usize = 16;
/// An interface with a higher index is taken for a virtual one.
pub const MAX_INTERFACES: u32 = 1024;
/// The agent puts the depth of a job's cgroup in place of this number, in a copy of the probe for each depth.
pub const DEPTH_PLACEHOLDER: i32 = 0x7dea_7000;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub bytes: u64,
    /// A new peer takes the place of a small one, so these need not add up to `bytes`.
    pub peers: [PeerBytes; TRAFFIC_PEERS],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PeerBytes {
    /// A hash of the address and the port, or 0 in a free place.
    pub tag: u64,
    pub bytes: u64,
    /// An IPv4 address is mapped into IPv6.
    pub address: [u8; 16],
    pub port: u64,
}

/// What the agent tells the probe of a network interface, by its index.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Interface {
    /// 0 if unknown.
    pub mtu: u32,
    /// 1 if the interface counts the headers of each segment of a merged packet, as one with a wire does.
    pub counts_segments: u32,
}
