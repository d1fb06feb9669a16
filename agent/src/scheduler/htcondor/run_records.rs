//! The attributes that few jobs have, and that policy reads at each poll. Each record names the runs that it is about, so
//! it never matches a slot's next job.
//!
//! The startd keeps a record for every tag that it has seen, so no tag may follow what a job chooses. An eviction has one
//! for each of its few values, and claims have one for each slot.

use std::collections::BTreeMap;

use super::{
    attributes::{AT_ONCE, Attributes, EVICTION, PERMITS, RETIRED, quoted},
    records::{Batch, blank, body, record},
};
use crate::model::Identity;

/// An eviction's attributes, in the order of their records: the eviction begins once its terms stand.
const OF_EVICTIONS: [(&str, &str); 5] =
    [(AT_ONCE, "false"), (AT_ONCE, "true"), (RETIRED, "true"), (EVICTION, "\"hold\""), (EVICTION, "\"requeue\"")];

pub fn holds(attribute: &str) -> bool {
    [AT_ONCE, RETIRED, EVICTION, PERMITS].contains(&attribute)
}

/// The runs that have one value of one attribute.
#[derive(PartialEq)]
struct Entry {
    name: String,
    value: String,
    runs: Vec<String>,
}

/// The records that have been sent, by tag.
#[derive(Default)]
pub struct RunRecords(BTreeMap<String, Entry>);

/// The value is in hexadecimal, so that no two values have the same tag.
fn tag(name: &str, value: &str) -> String {
    format!("{name}_{}", value.bytes().map(|byte| format!("{byte:02x}")).collect::<String>())
}

impl RunRecords {
    /// Withdraws an earlier relay's evictions.
    pub fn new(batch: &mut Batch) -> Self {
        // The startd merges records in the order in which it first had them, so this one gives way to the rest.
        batch.records += &format!("{}- no_eviction\n", body([AT_ONCE, RETIRED, EVICTION], &Attributes::new()));
        batch.records.extend(OF_EVICTIONS.map(|(name, value)| blank(&tag(name, value))));
        Self::default()
    }

    pub fn update(&mut self, jobs: Vec<(&Identity, Attributes)>, batch: &mut Batch) {
        let mut new = BTreeMap::new();
        for (job, attributes) in jobs {
            let Some((id, start)) = job.global_id.as_ref().zip(job.started_at) else { continue };
            for (name, value) in attributes {
                let value = value.to_string();
                let tag = tag(&name, job.slot.as_ref().filter(|_| name == PERMITS).unwrap_or(&value));
                let entry = new.entry(tag).or_insert(Entry { name, value, runs: Vec::new() });
                entry.runs.push(quoted(&format!("{id} {start}")));
            }
        }
        for (tag, Entry { name, .. }) in self.0.iter().filter(|(tag, _)| !new.contains_key(*tag)) {
            batch.is_urgent |= name == PERMITS;
            batch.records += &blank(tag);
        }
        let mut changed: Vec<_> = new.iter().filter(|(tag, entry)| self.0.get(*tag) != Some(entry)).collect();
        changed.sort_by_key(|(_, entry)| entry.name == EVICTION);
        for (tag, Entry { name, value, runs }) in changed {
            let constraint =
                format!("identicalMember(strcat(TARGET.GlobalJobId, \" \", TARGET.JobStart), {{{}}})", runs.join(","));
            batch.is_urgent |= name == PERMITS;
            batch.records += &record(&constraint, &format!("{name} = {value}\n"), tag);
        }
        self.0 = new;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::Action,
        scheduler::htcondor::attributes::{Value, of_slot, samples::bomb},
    };

    #[test]
    fn an_eviction_names_its_run_follows_its_terms_and_is_withdrawn_by_this_relay_or_the_next() {
        let mut start = Batch::default();
        let mut records = RunRecords::new(&mut start);
        for action in [Action::Hold, Action::Requeue] {
            let (mut job, mut sent, mut withdrawn) = (bomb(Some(action)), Batch::default(), Batch::default());
            job.identity.started_at = Some(7);
            job.eviction_retired = true;
            let attributes = of_slot(&job).into_iter().filter(|(name, _)| holds(name)).collect();
            records.update(vec![(&job.identity, attributes)], &mut sent);
            let lines: Vec<_> = sent.records.lines().collect();
            assert!(lines[6].ends_with("{\"ap#1.0#5 7\"})") && lines[7].starts_with(EVICTION), "{lines:?}");
            records.update(Vec::new(), &mut withdrawn);
            for tag in lines.iter().filter(|line| line.starts_with('-')) {
                let blank = format!("SlotName = \"-\"\n{tag}\n");
                assert!(start.records.contains(&blank) && withdrawn.records.contains(&blank), "{tag}");
            }
        }
    }

    #[test]
    fn a_job_that_keeps_changing_its_claims_has_one_record() {
        let (mut records, mut batch, mut job) = (RunRecords::default(), Batch::default(), bomb(None));
        job.identity.started_at = Some(7);
        for claims in ["a,b", "b,a", "a,a,b"] {
            let attributes = [(PERMITS.into(), Value::Fact(quoted(claims)))].into();
            records.update(vec![(&job.identity, attributes)], &mut batch);
        }
        let tags: Vec<_> = batch.records.lines().filter(|line| line.starts_with('-')).collect();
        assert_eq!((&*tags, records.0.len()), (&[tags[0]; 3][..], 1));
    }
}
