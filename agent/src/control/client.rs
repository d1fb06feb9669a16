//! Asks an agent: this host's over the control socket, or another's over HTTP.

use std::{fmt, io::ErrorKind};

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    time::timeout,
};

use super::{
    admins::Key,
    http,
    protocol::{Request, Response, TIMEOUT},
    remote::{Client, Endpoint},
};
use crate::{
    config::CONTROL_SOCKET,
    model::{JobState, JobView},
    sensors::clock,
};

/// The agent's own no, which asking again will not change.
#[derive(Debug)]
pub struct Refusal(String);

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "the agent refused: {}", self.0)
    }
}

fn outcome<T>(response: Response<T>) -> Result<T> {
    match response {
        Response::Ok(answer) => Ok(answer),
        Response::Error(message) => Err(anyhow!(Refusal(message))),
    }
}

/// An agent, wherever it runs.
pub enum Agent {
    Local,
    Remote { machine: String, endpoint: Endpoint, client: Client, key: Box<Key> },
}

impl Agent {
    pub async fn call<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        let Self::Remote { machine, endpoint, client, key } = self else { return call(request).await };
        let body = key.seal(request, machine, clock::seconds_since_epoch())?;
        let (status, reply) = client.post(endpoint, http::ADMIN, None, body).await?;
        let response = serde_json::from_slice(&reply).ok();
        outcome(response.with_context(|| format!("{} gave no agent's answer, but {status}", endpoint.address))?)
            .with_context(|| machine.clone())
    }

    pub async fn running_jobs(&self) -> Result<Vec<JobView>> {
        let jobs: Vec<JobView> = self.call(&Request::Jobs).await?;
        Ok(jobs.into_iter().filter(|job| job.state != JobState::Ended).collect())
    }
}

/// Asks this host's agent.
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
        outcome(serde_json::from_slice(&reply).context(
            "the agent hung up without an answer; it may be restarting, or have too many calls from you at once",
        )?)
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
    Agent::Local.running_jobs().await
}

pub async fn running_job(name: &str) -> Result<JobView> {
    only(name, running_jobs().await?)?.ok_or_else(|| no_running_job(name))
}

pub fn no_running_job(name: &str) -> anyhow::Error {
    anyhow!("no running job is called {name:?}; `slotguard status` lists the jobs that you may see")
}

/// Ids repeat across schedds, so a name that matches two jobs is refused.
pub fn only(name: &str, mut jobs: Vec<JobView>) -> Result<Option<JobView>> {
    jobs.retain(|job| job.identity.answers_to(name));
    let global_ids: Vec<_> = jobs.iter().filter_map(|job| job.identity.global_id.as_ref()).take(10).collect();
    ensure!(jobs.len() <= 1, "{name:?} matches {} jobs; name one of {global_ids:?}", jobs.len());
    Ok(jobs.pop())
}
