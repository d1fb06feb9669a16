//! What the rules have seen of one job, and what is held against it.

use std::{collections::BTreeSet, time::Duration};

use crate::{
    core::record::Judgement,
    model::{Action, GivenVerdict, Limits, Mode, Rule, Verdict, Waits},
    policy::{self, History, Throttle},
};

const HOUR: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Assessment {
    /// The part that outlasts the agent.
    pub judgement: Judgement,
    /// `None` before the job's first review.
    pub limits: Option<Limits>,
    pub history: History,
    /// What the job's threads were waiting on, while some rule wants to know.
    pub census: Option<Waits>,
    pub census_asked_at: Option<Duration>,
    /// The verdicts that have been journalled, so that one which comes and goes is journalled and counted once.
    pub announced: BTreeSet<(Rule, Action)>,
}

impl Assessment {
    pub fn new(judgement: Judgement) -> Self {
        let announced = judgement.verdicts.iter().map(|verdict| (verdict.rule.clone(), verdict.action)).collect();
        Self { judgement, announced, ..Self::default() }
    }

    pub fn has(&self, rule: &Rule) -> bool {
        self.judgement.verdicts.iter().any(|verdict| verdict.rule == *rule)
    }

    pub fn has_announced(&self, rule: &Rule) -> bool {
        self.announced.iter().any(|(announced, _)| announced == rule)
    }

    pub fn hardest(&self) -> Option<&Verdict> {
        self.judgement.verdicts.iter().rev().max_by_key(|verdict| verdict.action)
    }

    /// Whether the job is being evicted, or would be in enforce mode.
    pub fn is_condemned(&self) -> bool {
        self.hardest().is_some_and(|verdict| verdict.action.evicts())
    }

    /// False for pilots and pardoned jobs, which only an admin can evict.
    pub fn may_be_evicted(&self) -> bool {
        self.limits.as_ref().is_some_and(|limits| limits.hardest.evicts())
    }

    pub fn is_swarming(&self) -> bool {
        self.history.fork_bomb.is_swarming()
    }

    /// The CPUs to which `io_storm` throttles the job, if it does.
    pub fn storm_cap(&self) -> Option<f64> {
        self.history.io_storm.cap().filter(|_| self.judgement.throttles(Throttle::Operations))
    }

    /// Drops the verdicts of the other mode: what watch mode would have done yesterday is no reason to do it now. An
    /// admin's own order stays.
    pub fn switch_mode(&mut self, mode: Mode) {
        let Self { judgement, announced, .. } = self;
        let by_admin = judgement.by_admin;
        judgement.mode = mode;
        judgement.verdicts.retain(|verdict| verdict.rule == Rule::ADMIN && by_admin);
        judgement.throttled_tasks = None;
        judgement.payload_bombs_at.clear();
        announced.retain(|(rule, _)| *rule == Rule::ADMIN && by_admin);
    }

    /// Adds a verdict that no rule gives. It never softens an earlier verdict of the same name.
    pub fn impose(&mut self, verdict: Verdict) {
        let verdicts = &mut self.judgement.verdicts;
        verdicts.retain(|old| old.rule != verdict.rule || old.action > verdict.action);
        if verdicts.iter().all(|old| old.rule != verdict.rule) {
            verdicts.push(verdict);
            verdicts.sort_by_key(|verdict| policy::RULES.iter().position(|rule| *rule == verdict.rule));
        }
    }

    /// Notes that the next `admin` verdict is a person's, and not an alert's.
    pub fn note_admins_order(&mut self, at_once: bool) {
        self.judgement.by_admin = true;
        self.judgement.at_once |= at_once;
        // Every order of an admin's goes into the journal, even a repeated one.
        self.announced.retain(|(rule, _)| *rule != Rule::ADMIN);
    }

    /// Remembers the verdict, if it is the first of its kind.
    pub fn note_given(&mut self, verdict: &Verdict, mode: Mode, time: u64) {
        let given = &mut self.judgement.given;
        let kind = (&verdict.rule, verdict.action, mode);
        if given.iter().all(|old| (&old.verdict.rule, old.verdict.action, old.mode) != kind) {
            given.push(GivenVerdict { time, mode, verdict: verdict.clone() });
        }
    }

    pub fn note_payload_bomb(&mut self, now: Duration) {
        self.judgement.payload_bombs += 1;
        self.judgement.payload_bombs_at.retain(|&at| now < at + HOUR);
        self.judgement.payload_bombs_at.push(now);
    }

    pub fn payload_bombs_in_the_last_hour(&self, now: Duration) -> usize {
        self.judgement.payload_bombs_at.iter().filter(|&&at| now < at + HOUR).count()
    }

