//! Asks the agent over the control socket.

use std::{fmt, io::ErrorKind};

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    time::timeout,
};

use super::protocol::{Request, Response, TIMEOUT};
use crate::{
    config::CONTROL_SOCKET,
    model::{JobState, JobView},
};

/// The agent's own no, which asking again will not change.
#[derive(Debug)]
pub struct Refusal(String);

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "the agent refused: {}", self.0)
    }
}

pub async fn call<T: DeserializeOwned>(request: &Request) -> Result<T> {
    let exchange = async {
        let mut stream = UnixStream::connect(CONTROL_SOCKET).await.map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                anyhow!("the agent is not running; start `slotguard agent`")
            }
            _ => anyhow!("cannot reach the agent at {CONTROL_SOCKET}: {error}"),
        })?;
        stream.write_all(format!("{}\n", serde_json::to_string(request)?).as_bytes()).await?;
        let mut reply = Vec::new();
        stream.read_to_end(&mut reply).await?;
        match serde_json::from_slice(&reply).context(
            "the agent hung up without an answer; it may be restarting, or have too many calls from you at once",
        )? {
            Response::Ok(answer) => Ok(answer),
            Response::Error(message) => Err(anyhow!(Refusal(message))),
        }
    };
    timeout(TIMEOUT, exchange)
        .await
        .with_context(|| format!("the agent gave no answer in {TIMEOUT:?}; see `journalctl -u slotguard`"))?
}

/// The jobs that the caller may see, and that run or have just ended.
pub async fn jobs() -> Result<Vec<JobView>> {
    call(&Request::Jobs).await
}

pub async fn running_jobs() -> Result<Vec<JobView>> {
    Ok(jobs().await?.into_iter().filter(|job| job.state != JobState::Ended).collect())
}

pub async fn running_job(name: &str) -> Result<JobView> {
    only(name, running_jobs().await?)?.with_context(|| {
        format!("no running job is called {name:?}; `slotguard status` lists the jobs that you may see")
    })
}

/// Ids repeat across schedds, so a name that matches two jobs is refused.
pub fn only(name: &str, mut jobs: Vec<JobView>) -> Result<Option<JobView>> {
    jobs.retain(|job| job.identity.answers_to(name));
    let global_ids: Vec<_> = jobs.iter().filter_map(|job| job.identity.global_id.as_ref()).take(10).collect();
    ensure!(jobs.len() <= 1, "{name:?} matches {} jobs; name one of {global_ids:?}", jobs.len());
    Ok(jobs.pop())
}
