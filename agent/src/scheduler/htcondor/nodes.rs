//! The pool's execute nodes, as the collector knows them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use super::{ad::Ad, ads, tools};
use crate::{
    config,
    control::remote::Endpoint,
    scheduler::node::{self, Node, NodeState as State},
    sensors::clock,
};

/// Every slot has the node's attributes, so one of each startd is enough.
const FIRST_SLOTS: &str = "DynamicSlot =!= true && (SlotID ?: 1) == 1";
const ATTRIBUTES: &str = "Name,Machine,LastHeardFrom,Offline,Absent,SlotguardVersion,SlotguardMode,SlotguardBothModes,\
    SlotguardHealthy,SlotguardProblem,SlotguardListen,SlotguardTls,SlotguardUpdateInterval";
const USUAL_UPDATE_SECONDS: u64 = 300;
/// A collector that has just started lacks the nodes whose next update has not come yet.
const COLLECTOR_FILLS_WITHIN: u64 = 900;

fn endpoint(machine: &str, ad: &Ad) -> Option<Endpoint> {
    let listen = ad.text("SlotguardListen").and_then(|text| text.parse().ok()).unwrap_or_default();
    node::endpoint(machine, &listen, ad.is("SlotguardTls"))
}

fn of_startd(ad: &Ad, config: &config::Pool, now: u64) -> Option<Node> {
    let name = ad.text("Machine")?;
    let (health, interval) =
        (ad.get("SlotguardHealthy").and_then(|value| value.as_bool()), ad.number("SlotguardUpdateInterval"));
    let has_slotguard = health.is_some() || interval.is_some();
    let silence = ad.number("LastHeardFrom").map_or(0, |time| now.saturating_sub(time));
    let is_silent = ad.is("Absent") || silence > interval.unwrap_or(USUAL_UPDATE_SECONDS).saturating_mul(3) / 2 + 30;
    let lacks = "slotguard is not installed, or HTCondor does not read its drop-in";
    let (state, problem) = match health {
        _ if ad.is("Offline") && !ad.is("Absent") => (State::Offline, Some("it is offline".into())),
        _ if !has_slotguard && config.expects(&name) => {
            (State::Missing, Some(format!("pool.expected names it, but {lacks}")))
        }
        _ if !has_slotguard => (State::Without, Some(lacks.into())),
        _ if is_silent => (State::Silent, Some(format!("the collector has not heard from it for {silence} s"))),
        Some(true) => (State::Healthy, None),
        Some(false) => (State::Unhealthy, ad.text("SlotguardProblem").or(Some("its ad gives no cause".into()))),
        None => (State::Unhealthy, Some("its startd has the drop-in, but has heard nothing from the relay".into())),
    };
    Some(Node {
        version: ad.text("SlotguardVersion"),
        mode: ad.text("SlotguardMode"),
        both_modes: ad.is("SlotguardBothModes"),
        healthy: [State::Healthy, State::Unhealthy].contains(&state).then_some(state == State::Healthy),
        problem,
        state,
        endpoint: endpoint(&name, ad).filter(|_| has_slotguard),
        startds: ad.text("Name").iter().map(|slot| startd_of(slot).into()).collect(),
        host: name.clone(),
        name,
    })
}

/// What follows the `@` in a slot's name.
pub fn startd_of(slot: &str) -> &str {
    slot.split_once('@').map_or(slot, |(_, startd)| startd)
}

/// The troubled ones first. A node with several startds is shown by the most troubled that has slotguard, since a glidein's
/// startd never has.
fn of_ads(json: &str, config: &config::Pool, now: u64) -> Result<Vec<Node>> {
    let mut nodes = BTreeMap::<String, Node>::new();
    for mut node in ads::ads(json)?.filter_map(|ad| of_startd(&ad, config, now)) {
        let rank = |node: &Node| (node.endpoint.is_none(), node.state);
        if let Some(mut other) = nodes.remove(&node.name) {
            if rank(&other) <= rank(&node) {
                std::mem::swap(&mut node, &mut other);
            }
            node.startds.append(&mut other.startds);
        }
        nodes.insert(node.name.clone(), node);
    }
    let mut nodes: Vec<_> = nodes.into_values().collect();
    nodes.sort_by_key(|node| node.state);
    Ok(nodes)
}

