//! Every decision and each finished job, one line of JSON each, in two files that take turns.

use std::{
    collections::{BTreeSet, VecDeque},
    fs::{self, DirBuilder, File},
    io::{BufRead, BufReader, ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
        mpsc::{self, SyncSender},
    },
};

use anyhow::{Context, Result};
use tokio::sync::oneshot;
use tracing::warn;

use crate::{
    advice::{self, Tally},
    model::{Entry, EntryFilter, Event, Identity, JobKey, JobView, Stored, UsageRow},
    sensors::clock,
};

const VERSION: u32 = 1;
const OLDER: &str = "journal.1.jsonl";
const NEWER: &str = "journal.jsonl";
/// A disk that hangs costs entries, not memory.
const QUEUED_AT_MOST: usize = 4096;

/// Completes an entry, and may block. With `None`, it is not written.
type Amendment = Box<dyn FnOnce(Entry) -> Option<Entry> + Send>;

enum Task {
    Write(Spooled, Amendment),
    Flush(oneshot::Sender<()>),
}

/// An entry that the next agent will write, if this one does not.
pub struct Spooled {
    entry: Box<Entry>,
    file: Option<PathBuf>,
}

/// Writes on a thread of its own. Meanwhile each entry waits in the spool, in memory under `/run`, for the next agent.
pub struct Journal {
    queue: SyncSender<Task>,
    spool: Option<PathBuf>,
    errors: Arc<AtomicU64>,
}

impl Journal {
    pub fn start(directory: PathBuf, spool: Option<PathBuf>, max_bytes: u64) -> Self {
        let (queue, tasks) = mpsc::sync_channel(QUEUED_AT_MOST);
        let journal = Self { queue, spool, errors: Arc::default() };
        let (errors, written) = (journal.errors.clone(), directory.clone());
        std::thread::spawn(move || {
            let mut is_failing = false;
            for task in tasks {
                let (Spooled { entry, file }, amend) = match task {
                    Task::Write(spooled, amend) => (spooled, amend),
                    Task::Flush(done) => {
                        let _ = done.send(());
                        continue;
                    }
                };
                let failure = amend(*entry).and_then(|entry| append(&directory, max_bytes, &entry).err());
                unspool(file);
                errors.fetch_add(failure.is_some().into(), Ordering::Relaxed);
                if let (false, Some(error)) = (std::mem::replace(&mut is_failing, failure.is_some()), failure) {
                    warn!("cannot write the journal in {}: {error:#}", directory.display());
                }
            }
        });
        let mut written = Some(written);
        for file in journal.spool.iter().flat_map(|spool| spooled_files(spool)) {
            let Some(entry) = spooled_entry(&file) else {
                unspool(Some(file));
                continue;
            };
            // The last agent may have died between writing the first and taking it from the spool.
            let directory = written.take();
            let is_new = move |entry: &Entry| directory.is_none_or(|directory| !is_written(&directory, entry));
            let amend = |entry| Some(entry).filter(is_new);
            journal.enqueue(Spooled { entry, file: Some(file) }, Box::new(amend));
        }
        journal
    }

    /// `ended` is the job whose end it tells of.
    pub fn spool(&self, entry: Box<Entry>, ended: Option<JobKey>) -> Spooled {
        let name =
            format!("{:020}{}", clock::uptime().as_nanos(), ended.map(|job| format!(".{}", job.0)).unwrap_or_default());
        let text =
            || serde_json::to_vec(&Stored { version: VERSION, content: &entry }).expect("an entry is plain data");
        // Without the spool, the entry is lost only if the agent dies first.
        let file = self.spool.as_ref().map(|spool| spool.join(name)).inspect(|file| drop(fs::write(file, text())));
        Spooled { entry, file }
    }

    pub fn write(&self, spooled: Spooled, amend: impl FnOnce(Entry) -> Entry + Send + 'static) {
        self.enqueue(spooled, Box::new(|entry| Some(amend(entry))));
    }

    fn enqueue(&self, spooled: Spooled, amend: Amendment) {
        let file = spooled.file.clone();
        if self.queue.try_send(Task::Write(spooled, amend)).is_err() {
            self.errors.fetch_add(1, Ordering::Relaxed);
            unspool(file);
        }
    }

    pub fn errors(&self) -> u64 {
        self.errors.load(Ordering::Relaxed)
    }

    pub async fn flushed(&self) {
        let (done, finished) = oneshot::channel();
        let _ = self.queue.try_send(Task::Flush(done));
        let _ = tokio::time::timeout(std::time::Duration::from_secs(5), finished).await;
    }
}

/// Oldest first.
fn spooled_files(spool: &Path) -> BTreeSet<PathBuf> {
    let entries = fs::create_dir_all(spool).and_then(|()| fs::read_dir(spool));
    entries.into_iter().flatten().flatten().map(|file| file.path()).collect()
}

/// `None` if it is not whole.
fn spooled_entry(file: &Path) -> Option<Box<Entry>> {
    Some(serde_json::from_slice::<Stored<_>>(&fs::read(file).ok()?).ok()?.content)
}

