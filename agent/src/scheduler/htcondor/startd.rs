//! Asks the startd for its jobs, with one call outstanding at most.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Result;
use tokio::sync::{Notify, mpsc, watch};
use tracing::{info, warn};

use super::{
    ads, cgroups,
    tools::{self, Knobs},
};
use crate::{
    model::{Listing, Source},
    scheduler::interface::News,
    sensors::clock,
};

/// The least time between two calls, however many jobs start.
const PAUSE: Duration = Duration::from_millis(200);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub directories: BTreeSet<String>,
    pub knobs: Knobs,
}

#[derive(Default)]
pub struct Requests {
    refresh: Notify,
    with_history: AtomicBool,
}

impl Requests {
    pub fn ask(&self, with_history: bool) {
        self.with_history.fetch_or(with_history, Ordering::Relaxed);
        self.refresh.notify_one();
    }
}

pub struct Poller {
    pub settings: watch::Sender<Settings>,
    pub requests: Arc<Requests>,
    pub news: mpsc::UnboundedSender<News>,
    /// The startd whose settings these are.
    pub address: String,
}

impl Poller {
    pub async fn run(mut self, interval: Duration) {
        let mut last_failure = None;
        loop {
            let history = self.requests.with_history.swap(false, Ordering::Relaxed);
            let outcome =
                if history { self.read_history().await.and(self.read_slots().await) } else { self.read_slots().await };
            let failure = outcome.err().map(|error| format!("{error:#}"));
            match &failure {
                _ if failure == last_failure => {}
                Some(cause) => warn!("cannot ask HTCondor for its jobs: {cause}"),
                None => info!("the startd answers"),
            }
            tokio::time::sleep(if failure.is_some() || history { PAUSE_AFTER_FAILURE } else { PAUSE }).await;
            last_failure = failure;
            let _ = tokio::time::timeout(interval, self.requests.refresh.notified()).await;
        }
    }

    pub async fn read_settings(&mut self) -> Result<()> {
        let knobs = Knobs::read().await?;
        let startds = tokio::task::spawn_blocking(cgroups::of_running_startds).await?;
        self.settings.send_modify(|settings| {
            settings.directories.extend(cgroups::directories(knobs.get("BASE_CGROUP"), &startds));
            settings.knobs = knobs;
        });
        Ok(())
    }

    async fn read_slots(&mut self) -> Result<()> {
        // While HTCondor's own affinity is on, the drop-in that turns it off may arrive with a mere reconfig.
        let knobs = self.settings.borrow().knobs.clone();
        if knobs == Knobs::default() || knobs.set_affinity() || knobs.startd_address()? != self.address {
            self.read_settings().await?;
            self.address = self.settings.borrow().knobs.startd_address()?;
        }
        let asked = clock::uptime();
        let arguments = ["-direct", &self.address, "-json", "-attributes", ads::SLOT_ATTRIBUTES];
        let mut running = ads::busy_slots(&tools::output("condor_status", &arguments).await?)?;
        let sets_affinity = self.settings.borrow().knobs.set_affinity();
        running.iter_mut().for_each(|job| job.spec.pinned_by_scheduler = sets_affinity);
        self.send(News::Listing(Listing { source: Source::Htcondor, asked, received: clock::uptime(), running }));
        Ok(())
    }

    fn send(&self, news: News) {
        // This fails only while the agent stops.
        let _ = self.news.send(news);
    }

    async fn read_history(&mut self) -> Result<()> {
        let file = &self.settings.borrow().knobs.get("STARTD_HISTORY").to_owned();
        if std::path::Path::new(file).exists() {
            let arguments = ["-file", file, "-limit", "256", "-json", "-attributes", ads::HISTORY_ATTRIBUTES];
            let finished = ads::finished_jobs(&tools::output("condor_history", &arguments).await?)?;
            self.send(News::History(finished));
        }
        Ok(())
    }
}
