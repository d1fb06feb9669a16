//! The pool's nodes as `pool status` shows them to a person.

use strum::VariantArray;

use super::table;
use crate::scheduler::{Node, NodeState as State};

pub fn text(nodes: &[Node]) -> String {
    let row = |node: &Node| {
        let mode = node
            .mode
            .as_ref()
            .map(|mode| if node.both_modes { format!("{mode}, with exceptions") } else { mode.clone() });
        let health = node.healthy.map(|is_healthy| if is_healthy { "yes" } else { "NO" }.into());
        [Some(node.name.clone()), node.version.clone(), mode, health, node.problem.clone()]
            .map(|cell| cell.unwrap_or("-".into()))
    };
    let count = |&state: &State| {
        let name = match state {
            State::Missing => "missing slotguard",
            State::Without => "without slotguard",
            other => other.into(),
        };
        Some(nodes.iter().filter(|node| node.state == state).count())
            .filter(|&count| count > 0)
            .map(|count| format!("{count} {name}"))
    };
    let counts: Vec<_> = State::VARIANTS.iter().filter_map(count).collect();
    let table = table::plain(["NODE", "VERSION", "MODE", "HEALTHY", "PROBLEM"], nodes.iter().map(row));
    format!("{table}\nNodes: {}\n", counts.join(", "))
}
