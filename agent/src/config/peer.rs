//! The peers that a site knows by a name.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::Deserialize;

/// An address, an address with a port, or a network.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct PeerRange {
    network: IpNet,
    port: Option<u16>,
}

impl TryFrom<String> for PeerRange {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if let Ok(socket) = text.parse::<SocketAddr>() {
            return Ok(Self { network: socket.ip().into(), port: Some(socket.port()) });
        }
        let network = text.parse::<IpAddr>().map(IpNet::from).ok().or(text.parse().ok());
        let network = network.ok_or(
            "must be like 10.0.0.7, 10.0.0.7:3128, [fd00::7]:3128 or 10.0.0.0/24; host names are not looked up",
        )?;
        Ok(Self { network, port: None })
    }
}

impl PeerRange {
    pub fn contains(&self, peer: SocketAddr) -> bool {
        self.network.contains(&peer.ip()) && self.port.is_none_or(|port| port == peer.port())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_is_an_address_a_socket_or_a_network() {
        let contains = |text: &str| {
            PeerRange::try_from(text.to_owned()).ok().map(|range| range.contains(([10, 0, 0, 7], 80).into()))
        };
        assert_eq!(["10.0.0.7", "10.0.0.7:80", "10.0.0.0/24"].map(contains), [Some(true); 3]);
        assert_eq!(["10.0.0.8", "10.0.0.7:81", "fd00::/8", "[fd00::7]:80"].map(contains), [Some(false); 4]);
        assert_eq!(["squid.example.org", "10.0.0.0/33", ""].map(contains), [None; 3]);
    }
}