/// The jobs whose ends are whole in the spool, though their records may still be there.
pub fn spooled_ends(spool: &Path) -> impl Iterator<Item = JobKey> {
    spooled_files(spool)
        .into_iter()
        .filter(|file| spooled_entry(file).is_some())
        .filter_map(|file| file.extension()?.to_str()?.parse().ok())
        .map(JobKey)
}

/// Whether the journal has this entry, with or without its amendment.
fn is_written(directory: &Path, entry: &Entry) -> bool {
    let latest =
        read(directory, 1, &EntryFilter::of_job(entry.job.identity.global_id.as_deref()), |_| true).unwrap_or_default();
    let amended = |written: &Entry| {
        let (interrupted, advice) = (written.job.interrupted, written.job.advice.clone());
        let job = JobView { interrupted, advice, ..entry.job.clone() };
        Entry { actor: written.actor.clone(), detail: written.detail.clone(), job, ..entry.clone() }
    };
    latest.iter().any(|written| *written == amended(written))
}

fn unspool(file: Option<PathBuf>) {
    let _ = file.map(fs::remove_file);
}

fn append(directory: &Path, max_bytes: u64, entry: &Entry) -> Result<()> {
    let open = |name| File::options().read(true).append(true).create(true).mode(0o600).open(directory.join(name));
    DirBuilder::new().recursive(true).mode(0o755).create(directory)?;
    // `slotguard run` writes here too.
    let lock = open("journal.lock")?;
    lock.lock()?;
    let mut line = serde_json::to_vec(&Stored { version: VERSION, content: entry })?;
    line.push(b'\n');
    let mut file = open(NEWER)?;
    if end_with_a_whole_line(&mut file)? + line.len() as u64 >= max_bytes / 2 {
        fs::rename(directory.join(NEWER), directory.join(OLDER))?;
        file = open(NEWER)?;
    }
    let size = file.metadata()?.len();
    // A full disk takes a part of the line.
    file.write_all(&line).inspect_err(|_| drop(file.set_len(size)))?;
    // Decisions are rare, and must outlast a crash of the machine.
    if entry.event != Event::Ended {
        file.sync_data()?;
    }
    Ok(())
}

/// Removes the half line that a crash can leave, and gives the size.
fn end_with_a_whole_line(file: &mut File) -> Result<u64> {
    let (size, mut last) = (file.metadata()?.len(), [b'\n']);
    if size > 0 {
        file.read_exact_at(&mut last, size - 1)?;
    }
    if last != [b'\n'] {
        let tail = BufReader::new(&*file).split(b'\n').last().transpose()?.unwrap_or_default();
        match serde_json::from_slice::<serde::de::IgnoredAny>(&tail) {
            Ok(_) => file.write_all(b"\n")?,
            Err(_) => file.set_len(size - tail.len() as u64)?,
        }
    }
    Ok(file.metadata()?.len())
}

/// The last `limit` entries, oldest first.
pub fn read(
    directory: &Path,
    limit: usize,
    filter: &EntryFilter,
    is_visible: impl Fn(&Identity) -> bool,
) -> Result<Vec<Entry>> {
    let mut entries = VecDeque::new();
    each_entry(directory, filter, is_visible, |entry| {
        entries.push_back(entry);
        if entries.len() > limit {
            entries.pop_front();
        }
    })?;
    Ok(entries.into())
}

/// The sums over the jobs that have ended since then, in seconds since the epoch.
pub fn usage(
    directory: &Path,
    mut tally: Tally,
    since: u64,
    is_visible: impl Fn(&Identity) -> bool,
) -> Result<Vec<UsageRow>> {
    each_entry(directory, &EntryFilter { since, ..EntryFilter::default() }, is_visible, |entry| {
        if entry.event == Event::Ended {
            let job = entry.into_job();
            tally.add(&job, &advice::of(&job));
        }
    })?;
    Ok(tally.rows())
}

