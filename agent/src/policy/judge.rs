//! The verdicts of all the rules together.

use super::{
    detector::Case,
    rules::{History, RULES, Rules},
};
use crate::model::{Action, Check, Verdict};

/// The rules that the job breaks now.
pub fn judge(history: &History, rules: &Rules, case: &Case) -> Vec<Verdict> {
    let soften = |verdict: Verdict| Verdict { action: verdict.action.min(case.limits.hardest), ..verdict };
    history.verdicts(rules, case).map(soften).filter(|verdict| verdict.action != Action::Off).collect()
}

/// Where the job stands against each rule.
pub fn checks(history: &History, rules: &Rules, case: &Case) -> Vec<Check> {
    history.checks(rules, case).map(|check| Check { action: check.action.min(case.limits.hardest), ..check }).collect()
}

/// A verdict that evicts stays once given. A milder one lasts as long as its cause, and keeps its first wording.
pub fn carry_over(standing: &[Verdict], current: Vec<Verdict>) -> Vec<Verdict> {
    let settle = |rule: &_| {
        let old = standing.iter().find(|verdict| verdict.rule == *rule);
        let new = current.iter().find(|verdict| verdict.rule == *rule);
        match old {
            Some(old) if old.action.evicts() || new.is_some_and(|new| new.action == old.action) => Some(old),
            _ => new,
        }
    };
    RULES.iter().filter_map(settle).cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(action: Action, reason: &str) -> Vec<Verdict> {
        vec![Verdict { rule: RULES[0].clone(), action, reason: reason.into() }]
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
