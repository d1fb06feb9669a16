//! Whether Prometheus's label `instance` names this node. Job ids and slots' names repeat from node to node.

use std::{net::UdpSocket, time::Duration};

use tokio::{net::lookup_host, time::timeout};

const RESOLVED_WITHIN: Duration = Duration::from_secs(3);

/// `called_as` is the host of the request's URL.
pub async fn is_named_by(instance: &str, called_as: Option<&str>) -> bool {
    let (host, system) = (host_of(instance), rustix::system::uname());
    if is_one_of(host, &system.nodename().to_string_lossy(), called_as.map(host_of)) {
        return true;
    }
    let addresses = timeout(RESOLVED_WITHIN, lookup_host((host, 0))).await.ok().and_then(Result::ok);
    // A socket can be bound only to an address of this machine's. It sends nothing.
    addresses.into_iter().flatten().any(|address| UdpSocket::bind(address).is_ok())
}

/// The host in an `instance` label, without its port or the brackets of an IPv6 address.
pub fn host_of(instance: &str) -> &str {
    match instance.strip_prefix('[') {
        Some(address) => address.split(']').next().unwrap_or_default(),
        None => instance.split_once(':').filter(|(_, port)| !port.contains(':')).map_or(instance, |(host, _)| host),
    }
}

/// A site may have cut the domain off the label.
fn is_one_of(host: &str, own_name: &str, called_as: Option<&str>) -> bool {
    [Some(own_name), own_name.split('.').next(), called_as]
        .into_iter()
        .flatten()
        .any(|name| name.eq_ignore_ascii_case(host))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_this_nodes_with_or_without_its_domain_and_port() {
        let names_it = |instance| is_one_of(host_of(instance), "node7.example.org", Some("alias"));
        assert_eq!(["Node7:9765", "node7.example.org", "alias:1"].map(names_it), [true; 3]);
        assert_eq!(["node70:9765", "node7.elsewhere.org:9765", ""].map(names_it), [false; 3]);
        assert_eq!(["[::1]:9765", "::1", "10.0.0.1:9765"].map(host_of), ["::1", "::1", "10.0.0.1"]);
    }
}
