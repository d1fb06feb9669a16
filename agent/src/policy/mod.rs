//! Decides what each job may do and whether it broke a rule. Pure: no I/O and no clock.

pub mod claims;
mod cpu_overuse;
mod disk_limit;
mod fork_bomb;
mod history;
mod hung;
mod limits;
mod memory_limit;
pub mod node;
pub mod pool_limits;
#[cfg(test)]
mod replay;
mod spinning;
mod task_limit;

pub use disk_limit::{Tenant, crowded_out};
pub use history::History;
pub use limits::{cpu_limits, limits, memory_high};

use crate::{
    config::Rules,
    model::{Action, Check, Limits, Rule, Sample, Verdict},
};

/// All that the rules may know of a job.
pub struct Case<'a> {
    pub sample: &'a Sample,
    pub history: &'a History,
    pub limits: &'a Limits,
    pub rules: &'a Rules,
    /// It must make room on its nearly full volume.
    pub crowded_out: bool,
}

type Judge = fn(&Case) -> Option<Verdict>;
type Describe = fn(&Case) -> Check;

const RULES: [(Judge, Describe); 7] = [
    (|case| fork_bomb::judge(case.sample, case.limits), fork_bomb::check),
    (|case| disk_limit::judge(case.sample, case.limits, case.crowded_out), disk_limit::check),
    (task_limit::judge, task_limit::check),
    (memory_limit::judge, memory_limit::check),
    (cpu_overuse::judge, cpu_overuse::check),
    (hung::judge, hung::check),
    (spinning::judge, spinning::check),
];

/// The rules that the job breaks now.
pub fn judge(case: &Case) -> Vec<Verdict> {
    let verdicts = RULES.iter().filter_map(|(judge, _)| judge(case));
    verdicts
        .map(|verdict| Verdict { action: verdict.action.min(case.limits.hardest), ..verdict })
        .filter(|verdict| verdict.action != Action::Off)
        .collect()
}

/// Where the job stands against each rule.
pub fn checks(case: &Case) -> Vec<Check> {
    let checks = RULES.iter().map(|(_, check)| check(case));
    checks.map(|check| Check { action: check.action.min(case.limits.hardest), ..check }).collect()
}

fn in_words(seconds: f64) -> humantime::FormattedDuration {
    humantime::format_duration(std::time::Duration::from_secs(seconds as u64))
}

const UNKNOWN: &str = "unknown";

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
