//! Keeps a copy of what the startd knows, with one call outstanding at most.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
use tokio::sync::{Notify, watch};
use tracing::{info, warn};

use super::{
    ads::{self, Finished, Slot},
    cgroups,
    tools::{self, Knobs},
};

/// The least time between two calls, however many jobs start.
const PAUSE: Duration = Duration::from_millis(200);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default)]
pub struct View {
    pub directories: BTreeSet<String>,
    pub knobs: Knobs,
    pub running: Option<Answer>,
    /// The answer before that one.
    pub earlier: Option<Answer>,
    pub finished: Vec<Finished>,
}

/// The jobs that ran at some moment between `asked` and `received`.
#[derive(Clone, Debug)]
pub struct Answer {
    pub asked: Instant,
    pub received: Instant,
    pub slots: BTreeMap<String, Slot>,
}

#[derive(Default)]
pub struct Requests {
    refresh: Notify,
    with_history: AtomicBool,
}

impl Requests {
    pub fn running_jobs(&self) {
        self.refresh.notify_one();
    }

    pub fn finished_jobs(&self) {
        self.with_history.store(true, Ordering::Relaxed);
        self.refresh.notify_one();
    }
}

pub struct Poller {
    pub view: watch::Sender<View>,
    pub requests: Arc<Requests>,
    pub wake_engine: Arc<Notify>,
    /// The startd whose settings the view holds.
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
            self.wake_engine.notify_one();
            tokio::time::sleep(if failure.is_some() || history { PAUSE_AFTER_FAILURE } else { PAUSE }).await;
            last_failure = failure;
            let _ = tokio::time::timeout(interval, self.requests.refresh.notified()).await;
        }
    }

    pub async fn read_settings(&mut self) -> Result<()> {
        let knobs = Knobs::read().await?;
        let startds = tokio::task::spawn_blocking(cgroups::of_running_startds).await?;
        self.view.send_modify(|view| {
            view.directories.extend(cgroups::directories(knobs.get("BASE_CGROUP"), &startds));
            view.knobs = knobs;
        });
        Ok(())
    }

    async fn read_slots(&mut self) -> Result<()> {
        // While HTCondor's own affinity is on, the drop-in that turns it off may arrive with a mere reconfig.
        let knobs = self.view.borrow().knobs.clone();
        if knobs == Knobs::default() || knobs.set_affinity() || knobs.startd_address()? != self.address {
            self.read_settings().await?;
            self.address = self.view.borrow().knobs.startd_address()?;
        }
        let asked = Instant::now();
        let arguments = ["-direct", &self.address, "-json", "-attributes", ads::SLOT_ATTRIBUTES];
        let slots = ads::busy_slots(&tools::output("condor_status", &arguments).await?)?;
        self.view
            .send_modify(|view| view.earlier = view.running.replace(Answer { asked, received: Instant::now(), slots }));
        Ok(())
    }

    async fn read_history(&mut self) -> Result<()> {
        let file = &self.view.borrow().knobs.get("STARTD_HISTORY").to_owned();
        if std::path::Path::new(file).exists() {
            let arguments = ["-file", file, "-limit", "256", "-json", "-attributes", ads::HISTORY_ATTRIBUTES];
            let finished = ads::finished_jobs(&tools::output("condor_history", &arguments).await?)?;
            self.view.send_modify(|view| view.finished = finished);
        }
        Ok(())
    }
}
