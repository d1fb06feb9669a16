//! Finds the container of a job in the docker universe, which runs under dockerd and not under its starter.
//!
//! A container's name proves nothing. It is a job's only if that job's own starter is running `docker start` for it.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result};
use procfs::process::Process;
use tokio::sync::mpsc;

use super::tools;
use crate::{
    model::{CgroupId, Description, Gap, GapKind, Identity, JobSpec, Listed, Watch},
    scheduler::interface::News,
    sensors::{CgroupTree, clock, mounts},
};

/// Where containers' cgroups are with systemd's cgroup driver, and with Docker's own.
const USUAL_PREFIXES: [&str; 2] = ["/system.slice/docker-", "/docker/"];
const ID_LENGTH: usize = 64;
/// The client starts a moment before the container.
const TRIES: u32 = 20;
const PAUSE: Duration = Duration::from_millis(100);
/// A container that no starter has shown to be its own by then is someone else's.
const CLAIMED_WITHIN: Duration = Duration::from_secs(30);
const STRANGERS_KEPT: Duration = Duration::from_secs(3600);

/// A starter's `docker start`, which lasts as long as the container.
#[derive(Clone, Debug, PartialEq)]
pub struct Client {
    pub starter: i32,
    pid: i32,
    name: String,
}

impl Client {
    pub fn of(starter: i32, pid: i32, words: &[String]) -> Option<Self> {
        let is_its_own = |name: &&String| name.starts_with("HTCJob") && name.ends_with(&format!("_PID{starter}"));
        let name = words.last().filter(is_its_own).filter(|_| words.iter().any(|word| word == "start"))?;
        Some(Self { starter, pid, name: name.clone() })
    }
}

#[derive(Clone)]
pub struct Container {
    pub cgroup: String,
    pub starter: i32,
    first_pid: i32,
    /// `None` with a storage driver that is no overlay.
    pub writable_layer: Option<PathBuf>,
}

struct Entry {
    client: Client,
    spec: JobSpec,
    is_asking: bool,
    /// A listing has told of its container.
    is_listed: bool,
    found: Option<Result<Container, String>>,
}

#[derive(Default)]
struct Table {
    by_slot: BTreeMap<Option<String>, Entry>,
    /// When each container that is not known to be a job's was first seen.
    strangers: BTreeMap<CgroupId, Duration>,
    /// The time of the last listing.
    listed_at: Option<Duration>,
}

#[derive(Clone, Default)]
pub struct Containers(Arc<Mutex<Table>>);

impl Table {
    fn found(&self) -> impl Iterator<Item = (&Entry, &Container)> {
        self.by_slot.values().filter_map(|entry| Some((entry, entry.found.as_ref()?.as_ref().ok()?)))
    }

    fn is_complete(&self) -> bool {
        self.listed_at.is_some() && self.found().count() == self.by_slot.len()
    }
}

impl Containers {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// No gate stands there from the start, since most containers on a node may be no jobs.
    pub fn watches(&self) -> Vec<Watch> {
        let watch = |prefix: &str| Watch {
            prefix: prefix.into(),
            level: prefix.matches('/').count(),
            name: None,
            only_jobs: false,
        };
        let table = self.table();
        let is_usual = |path: &str| USUAL_PREFIXES.iter().any(|prefix| path.starts_with(prefix));
        let elsewhere = table.found().map(|(_, container)| &*container.cgroup).filter(|path| !is_usual(path));
        USUAL_PREFIXES.into_iter().chain(elsewhere).map(watch).collect()
    }

    pub fn at(&self, path: &str) -> Option<Container> {
        self.table().found().find(|(_, container)| container.cgroup == path).map(|(_, container)| container.clone())
    }

    /// The starter of the container whose first process this is.
    pub fn starter_of(&self, pid: i32) -> Option<i32> {
        self.table().found().find(|(_, container)| container.first_pid == pid).map(|(_, container)| container.starter)
    }

    /// Whether each job's container has been found.
    pub fn is_complete(&self) -> bool {
        self.table().is_complete()
    }

    /// Returns what the cgroup is, and whether the startd should be asked.
    pub fn describe(&self, path: &str, id: Option<CgroupId>) -> (Description, bool) {
        let (mut table, now) = (self.table(), clock::uptime());
        if let Some((entry, _)) = table.found().find(|(_, container)| container.cgroup == path) {
            return (Description::Known(entry.spec.clone()), !entry.is_listed);
        }
        // Wherever a site puts it, a container's cgroup has its id in its name.
        if !path.split(|character: char| !character.is_ascii_hexdigit()).any(|word| word.len() == ID_LENGTH) {
            return (Description::NotAJob, false);
        }
        let since = id.map(|id| *table.strangers.entry(id).or_insert(now));
        let is_settled =
            table.is_complete() && since.is_none_or(|since| table.listed_at > Some(since + CLAIMED_WITHIN));
        (if is_settled { Description::NotAJob } else { Description::Undecided }, since == Some(now))
    }

