//! The verdicts that jobs' ads tell of.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::model::{Action, EntryFilter, Event, Identity, JobView, Mode, Rule, Verdict};

/// As much of a journal entry as an ad can give.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct AdVerdict {
    /// Seconds since the epoch. The ads of release 6552acd have only the time of the run, and no mode.
    pub time: Option<u64>,
    pub event: Event,
    pub mode: Option<Mode>,
    pub verdict: Verdict,
    pub job: Identity,
}

/// Oldest first.
pub fn of(job: &JobView) -> Vec<AdVerdict> {
    let found = |time, mode, verdict: &Verdict| AdVerdict {
        time,
        event: Event::Verdict,
        mode,
        verdict: verdict.clone(),
        job: job.identity.clone(),
    };
    let given = job.verdicts_given.iter().map(|given| found(Some(given.time), Some(given.mode), &given.verdict));
    let is_given = |verdict: &&Verdict| job.verdicts_given.iter().any(|given| given.verdict.rule == verdict.rule);
    let time_of_the_run = job.from_ad.as_ref().and_then(|ad| ad.ended_at).or(job.identity.started_at);
    let standing =
        job.verdict.iter().filter(|verdict| !is_given(verdict)).map(|verdict| found(time_of_the_run, None, verdict));
    let mut all: Vec<_> = given.chain(standing).collect();
    all.sort_by_key(|verdict| verdict.time);
    all
}

type Kind = (Option<String>, Option<String>, Rule, Action, Option<Mode>);

/// The latest verdict of each job, rule, action and mode. A job can have an ad for each run, and be in the queue and in the
/// history at once.
#[derive(Default)]
pub struct Collection(BTreeMap<Kind, AdVerdict>);

impl Collection {
    pub fn add(&mut self, job: &JobView, filter: &EntryFilter) {
        // A verdict of unknown age may be recent.
        let is_wanted =
            |found: &AdVerdict| filter.admits(found.time.unwrap_or(u64::MAX), &found.job, Some(&found.verdict));
        for found in of(job).into_iter().filter(is_wanted) {
            let Verdict { rule, action, .. } = &found.verdict;
            let kind = (found.job.global_id.clone(), found.job.id.clone(), rule.clone(), *action, found.mode);
            if self.0.get(&kind).is_none_or(|known| known.time < found.time) {
                self.0.insert(kind, found);
            }
        }
    }

    /// Oldest first.
    pub fn into_list(self) -> Vec<AdVerdict> {
        let mut all: Vec<_> = self.0.into_values().collect();
        all.sort_by_key(|verdict| verdict.time);
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::GivenVerdict,
        scheduler::{figures, htcondor::ad_lists},
    };

    fn bomb() -> Verdict {
        Verdict { rule: Rule::named("fork_bomb"), action: Action::Hold, reason: "fork_bomb: too many".into() }
    }

    fn ad(cluster: u32, more: &str) -> String {
        format!(
            "ClusterId = {cluster}\nProcId = 0\nGlobalJobId = \"ap#{cluster}.0#1\"\nOwner = \"user{cluster}\"\n\
             EnteredCurrentStatus = 900\n{more}\n\n"
        )
    }

    fn with_figures(cluster: u32, job: JobView) -> String {
        let identity = Identity { id: Some(format!("{cluster}.0")), ..Identity::default() };
        let figures = figures::encode(&JobView { identity, run_seconds: Some(9.0), ..job }, None).unwrap();
        ad(cluster, &format!("JobStatus = 4\nSlotguardJobUsage = \"{figures}\""))
    }

    #[test]
    fn each_verdict_is_found_once_with_its_mode_where_the_ad_tells_it() {
        let watched = GivenVerdict { time: 100, mode: Mode::Watch, verdict: bomb() };
        let reason = "HoldReason = \"Error from slot1@n: disk_limit: too much\"";
        let ads = [
            with_figures(1, JobView { verdicts_given: vec![watched], ..JobView::default() }),
            with_figures(2, JobView { verdict: Some(bomb()), ..JobView::default() }),
            ad(3, &format!("JobStatus = 5\nHoldReasonCode = 21\n{reason}")),
            ad(4, &format!("JobStatus = 4\nLastVacateTime = 200\nLastHoldReasonCode = 21\nLast{reason}")),
            ad(5, "JobStatus = 5\nHoldReasonCode = 21\nHoldReason = \"the site's policy\""),
            with_figures(6, JobView::default()),
        ];
        let found = |filter: EntryFilter| {
            let mut collection = Collection::default();
            ad_lists::each_job(ads.concat().repeat(2).as_bytes(), |job| collection.add(&job, &filter)).unwrap();
            let brief =
                |found: AdVerdict| (found.job.cluster().unwrap().parse().unwrap(), found.time.unwrap(), found.mode);
            collection.into_list().into_iter().map(brief).collect::<Vec<(u32, _, _)>>()
        };
        let (watch, enforce, any) = (Some(Mode::Watch), Some(Mode::Enforce), EntryFilter::default);
        assert_eq!(found(any()), [(1, 100, watch), (4, 200, enforce), (2, 900, None), (3, 900, enforce)]);
        assert_eq!(found(EntryFilter { since: 101, rule: Some("fork_bomb".into()), ..any() }), [(2, 900, None)]);
        assert_eq!(found(EntryFilter { owner: Some("user4".into()), ..any() }), [(4, 200, enforce)]);
    }
}