    pub fn pardon(&mut self) {
        let Judgement { mode, spared, payload_bombs, .. } = self.judgement;
        let given = std::mem::take(&mut self.judgement.given);
        self.judgement = Judgement { mode, given, spared, payload_bombs, pardoned: true, ..Judgement::default() };
        self.announced.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    fn with(verdicts: &[(&'static str, Action)]) -> Assessment {
        let verdicts = verdicts.iter().map(|&(rule, action)| verdict(rule, action)).collect();
        Assessment::new(Judgement { verdicts, ..Judgement::default() })
    }

    fn rules(assessment: &Assessment) -> Vec<&str> {
        assessment.judgement.verdicts.iter().map(|verdict| verdict.rule.name()).collect()
    }

    fn announced(assessment: &Assessment) -> Vec<&str> {
        assessment.announced.iter().map(|(rule, _)| rule.name()).collect()
    }

    #[test]
    fn the_first_verdict_of_each_kind_is_remembered_through_a_pardon_and_a_change_of_mode() {
        let mut assessment = Assessment::default();
        let [hung, admin] = ["hung", "admin"].map(|rule| verdict(rule, Action::Hold));
        assessment.note_given(&hung, Mode::Watch, 1);
        assessment.note_given(&hung, Mode::Watch, 2);
        assessment.note_given(&admin, Mode::Enforce, 3);
        assessment.pardon();
        assessment.switch_mode(Mode::Enforce);
        assessment.note_given(&hung, Mode::Enforce, 4);
        let given: Vec<_> = assessment.judgement.given.iter().map(|given| (given.time, given.mode)).collect();
        assert_eq!(given, [(1, Mode::Watch), (3, Mode::Enforce), (4, Mode::Enforce)]);
    }

    #[test]
    fn an_imposed_verdict_takes_its_place_among_the_rules_and_never_softens_its_forerunner() {
        let mut assessment = with(&[("hung", Action::Report), ("admin", Action::Hold)]);
        assessment.impose(verdict("gang", Action::Requeue));
        assessment.impose(verdict("admin", Action::Requeue));
        assert_eq!(
            (rules(&assessment), assessment.hardest()),
            (vec!["hung", "gang", "admin"], Some(&verdict("admin", Action::Hold)))
        );
        let reworded = Verdict { reason: "later".into(), ..verdict("admin", Action::Hold) };
        assessment.impose(reworded.clone());
        assert_eq!((assessment.hardest(), assessment.is_condemned()), (Some(&reworded), true));

        let reported = with(&[("hung", Action::Report)]);
        let knows = |rule| [reported.has(&Rule::named(rule)), reported.has_announced(&Rule::named(rule))];
        assert_eq!((knows("hung"), knows("gang"), reported.is_condemned()), ([true; 2], [false; 2], false));
    }

    #[test]
    fn a_change_of_mode_keeps_nothing_but_a_persons_order() {
        for (by_admin, kept) in [(false, vec![]), (true, vec!["admin"])] {
            let mut assessment = with(&[("hung", Action::Hold), ("admin", Action::Hold)]);
            assessment.judgement.by_admin = by_admin;
            assessment.switch_mode(Mode::Enforce);
            assert_eq!((rules(&assessment), announced(&assessment)), (kept.clone(), kept));
        }
    }

    #[test]
    fn an_order_to_go_at_once_outlasts_a_later_gentle_one_and_is_announced_again() {
        let mut assessment = with(&[("hung", Action::Report), ("admin", Action::Hold)]);
        let at_once = [false, true, false].map(|at_once| {
            assessment.note_admins_order(at_once);
            assessment.judgement.at_once
        });
        assert_eq!((at_once, announced(&assessment)), ([false, true, true], vec!["hung"]));
    }

    #[test]
    fn bombs_among_payloads_count_for_an_hour_and_their_total_outlasts_a_pardon() {
        let mut assessment = with(&[("hung", Action::Hold)]);
        [100, 200, 3700].into_iter().for_each(|second| assessment.note_payload_bomb(at(second)));
        assert_eq!(assessment.judgement.payload_bombs_at, [at(200), at(3700)]);
        assert_eq!([3799, 3800, 7300].map(|second| assessment.payload_bombs_in_the_last_hour(at(second))), [2, 1, 0]);

        assessment.judgement.mode = Mode::Enforce;
        assessment.judgement.spared = true;
        assessment.pardon();
        let expected =
            Judgement { mode: Mode::Enforce, spared: true, payload_bombs: 3, pardoned: true, ..Judgement::default() };
        assert_eq!((&assessment.judgement, assessment.announced.len()), (&expected, 0));
    }
}