    pub fn has(&self, job: &Identity) -> bool {
        self.table().by_slot.get(&job.slot).is_some_and(|entry| entry.spec.identity.is_same_run(job))
    }

    /// Asks dockerd, with one call outstanding for each job. `docker` is the knob of that name.
    pub fn seek(&self, job: &JobSpec, client: Client, docker: &str, news: &mpsc::UnboundedSender<News>) {
        let (mut table, slot) = (self.table(), job.identity.slot.clone());
        let known = table.by_slot.remove(&slot).filter(|entry| entry.client == client);
        let spec = JobSpec { starts_unprepared: true, ..job.clone() };
        let entry =
            known.unwrap_or(Entry { client: client.clone(), spec, is_asking: false, is_listed: false, found: None });
        let must_ask = !entry.is_asking && !matches!(entry.found, Some(Ok(_)));
        table.by_slot.insert(slot.clone(), Entry { is_asking: entry.is_asking || must_ask, ..entry });
        if !must_ask {
            return;
        }
        // A site may have written `sudo` before it.
        let program = docker.split_whitespace().last().unwrap_or("docker").to_owned();
        let (containers, news) = (self.clone(), news.clone());
        tokio::spawn(async move {
            let found = inspect(&program, &client).await.map_err(|error| format!("{error:#}"));
            if let Some(entry) = containers.table().by_slot.get_mut(&slot).filter(|entry| entry.client == client) {
                found.iter().for_each(|container| drop(news.send(News::Cgroup(container.cgroup.clone()))));
                entry.found = Some(found);
                entry.is_asking = false;
            }
        });
    }

    /// Forgets a job whose container has exited.
    pub fn forget(&self, job: &Identity) {
        self.table().by_slot.remove(&job.slot);
    }

    /// Forgets the jobs that have gone. `listed_at` is when the startds were asked, if all of them have answered.
    pub fn keep_only<'a>(&self, running: impl Iterator<Item = &'a Listed> + Clone, listed_at: Option<Duration>) {
        let (mut table, now) = (self.table(), clock::uptime());
        table.listed_at = listed_at.or(table.listed_at);
        table.strangers.retain(|_, since| now < *since + STRANGERS_KEPT);
        table.by_slot.retain(|_, entry| running.clone().any(|job| job.spec.identity.is_same_run(&entry.spec.identity)));
    }

    /// Adds what is known of each job's container.
    pub fn complete(&self, running: &mut [Listed]) {
        let mut table = self.table();
        for job in running {
            let Some(entry) = table.by_slot.get_mut(&job.spec.identity.slot) else { continue };
            job.spec.starts_unprepared = true;
            entry.is_listed = matches!(entry.found, Some(Ok(_)));
            match &entry.found {
                Some(Ok(container)) => job.cgroup_endings.push(container.cgroup.clone()),
                Some(Err(cause)) => job.gaps.push(gap(cause)),
                None => job.gaps.push(gap("dockerd has not answered yet")),
            }
        }
    }
}

fn gap(cause: &str) -> Gap {
    GapKind::Cgroup.because(format!("its container was not found: {cause}"), "check that root can run `docker inspect`")
}

async fn inspect(program: &str, client: &Client) -> Result<Container> {
    let arguments = ["inspect", "--type", "container", "--format", "{{.State.Pid}}", &client.name];
    for _ in 0..TRIES {
        let answer = tools::output(program, &arguments).await?;
        let pid: i32 = answer.trim().parse().with_context(|| format!("{program} answered {:.80?}", answer.trim()))?;
        if pid != 0 {
            let starter = client.starter;
            return tokio::task::spawn_blocking(move || around(pid, starter)).await?.context("it has exited");
        }
        tokio::time::sleep(PAUSE).await;
    }
    anyhow::bail!("it has not started")
}

/// `pid` is the container's first process.
fn around(pid: i32, starter: i32) -> Option<Container> {
    let root = mounts::of(pid).into_iter().find(|mount| mount.point.as_os_str() == "/")?;
    let writable_layer = root.upper_layer.and_then(|layer| layer.canonicalize().ok());
    let path = CgroupTree::path_of(&Process::new(pid).ok()?)?;
    // crun puts the processes one level further down.
    Some(Container {
        cgroup: path.strip_suffix("/container").unwrap_or(&path).into(),
        starter,
        first_pid: pid,
        writable_layer,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_start_of_the_starters_own_container_is_its_client() {
        let is_client =
            |line: &str| Client::of(77, 78, &line.split(' ').map(String::from).collect::<Vec<_>>()).is_some();
        assert!(is_client("/usr/bin/docker start -a HTCJob1_0_slot1_1_PID77"));
        assert!(is_client("python3 /site/docker.py start -a HTCJob1_0__PID77"));
        assert!(!is_client("/usr/bin/docker start -a HTCJob1_0_slot1_1_PID177"));
        assert!(!is_client("/usr/bin/docker rm HTCJob1_0_slot1_1_PID77"));
    }
}
