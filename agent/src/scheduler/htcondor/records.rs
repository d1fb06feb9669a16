//! The records that a cron job prints for the startd to merge into slot ads.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use super::attributes::{Attributes, NODE_ATTRIBUTES, facts_differ, of_node, readings_differ};
use crate::model::{AgentView, NodeView};

/// The time between two batches of readings. Each record makes the startd rebuild its ads.
const BATCH_EVERY: Duration = Duration::from_secs(3);

/// The tag of the record that a relay sends in its first batch.
pub const NODE: &str = "node";

/// A record for the slots that match `constraint`. It takes the place of the last record with this tag.
pub fn record(constraint: &str, body: &str, tag: &str) -> String {
    format!("SlotMergeConstraint = {constraint}\n{body}- {}\n", identifier(tag))
}

/// No record can be withdrawn. This one matches no slot, at the least cost.
pub fn blank(tag: &str) -> String {
    format!("SlotName = \"-\"\n- {}\n", identifier(tag))
}

pub fn identifier(text: &str) -> String {
    text.replace(|character: char| !character.is_ascii_alphanumeric(), "_")
}

/// A record's lines. Each of `names` that has no value is set to undefined.
pub fn body<'a>(names: impl IntoIterator<Item = &'a str>, values: &'a Attributes) -> String {
    let mut lines: BTreeMap<&str, String> = names.into_iter().map(|name| (name, "undefined".into())).collect();
    lines.extend(values.iter().map(|(name, value)| (&**name, value.to_string())));
    lines.iter().map(|(name, literal)| format!("{name} = {literal}\n")).collect()
}

/// The one record for every slot.
#[derive(Default)]
pub struct NodeRecord {
    sent: Option<(Instant, Attributes)>,
    /// As it last was. Prometheus must go on calling an agent that is down.
    agent: Option<AgentView>,
}

impl NodeRecord {
    pub fn update(&mut self, node: Result<&NodeView, &str>, restart_pending: bool, now: Instant, batch: &mut Batch) {
        self.agent = node.ok().and_then(|node| node.agent.clone()).or(self.agent.take());
        let new = of_node(node, self.agent.as_ref(), restart_pending);
        let has_new_facts = self.sent.as_ref().is_none_or(|(_, old)| facts_differ(old, &new));
        let has_new_readings =
            |(sent_at, old): &(Instant, _)| now - *sent_at >= BATCH_EVERY && readings_differ(old, &new);
        if has_new_facts || self.sent.as_ref().is_some_and(has_new_readings) {
            batch.is_urgent |= has_new_facts;
            batch.records += &format!("{}- {NODE}\n", body(NODE_ATTRIBUTES, &new));
            self.sent = Some((now, new));
        }
    }

    /// The last record, with a request to update the collector.
    pub fn again_with_an_update(&self) -> String {
        let again = |(_, sent): &(_, _)| format!("{}- {NODE} update:true\n", body(NODE_ATTRIBUTES, sent));
        self.sent.as_ref().map(again).unwrap_or_default()
    }
}

/// What is to be printed next.
#[derive(Default)]
pub struct Batch {
    pub records: String,
    /// Matchmaking depends on some of it.
    pub is_urgent: bool,
}
