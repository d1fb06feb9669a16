//! The control socket: one line of JSON each way, authorised by the caller's user id.

use std::{collections::HashMap, fs, io::ErrorKind, os::unix::fs::PermissionsExt, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use nix::unistd::{Uid, User};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::{Semaphore, watch},
    time::timeout,
};

use crate::{
    config::CONTROL_SOCKET,
    model::{JobView, Snapshot},
};

const MAX_REQUEST_BYTES: u64 = 1 << 20;
const TIMEOUT: Duration = Duration::from_secs(5);
/// For each user but root, so that no job can crowd out the relay.
const CALLS_AT_ONCE: usize = 8;

#[derive(Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Request {
    Jobs,
    /// From `slotguard run`, so that its job is listed and scraped.
    Report {
        job: Box<JobView>,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Response {
    Jobs(Vec<JobView>),
    Error(String),
}

pub struct Server {
    pub snapshots: watch::Receiver<Arc<Snapshot>>,
    pub on_report: Box<dyn Fn(JobView) + Send + Sync>,
    /// Besides root, this user sees every job.
    pub scheduler_user: String,
}

/// The caller must hold the agent's lock, since this replaces the socket.
pub fn listen() -> Result<UnixListener> {
    let _ = fs::remove_file(CONTROL_SOCKET);
    let listener = UnixListener::bind(CONTROL_SOCKET).with_context(|| format!("cannot listen on {CONTROL_SOCKET}"))?;
    fs::set_permissions(CONTROL_SOCKET, fs::Permissions::from_mode(0o666))?;
    Ok(listener)
}

impl Server {
    pub async fn serve(self, listener: UnixListener) {
        let server = Arc::new(self);
        let mut callers = HashMap::<u32, Arc<Semaphore>>::new();
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // Out of descriptors, most likely.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let Ok(uid) = stream.peer_cred().map(|peer| peer.uid()) else { continue };
            callers.retain(|_, calls| Arc::strong_count(calls) > 1);
            let allowed = if uid == 0 { Semaphore::MAX_PERMITS } else { CALLS_AT_ONCE };
            let calls = callers.entry(uid).or_insert_with(|| Arc::new(Semaphore::new(allowed)));
            let Ok(permit) = calls.clone().try_acquire_owned() else { continue };
            let server = server.clone();
            tokio::spawn(async move {
                // A caller that hangs up or stalls harms only itself.
                let _ = timeout(TIMEOUT, server.converse(stream, uid, permit)).await;
            });
        }
    }

    async fn converse(self: Arc<Self>, mut stream: UnixStream, uid: u32, permit: impl Send + 'static) -> Result<()> {
        let mut line = Vec::new();
        BufReader::new((&mut stream).take(MAX_REQUEST_BYTES)).read_until(b'\n', &mut line).await?;
        // Looking up a user can wait on a directory server.
        let (reply, _permit) = tokio::task::spawn_blocking(move || {
            let response =
                self.answer(&line, uid).map_or_else(|error| Response::Error(format!("{error:#}")), Response::Jobs);
            (serde_json::to_vec(&response), permit)
        })
        .await?;
        Ok(stream.write_all(&reply?).await?)
    }

    fn answer(&self, line: &[u8], uid: u32) -> Result<Vec<JobView>> {
        match serde_json::from_slice(line).context("the request is not one line of JSON, up to 1 MiB")? {
            Request::Report { job } => {
                ensure!(uid == 0, "only root may report a job");
                (self.on_report)(*job);
                Ok(Vec::new())
            }
            Request::Jobs => {
                let caller = User::from_uid(Uid::from_raw(uid)).ok().flatten().map(|user| user.name);
                let sees_all = uid == 0 || caller.as_ref() == Some(&self.scheduler_user);
                let snapshot = self.snapshots.borrow().clone();
                let visible = |job: &&JobView| sees_all || (caller.is_some() && job.identity.owner == caller);
                Ok(snapshot.jobs.iter().filter(visible).cloned().collect())
            }
        }
    }
}

/// The jobs in the answer include those that have just ended.
pub async fn call(request: &Request) -> Result<Vec<JobView>> {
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
        match serde_json::from_slice(&reply).context("the agent hung up without an answer")? {
            Response::Jobs(jobs) => Ok(jobs),
            Response::Error(message) => Err(anyhow!("the agent refused: {message}")),
        }
    };
    timeout(TIMEOUT, exchange).await.with_context(|| format!("the agent gave no answer in {TIMEOUT:?}"))?
}
