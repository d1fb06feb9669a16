//! Other settings for some owners, groups or slots.

use std::sync::Arc;

use anyhow::Result;
use serde::Deserialize;
use toml::{Table, Value};

use super::{
    Config, Cpu, Io, Memory, Rules, Tasks,
    jobs::{Glob, selects},
};
use crate::model::Identity;

const SELECTORS: [&str; 3] = ["owners", "groups", "slots"];

/// Its tables are read here so that an error names its line. What counts is `merged`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Override {
    owners: Vec<Glob>,
    groups: Vec<Glob>,
    slots: Vec<Glob>,
    tasks: Tasks,
    cpu: Cpu,
    memory: Memory,
    io: Io,
    rules: Rules,
    placement: OwnPlacement,
    #[serde(skip)]
    merged: Option<Arc<Config>>,
}

/// The part of `[placement]` that can differ from job to job.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct OwnPlacement {
    self_managed: bool,
}

impl Override {
    pub(super) fn names_no_job(&self) -> bool {
        self.owners.is_empty() && self.groups.is_empty() && self.slots.is_empty()
    }
}

impl Config {
    /// With the first override that matches the job.
    pub fn for_job(self: &Arc<Self>, job: &Identity) -> Arc<Self> {
        let matching = self.overrides.iter().find(|entry| selects(&entry.owners, &entry.groups, &entry.slots, job));
        matching.and_then(|entry| entry.merged.clone()).unwrap_or_else(|| self.clone())
    }

    /// A key that an override leaves out keeps the site's value, not the default.
    pub(super) fn resolve_overrides(&mut self, mut site: Table) -> Result<()> {
        let Some(Value::Array(tables)) = site.remove("overrides") else { return Ok(()) };
        for (entry, table) in self.overrides.iter_mut().zip(tables) {
            let (mut merged, mut changes): (_, Table) = (site.clone(), table.try_into()?);
            changes.retain(|key, _| !SELECTORS.contains(&key));
            merge(&mut merged, changes);
            entry.merged = Some(Arc::new(merged.try_into()?));
        }
        Ok(())
    }
}

fn merge(base: &mut Table, changes: Table) {
    for (key, value) in changes {
        match (base.get_mut(&key), value) {
            (Some(Value::Table(base)), Value::Table(changes)) => merge(base, changes),
            (_, value) => drop(base.insert(key, value)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Action;

    #[test]
    fn an_override_changes_only_its_own_keys_for_its_own_jobs() {
        let text = "\u{feff}[rules.hung]\nafter = '1h'\naction = 'hold'\n\
                    [[overrides]]\nowners = ['a*']\nslots = ['slot7']\nrules.hung.action = 'off'";
        let config = Arc::new(Config::parse(text).unwrap());
        let hung = |owner: &str, slot: &str| {
            let job = Identity { owner: Some(owner.into()), slot: Some(slot.into()), ..Identity::default() };
            let rule = config.for_job(&job).rules.hung.clone();
            (rule.action, rule.after.as_secs())
        };
        assert_eq!([hung("ada", "slot1@n"), hung("bob", "slot7@n")], [(Action::Off, 3600); 2]);
        assert_eq!(hung("bob", "slot1@n"), (Action::Hold, 3600));
    }
}
