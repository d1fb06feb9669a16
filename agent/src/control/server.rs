//! Answers the control socket. Reading and ordering are authorised by user id, `wrap` and `claim` by cgroup.

use std::{
    collections::HashMap,
    fs,
    os::unix::fs::PermissionsExt,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::unistd::{Uid, User};
use procfs::process::Process;
use serde::Serialize;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::Semaphore,
    task::spawn_blocking,
    time::timeout,
};

use super::{
    link::Link,
    protocol::{MAX_REQUEST_BYTES, Request, Response, TIMEOUT, refusal},
    web::Web,
};
use crate::{
    advice::Tally,
    config::{CONTROL_SOCKET, Listen, STATE_DIR},
    export::journal,
    model::{AgentView, DiskUsage, Identity, NodeView, Order, Permit, PermitState},
    sensors::{CgroupTree, census},
};

const REQUEST_WITHIN: Duration = Duration::from_secs(2);
/// The limit for each user but root, so that no job can crowd out the relay.
const CALLS_AT_ONCE: usize = 16;
const MAX_ENTRIES: usize = 10_000;

pub struct Server {
    link: Link,
    listen: Listen,
    web: Arc<Web>,
    /// Besides root, this user sees every job.
    scheduler_user: String,
    /// Its id, once it has called. The relay calls too often to look that up each time.
    scheduler_uid: OnceLock<u32>,
    /// Reading the journal is the one costly answer, so users take turns at it.
    reading_journal: Semaphore,
}

#[derive(Clone, Copy)]
struct Caller {
    uid: u32,
    pid: i32,
}

/// Whose jobs a caller may see.
enum Visibility {
    All,
    OwnedBy(Option<String>),
}

impl Visibility {
    fn covers(&self, job: &Identity) -> bool {
        match self {
            Self::All => true,
            Self::OwnedBy(user) => user.is_some() && job.owner == *user,
        }
    }
}

