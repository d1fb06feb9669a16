//! The cluster's nodes, as slurmctld knows them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use super::{node_comment::Health, tools::Tools, upkeep::REPEATED_WITHIN};
use crate::{
    config,
    scheduler::node::{Node, NodeState, endpoint},
    sensors::clock,
};

/// The comment comes last, since it can hold any character.
const FORMAT: &str = "--Format=NodeList:|,NodeAddr:|,StateComplete:|,Comment:";

fn of_line(line: &str, config: &config::Pool, now: u64) -> Option<Node> {
    let [name, host, states, comment] = line.splitn(4, '|').collect::<Vec<_>>()[..] else { return None };
    let (health, states) = (Health::in_comment(comment).1, states.to_lowercase());
    let is = |state: &str| states.split('+').any(|own| own.trim_end_matches(|it: char| !it.is_alphabetic()) == state);
    let lacks = "slotguard is not installed, or its words are not in the node's Comment";
    let (state, problem) = match &health {
        _ if ["powered_down", "powering_down", "powering_up", "future"].into_iter().any(is) => {
            (NodeState::Offline, Some("it is offline".into()))
        }
        None if config.expects(name) => (NodeState::Missing, Some(format!("pool.expected names it, but {lacks}"))),
        None => (NodeState::Without, Some(lacks.into())),
        Some(_) if is("not_responding") => (NodeState::Silent, Some("its slurmd does not answer slurmctld".into())),
        Some(Health { problem: Some(problem), .. }) => (NodeState::Unhealthy, Some(problem.clone())),
        Some(health) => match now.saturating_sub(health.written_at) {
            silence if silence > REPEATED_WITHIN.as_secs() * 3 / 2 => {
                (NodeState::Silent, Some(format!("slurmctld has not heard from its agent for {silence} s")))
            }
            _ => (NodeState::Healthy, None),
        },
    };
    Some(Node {
        name: name.into(),
        host: host.into(),
        version: health.as_ref().map(|health| health.version.clone()),
        mode: health.as_ref().map(|health| health.mode.clone()),
        both_modes: health.as_ref().is_some_and(|health| health.has_both_modes),
        healthy: [NodeState::Healthy, NodeState::Unhealthy].contains(&state).then_some(state == NodeState::Healthy),
        problem,
        state,
        endpoint: health.and_then(|health| endpoint(host, &health.listen, health.has_tls)),
        startds: Vec::new(),
    })
}

/// The troubled ones first. `sinfo` has a line for each partition of each node.
fn of_lines(text: &str, config: &config::Pool, now: u64) -> Vec<Node> {
    let nodes: BTreeMap<_, _> =
        text.lines().filter_map(|line| of_line(line, config, now)).map(|node| (node.name.clone(), node)).collect();
    let mut nodes: Vec<_> = nodes.into_values().collect();
    nodes.sort_by_key(|node| node.state);
    nodes
}

/// Never none.
pub async fn ask(tools: &Tools, config: &config::Pool) -> Result<Vec<Node>> {
    let answer = tools.output("sinfo", &["--local", "--all", "--noheader", "--Node", FORMAT]).await;
    let nodes = of_lines(&answer.context("cannot ask slurmctld")?, config, clock::seconds_since_epoch());
    ensure!(!nodes.is_empty(), "slurmctld lists no node; its PrivateData may hide them from you");
    Ok(nodes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_healthy_only_while_slurmctld_hears_from_it_and_from_its_agent() {
        let own = |time, state| format!("a|b slotguard{{0.2.0 watch https://:9000 {time} {state}}}");
        let lines = [
            format!("well|10.0.0.1|mixed|{}", own(300, "healthy")),
            format!("well|10.0.0.1|mixed|{}", own(300, "healthy")),
            format!("old|old|idle|{}", own(299, "healthy")),
            format!("dead|dead|down+not_responding|{}", own(3000, "healthy")),
            format!("asleep|asleep|idle+cloud+powered_down|{}", own(1, "healthy")),
            format!("ill|ill|idle+drain|{}", own(1, "unhealthy: why")),
            "bare|bare|idle|(null)".into(),
            "wanted|10.0.0.2|idle|rack 7".into(),
        ];
        let nodes = of_lines(&lines.join("\n"), &config::Config::parse("pool.expected = ['w*']").unwrap().pool, 3000);
        let shown = |node: &Node| {
            let target = node.target().map(|target| target.address).unwrap_or_default();
            format!("{} {} {:?} {target}", node.name, <&str>::from(node.state), node.healthy)
        };
        assert_eq!(
            nodes.iter().map(shown).collect::<Vec<_>>(),
            [
                "ill unhealthy Some(false) ill:9000",
                "dead silent None dead:9000",
                "old silent None old:9000",
                "wanted missing None 10.0.0.2:9765",
                "bare without None ",
                "asleep offline None ",
                "well healthy Some(true) 10.0.0.1:9000",
            ]
        );
    }
}
