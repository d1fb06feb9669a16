//! The GPUs' readings, from a helper process that runs only while some job has a GPU.

mod device;

use std::{process::Stdio, time::Duration};

use anyhow::{Context, Result, anyhow};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    process::{Child, Command},
    sync::watch,
    time::{sleep, timeout},
};
use tracing::warn;

pub use self::device::print_readings;
use super::clock;
use crate::model::GpuReading;

/// A driver can take this long to start on a node with many GPUs.
const ANSWERED_WITHIN: Duration = Duration::from_secs(30);
const FIRST_RETRY: Duration = Duration::from_secs(10);
const LAST_RETRY: Duration = Duration::from_secs(600);

type Readings = Option<(Duration, Vec<GpuReading>)>;

pub struct GpuMeter {
    is_wanted: watch::Sender<bool>,
    latest: watch::Receiver<Readings>,
}

impl GpuMeter {
    pub fn start() -> Self {
        let ((is_wanted, wish), (readings, latest)) = (watch::channel(false), watch::channel(None));
        tokio::spawn(keep_a_helper(wish, readings));
        Self { is_wanted, latest }
    }

    /// The latest readings and their time, if they are new.
    pub fn read(&mut self, is_wanted: bool) -> Readings {
        self.is_wanted.send_if_modified(|was_wanted| std::mem::replace(was_wanted, is_wanted) != is_wanted);
        self.latest
            .has_changed()
            .is_ok_and(|has_changed| has_changed)
            .then(|| self.latest.borrow_and_update().clone())?
    }
}

/// A helper that the driver never lets go of has no successor, so there is never more than one.
async fn keep_a_helper(mut is_wanted: watch::Receiver<bool>, readings: watch::Sender<Readings>) {
    let (mut retry, mut last_failure) = (FIRST_RETRY, String::new());
    while is_wanted.wait_for(|&is_wanted| is_wanted).await.is_ok() {
        let mut helper = None;
        let error = tokio::select! {
            error = pass_on(&mut helper, &readings, &mut retry) => error.err(),
            _ = is_wanted.wait_for(|&is_wanted| !is_wanted) => None,
        };
        if let Some(cause) = error.as_ref().map(|error| format!("{error:#}")).filter(|cause| *cause != last_failure) {
            warn!("the GPUs cannot be read, so their use is known only where the scheduler has a monitor: {cause}");
            last_failure = cause;
        }
        if let Some(mut helper) = helper {
            // It may have exited already.
            let _ = helper.kill().await;
        }
        if error.is_some() {
            sleep(retry).await;
            retry = (retry * 2).min(LAST_RETRY);
        }
    }
}

/// Returns only when the helper has failed.
async fn pass_on(helper: &mut Option<Child>, readings: &watch::Sender<Readings>, retry: &mut Duration) -> Result<()> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("slotguard").arg("gpus").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let helper = helper.insert(command.kill_on_drop(true).spawn().context("cannot start the helper")?);
    let (output, mut errors) = helper.stdout.take().zip(helper.stderr.take()).context("the helper has no pipes")?;
    let mut lines = BufReader::new(output).lines();
    while let Some(line) = timeout(ANSWERED_WITHIN, lines.next_line()).await.context("the driver does not answer")?? {
        readings.send_replace(Some((clock::uptime(), serde_json::from_str(&line)?)));
        *retry = FIRST_RETRY;
    }
    let mut message = String::new();
    errors.read_to_string(&mut message).await?;
    Err(anyhow!("the helper has exited: {}", message.trim().trim_start_matches("slotguard: ")))
}
