//! Turns what the agent says into records for the startd, and into pushes to the collector.

use std::time::Instant;

use super::{
    attributes::quoted,
    pushes::{Cause, Pacer, Push, Terms},
    records::{Batch, NodeRecord},
    table::Table,
};
use crate::model::{DiskUsage, JobView, NodeView};

pub struct Publisher {
    batch: Batch,
    table: Table,
    node_record: NodeRecord,
    pacer: Pacer,
}

impl Publisher {
    pub fn new(terms: Terms, now: Instant) -> Self {
        let mut batch = Batch::default();
        Self { table: Table::new(&mut batch), batch, node_record: NodeRecord::default(), pacer: Pacer::new(terms, now) }
    }

    pub fn take_jobs(&mut self, jobs: &[JobView], now: Instant) {
        self.table.update(jobs, now, &mut self.batch);
        self.pacer.note_jobs(jobs, now);
    }

    pub fn take_disks(&mut self, disks: &[DiskUsage], now: Instant) {
        self.table.update_disks(disks, now, &mut self.batch);
        self.pacer.note_disks(disks, now);
    }

    /// In place of the node, the relay may have the reason why it knows nothing of it.
    pub fn take_node(&mut self, node: Result<&NodeView, &str>, restart_pending: bool, now: Instant) {
        self.node_record.update(node, restart_pending, now, &mut self.batch);
    }

    pub fn has_ads_to_spare(&self) -> bool {
        self.pacer.has_ads_to_spare()
    }

    /// The records to print. A push that is due comes only if one `can_push`.
    pub fn take_output(&mut self, can_push: bool, now: Instant) -> (String, Option<Push>) {
        let Batch { records, is_urgent } = std::mem::take(&mut self.batch);
        if !records.is_empty() {
            self.pacer.note_for_every_slot(if is_urgent { Cause::Urgent } else { Cause::Reading });
        }
        (records, can_push.then(|| self.pacer.take_push(now)).flatten())
    }

    /// The record that makes a startd carry the push out, where it heeds `update:true`.
    pub fn record_for(&self, push: &Push) -> String {
        let Some(slots) = &push.slots else { return self.node_record.again_with_an_update() };
        let names: Vec<_> = slots.iter().map(|name| quoted(name)).collect();
        // The startd drops an empty record, and does not publish an attribute whose name starts so.
        format!(
            "SlotMergeConstraint = identicalMember(TARGET.Name, {{{}}})\nLastUpdateSlotguardPush = true\n- push update:true\n",
            names.join(",")
        )
    }
}
