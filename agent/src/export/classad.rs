//! The records that the relay prints for the startd to merge into slot ads.

use std::collections::BTreeMap;

use super::printable;
use crate::model::{JobState, JobView, Source};

/// Remembers what the startd has been told, since merging never deletes an attribute.
#[derive(Default)]
pub struct Publisher {
    sent: BTreeMap<String, String>,
}

impl Publisher {
    /// A record for each slot whose attributes have changed.
    pub fn update(&mut self, jobs: &[JobView]) -> String {
        let mut slots: BTreeMap<String, Option<&JobView>> = self.sent.keys().map(|slot| (slot.clone(), None)).collect();
        for job in jobs.iter().filter(|job| job.identity.source == Source::Htcondor) {
            let Some(slot) = &job.identity.slot else { continue };
            let current = slots.entry(slot.clone()).or_default();
            if job.state != JobState::Ended {
                *current = Some(job);
            }
        }
        let mut records = String::new();
        for (slot, job) in slots {
            let body = attributes(job);
            if self.sent.get(&slot) != Some(&body) {
                let tag = slot.replace(|character: char| !character.is_ascii_alphanumeric(), "_");
                records +=
                    &format!("SlotMergeConstraint = TARGET.Name =?= {}\n{body}- {tag} update:true\n", quoted(&slot));
                self.sent.insert(slot, body);
            }
        }
        records
    }
}

fn attributes(job: Option<&JobView>) -> String {
    let job = job.filter(|job| job.verdict.is_some());
    let verdict = job.and_then(|job| job.verdict.as_ref());
    [
        ("SlotguardVerdict", verdict.map(|verdict| quoted(verdict.rule.name()))),
        ("SlotguardReason", verdict.map(|verdict| quoted(&verdict.reason))),
        ("SlotguardEviction", job.and_then(|job| job.eviction).map(|action| quoted(action.name()))),
        ("SlotguardJob", job.and_then(|job| job.identity.global_id.as_deref()).map(quoted)),
        ("SlotguardJobStart", job.and_then(|job| job.identity.started_at).map(|start| start.to_string())),
    ]
    .map(|(name, value)| format!("{name} = {}\n", value.as_deref().unwrap_or("undefined")))
    .concat()
}

/// The old ClassAd syntax has no safe escape for a backslash or a line end.
fn quoted(text: &str) -> String {
    format!("\"{}\"", printable(text).replace('"', "'").replace('\\', "/"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::{Action, Rule, Verdict};

    fn bomb(eviction: Option<Action>) -> JobView {
        let verdict = Some(Verdict { rule: Rule::ForkBomb, action: Action::Hold, reason: "why".into() });
        let mut job = JobView { verdict, eviction, ..JobView::default() };
        (job.identity.slot, job.identity.global_id) = (Some("slot1_1@node".into()), Some("ap#1.0#5".into()));
        job
    }

    #[test]
    fn sends_a_verdict_once_and_withdraws_it_with_the_job() {
        let mut publisher = Publisher::default();
        let first = publisher.update(&[bomb(Some(Action::Hold))]);
        assert!(first.starts_with("SlotMergeConstraint = TARGET.Name =?= \"slot1_1@node\"\n"), "{first}");
        assert!(first.contains("SlotguardEviction = \"hold\"\nSlotguardJob = \"ap#1.0#5\"\n"), "{first}");
        assert_eq!(publisher.update(&[bomb(Some(Action::Hold))]), "");
        assert_eq!(publisher.update(&[]).matches("= undefined\n").count(), 5);
    }

    #[test]
    fn a_watched_verdict_asks_for_no_eviction() {
        let record = Publisher::default().update(&[bomb(None)]);
        assert!(
            record.contains("SlotguardVerdict = \"fork_bomb\"") && record.contains("SlotguardEviction = undefined")
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_text_stays_one_string(text in r#"[a\\"\n\r\x00é =-]*"#) {
            let literal = quoted(&text);
            prop_assert!(!literal[1..literal.len() - 1].contains(['"', '\\', '\n', '\r', '\0']));
        }
    }
}
