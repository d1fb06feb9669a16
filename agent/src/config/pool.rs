//! The tables by which a node is seen and ordered from elsewhere in its pool.

use std::{collections::BTreeMap, fmt, net::SocketAddr, time::Duration};

use data_encoding::BASE64;
use serde::{Deserialize, Deserializer, de::Error};

use super::{
    glob::{Glob, names_host},
    listen::Listen,
    peer::PeerRange,
    storage::AbsolutePath,
};
use crate::units;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Web {
    /// In the format of Prometheus's exporter-toolkit.
    pub config_file: Option<AbsolutePath>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Metrics {
    /// The most series for the node's jobs together, apart from those that a verdict calls for. A job that does not
    /// stand out gets only what the owners' counters leave of it.
    pub job_series: usize,
    /// A younger job has no series, unless it has a verdict.
    #[serde(deserialize_with = "units::delay")]
    pub min_job_age: Duration,
    /// The names under which waits for peers are counted. An address never becomes a label.
    pub peers: BTreeMap<String, Vec<PeerRange>>,
}

impl Metrics {
    /// Of several, the first in the order of the alphabet.
    pub fn name_of(&self, peer: SocketAddr) -> Option<&str> {
        self.peers.iter().find(|(_, ranges)| ranges.iter().any(|range| range.contains(peer))).map(|(name, _)| &**name)
    }
}

impl Default for Metrics {
    fn default() -> Self {
        Self { job_series: 100, min_job_age: Duration::from_secs(300), peers: BTreeMap::new() }
    }
}

/// Someone who may read, evict and pardon this node's jobs from another host.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Admin {
    #[serde(deserialize_with = "admins_name")]
    pub name: String,
    pub key: PublicKey,
}

fn admins_name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let is_valid = |name: &String| (1..=64).contains(&name.len()) && !name.contains(char::is_control);
    Some(String::deserialize(deserializer)?)
        .filter(is_valid)
        .ok_or_else(|| Error::custom("must be one line of 1 to 64 bytes"))
}

/// The public half of an Ed25519 key.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct PublicKey(pub Vec<u8>);

impl TryFrom<String> for PublicKey {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let bytes = text.strip_prefix("ed25519:").and_then(|rest| BASE64.decode(rest.as_bytes()).ok());
        bytes.filter(|bytes| bytes.len() == 32).map(Self).ok_or("is not a key that `slotguard pool key` prints")
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "ed25519:{}", BASE64.encode(&self.0))
    }
}

/// For the commands that run on the central manager or an access point.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pool {
    /// The address of `pool serve`.
    pub listen: Listen,
    /// The hosts that should have slotguard, whether or not their ads say so.
    expected: Vec<Glob>,
    /// The authorities of the nodes' certificates. `None` takes the system's.
    pub ca_file: Option<AbsolutePath>,
    /// The certificate that is shown to nodes that ask for one.
    pub cert_file: Option<AbsolutePath>,
    pub key_file: Option<AbsolutePath>,
    /// Send the webhook's token to nodes that have no TLS, too.
    pub allow_plain_http: bool,
}

impl Default for Pool {
    fn default() -> Self {
        Self {
            listen: Listen::on_loopback(9766),
            expected: Vec::new(),
            ca_file: None,
            cert_file: None,
            key_file: None,
            allow_plain_http: false,
        }
    }
}

impl Pool {
    pub fn expects(&self, host: &str) -> bool {
        names_host(&self.expected, host)
    }
}
