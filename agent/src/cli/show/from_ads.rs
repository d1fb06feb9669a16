//! What `explain` and `history` tell a person from job ads alone.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{explanation, table, time_use};
use crate::{
    model::{Action, JobView, Mode, QueueStatus, Rule, printable},
    scheduler::{
        ad_verdicts::{self, AdVerdict},
        htcondor::nodes,
    },
};

fn outcome(mode: Option<Mode>, action: Action) -> String {
    match mode {
        Some(Mode::Enforce) => action.name().into(),
        Some(Mode::Watch) => format!("watch mode, would {}", action.name()),
        None => format!("{}, in a mode that the ad does not tell", action.name()),
    }
}

fn summary(found: &AdVerdict) -> String {
    format!("({}) {}", outcome(found.mode, found.verdict.action), found.verdict.reason)
}

fn or_dash(text: Option<&str>) -> String {
    text.unwrap_or("-").into()
}

/// The line that says where the job is in its queue.
pub fn standing(job: &JobView) -> String {
    let status = job.from_ad.as_ref().map(|ad| ad.status).unwrap_or_default();
    let is_running = [QueueStatus::Running, QueueStatus::Suspended].contains(&status);
    let place =
        job.identity.slot.as_ref().map(|slot| format!(", {} {slot}", if is_running { "on" } else { "last run on" }));
    let [id, owner] = [&job.identity.id, &job.identity.owner].map(|text| text.as_deref().unwrap_or("unknown"));
    printable(&format!("HTCondor has job {id} of {owner} as {}{}.", <&str>::from(status), place.unwrap_or_default()))
}

pub fn of_job(job: &JobView) -> String {
    let (verdicts, ad) = (ad_verdicts::of(job), job.from_ad.clone().unwrap_or_default());
    let mut lines = vec![standing(job)];
    let at = |found: &AdVerdict| {
        found.time.filter(|_| found.mode.is_some()).map(|time| format!(" at {}", explanation::time(time)))
    };
    lines.extend(verdicts.iter().map(|found| format!("Verdict{} {}", at(found).unwrap_or_default(), summary(found))));
    let is_told = |reason: &String| verdicts.iter().any(|found| reason.contains(&found.verdict.reason));
    lines.extend(
        ad.hold
            .and_then(|hold| hold.reason)
            .filter(|reason| !is_told(reason))
            .map(|reason| format!("Reason: {reason}")),
    );
    let coverage = ad.measured_seconds.map(|seconds| match ad.is_final {
        true => "of its last run".into(),
        false => format!("of the first {seconds:.0} s of its last run"),
    });
    match coverage {
        Some(coverage) => {
            lines.extend(verdicts.is_empty().then(|| format!("The figures {coverage} have no verdict.")));
            lines.push(format!("Figures {coverage}: {}", table::totals(job)));
        }
        None if verdicts.is_empty() && job.identity.slot.is_some() => {
            lines.push(
                "Its ad has none of slotguard's figures, so it does not tell whether the job broke a rule.".into(),
            );
        }
        None => {}
    }
    lines.extend(table::oom_kills(job));
    lines.extend(job.advice.iter().map(|advice| format!("Advice: {}", advice.text)));
    lines.iter().map(|line| printable(line) + "\n").chain([time_use::text(job)]).collect()
}

#[derive(Serialize)]
struct Total {
    owner: Option<String>,
    rule: Rule,
    action: Action,
    mode: Option<Mode>,
    jobs: usize,
}

/// What `history --ads` prints. The totals are of all verdicts, also those beyond the limit.
#[derive(Serialize)]
pub struct Verdicts {
    entries: Vec<AdVerdict>,
    totals: Vec<Total>,
}

impl Verdicts {
    pub fn new(mut all: Vec<AdVerdict>, limit: usize) -> Self {
        let mut counts = BTreeMap::new();
        for AdVerdict { job, verdict, mode, .. } in &all {
            *counts.entry((job.owner.clone(), verdict.rule.clone(), verdict.action, *mode)).or_default() += 1;
        }
        let total = |((owner, rule, action, mode), jobs)| Total { owner, rule, action, mode, jobs };
        let mut totals: Vec<_> = counts.into_iter().map(total).collect();
        totals.sort_by_key(|total| std::cmp::Reverse((total.action, total.jobs)));
        Self { entries: all.split_off(all.len().saturating_sub(limit)), totals }
    }

    pub fn text(&self) -> String {
        if self.totals.is_empty() {
            return "The ads have no such verdict.\n".into();
        }
        let entry = |found: &AdVerdict| {
            let job = &found.job;
            let [id, node, owner] =
                [job.id.as_deref(), job.slot.as_deref().map(nodes::startd_of), job.owner.as_deref()].map(or_dash);
            [or_dash(found.time.map(explanation::time).as_deref()), id, node, owner, summary(found)]
        };
        let total = |total: &Total| {
            [
                or_dash(total.owner.as_deref()),
                total.rule.name().into(),
                outcome(total.mode, total.action),
                total.jobs.to_string(),
            ]
        };
        let left_out = self.totals.iter().map(|total| total.jobs).sum::<usize>() - self.entries.len();
        format!(
            "{}{}\n{}",
            table::plain(["TIME", "JOB", "LAST NODE", "OWNER", "WHAT"], self.entries.iter().map(entry)),
            if left_out > 0 {
                format!("{left_out} earlier verdicts are only in the totals; see --limit.\n")
            } else {
                String::new()
            },
            table::plain(["OWNER", "RULE", "ACTION", "JOBS"], self.totals.iter().map(total))
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{AdFacts, GivenVerdict, Verdict};

    fn job(measured_seconds: Option<f64>, modes: &[Mode]) -> JobView {
        let verdict = Verdict { rule: Rule::named("hung"), action: Action::Hold, reason: "hung:\x1b why".into() };
        let given = modes.iter().map(|&mode| GivenVerdict { time: 60, mode, verdict: verdict.clone() });
        let ad = AdFacts { measured_seconds, ..AdFacts::default() };
        let mut job = JobView { verdicts_given: given.collect(), from_ad: Some(ad.into()), ..JobView::default() };
        job.identity.slot = Some("slot1@node7".into());
        job
    }

    #[test]
    fn a_job_is_cleared_only_for_the_time_that_its_ad_covers() {
        assert!(of_job(&job(None, &[])).contains("does not tell whether"));
        assert!(of_job(&job(Some(30.0), &[])).contains("of the first 30 s of its last run have no verdict"));
        assert!(
            of_job(&job(None, &[Mode::Watch])).contains("at 1970-01-01T00:01:00Z (watch mode, would hold) hung:? why")
        );
    }

    #[test]
    fn the_totals_count_the_verdicts_beyond_the_limit_too() {
        let report = Verdicts::new(ad_verdicts::of(&job(None, &[Mode::Watch, Mode::Watch, Mode::Enforce])), 1);
        let totals: Vec<_> = report.totals.iter().map(|total| (total.mode, total.jobs)).collect();
        assert_eq!(totals, [(Some(Mode::Watch), 2), (Some(Mode::Enforce), 1)]);
        assert!(report.entries.len() == 1 && report.text().contains("2 earlier verdicts"));
    }
}
