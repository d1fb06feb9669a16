//! Passes each alert of a notification on to the node that it is about.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use axum::http::StatusCode;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tracing::{info, warn};

use crate::{
    config,
    control::{
        host_of, http,
        remote::{Client, Endpoint},
    },
    model::printable,
    scheduler::Node,
};

/// The firing alerts, by their label `instance`. `None` if the body is no notification.
pub fn by_instance(body: &[u8]) -> Option<BTreeMap<String, Vec<Value>>> {
    let Value::Array(alerts) = serde_json::from_slice::<Value>(body).ok()?.get_mut("alerts")?.take() else {
        return None;
    };
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for alert in alerts.into_iter().filter(|alert| alert["status"] == "firing") {
        groups.entry(alert["labels"]["instance"].as_str().unwrap_or_default().into()).or_default().push(alert);
    }
    Some(groups)
}

/// The label only chooses among the collector's nodes, and no part of it goes into the address. A site may have cut the
/// domain off it.
fn recipient<'a>(instance: &str, nodes: &'a [Node], config: &config::Pool) -> Result<&'a Endpoint> {
    let is_the_host = |name: &str| name.eq_ignore_ascii_case(host_of(instance));
    let those = |is_named: &dyn Fn(&str, &Endpoint) -> bool| -> Vec<_> {
        nodes
            .iter()
            .filter_map(|node| node.endpoint.as_ref().filter(|endpoint| is_named(&node.name, endpoint)))
            .collect()
    };
    let mut found = those(&|name, endpoint| is_the_host(name) || is_the_host(host_of(&endpoint.address)));
    if found.is_empty() {
        found = those(&|name, _| name.split('.').next().is_some_and(is_the_host));
    }
    let [endpoint] = found[..] else { bail!("the collector has {} nodes with slotguard of that name", found.len()) };
    ensure!(endpoint.has_tls || config.allow_plain_http, "the node has no TLS, and pool.allow_plain_http is off");
    Ok(endpoint)
}

/// Gives a line for each outcome, and whether Alertmanager should send the notification again.
pub async fn send(
    groups: BTreeMap<String, Vec<Value>>,
    nodes: &[Node],
    config: &config::Pool,
    token: &str,
) -> Result<(String, bool)> {
    // It is made anew, since its certificate may have been renewed.
    let client = Client::new(config)?;
    let (mut calls, mut outcomes, mut must_repeat) = (JoinSet::new(), String::new(), false);
    let mut note = |instance: &str, outcome: Result<String>| {
        let lines = outcome.as_ref().map_or_else(|error| format!("{error:#}"), String::clone);
        for line in lines.lines().take(200).map(|line| printable(&format!("{instance:.100}: {line:.400}"))) {
            if outcome.is_ok() {
                info!("{line}")
            } else {
                warn!("{line}")
            }
            outcomes += &(line + "\n");
        }
    };
    for (instance, alerts) in groups {
        match recipient(&instance, nodes, config).context("ignored") {
            Ok(endpoint) => {
                let (client, endpoint, token) = (client.clone(), endpoint.clone(), token.to_owned());
                let body = json!({"alerts": alerts}).to_string();
                calls.spawn(async move { (instance, client.post(&endpoint, http::WEBHOOK, Some(&token), body).await) });
            }
            Err(error) => note(&instance, Err(error)),
        }
    }
    for (instance, answer) in calls.join_all().await {
        let outcome = answer.and_then(|(status, body)| {
            let text = String::from_utf8_lossy(&body).into_owned();
            ensure!(status == StatusCode::OK, "the agent answered {status}: {}", text.trim());
            Ok(text)
        });
        must_repeat |= outcome.is_err();
        note(&instance, outcome);
    }
    Ok((outcomes, must_repeat))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{config::Config, scheduler::NodeState as State};

    fn node(name: &str, endpoint: Option<(&str, bool)>) -> Node {
        let endpoint = endpoint.map(|(address, has_tls)| Endpoint { address: address.into(), has_tls });
        let (state, startds) = (State::Healthy, Vec::new());
        Node {
            host: name.into(),
            name: name.into(),
            version: None,
            mode: None,
            both_modes: false,
            healthy: None,
            problem: None,
            state,
            endpoint,
            startds,
        }
    }

    #[test]
    fn the_token_goes_only_to_the_collectors_address_of_one_node_and_only_over_tls() {
        let nodes = [
            node("a.one.org", Some(("a.one.org:9765", true))),
            node("a.two.org", Some(("10.0.0.2:9765", true))),
            node("b.one.org", Some(("b.one.org:9765", true))),
            node("plain", Some(("plain:9765", false))),
            node("bare", None),
        ];
        let address = |instance, keys| {
            recipient(instance, &nodes, &Config::parse(keys).unwrap().pool).ok().map(|endpoint| &*endpoint.address)
        };
        let known = ["A.one.org:22", "10.0.0.2:9765", "b"].map(|instance| address(instance, "").unwrap());
        assert_eq!(known, ["a.one.org:9765", "10.0.0.2:9765", "b.one.org:9765"]);
        for refused in ["a:9765", "b.elsewhere.org", "b.one.org@elsewhere.org", "bare", "plain", "127.0.0.1:9765", ""] {
            assert_eq!(address(refused, ""), None, "{refused}");
        }
        assert_eq!(address("plain", "pool.allow_plain_http = true"), Some("plain:9765"));
    }

    #[test]
    fn a_node_gets_only_its_own_firing_alerts() {
        let alert = |(instance, status)| json!({"status": status, "labels": {"instance": instance}});
        let alerts = [("a", "firing"), ("b", "firing"), ("a", "firing"), ("c", "resolved")].map(alert);
        let groups = by_instance(json!({"alerts": alerts}).to_string().as_bytes()).unwrap();
        assert_eq!(
            groups.iter().map(|(instance, alerts)| (&**instance, alerts.len())).collect::<Vec<_>>(),
            [("a", 2), ("b", 1)]
        );
        assert!(["", "[]", "{}", "{\"alerts\": 1}"].iter().all(|body| by_instance(body.as_bytes()).is_none()));
    }
}