/// Never none: a collector that refuses a query may just hang up, which the tool takes for an empty answer.
pub async fn ask(config: &config::Pool) -> Result<Vec<Node>> {
    let answer =
        tools::output("condor_status", &["-json", "-attributes", ATTRIBUTES, "-constraint", FIRST_SLOTS]).await;
    let nodes = of_ads(&answer.context("cannot ask the collector")?, config, clock::seconds_since_epoch())?;
    ensure!(!nodes.is_empty(), "the collector lists no execute node; it may have just started, or give you no READ");
    Ok(nodes)
}

pub async fn is_collector_filling() -> bool {
    let starts = tools::output("condor_status", &["-collector", "-af", "DaemonStartTime"]).await.unwrap_or_default();
    let latest = starts.lines().filter_map(|line| line.trim().parse::<u64>().ok()).max();
    latest.is_none_or(|start| clock::seconds_since_epoch() < start + COLLECTOR_FILLS_WITHIN)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::config::Config;

    fn nodes(ads: Value) -> Vec<Node> {
        of_ads(&ads.to_string(), &Config::parse("pool.expected = ['wanted']").unwrap().pool, 1000).unwrap()
    }

    #[test]
    fn the_troubled_come_first_and_an_old_ad_is_no_evidence_of_health() {
        let nodes = nodes(json!([
            {"Machine": "a", "SlotguardHealthy": true, "LastHeardFrom": 520, "SlotguardListen": ":1", "SlotguardTls": true},
            {"Machine": "asleep", "SlotguardHealthy": true, "Offline": true},
            {"Machine": "bare", "SlotguardHealthy": null},
            {"Machine": "gone", "SlotguardHealthy": true, "LastHeardFrom": 519},
            {"Machine": "mute", "SlotguardUpdateInterval": 300},
            {"Machine": "sick", "SlotguardHealthy": false, "SlotguardProblem": "why"},
            {"Machine": "slow", "SlotguardHealthy": true, "LastHeardFrom": 1, "SlotguardUpdateInterval": 900},
            {"Machine": "wanted.example.org"},
            {"Machine": "z/../@x", "SlotguardHealthy": true},
        ]));
        let shown: Vec<_> = nodes.iter().map(|node| (&*node.name, node.healthy, node.target().is_some())).collect();
        let expected = [
            ("mute", Some(false), true),
            ("sick", Some(false), true),
            ("gone", None, true),
            ("wanted.example.org", None, true),
            ("bare", None, false),
            ("asleep", None, false),
            ("a", Some(true), true),
            ("slow", Some(true), true),
            ("z/../@x", Some(true), false),
        ];
        assert_eq!(shown, expected);
        assert_eq!((nodes[1].problem.as_deref(), &nodes[3].endpoint), (Some("why"), &None));
        assert_eq!(nodes[6].endpoint, Some(Endpoint { address: "a:1".into(), has_tls: true }));
    }

    #[test]
    fn a_node_is_as_troubled_as_its_worst_startd_and_a_glidein_does_not_count() {
        let startd =
            |name: &str, healthy: Option<bool>| json!({"Machine": "n", "Name": name, "SlotguardHealthy": healthy});
        let [glidein, first, second] =
            [startd("slot1@glidein@n", None), startd("slot1@n", Some(true)), startd("slot1@b@n", Some(false))];
        assert_eq!(nodes(json!([glidein, first]))[0].state, State::Healthy);
        let merged = nodes(json!([first, second, glidein]));
        assert_eq!((merged.len(), merged[0].state, merged[0].startds.len()), (1, State::Unhealthy, 3));
    }
}
