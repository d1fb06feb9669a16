//! Replays the traces that `make traces` recorded in the guest through the rules.

use std::{fs, path::Path};

use super::*;
use crate::{
    config::Config,
    core::limits_of,
    model::{Action, JobSpec, Observation, Sample, Verdict},
};

const TRACES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/traces");

/// The first verdict that would evict, or else the first at all, and the seconds that it took.
fn replay(trace: &Path, config: &Config, change: impl Fn(Observation) -> Observation) -> Option<(Verdict, f64)> {
    all_verdicts(trace, config, change).into_iter().min_by_key(|(verdict, _)| !verdict.action.evicts())
}

fn all_verdicts(trace: &Path, config: &Config, change: impl Fn(Observation) -> Observation) -> Vec<(Verdict, f64)> {
    let limits = limits_of(config, &JobSpec::default(), Default::default(), 1, false);
    let (mut history, sample) = (History::default(), Sample::default());
    let text = fs::read_to_string(trace).unwrap();
    let observations: Vec<Observation> =
        text.lines().skip(1).map(|line| change(serde_json::from_str(line).unwrap())).collect();
    let mut verdicts = Vec::new();
    for seen in &observations {
        history.observe(&(*seen).into(), &config.rules, &limits);
        let case = Case::of(&sample, &limits);
        verdicts.extend(
            judge(&history, &config.rules, &case).into_iter().map(|verdict| (verdict, seen.at - observations[0].at)),
        );
    }
    verdicts
}

fn each_trace(directory: &str, mut check: impl FnMut(&str, &Path, &Config)) {
    let config = Config::parse(&fs::read_to_string(format!("{TRACES}/rules.toml")).unwrap()).unwrap();
    let mut traces: Vec<_> =
        fs::read_dir(format!("{TRACES}/{directory}")).unwrap().map(|entry| entry.unwrap().path()).collect();
    traces.sort();
    assert!(!traces.is_empty());
    traces.iter().for_each(|trace| check(trace.file_stem().unwrap().to_str().unwrap(), trace, &config));
}

#[test]
fn no_honest_trace_gets_an_evicting_verdict() {
    each_trace("honest", |name, trace, config| {
        let verdict = replay(trace, config, |seen| seen);
        println!("{name}: {verdict:?}");
        assert!(verdict.is_none_or(|(verdict, _)| !verdict.action.evicts()), "{name}");
    });
}

#[test]
fn no_real_program_gets_an_evicting_verdict() {
    let (hardest, mut count) = (Config::parse(include_str!("../../../tests/programs/rules.toml")).unwrap(), 0);
    each_trace("programs", |name, trace, config| {
        for config in [config, &hardest] {
            assert!(replay(trace, config, |seen| seen).is_none_or(|(verdict, _)| !verdict.action.evicts()), "{name}");
        }
        count += 1;
    });
    assert!(include_str!("../../../docs/reference/rules.md").contains(&format!("{count} real programs")), "{count}");
}

#[test]
fn no_honest_trace_or_real_program_is_even_reported_as_wasteful() {
    for directory in ["honest", "programs"] {
        each_trace(directory, |name, trace, config| {
            for (verdict, _) in all_verdicts(trace, config, |seen| seen) {
                let rules = ["thrashing", "crash_loop", "stalled"];
                assert!(!rules.contains(&verdict.rule.name()), "{name}: {verdict:?}");
            }
        });
    }
}

#[test]
fn what_an_honest_job_could_do_too_is_only_reported() {
    each_trace("ambiguous", |name, trace, config| {
        let (verdict, _) = replay(trace, config, |seen| seen).unwrap_or_else(|| panic!("{name} was missed"));
        assert!(verdict.action == Action::Report && name.starts_with(verdict.rule.name()), "{name}: {verdict:?}");
    });
}

#[test]
fn many_threads_evict_only_a_job_that_takes_cpus_which_it_was_not_given() {
    each_trace("ambiguous", |name, trace, config| {
        let evicts = |placed, cpus: f64| {
            let change = |seen: Observation| Observation { placed, cpu: Some(seen.at * cpus), ..seen };
            replay(trace, config, change).is_some_and(|(verdict, _)| verdict.action.evicts())
        };
        let expected = [false, false, name == "cpu_overuse-threads"];
        assert_eq!([evicts(true, 4.0), evicts(false, 1.0), evicts(false, 4.0)], expected, "{name}");
    });
}

#[test]
fn a_job_at_its_own_ulimit_is_not_at_its_task_limit() {
    let config = Config::parse("rules.task_limit.after = '12s'").unwrap();
    let trace = Path::new(TRACES).join("runaway/task_limit-retries.jsonl");
    assert!(replay(&trace, &config, |seen| seen).is_some());
    assert_eq!(replay(&trace, &config, |seen| Observation { refused_at_a_cap: Some(0.0), ..seen }), None);
}

#[test]
fn a_job_that_only_polls_is_reported() {
    let mut verdicts = Vec::new();
    each_trace("honest", |name, trace, config| {
        verdicts.extend(replay(trace, config, |seen| seen).filter(|_| name == "quiet-polling"));
    });
    let found: Vec<_> = verdicts.iter().map(|(verdict, _)| (verdict.rule.name(), verdict.action)).collect();
    assert_eq!(found, [("hung", Action::Report)]);
}

#[test]
fn each_runaway_is_evicted_by_the_rule_in_its_name() {
    each_trace("runaway", |name, trace, config| {
        let (verdict, seconds) = replay(trace, config, |seen| seen).unwrap_or_else(|| panic!("{name} was missed"));
        println!("{name}: after {seconds:.0} s, {}", verdict.reason);
        assert!(verdict.action.evicts() && name.starts_with(verdict.rule.name()), "{name}");
    });
}

#[test]
fn a_wait_for_a_permit_excuses_only_a_lack_of_progress() {
    each_trace("runaway", |name, trace, config| {
        let verdict = replay(trace, config, |seen| Observation { awaits_a_permit: true, ..seen });
        let is_about_progress = ["hung", "spinning", "crash_loop"].iter().any(|rule| name.starts_with(rule));
        assert_eq!(verdict.is_none(), is_about_progress, "{name}");
    });
}

#[test]
fn no_rule_fires_on_a_paused_job_or_on_unknown_readings() {
    each_trace("runaway", |name, trace, config| {
        assert_eq!(replay(trace, config, |seen| Observation { paused: true, ..seen }), None, "{name}");
        assert_eq!(replay(trace, config, |seen| Observation { at: seen.at, ..Observation::default() }), None, "{name}");
    });
}