/// Torn lines and those of a later version are passed over.
fn each_entry(
    directory: &Path,
    filter: &EntryFilter,
    is_visible: impl Fn(&Identity) -> bool,
    mut visit: impl FnMut(Entry),
) -> Result<()> {
    let wanted = |entry: &Entry| {
        is_visible(&entry.job.identity) && filter.admits(entry.time, &entry.job.identity, entry.verdict.as_ref())
    };
    // Looking for the name is far quicker than parsing.
    let name = serde_json::to_string(filter.job.as_deref().unwrap_or_default())?;
    for path in [OLDER, NEWER].map(|name| directory.join(name)) {
        let file = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            other => other.with_context(|| format!("cannot read {}", path.display()))?,
        };
        for line in BufReader::new(file).split(b'\n') {
            let text = String::from_utf8(line?).ok().filter(|text| text.contains(&name[..name.len() - 1]));
            let line = text
                .and_then(|text| serde_json::from_str::<Stored<Entry>>(&text).ok())
                .filter(|line| line.version <= VERSION);
            line.map(|line| line.content).filter(wanted).into_iter().for_each(&mut visit);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Every later release must read this line unchanged.
    const VERSION_1: &str = r#"{"version":1,"time":7,"event":"ended","mode":"enforce","actor":"job","detail":"","verdict":{"rule":"hung","action":"hold","reason":"why"},"job":{"id":"8.0","source":"htcondor","forks":{"processes":3}},"checks":[{"rule":"hung","action":"hold","reading":"a","threshold":"b"}]}"#;

    fn entry(time: u64) -> Entry {
        Entry { time, ..serde_json::from_str::<Stored<Entry>>(VERSION_1).unwrap().content }
    }

    fn times(directory: &Path) -> Vec<u64> {
        read(directory, usize::MAX, &EntryFilter::default(), |_| true).unwrap().iter().map(|entry| entry.time).collect()
    }

    #[test]
    fn keeps_the_latest_entries_within_its_size() {
        let directory = tempfile::tempdir().unwrap();
        (0..200).for_each(|time| append(directory.path(), 64 << 10, &entry(time)).unwrap());
        let size: u64 = [OLDER, NEWER].iter().map(|name| directory.path().join(name).metadata().unwrap().len()).sum();
        let kept = times(directory.path());
        assert!(size <= 64 << 10 && kept.len() > 15 && kept.iter().copied().eq(kept[0]..200), "{size} {kept:?}");
        assert_eq!(read(directory.path(), 1, &EntryFilter::of_job(Some("8.0")), |_| true).unwrap(), [entry(199)]);
        assert_eq!(entry(0).job.sample.forks.processes, Some(3));
    }

    #[test]
    fn the_limit_counts_only_the_entries_that_pass_the_filter() {
        let directory = tempfile::tempdir().unwrap();
        for (time, owner, has_a_verdict) in [(1, "ada", true), (2, "ada", true), (3, "bob", true), (4, "ada", false)] {
            let mut entry = entry(time);
            entry.job.identity.owner = Some(owner.into());
            entry.verdict.take_if(|_| !has_a_verdict);
            append(directory.path(), 1 << 20, &entry).unwrap();
        }
        let found = |limit, since, rule: Option<&str>, owner: Option<&str>| {
            let filter = EntryFilter { job: None, since, rule: rule.map(Into::into), owner: owner.map(Into::into) };
            read(directory.path(), limit, &filter, |_| true).unwrap().iter().map(|entry| entry.time).collect::<Vec<_>>()
        };
        assert_eq!(found(2, 0, Some("hung"), Some("ada")), [1, 2]);
        assert_eq!([found(9, 2, None, Some("ada")), found(9, 0, Some("admin"), None)], [vec![2, 4], vec![]]);
    }

    #[test]
    fn a_job_from_an_earlier_release_counts_with_what_is_known_of_it() {
        let directory = tempfile::tempdir().unwrap();
        let known = r#""started_at":100,"request":{"cpus":4,"memory_bytes":8},"cpu_seconds":3600,"memory_bytes":0,
            "io":{"volumes":[{"mount":"/a","read_bytes":1,"write_bytes":2}]},"forks""#;
        let line = VERSION_1.replace(":7,", ":3700,").replace(r#""forks""#, &known.replace('\n', ""));
        fs::write(directory.path().join(NEWER), line).unwrap();
        let since = |time| usage(directory.path(), Tally::new(crate::model::Grouping::Owner), time, |_| true).unwrap();
        let row = since(3700).remove(0);
        assert_eq!((row.jobs, row.wasted_core_hours, since(3701).len()), (1, Some(3.0), 0));
        assert_eq!((row.wasted_memory_gib_hours, row.mount_operations, row.oom_kills), (None, None, None));
    }

    #[test]
    fn a_line_that_lacks_only_its_end_is_kept() {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join(NEWER), VERSION_1).unwrap();
        append(directory.path(), 1 << 20, &entry(9)).unwrap();
        assert_eq!(times(directory.path()), [7, 9]);
    }

    #[tokio::test]
    async fn the_next_agent_writes_once_what_the_last_one_had_no_time_for() {
        for written in [vec![], vec![5]] {
            let directory = tempfile::tempdir().unwrap();
            let spool = directory.path().join("spool");
            let start = || Journal::start(directory.path().into(), Some(spool.clone()), 1 << 20);
            let first = start();
            first.spool(entry(5).into(), None);
            first.spool(entry(6).into(), Some(JobKey(9)));
            written.into_iter().for_each(|time| append(directory.path(), 1 << 20, &entry(time)).unwrap());
            assert_eq!(spooled_ends(&spool).collect::<Vec<_>>(), [JobKey(9)]);
            start().flushed().await;
            assert_eq!((times(directory.path()), spooled_files(&spool).len()), (vec![5, 6], 0));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_write_cut_anywhere_costs_that_entry_only(cut in 0..VERSION_1.len()) {
            let directory = tempfile::tempdir().unwrap();
            fs::write(directory.path().join(NEWER), format!("{VERSION_1}\n{}", &VERSION_1[..cut])).unwrap();
            append(directory.path(), 1 << 20, &entry(9)).unwrap();
            prop_assert_eq!(times(directory.path()), [7, 9]);
            prop_assert_eq!(fs::read_to_string(directory.path().join(NEWER)).unwrap().lines().count(), 2);
        }
    }
}
