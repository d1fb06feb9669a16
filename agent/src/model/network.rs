//! A job's traffic, and its peers.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::sums::Sign;

pub const MOST_PEERS: usize = 8;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Network {
    pub received_bytes: Option<u64>,
    pub sent_bytes: Option<u64>,
    /// The job had begun before its packets were counted.
    pub lower_bound: bool,
    /// Ordered by wait, and then by bytes.
    pub peers: Arc<[Peer]>,
    /// What is left of `peers` for readers who may not learn their addresses.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unnamed_peer: Option<MainPeer>,
}

/// The peer that has held a job up for longest.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct MainPeer {
    #[serde(skip)]
    pub socket: Option<SocketAddr>,
    pub wait_seconds: f64,
    pub slow: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Peer {
    pub address: IpAddr,
    pub port: u16,
    /// For how long the peer has held the job up.
    pub wait_seconds: Option<f64>,
    /// Each is a lower bound if the job has had many peers.
    pub received_bytes: u64,
    pub sent_bytes: u64,
    /// Several jobs on the node have waited for the peer at once, this one among them.
    #[serde(default)]
    pub slow: bool,
}

/// A peer that several of the node's jobs are waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SlowPeer {
    pub peer: SocketAddr,
    pub waiting_jobs: usize,
}

impl SlowPeer {
    pub fn slowness(&self) -> String {
        format!("{} is slow, or the way to it is: {} jobs mostly wait for it.", self.peer, self.waiting_jobs)
    }
}

impl Peer {
    pub fn at(socket: SocketAddr) -> Self {
        let (address, port) = (socket.ip(), socket.port());
        Self { address, port, wait_seconds: None, received_bytes: 0, sent_bytes: 0, slow: false }
    }

    pub fn socket(&self) -> SocketAddr {
        SocketAddr::new(self.address, self.port)
    }

    pub fn bytes(&self) -> u64 {
        self.received_bytes.saturating_add(self.sent_bytes)
    }
}

impl Network {
    pub fn bytes(&self) -> Option<u64> {
        Some(self.received_bytes?.saturating_add(self.sent_bytes?))
    }

    pub fn main_peer(&self) -> Option<MainPeer> {
        let Some(peer) = self.peers.first() else { return self.unnamed_peer };
        let wait_seconds = peer.wait_seconds.filter(|&seconds| seconds > 0.0)?;
        Some(MainPeer { socket: Some(peer.socket()), wait_seconds, slow: peer.slow })
    }

    pub fn forget_addresses(&mut self) {
        self.unnamed_peer = self.main_peer().map(|peer| MainPeer { socket: None, ..peer });
        self.peers = Arc::default();
    }

    pub fn merge(&mut self, other: &Self, sign: Sign) {
        sign.merge(&mut self.received_bytes, other.received_bytes);
        sign.merge(&mut self.sent_bytes, other.sent_bytes);
        self.lower_bound |= other.lower_bound && sign == Sign::Plus;
        if !other.peers.is_empty() {
            self.merge_peers(other.peers.iter().copied(), sign);
        }
    }

    /// Keeps the main ones.
    pub fn merge_peers(&mut self, others: impl IntoIterator<Item = Peer>, sign: Sign) {
        let mut peers = self.peers.to_vec();
        for other in others {
            let index = peers.iter().position(|own| own.socket() == other.socket()).unwrap_or_else(|| {
                peers.push(Peer::at(other.socket()));
                peers.len() - 1
            });
            let own = &mut peers[index];
            own.received_bytes = sign.apply(own.received_bytes, other.received_bytes);
            own.sent_bytes = sign.apply(own.sent_bytes, other.sent_bytes);
            sign.merge(&mut own.wait_seconds, other.wait_seconds);
            own.slow |= other.slow;
        }
        let wait = |peer: &Peer| peer.wait_seconds.unwrap_or(0.0);
        peers.retain(|peer| peer.bytes() > 0 || wait(peer) > 0.0);
        peers.sort_by(|a, b| wait(b).total_cmp(&wait(a)).then(b.bytes().cmp(&a.bytes())));
        peers.truncate(MOST_PEERS);
        self.peers = peers.into();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peers_are_ordered_by_wait_and_then_bytes_and_an_earlier_jobs_are_taken_out() {
        let peer = |port, sent_bytes| Peer { sent_bytes, ..Peer::at(([10, 0, 0, 1], port).into()) };
        let ports = |network: &Network| network.peers.iter().map(|peer| peer.port).collect::<Vec<_>>();
        let mut network = Network { sent_bytes: Some(500), ..Network::default() };
        network.merge_peers((1..=20).map(|port| peer(port, port.into())), Sign::Plus);
        network.merge_peers([Peer { wait_seconds: Some(0.1), ..peer(3, 0) }], Sign::Plus);
        assert_eq!(ports(&network), [3, 20, 19, 18, 17, 16, 15, 14]);

        let peers = [peer(20, 20), peer(19, 4), peer(99, 1)].into();
        network.merge(&Network { sent_bytes: Some(25), lower_bound: true, peers, ..Network::default() }, Sign::Minus);
        assert_eq!(ports(&network), [3, 18, 17, 16, 19, 15, 14]);
        assert_eq!((network.sent_bytes, network.lower_bound), (Some(475), false));
    }
}
