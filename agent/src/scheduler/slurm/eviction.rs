//! Has Slurm end one run: tells its owner, records the reason, and then requeues or cancels it.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::{
    accounting::Addition,
    allocation::{self, Allocation},
    runs::{Eviction, SharedRuns},
    tools::Tools,
    wording,
};
use crate::{
    config,
    control::Link,
    model::{Action, EvictionOrder, JobView},
    sensors::clock,
};

/// slurmctld passes a message on in the background, confirms nothing, and drops it once the job is ending.
const DELIVERED_WITHIN: Duration = Duration::from_secs(2);
/// slurmdbd must not keep a job from being ended.
const RECORDED_WITHIN: Duration = Duration::from_secs(5);

pub struct Evictor {
    pub tools: Tools,
    pub runs: SharedRuns,
    pub link: Option<Link>,
    pub config: config::Slurm,
    /// Whether there is a slurmdbd.
    pub has_accounting: bool,
    pub order: EvictionOrder,
}

impl Evictor {
    /// A second call takes up where the first has failed.
    pub async fn carry_out(self) -> Result<()> {
        let Some((known, stage @ (Eviction::Ordered | Eviction::Announced))) = self.standing() else { return Ok(()) };
        // Another node may have had the job ended, and it may even run again by now.
        let found = allocation::look_up(&self.tools, &known.number.to_string(), &known.node).await?;
        let Some(run) = found.filter(|found| found.is_running && found.restarts == known.restarts) else {
            return Ok(());
        };
        if stage == Eviction::Ordered {
            // The look-up can have taken long.
            if !self.advance(Eviction::Ordered) {
                return Ok(());
            }
            self.notify(&run, &wording::for_the_owner(&self.view(), &self.order.verdict, &run)).await;
            sleep(DELIVERED_WITHIN).await;
            if !self.advance(Eviction::Announced) {
                if self.standing().is_some() {
                    self.notify(&run, &wording::withdrawal(&run)).await;
                }
                return Ok(());
            }
            self.record(&run).await;
        }
        // Slurm would also requeue a job that has just completed.
        if !self.advance(Eviction::Announced) {
            return Ok(());
        }
        let id = &run.whole.0;
        match (run.may_be_requeued, self.order.verdict.action) {
            (false, _) => self.tools.output("scancel", &[id]).await,
            (true, Action::Hold) => self.tools.output("scontrol", &["requeuehold", id]).await,
            (true, _) => self.tools.output("scontrol", &["requeue", id]).await,
        }?;
        self.advance(Eviction::Taken(clock::uptime()));
        Ok(())
    }

    async fn notify(&self, run: &Allocation, message: &str) {
        if let Err(error) = self.tools.output("scontrol", &["notify", &run.whole.1.to_string(), message]).await {
            warn!(job = run.id, "a message does not reach the job's output: {error:#}");
        }
    }

    /// `None` once the run is over.
    fn standing(&self) -> Option<(Allocation, Eviction)> {
        let mut runs = self.runs.lock();
        let run = runs.find(&self.order.job).filter(|run| !run.is_over(clock::uptime()))?;
        Some((run.allocation()?.clone(), run.eviction))
    }

    /// Returns false if the run is over, or the order has been withdrawn.
    fn advance(&self, stage: Eviction) -> bool {
        let mut runs = self.runs.lock();
        let run =
            runs.find(&self.order.job).filter(|run| !run.is_over(clock::uptime()) && run.eviction != Eviction::None);
        run.map(|run| run.eviction = stage).is_some()
    }

    fn view(&self) -> JobView {
        let snapshot = self.link.as_ref().map(|link| link.snapshots.borrow().clone()).unwrap_or_default();
        let shown = snapshot.jobs.iter().find(|job| job.identity.is_same_run(&self.order.job));
        let mut job = shown.map(|job| JobView::clone(job)).unwrap_or_default();
        job.take_order(Some(&self.order));
        job
    }

    /// `scontrol show job` has no `SystemComment` of ours, so a held job gets an `AdminComment` too, if that is free.
    async fn record(&self, run: &Allocation) {
        let in_the_queue = async {
            if run.admin_comment.is_empty() || wording::is_for_the_record(&run.admin_comment) {
                let comment = format!("AdminComment={}", wording::for_the_record(&self.order.verdict, run));
                self.tools.output("scontrol", &["update", &format!("JobId={}", run.id), &comment]).await?;
            }
            anyhow::Ok(())
        };
        let in_the_database = async {
            match Addition::of(&self.view(), run, &self.config).filter(|_| self.has_accounting) {
                Some(addition) => {
                    timeout(RECORDED_WITHIN, addition.store_now(&self.tools)).await.context("slurmdbd is slow")?
                }
                None => Ok(()),
            }
        };
        let (admin, system) = tokio::join!(in_the_queue, in_the_database);
        for (field, outcome) in [("AdminComment", admin), ("SystemComment", system)] {
            outcome.unwrap_or_else(|error| warn!(job = run.id, "the reason is not in the job's {field}: {error:#}"));
        }
    }
}
