//! The attributes that few jobs have, and that policy reads at each poll: one record for each value, which names the
//! runs that have it. Such a record never matches a slot's next job.

use std::collections::BTreeMap;

use super::{
    attributes::{AT_ONCE, Attributes, EVICTION, PERMITS, RETIRED, quoted},
    records::{Batch, blank, body, record},
};
use crate::model::Identity;

/// In the order of their records: an eviction begins once its terms stand.
const OF_EVICTIONS: [(&str, &str); 5] =
    [(AT_ONCE, "false"), (AT_ONCE, "true"), (RETIRED, "true"), (EVICTION, "\"hold\""), (EVICTION, "\"requeue\"")];

pub fn holds(attribute: &str) -> bool {
    [AT_ONCE, RETIRED, EVICTION, PERMITS].contains(&attribute)
}

/// The runs that have each value of each attribute.
type Runs = BTreeMap<(String, String), Vec<String>>;

#[derive(Default)]
pub struct RunRecords(Runs);

/// In hexadecimal, so that no two values have the same.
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
        let mut new: Runs = self.0.keys().map(|key| (key.clone(), Vec::new())).collect();
        for (job, attributes) in jobs {
            let Some((id, start)) = job.global_id.as_ref().zip(job.started_at) else { continue };
            for (name, value) in attributes {
                new.entry((name, value.to_string())).or_default().push(quoted(&format!("{id} {start}")));
            }
        }
        let mut changed: Vec<_> = new.iter().filter(|(key, runs)| self.0.get(key) != Some(runs)).collect();
        changed.sort_by_key(|((name, _), _)| name == EVICTION);
        for ((name, value), runs) in changed {
            let constraint =
                format!("identicalMember(strcat(TARGET.GlobalJobId, \" \", TARGET.JobStart), {{{}}})", runs.join(","));
            batch.is_urgent |= name == PERMITS;
            batch.records += &match runs.is_empty() {
                true => blank(&tag(name, value)),
                false => record(&constraint, &format!("{name} = {value}\n"), &tag(name, value)),
            };
        }
        self.0 = new;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::Action,
        scheduler::htcondor::attributes::{of_slot, samples::bomb},
    };

    #[test]
    fn an_eviction_names_its_run_follows_its_terms_and_is_withdrawn_by_this_relay_or_the_next() {
        let mut start = Batch::default();
        let mut records = RunRecords::new(&mut start);
        for action in [Action::Hold, Action::Requeue] {
            let (mut job, mut sent, mut withdrawn) = (bomb(Some(action)), Batch::default(), Batch::default());
            (job.identity.started_at, job.eviction_retired) = (Some(7), true);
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
}
