//! The startd cron job that copies the agent's readings into ads, and paces the updates to the collector.

use std::{
    io::Write,
    num::NonZeroU32,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use rustix::process::{Signal, set_parent_process_death_signal};
use tokio::{
    signal::unix::{SignalKind, signal},
    task::JoinHandle,
};
use tracing::warn;

use super::{
    records::{Batch, NodeRecord},
    table::Table,
    tools,
};
use crate::{
    control,
    model::{DiskUsage, EvictionOrder, JobState, JobView, NodeView, Sample},
    sensors::{census, node},
};

const POLL_EVERY: Duration = Duration::from_secs(1);
const PUSH_EVERY: Duration = Duration::from_secs(3);
/// Readings are fetched less often than news, and on a full node less often still.
const READ_EVERY: Duration = Duration::from_millis(2900);
const JOBS_READ_PER_SECOND: u32 = 2;
/// While the collector must wait anyway. With the agent's 2 s, a change still reaches the slot within 10.
const DISKS_WAIT_AT_MOST: Duration = Duration::from_millis(6900);
/// Pushes that a quiet node saves up.
const BURST: f64 = 12.0;
const NO_AGENT: &str = "the agent does not answer the relay";
const STOPPED: &str = "the relay has been stopped, as when the startd shuts down, so nothing is known";

pub struct Options {
    pub ads_per_minute: NonZeroU32,
    /// This startd takes no notice of `update:true`.
    pub prompt_startd: bool,
}

/// A push sends the ad of every slot, so a node with more jobs pushes less often.
struct Pacer {
    ads_per_second: f64,
    pushes_saved: f64,
    counted_at: Instant,
    next_push: Instant,
}

impl Pacer {
    fn new(ads_per_minute: NonZeroU32, now: Instant) -> Self {
        Self {
            ads_per_second: f64::from(ads_per_minute.get()) / 60.0,
            pushes_saved: BURST,
            counted_at: now,
            next_push: now,
        }
    }

    fn seconds_for_a_push(&self, jobs: usize) -> f64 {
        // The partitionable slot has an ad too.
        (jobs + 1) as f64 / self.ads_per_second
    }

    fn saved(&self, jobs: usize, now: Instant) -> f64 {
        (self.pushes_saved + (now - self.counted_at).as_secs_f64() / self.seconds_for_a_push(jobs)).min(BURST)
    }

    /// Each record costs the startd a pass over every slot, so few are sent that no push can follow.
    fn pause_for_disks(&self, jobs: usize, now: Instant) -> Duration {
        let until_a_push = (1.0 - self.saved(jobs, now)).max(0.0) * self.seconds_for_a_push(jobs);
        Duration::from_secs_f64(until_a_push).clamp(READ_EVERY, DISKS_WAIT_AT_MOST)
    }

    /// An urgent push is paid for later.
    fn allows(&mut self, jobs: usize, is_urgent: bool, now: Instant) -> bool {
        self.pushes_saved = self.saved(jobs, now);
        self.counted_at = now;
        let allowed = now >= self.next_push && (self.pushes_saved >= 1.0 || is_urgent);
        if allowed {
            self.pushes_saved = (self.pushes_saved - 1.0).max(-BURST);
            self.next_push = now + PUSH_EVERY;
        }
        allowed
    }
}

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
    async fn refresh(&mut self, pacer: &Pacer, now: Instant) -> Result<Fetched> {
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
            self.next_disks = Some(now + pacer.pause_for_disks(self.running(), now));
        }
        self.node = Some(node);
        Ok(fetched)
    }

    fn running(&self) -> usize {
        self.jobs.iter().filter(|job| job.state != JobState::Ended).count()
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

pub async fn run(options: Options) -> Result<()> {
    // With nothing to print, it would never notice that the startd has died.
    set_parent_process_death_signal(Some(Signal::TERM))?;
    let mut batch = Batch::default();
    let mut table = Table::new(&mut batch);
    let mut node_record = NodeRecord::default();
    let mut pacer = Pacer::new(options.ads_per_minute, Instant::now());
    let mut copy = Copy::default();
    let mut prompt = None::<JoinHandle<()>>;
    let mut has_news = false;
    let mut stop = signal(SignalKind::terminate())?;
    let mut pause = Duration::ZERO;
    loop {
        let refresh = async {
            tokio::time::sleep(std::mem::replace(&mut pause, POLL_EVERY)).await;
            copy.refresh(&pacer, Instant::now()).await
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
            Fetched::Jobs => table.update(&copy.jobs, now, &mut batch),
            Fetched::Disks(disks) => table.update_disks(&disks, now, &mut batch),
            Fetched::Nothing => {}
        }
        let node = copy.node.as_ref().ok_or(if is_stopping { STOPPED } else { NO_AGENT });
        node_record.update(node, node::is_restart_pending(), now, &mut batch);
        has_news |= !batch.records.is_empty();
        if has_news
            && prompt.as_ref().is_none_or(JoinHandle::is_finished)
            && pacer.allows(copy.running(), batch.is_urgent, now)
        {
            has_news = false;
            batch.is_urgent = false;
            if options.prompt_startd {
                prompt = Some(tokio::spawn(prompt_startd()));
            } else {
                node_record.push(&mut batch);
            }
        }
        std::io::stdout().write_all(std::mem::take(&mut batch.records).as_bytes())?;
        if is_stopping {
            return Ok(());
        }
    }
}

/// Any change to the machine ad makes the startd update the collector.
async fn prompt_startd() {
    // The startd must read the records first.
    tokio::time::sleep(Duration::from_millis(300)).await;
    if let Err(error) = tools::converse("condor_update_machine_ad", &[], "SlotguardRelayed = true\n").await {
        warn!("the collector will lag: {error:#}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_node_keeps_to_its_ads_per_minute() {
        for jobs in [3, 127] {
            let start = Instant::now();
            let mut pacer = Pacer::new(NonZeroU32::new(60).unwrap(), start);
            let pushes =
                (0..3600).filter(|&second| pacer.allows(jobs, false, start + Duration::from_secs(second))).count();
            let paid_for = 3600 / (jobs + 1);
            assert!((paid_for..=paid_for + BURST as usize).contains(&pushes), "{jobs} jobs: {pushes}");
        }
    }

    #[test]
    fn disk_usage_waits_longer_only_while_the_collector_must() {
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        let mut pacer = Pacer::new(NonZeroU32::new(60).unwrap(), start);
        assert_eq!(pacer.pause_for_disks(255, start), READ_EVERY);
        assert!((0..12).all(|push| pacer.allows(255, false, at(3 * push))));
        let pauses = [36, 251, 256].map(|second| pacer.pause_for_disks(255, at(second)).as_secs_f64());
        assert_eq!(pauses.map(f64::round), [7.0, 5.0, 3.0]);
        assert_eq!(pacer.pause_for_disks(2, at(33)), READ_EVERY);
    }
}
