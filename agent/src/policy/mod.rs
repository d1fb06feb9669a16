//! Decides what each job may do and whether it broke a rule. Pure: no I/O and no clock.

mod disk_limit;
mod fork_bomb;
mod limits;
pub mod pool_limits;

pub use disk_limit::{Tenant, crowded_out};
pub use limits::limits;

use crate::model::{Action, Limits, Rule, Sample, Verdict};

/// The rules that the job breaks now.
pub fn judge(sample: &Sample, limits: &Limits, crowded_out: bool) -> Vec<Verdict> {
    [fork_bomb::judge(sample, limits), disk_limit::judge(sample, limits, crowded_out)]
        .into_iter()
        .flatten()
        .filter(|verdict| verdict.action != Action::Off)
        .collect()
}

/// A verdict that evicts stays once given. A milder one lasts as long as its cause, and keeps its first wording.
pub fn carry_over(standing: &[Verdict], current: Vec<Verdict>) -> Vec<Verdict> {
    let settle = |rule| {
        let old = standing.iter().find(|verdict| verdict.rule == rule);
        let new = current.iter().find(|verdict| verdict.rule == rule);
        match old {
            Some(old) if old.action.evicts() || new.is_some_and(|new| new.action == old.action) => Some(old),
            _ => new,
        }
    };
    Rule::ALL.into_iter().filter_map(settle).cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(action: Action, reason: &str) -> Vec<Verdict> {
        vec![Verdict { rule: Rule::ForkBomb, action, reason: reason.into() }]
    }

    #[test]
    fn only_an_eviction_outlives_its_cause() {
        assert_eq!(carry_over(&verdict(Action::Hold, "a"), vec![]), verdict(Action::Hold, "a"));
        assert_eq!(carry_over(&verdict(Action::Report, "a"), vec![]), vec![]);
    }

    #[test]
    fn wording_changes_only_with_the_action() {
        let standing = verdict(Action::Report, "a");
        assert_eq!(carry_over(&standing, verdict(Action::Report, "b")), standing);
        assert_eq!(carry_over(&standing, verdict(Action::Hold, "b")), verdict(Action::Hold, "b"));
    }
}
