//! A cgroup's traffic, from the probe's counts.

use std::net::{Ipv6Addr, SocketAddr};

use slotguard_common::Traffic;

use super::probes::TrafficCounts;
use crate::model::{Network, Peer, Sign};

/// `address` is as the probes give it, with IPv4 mapped into IPv6.
pub fn socket_address(address: [u8; 16], port: u16) -> SocketAddr {
    SocketAddr::new(Ipv6Addr::from(address).to_canonical(), port)
}

/// Returns true if there has been traffic since `network` was last brought up to date.
pub fn take_counts(network: &mut Network, counts: &TrafficCounts) -> bool {
    fn peers(traffic: &Traffic) -> impl Iterator<Item = (Peer, u64)> {
        let taken = traffic.peers.iter().filter(|peer| peer.bytes > 0);
        taken.map(|peer| (Peer::at(socket_address(peer.address, peer.port as u16)), peer.bytes))
    }

    let [received, sent] = &counts.directions;
    let has_changed = network.bytes().unwrap_or(0) != received.bytes + sent.bytes;
    if has_changed || network.bytes().is_none() {
        let (received_bytes, sent_bytes) = (Some(received.bytes), Some(sent.bytes));
        *network = Network { received_bytes, sent_bytes, lower_bound: counts.is_late, ..Network::default() };
        let senders = peers(received).map(|(peer, received_bytes)| Peer { received_bytes, ..peer });
        let receivers = peers(sent).map(|(peer, sent_bytes)| Peer { sent_bytes, ..peer });
        network.merge_peers(senders.chain(receivers), Sign::Plus);
    }
    has_changed
}
