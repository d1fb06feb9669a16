//! The startd cron job that copies the agent's readings into ads.

use std::{
    io::Write,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use rustix::process::{Signal, set_parent_process_death_signal};
use tokio::signal::unix::{SignalKind, signal};
use tracing::warn;

use super::{
    prompts::Prompter,
    publisher::Publisher,
    pushes::{Cause, Terms},
};
use crate::{
    control,
    model::{DiskUsage, EvictionOrder, JobView, NodeView, Sample},
    sensors::{census, node},
};

const POLL_EVERY: Duration = Duration::from_secs(1);
/// Readings are fetched less often than news, and on a full node less often still.
const READ_EVERY: Duration = Duration::from_millis(2900);
const JOBS_READ_PER_SECOND: u32 = 2;
/// Each record costs the startd a pass over every slot, so few are sent that no push can follow.
/// With the agent's 2 s, a change still reaches the slot within 10.
const DISKS_WAIT_AT_MOST: Duration = Duration::from_millis(6900);
const NO_AGENT: &str = "the agent does not answer the relay";
const STOPPED: &str = "the relay has been stopped, as when the startd shuts down, so nothing is known";

/// What the agent last said.
#[derive(Default)]
struct Copy {
    /// `None` while it does not answer.
    node: Option<NodeView>,
    jobs: Vec<JobView>,
    next_reading: Option<Instant>,
    next_disks: Option<Instant>,
}

enum Fetched {
    Nothing,
    Disks(Vec<DiskUsage>),
    Jobs,
}

impl Copy {
    async fn refresh(&mut self, has_ads_to_spare: bool, now: Instant) -> Result<Fetched> {
        let node: NodeView = control::call(&control::Request::Node).await?;
        let has_news = self.node.as_ref().is_none_or(|old| old.changes != node.changes);
        let fetched = if has_news || self.next_reading <= Some(now) {
            let orders: Vec<EvictionOrder> = control::call(&control::Request::Evictions).await?;
            self.jobs = control::jobs().await?;
            for job in &mut self.jobs {
                job.take_order(orders.iter().find(|order| order.job.is_same_run(&job.identity)));
            }
            self.next_reading =
                Some(now + READ_EVERY.max(Duration::from_secs(self.jobs.len() as u64) / JOBS_READ_PER_SECOND));
            Fetched::Jobs
        } else if self.next_disks <= Some(now) {
            Fetched::Disks(control::call(&control::Request::Disks).await?)
        } else {
            Fetched::Nothing
        };
        if !matches!(fetched, Fetched::Nothing) {
            self.next_disks = Some(now + if has_ads_to_spare { READ_EVERY } else { DISKS_WAIT_AT_MOST });
        }
        self.node = Some(node);
        Ok(fetched)
    }

    /// A frozen job still needs its eviction, and a licence in use is still in use. Nothing else is known any more.
    fn forget(&mut self) {
        self.node = None;
        for job in &mut self.jobs {
            job.sample = Sample::default();
            job.permits.retain(|permit| census::start_time(permit.pid) == Some(permit.since));
        }
        self.jobs.retain(|job| job.eviction.is_some() || !job.permits.is_empty());
    }
}

/// `must_prompt` says that the startd takes no notice of `update:true`.
pub async fn run(terms: Terms, must_prompt: bool) -> Result<()> {
    // With nothing to print, it would never notice that the startd has died.
    set_parent_process_death_signal(Some(Signal::TERM))?;
    let mut publisher = Publisher::new(terms, Instant::now());
    let mut copy = Copy::default();
    let mut prompter = Prompter::default();
    let mut stop = signal(SignalKind::terminate())?;
    let mut pause = Duration::ZERO;
    loop {
        let refresh = async {
            tokio::time::sleep(std::mem::replace(&mut pause, POLL_EVERY)).await;
            copy.refresh(publisher.has_ads_to_spare(), Instant::now()).await
        };
        // The ads keep the last records, so those must not claim what nobody will correct.
        let (answer, is_stopping) = tokio::select! {
            answer = refresh => (answer, false),
            _ = stop.recv() => (Err(anyhow!(STOPPED)), true),
        };
        let fetched = answer.unwrap_or_else(|error| {
            if copy.node.is_some() && !is_stopping {
                warn!("{error:#}");
            }
            copy.forget();
            Fetched::Jobs
        });
        let now = Instant::now();
        match fetched {
            Fetched::Jobs => publisher.take_jobs(&copy.jobs, now),
            Fetched::Disks(disks) => publisher.take_disks(&disks, now),
            Fetched::Nothing => {}
        }
        let node = copy.node.as_ref().ok_or(if is_stopping { STOPPED } else { NO_AGENT });
        publisher.take_node(node, node::is_restart_pending(), now);
        let (mut records, push) = publisher.take_output(prompter.is_idle(), now);
        match push {
            Some(push) if must_prompt => prompter.prompt(push.cause > Cause::Reading),
            Some(push) => records += &publisher.record_for(&push),
            None => {}
        }
        std::io::stdout().write_all(records.as_bytes())?;
        if is_stopping {
            return Ok(());
        }
    }
}
