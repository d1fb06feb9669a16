//! Saves each record when it changes, and again if that fails.

use std::collections::BTreeMap;

use super::record::{Record, RecordName, Records};
use crate::{
    core::messages::{Effect, Level, Outbox},
    model::Failure,
};

#[derive(Default)]
pub struct Store {
    saved: BTreeMap<RecordName, Record>,
    failures: BTreeMap<RecordName, String>,
}

impl Store {
    /// Notes what an earlier agent has saved.
    pub fn recover(&mut self, Records { jobs, profiles, cgroups, node }: &Records) {
        self.saved.extend(jobs.iter().map(|(&key, job)| (RecordName::Job(key), Record::Job(job.clone().into()))));
        self.saved.extend(
            cgroups.iter().map(|(&id, cgroup)| (RecordName::Cgroup(id), Record::Cgroup(cgroup.clone().into()))),
        );
        self.saved.extend(
            profiles.iter().map(|(&key, profile)| (RecordName::Profile(key), Record::Profile(profile.clone()))),
        );
        self.saved.insert(RecordName::Node, Record::Node(node.clone().into()));
    }

    /// Returns the effect that saves the record, or with `None` removes it, unless it is saved already.
    pub fn save(&mut self, name: RecordName, record: Option<Record>) -> Option<Effect> {
        if self.saved.get(&name) == record.as_ref() {
            return None;
        }
        match &record {
            Some(record) => _ = self.saved.insert(name, record.clone()),
            None => self.forget(name),
        }
        Some(Effect::Save { name, record })
    }

    /// Forgets a record that another effect removes.
    pub fn forget(&mut self, name: RecordName) {
        self.saved.remove(&name);
        self.failures.remove(&name);
    }

    pub fn finish(&mut self, name: RecordName, result: Result<(), String>, out: &mut Outbox) {
        let Err(cause) = result else { return drop(self.failures.remove(&name)) };
        if self.failures.is_empty() {
            out.log(Level::Warning, None, None, format!("cannot save a record, so a restart of the agent would forget what was decided: {cause}. Check that /run has room"));
        }
        self.failures.insert(name, cause);
    }

    pub fn retries(&self) -> impl Iterator<Item = Effect> {
        self.failures.keys().map(|&name| Effect::Save { name, record: self.saved.get(&name).cloned() })
    }

    pub fn failure(&self) -> Option<Failure> {
        self.failures.values().next().map(|cause| Failure { change: "record".into(), cause: cause.clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    #[test]
    fn a_record_is_saved_when_it_changes_and_again_until_that_succeeds() {
        let (mut store, mut out, name) = (Store::default(), outbox(20), RecordName::Job(JobKey(1)));
        store.recover(&Records { jobs: [(JobKey(1), job(1).record())].into(), ..Records::default() });
        let saved = [Some(1), Some(2), Some(2), None, None]
            .map(|number| store.save(name, number.map(|number| Record::Job(job(number).record().into()))).is_some());
        assert_eq!(saved, [false, true, false, true, false]);

        let outcomes = [Err("full".to_owned()), Err("full".into()), Ok(())].map(|result| {
            store.finish(name, result, &mut out);
            (take_effects(&mut out).len(), store.retries().count(), store.failure().is_some())
        });
        assert_eq!(outcomes, [(1, 1, true), (0, 1, true), (0, 0, false)]);
    }
}
