//! Other settings for some owners, groups or slots.

use anyhow::Result;
use serde::Deserialize;
use toml::{Table, Value};

use super::{
    glob::Glob,
    jobs::selects,
    resources::{Cpu, Memory, Tasks},
    storage::Io,
};
use crate::{
    model::{Identity, Mode},
    policy::Rules,
};

const TABLES: [&str; 6] = ["tasks", "cpu", "memory", "io", "rules", "placement"];

/// The settings that can differ from job to job.
#[derive(Clone, Copy)]
pub struct JobConfig<'a> {
    /// `None` is the node's.
    pub mode: Option<Mode>,
    pub tasks: &'a Tasks,
    pub cpu: &'a Cpu,
    pub memory: &'a Memory,
    pub io: &'a Io,
    pub rules: &'a Rules,
    pub may_manage_itself: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Override {
    owners: Vec<Glob>,
    groups: Vec<Glob>,
    slots: Vec<Glob>,
    mode: Option<Mode>,
    tasks: Tasks,
    cpu: Cpu,
    memory: Memory,
    io: Io,
    rules: Rules,
    placement: OwnPlacement,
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

    pub(super) fn settings(&self) -> JobConfig<'_> {
        let Self { tasks, cpu, memory, io, rules, .. } = self;
        JobConfig { mode: self.mode, tasks, cpu, memory, io, rules, may_manage_itself: self.placement.self_managed }
    }

    pub(super) fn for_job(&self, job: &Identity) -> Option<JobConfig<'_>> {
        selects(&self.owners, &self.groups, &self.slots, job).then(|| self.settings())
    }
}

/// A key that an override leaves out keeps the site's value, not the default.
pub(super) fn fill_in(overrides: &mut [Override], mut site: Table) -> Result<()> {
    let Some(Value::Array(tables)) = site.remove("overrides") else { return Ok(()) };
    site.retain(|key, _| TABLES.contains(&key));
    if let Some(Value::Table(placement)) = site.get_mut("placement") {
        placement.retain(|key, _| key == "self_managed");
    }
    for (entry, changes) in overrides.iter_mut().zip(tables) {
        let mut merged = site.clone();
        merge(&mut merged, changes.try_into()?);
        *entry = merged.try_into()?;
    }
    Ok(())
}

/// Tables are merged key by key, and any other value is replaced.
pub(super) fn merge(base: &mut Table, changes: Table) {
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
    use crate::{config::Config, model::Action};

    #[test]
    fn an_override_changes_only_its_own_keys_for_its_own_jobs() {
        let text = "\u{feff}placement.lending = true\n[rules.hung]\nafter = '1h'\naction = 'hold'\n\
                    [[overrides]]\nowners = ['a*']\nslots = ['slot7']\nrules.hung.action = 'off'";
        let config = Config::parse(text).unwrap();
        let hung = |owner: &str, slot: &str| {
            let job = Identity { owner: Some(owner.into()), slot: Some(slot.into()), ..Identity::default() };
            let rule = config.for_job(&job).rules.hung.clone();
            (rule.action, rule.after.as_secs())
        };
        assert_eq!([hung("ada", "slot1@n"), hung("bob", "slot7@n")], [(Action::Off, 3600); 2]);
        assert_eq!(hung("bob", "slot1@n"), (Action::Hold, 3600));
    }
}
