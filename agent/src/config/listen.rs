//! The address of `/metrics`, in the forms that Prometheus exporters accept.

use std::{
    fmt, io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs},
    str::FromStr,
};

use serde::Deserialize;

/// `HOST:PORT`. The host is an address, a name, or empty for every interface.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Listen(String);

impl Default for Listen {
    fn default() -> Self {
        Self::on_loopback(9765)
    }
}

impl Listen {
    pub fn on_loopback(port: u16) -> Self {
        Self(format!("127.0.0.1:{port}"))
    }

    /// The `HOST:PORT` by which other hosts try to reach a machine of this name that listens here.
    pub fn seen_from_outside(&self, machine: &str) -> String {
        let (host, port) = self.0.rsplit_once(':').unwrap_or_default();
        let is_no_use = |address: SocketAddr| address.ip().is_unspecified() || address.ip().is_loopback();
        let names_no_interface = ["", "localhost"].contains(&host) || self.0.parse().is_ok_and(is_no_use);
        format!("{}:{port}", if names_no_interface { machine } else { host })
    }

    pub fn bind(&self) -> io::Result<TcpListener> {
        TcpListener::bind(&*self.addresses()?)
    }

    /// The addresses to listen on, in the order in which they are tried.
    fn addresses(&self) -> io::Result<Vec<SocketAddr>> {
        if let Some(port) = self.0.strip_prefix(':').and_then(|port| port.parse().ok()) {
            // The first takes IPv4 too, and fails where IPv6 is off.
            return Ok(vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()]);
        }
        let mut addresses: Vec<_> = self.0.to_socket_addrs()?.collect();
        addresses.sort_by_key(SocketAddr::is_ipv6);
        Ok(addresses)
    }
}

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_name = |host: &str| host.chars().all(|letter| letter.is_ascii_alphanumeric() || "-._".contains(letter));
        let is_named = text.split_once(':').is_some_and(|(host, port)| is_name(host) && port.parse::<u16>().is_ok());
        match is_named || text.parse::<SocketAddr>().is_ok() {
            true => Ok(Self(text.into())),
            false => Err(format!("{text:?} is not an address like \"localhost:9765\", \":9765\" or \"[::1]:9765\"")),
        }
    }
}

impl TryFrom<String> for Listen {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_hosts_call_the_machine_by_its_name_unless_one_interface_is_chosen() {
        let seen = |text: &str| text.parse::<Listen>().unwrap().seen_from_outside("node7");
        assert_eq!([":1", "0.0.0.0:1", "[::]:1", "127.0.0.1:1", "localhost:1"].map(seen), ["node7:1"; 5]);
        assert_eq!(["10.0.0.7:1", "[fd00::7]:1", "node7-ib:1"].map(seen), ["10.0.0.7:1", "[fd00::7]:1", "node7-ib:1"]);
    }

    #[test]
    fn takes_what_other_exporters_take() {
        for (text, first) in [
            (":9765", "[::]:9765"),
            ("localhost:9765", "127.0.0.1:9765"),
            ("0.0.0.0:1", "0.0.0.0:1"),
            ("[::1]:9765", "[::1]:9765"),
        ] {
            assert_eq!(text.parse::<Listen>().unwrap().addresses().unwrap()[0].to_string(), first);
        }
        for bad in ["", "9765", "localhost", ":", ":99999", "http://localhost:9765", "::1:9765"] {
            assert!(bad.parse::<Listen>().is_err(), "{bad}");
        }
    }
}