/// The caller must hold the agent's lock, since this replaces the socket.
pub fn listen() -> Result<std::os::unix::net::UnixListener> {
    let _ = fs::remove_file(CONTROL_SOCKET);
    let listener = std::os::unix::net::UnixListener::bind(CONTROL_SOCKET)
        .with_context(|| format!("cannot listen on {CONTROL_SOCKET}"))?;
    fs::set_permissions(CONTROL_SOCKET, fs::Permissions::from_mode(0o666))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

impl Server {
    pub fn new(link: Link, web: Arc<Web>, listen: Listen, scheduler_user: String) -> Self {
        Self { link, listen, web, scheduler_user, scheduler_uid: OnceLock::new(), reading_journal: Semaphore::new(1) }
    }

    pub async fn serve(self: Arc<Self>, listener: std::os::unix::net::UnixListener) -> Result<()> {
        let (server, listener) = (self, UnixListener::from_std(listener)?);
        let mut callers = HashMap::<u32, Arc<Semaphore>>::new();
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // Out of descriptors, most likely.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let Ok(peer) = stream.peer_cred() else { continue };
            let caller = Caller { uid: peer.uid(), pid: peer.pid().unwrap_or(0) };
            callers.retain(|_, calls| Arc::strong_count(calls) > 1);
            let allowed = if caller.uid == 0 { Semaphore::MAX_PERMITS } else { CALLS_AT_ONCE };
            let calls = callers.entry(caller.uid).or_insert_with(|| Arc::new(Semaphore::new(allowed)));
            let Ok(permit) = calls.clone().try_acquire_owned() else { continue };
            let server = server.clone();
            tokio::spawn(async move {
                // A caller that hangs up or stalls harms only itself.
                let _ = server.converse(stream, caller).await;
                drop(permit);
            });
        }
    }

    async fn converse(&self, mut stream: UnixStream, caller: Caller) -> Result<()> {
        let (mut reader, mut line) = (BufReader::new((&mut stream).take(MAX_REQUEST_BYTES as u64)), Vec::new());
        timeout(REQUEST_WITHIN, reader.read_until(b'\n', &mut line)).await??;
        let answer = match serde_json::from_slice(&line).context("the request is not one line of JSON, up to 64 KiB") {
            Ok(request) => self.answer(request, caller, None).await,
            Err(error) => Err(error),
        };
        let reply = answer.unwrap_or_else(|error| refusal(&error));
        Ok(timeout(TIMEOUT, stream.write_all(&reply)).await??)
    }

    /// An admin on another host has root's rights, in the few requests that read, evict and pardon.
    pub async fn answer_admin(&self, request: Request, admin: String) -> Result<Vec<u8>> {
        let is_offered = matches!(
            request,
            Request::Jobs
                | Request::History { .. }
                | Request::Checks { .. }
                | Request::Evict { .. }
                | Request::Pardon { .. }
        );
        ensure!(is_offered, "that request is not taken from another host");
        self.answer(request, Caller { uid: 0, pid: 0 }, Some(admin)).await
    }

    async fn answer(&self, request: Request, caller: Caller, remote_admin: Option<String>) -> Result<Vec<u8>> {
        let admin = async || match &remote_admin {
            Some(name) => Ok(name.clone()),
            None => caller.admin().await,
        };
        let is_for_root = matches!(
            request,
            Request::Evict { .. }
                | Request::Pardon { .. }
                | Request::Report { .. }
                | Request::Wrap { cgroup: Some(_), .. }
        );
        ensure!(caller.uid == 0 || !is_for_root, "only root may do that; run the command with sudo");
        let snapshot = self.link.snapshots.borrow().clone();
        if matches!(request, Request::Node | Request::Prompt { .. }) && self.scheduler_uid.get() == Some(&caller.uid) {
            self.link.relays.note_call(caller.pid);
        }
        let visible = async |job: Identity| {
            let visibility = self.visibility(caller).await?;
            let is_visible = snapshot.jobs.iter().any(|known| known.identity == job) && visibility.covers(&job);
            ensure!(is_visible, "the job has ended, or is not yours");
            Ok(job)
        };
        let order = match request {
            Request::Node => {
                let (version, listen) = (env!("CARGO_PKG_VERSION").into(), self.listen.to_string());
                let agent = Some(AgentView { version, listen, has_tls: self.web.has_tls() });
                let mut node = NodeView { agent, ..snapshot.node.clone() };
                node.slow_peers.retain(|_| caller.uid == 0);
                return reply(node);
            }
            Request::Prompt { is_important } => {
                let daemon = self.link.relays.daemon_of(caller.pid).context("only a relay may ask that")?;
                self.link.prompts.send_modify(|prompts| *prompts.entry(daemon).or_default() |= is_important);
                return reply(());
            }
            Request::Jobs => {
                let visibility = self.visibility(caller).await?;

                let visible = snapshot.jobs.iter().filter(|job| visibility.covers(&job.identity));
                return reply(visible.map(Arc::as_ref).collect::<Vec<_>>());
            }
            Request::Evictions => {
                let visibility = self.visibility(caller).await?;
                let orders = self.link.evictions.borrow().clone();
                if caller.uid != 0 && matches!(visibility, Visibility::All) {
                    self.scheduler_uid.get_or_init(|| caller.uid);
                    self.link.delivered_evictions.send_replace(orders.clone());
                }
                return reply(orders.iter().filter(|order| visibility.covers(&order.job)).collect::<Vec<_>>());
            }
            Request::Disks => {
                let visibility = self.visibility(caller).await?;
                let visible = snapshot.jobs.iter().filter(|job| visibility.covers(&job.identity));
                return reply(visible.filter_map(|job| DiskUsage::of(job)).collect::<Vec<_>>());
            }
            Request::History { filter, limit } => {
                let read = move |visibility: Visibility| {
                    journal::read(STATE_DIR.as_ref(), limit.min(MAX_ENTRIES), &filter, |job| visibility.covers(job))
                };
                return self.read_journal(caller, read).await;
            }
            Request::Usage { by, since, digest } => {
                let read = move |visibility: Visibility| {
                    journal::usage(STATE_DIR.as_ref(), Tally::new(by).with_digest(digest), since, |job| {
                        visibility.covers(job)
                    })
                };
                return self.read_journal(caller, read).await;
            }
            Request::Checks { job } => Order::Checks { job: visible(job).await? },
            Request::Timeline { job } => Order::Timeline { job: visible(job).await? },
            Request::Evict { job, reason, action, at_once } => {
                ensure!(action.evicts(), "an eviction requeues or holds");
                Order::Evict { job, by: admin().await?, reason, action, at_once, is_remote: remote_admin.is_some() }
            }
            Request::Pardon { job } => Order::Pardon { job, by: admin().await? },
            Request::Report { job, checks } => Order::Report { job, checks },
            Request::Wrap { hints, cgroup: Some(cgroup) } => Order::Wrap { cgroup, hints },
            // A process can keep a reader of its files in `/proc` waiting.
            Request::Wrap { hints, cgroup: None } => {
                Order::Wrap { cgroup: spawn_blocking(move || caller.cgroup()).await??, hints }
            }
            Request::Permit { name } => {
                let (cgroup, since) = spawn_blocking(move || (caller.cgroup(), census::start_time(caller.pid))).await?;
                let since = since.context("the caller has exited")?;
                Order::Permit {
                    cgroup: cgroup?,
                    permit: Permit { name, state: PermitState::Waiting, pid: caller.pid, since },
                }
            }
        };
        reply(
            timeout(TIMEOUT, self.link.ask(order))
                .await
                .context("the agent is busy, and may still carry the order out; check with `slotguard status`")??,
        )
    }

    async fn read_journal<T: Serialize>(
        &self,
        caller: Caller,
        read: impl FnOnce(Visibility) -> Result<T> + Send + 'static,
    ) -> Result<Vec<u8>> {
        let visibility = self.visibility(caller).await?;
        let _turn = if caller.uid == 0 { None } else { Some(self.reading_journal.acquire().await?) };
        spawn_blocking(move || reply(read(visibility)?)).await?
    }

    async fn visibility(&self, caller: Caller) -> Result<Visibility> {
        let user = if caller.uid == 0 { None } else { name_of(caller.uid).await? };
        Ok(if caller.uid == 0 || user.as_ref() == Some(&self.scheduler_user) {
            Visibility::All
        } else {
            Visibility::OwnedBy(user)
        })
    }
}

impl Caller {
    /// Who logged in, which `sudo` does not change.
    async fn admin(self) -> Result<String> {
        let login = Process::new(self.pid).and_then(|process| process.loginuid()).ok().filter(|&uid| uid != u32::MAX);
        Ok(name_of(login.unwrap_or(0)).await?.unwrap_or_else(|| "root".into()))
    }

    fn cgroup(self) -> Result<String> {
        // The process that connected may have gone, and its id to someone else.
        let process =
            Process::new(self.pid).ok().filter(|process| process.status().is_ok_and(|status| status.euid == self.uid));
        process.as_ref().and_then(CgroupTree::path_of).context("the caller has exited")
    }
}

/// The look-up can wait on a directory server.
async fn name_of(uid: u32) -> Result<Option<String>> {
    Ok(spawn_blocking(move || User::from_uid(Uid::from_raw(uid))).await?.ok().flatten().map(|user| user.name))
}

fn reply(answer: impl Serialize) -> Result<Vec<u8>> {
    Ok(serde_json::to_vec(&Response::Ok(answer))?)
}
