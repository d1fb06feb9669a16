//! The additions that wait for slurmdbd. Each has a file too, so that it outlasts the agent.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::DirBuilderExt,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use anyhow::{Result, ensure};
use tokio::{sync::Notify, time::sleep};
use tracing::warn;

use super::{
    accounting::{self, Addition, Next},
    tools::Tools,
};
use crate::{paths, scheduler::last_failure::LastFailure, sensors::clock};

const LOOKED_AT_AGAIN_AFTER_SECONDS: u64 = 10;
const ROUND_EVERY: Duration = Duration::from_secs(2);
const RETRIED_EVERY: Duration = Duration::from_secs(60);
const GIVEN_UP_AFTER_SECONDS: u64 = 24 * 3600;
const MOST_WAITING: usize = 2000;
const READ_AT_ONCE: usize = 100;

/// By the name of each one's file.
type Waiting = BTreeMap<String, Arc<Addition>>;

pub struct Spool {
    folder: PathBuf,
    waiting: Mutex<Waiting>,
    added: Notify,
}

fn file_name(addition: &Addition) -> String {
    format!("{}-{}.json", addition.number, addition.restarts)
}

impl Spool {
    /// It starts with what an earlier agent has left in the folder.
    pub fn open(folder: PathBuf) -> Self {
        let files = fs::read_dir(&folder).into_iter().flatten().flatten();
        let left = files.filter_map(|file| serde_json::from_slice(&fs::read(file.path()).ok()?).ok());
        let waiting = Mutex::new(left.map(|addition| (file_name(&addition), Arc::new(addition))).collect());
        Self { folder, waiting, added: Notify::new() }
    }

    /// It takes the place of an earlier addition for the same run, which has had a further step since.
    pub fn add(&self, addition: Addition) {
        let job = addition.id.clone();
        if let Err(error) = self.keep(&mut self.waiting(), addition) {
            warn!(job, "the job's accounting record may get none of slotguard's figures: {error:#}");
        }
        self.added.notify_one();
    }

    pub async fn run(self: Arc<Self>, tools: Tools) {
        let mut failure = LastFailure::default();
        loop {
            if self.waiting().is_empty() {
                self.added.notified().await;
                continue;
            }
            if let Some(cause) = failure.note(self.round(&tools, clock::seconds_since_epoch()).await.err()) {
                warn!("ended jobs' figures wait for slurmdbd: {cause}");
            }
            sleep(if failure.cause().is_some() { RETRIED_EVERY } else { ROUND_EVERY }).await;
        }
    }

    async fn round(&self, tools: &Tools, now: u64) -> Result<()> {
        let (old, mut due): (Vec<_>, Vec<_>) =
            self.due(now).into_iter().partition(|addition| now > addition.made_at + GIVEN_UP_AFTER_SECONDS);
        old.iter().try_for_each(|addition| self.settle(addition, None))?;
        if due.is_empty() {
            return Ok(());
        }
        let ids: Vec<_> = due.iter().map(|addition| addition.id.as_str()).collect();
        let records = accounting::read(tools, &ids).await?;
        // Another node can change a shared comment at any time, so those are written while the reading is fresh.
        due.sort_by_key(|addition| !addition.is_shared());
        for addition in due {
            let next = addition.next_after_the_end(&records, now);
            let outcome = if let Next::Write(comment) = &next { addition.write(tools, comment).await } else { Ok(()) };
            let again_after = match next {
                Next::Write(_) if outcome.is_err() => Some(RETRIED_EVERY.as_secs()),
                Next::Write(_) => addition.is_shared().then(|| LOOKED_AT_AGAIN_AFTER_SECONDS + fastrand::u64(..10)),
                Next::Wait => Some((now - addition.made_at.min(now)).clamp(5, 600)),
                Next::GiveUp(cause) => {
                    warn!(job = addition.id, "the job's accounting record gets none of slotguard's figures: {cause}");
                    None
                }
                Next::Done => None,
            };
            self.settle(&addition, again_after.map(|seconds| clock::seconds_since_epoch() + seconds))?;
            outcome?;
        }
        Ok(())
    }

    fn due(&self, now: u64) -> Vec<Arc<Addition>> {
        self.waiting().values().filter(|addition| addition.due_at <= now).take(READ_AT_ONCE).cloned().collect()
    }

    /// Puts a tried addition off until its first turn from `due_at`, or drops it. One that has replaced it stays as it is.
    fn settle(&self, tried: &Arc<Addition>, due_at: Option<u64>) -> Result<()> {
        let (mut waiting, name) = (self.waiting(), file_name(tried));
        if !waiting.get(&name).is_some_and(|latest| Arc::ptr_eq(latest, tried)) {
            return Ok(());
        }
        if let Some(due_at) = due_at {
            let mut later = Addition::clone(tried);
            later.put_off_until(due_at);
            return self.keep(&mut waiting, later);
        }
        waiting.remove(&name);
        // An addition has no file if the disk was full.
        Ok(paths::remove_if_present(&self.folder.join(name))?)
    }

    fn keep(&self, waiting: &mut Waiting, addition: Addition) -> Result<()> {
        let (name, json) = (file_name(&addition), serde_json::to_string(&addition)?);
        ensure!(waiting.len() < MOST_WAITING || waiting.contains_key(&name), "too many wait for slurmdbd");
        let file = self.folder.join(&name);
        waiting.insert(name, Arc::new(addition));
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        paths::replace_whole(&file, &json)
    }

    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        self.waiting.lock().expect("no holder panics")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scheduler::slurm::accounting::tests::addition;

    fn made_at(seconds: u64) -> Addition {
        let mut addition = addition("", 60.0, 0).unwrap();
        (addition.made_at, addition.due_at) = (seconds, seconds);
        addition
    }

    #[test]
    fn a_run_that_ends_again_while_its_first_end_is_stored_keeps_the_later_figures() {
        for first_is_due_again_at in [None, Some(500)] {
            let folder = tempfile::tempdir().unwrap();
            let spool = Spool::open(folder.path().into());
            spool.add(made_at(100));
            let first = spool.due(100).remove(0);
            spool.add(made_at(101));
            spool.settle(&first, first_is_due_again_at).unwrap();
            for spool in [spool, Spool::open(folder.path().into())] {
                assert_eq!(spool.due(101).iter().map(|addition| addition.made_at).collect::<Vec<_>>(), [101]);
            }
        }
    }

    #[test]
    fn an_addition_without_a_file_is_dropped_like_any_other() {
        let folder = tempfile::tempdir().unwrap();
        let spool = Spool::open(folder.path().into());
        spool.add(made_at(100));
        let addition = spool.due(100).remove(0);
        fs::remove_file(folder.path().join(file_name(&addition))).unwrap();
        spool.settle(&addition, None).unwrap();
        assert!(spool.due(100).is_empty());
    }

    #[test]
    fn the_next_agent_finds_an_addition_that_was_put_off_and_none_that_was_dropped() {
        let folder = tempfile::tempdir().unwrap();
        let open = || Spool::open(folder.path().into());
        let first = open();
        first.add(made_at(100));
        first.settle(&first.due(100)[0], Some(160)).unwrap();
        let second = open();
        assert_eq!([159, 160].map(|now| second.due(now).len()), [0, 1]);
        second.settle(&second.due(160)[0], None).unwrap();
        assert!(second.due(160).is_empty() && open().due(160).is_empty());
    }
}
