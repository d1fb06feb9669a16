//! One node, as its scheduler's centre knows it.

use serde::Serialize;

use crate::{config::Listen, control::remote::Endpoint};

/// From the most troubled to the least.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::IntoStaticStr, strum::VariantArray)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum NodeState {
    Unhealthy,
    /// Its scheduler has not heard from it lately.
    Silent,
    /// It has no slotguard, though `pool.expected` names it.
    Missing,
    Without,
    /// It hibernates.
    Offline,
    Healthy,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Node {
    pub name: String,
    pub version: Option<String>,
    pub mode: Option<String>,
    /// Some override puts its jobs in the other mode.
    pub both_modes: bool,
    pub healthy: Option<bool>,
    pub problem: Option<String>,
    pub state: NodeState,
    /// `None` for a node without slotguard, and for one whose name could not stand in a URL.
    #[serde(skip)]
    pub endpoint: Option<Endpoint>,
    /// The name or address by which its scheduler reaches it.
    #[serde(skip)]
    pub host: String,
    /// What follows the `@` in the names of its slots.
    #[serde(skip)]
    pub startds: Vec<String>,
}

impl Node {
    /// Where Prometheus should find an agent, whether or not there is one.
    pub fn target(&self) -> Option<Endpoint> {
        match self.state {
            NodeState::Missing => endpoint(&self.host, &Listen::default(), false),
            NodeState::Offline => None,
            _ => self.endpoint.clone(),
        }
    }
}

pub fn endpoint(host: &str, listen: &Listen, has_tls: bool) -> Option<Endpoint> {
    let is_a_name = !host.is_empty() && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    is_a_name.then(|| Endpoint { address: listen.seen_from_outside(host), has_tls })
}
