//! A record for each slot, for a drop-in that defines no attributes. The startd merges every record into every slot
//! whenever one comes, so its work grows with the cube of the jobs.

use std::{collections::BTreeMap, time::Instant};

use super::{
    attributes::{
        Attributes, PERMITS, RECENT_SCRATCH, SLOT_ATTRIBUTES, SMALL_CHANGES_AFTER, by_slot, facts_differ, of_job_ad,
        of_slot, quoted, readings_differ,
    },
    records::{BATCH_EVERY, Batch, body, record},
};
use crate::model::JobView;

/// Which of the two cron jobs this is. The startd treats records with job metrics differently.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Audience {
    #[default]
    Slot,
    JobAd,
}

/// Remembers what the startd has been told, since merging never deletes an attribute.
#[derive(Default)]
pub struct SlotRecords {
    audience: Audience,
    sent: BTreeMap<String, (Instant, Attributes)>,
    next_batch: Option<Instant>,
}

impl SlotRecords {
    pub fn new(audience: Audience) -> Self {
        Self { audience, ..Self::default() }
    }

    /// A record for each slot whose attributes have changed enough.
    pub fn update(&mut self, jobs: &[JobView], now: Instant, batch: &mut Batch) {
        let mut slots: BTreeMap<String, Option<&JobView>> = self.sent.keys().map(|slot| (slot.clone(), None)).collect();
        slots.extend(by_slot(jobs).into_iter().map(|(slot, job)| (slot.into(), Some(job))));
        let batch_is_due = self.next_batch.is_none_or(|due| now >= due);
        let mut records = String::new();
        for (slot, job) in slots {
            let new = job.map(if self.audience == Audience::Slot { of_slot } else { of_job_ad }).unwrap_or_default();
            let old = self.sent.get(&slot);
            let is_due = old.is_none_or(|(sent_at, old)| {
                let is_overdue = now - *sent_at >= SMALL_CHANGES_AFTER && new != *old;
                facts_differ(old, &new) || (batch_is_due && (is_overdue || readings_differ(old, &new)))
            });
            if is_due {
                // The startd does not count the metrics in the first record of a tag.
                let copies = if old.is_none() && self.audience == Audience::JobAd { 2 } else { 1 };
                records += &self.record(&slot, &new).repeat(copies);
                batch.is_urgent |= old.and_then(|(_, old)| old.get(PERMITS)) != new.get(PERMITS);
                self.sent.insert(slot, (now, new));
            }
        }
        if batch_is_due && !records.is_empty() {
            self.next_batch = Some(now + BATCH_EVERY);
        }
        batch.records += &records;
    }

    fn record(&self, slot: &str, new: &Attributes) -> String {
        let earlier = self.sent.get(slot).into_iter().flat_map(|(_, old)| old.keys().map(String::as_str));
        let body = match self.audience {
            Audience::Slot => body(SLOT_ATTRIBUTES.into_iter().chain(earlier), new),
            Audience::JobAd => body([RECENT_SCRATCH], new),
        };
        record(&format!("TARGET.Name =?= {}", quoted(slot)), &body, slot)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{
        model::Action,
        scheduler::htcondor::attributes::samples::{bomb, using},
    };

    fn update(publisher: &mut SlotRecords, jobs: &[JobView], now: Instant) -> String {
        let mut batch = Batch::default();
        publisher.update(jobs, now, &mut batch);
        batch.records
    }

    #[test]
    fn sends_a_verdict_at_once_and_withdraws_everything_with_the_job() {
        let (mut publisher, now) = (SlotRecords::default(), Instant::now());
        assert!(update(&mut publisher, &[using(0)], now).contains("SlotguardGrowth_out = -5\n"));
        let first = update(&mut publisher, &[bomb(Some(Action::Hold))], now);
        assert!(first.starts_with("SlotMergeConstraint = TARGET.Name =?= \"slot1_1@node\"\n"), "{first}");
        assert!(first.contains("SlotguardEviction = \"hold\"\n") && first.contains("Job = \"ap#1.0#5\"\n"), "{first}");
        assert_eq!(update(&mut publisher, &[bomb(Some(Action::Hold))], now), "");
        assert_eq!(update(&mut publisher, &[], now).matches("= undefined\n").count(), SLOT_ATTRIBUTES.len() + 1);
    }

    #[test]
    fn a_watched_verdict_asks_for_no_eviction() {
        let record = update(&mut SlotRecords::default(), &[bomb(None)], Instant::now());
        assert!(
            record.contains("SlotguardVerdict = \"fork_bomb\"") && record.contains("SlotguardEviction = undefined")
        );
    }

    #[test]
    fn readings_go_in_batches_and_small_changes_wait() {
        let (mut publisher, start) = (SlotRecords::default(), Instant::now());
        let steps = [(0, 50), (1, 5000), (3, 5000), (9, 6000), (10, 6024), (400, 6025), (800, 6025)];
        let sent = steps.map(|(second, kibibytes)| {
            let record = update(&mut publisher, &[using(kibibytes)], start + Duration::from_secs(second));
            record.contains(&format!("SlotguardDiskUsage = {kibibytes}\n"))
        });
        assert_eq!(sent, [true, false, true, false, true, true, false]);
    }
}
