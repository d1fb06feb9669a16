//! A cgroup's memory apart from its cache, and the peak of that.

use std::{collections::BTreeMap, fs, os::unix::fs::MetadataExt, sync::Arc, time::Duration};

use procfs::process::Process;
use slotguard_common::{JobCounters, MemoryCounters};

use super::{Cgroup, background::Background, census::process_name};
use crate::model::{Sample, Victim};

/// The time between two looks at the files of a job that reads back what it has lost.
const FILES_EVERY: Duration = Duration::from_secs(30);
/// Fewer are read back by any job on a busy node.
const NOTABLE_BYTES: u64 = 512 << 10;
const MOST_PROCESSES: usize = 64;

const KEYS: [&str; 11] = [
    "anon",
    "file_mapped",
    "shmem",
    "kernel_stack",
    "pagetables",
    "slab_unreclaimable",
    "active_file",
    "workingset_refault_anon",
    "workingset_refault_file",
    "file",
    "slab_reclaimable",
];

#[derive(Default)]
pub struct MemoryMeter {
    /// Anonymous and mapped bytes on each node. Page cache that is only read through is neither.
    pub resident_by_node: Vec<u64>,
    /// The job has read back lost pages between its last two readings.
    pub is_refaulting: bool,
    last: Option<Last>,
    /// The most that the watermark allows for, if all of the job's reads came from a cache that others had filled.
    ceiling: Option<u64>,
    files: Background<u64>,
    next_files: Duration,
}

#[derive(Clone, Copy)]
struct Last {
    watermark: Option<u64>,
    /// All that was charged and not in use. That includes pages which a process has unmapped and the kernel has yet to free.
    cache: u64,
    /// The part of that which the kernel counts as cache.
    named_cache: u64,
    /// The bytes that had passed through the cache.
    moved: u64,
    /// The moved bytes that were written, or read from a disk, and so were surely charged to the job.
    charged: u64,
}

/// What has been read of a cgroup that may have vanished meanwhile.
pub struct MemoryFiles {
    current: u64,
    lines: [Vec<u64>; KEYS.len()],
    watermark: Option<u64>,
}

impl MemoryFiles {
    pub fn read(cgroup: &Cgroup, current: u64) -> Option<Self> {
        // First, so that cache which comes in between can only lower what it says of the peak.
        let watermark = cgroup.number("memory.peak");
        Some(Self { current, lines: cgroup.by_node(KEYS)?, watermark })
    }
}

impl MemoryMeter {
    /// The sample's counts of I/O must be no older than the files.
    pub fn take_files(&mut self, MemoryFiles { current, lines, watermark }: MemoryFiles, sample: &mut Sample) {
        let [
            anonymous,
            mapped,
            shared,
            stacks,
            tables,
            slab,
            active,
            anonymous_refaults,
            file_refaults,
            file,
            cached_slab,
        ] = lines.each_ref().map(|by_node| by_node.iter().sum::<u64>());
        let [anonymous_by_node, mapped_by_node, ..] = lines;
        self.resident_by_node =
            anonymous_by_node.iter().zip(mapped_by_node).map(|(anonymous, mapped)| anonymous + mapped).collect();
        sample.details.anonymous_by_node = anonymous_by_node;
        sample.details.unreclaimable_bytes = Some(anonymous + shared);
        let refaulted = (anonymous_refaults + file_refaults) * procfs::page_size();
        self.is_refaulting =
            sample.details.refaulted_bytes.replace(refaulted).is_some_and(|before| before + NOTABLE_BYTES <= refaulted);

        let used = anonymous + shared + stacks + tables + slab;
        let counts = [sample.io.read_bytes, sample.io.write_bytes, sample.block.read_bytes];
        let [moved, charged] = [&counts[..], &counts[1..]].map(|counts| counts.iter().flatten().sum());
        let cache = current.saturating_sub(used);
        let named_cache = cache.min(file.saturating_sub(shared) + cached_slab);
        let now = Last { watermark, cache, named_cache, moved, charged };
        let last = self.last.replace(now);
        let (memory, unseen_peak) =
            (&mut sample.memory, last.and_then(|last| peak_between(last, now, |then| (then.cache, then.moved))));
        let ceiling = last.and_then(|last| peak_between(last, now, |then| (then.named_cache, then.charged)));
        self.ceiling = self.ceiling.max(ceiling);
        memory.peak_bytes = memory.peak_bytes.max(Some(current)).max(last.and_then(|last| risen_watermark(last, now)));
        memory.used_bytes = Some(used);
        memory.cache_bytes = Some(now.cache);
        memory.peak_used_bytes = memory.peak_used_bytes.max(Some(used)).max(unseen_peak);
        let reused = active.max(mapped.saturating_sub(shared));
        memory.peak_reused_cache_bytes = memory.peak_reused_cache_bytes.max(Some(reused));
    }

    /// A process's own watermark takes in the files that it once had mapped, and the cgroup's the cache that has gone since.
    /// What both allow for is taken to be the job's own memory.
    pub fn take_peak(&self, counters: &JobCounters, sample: &mut Sample) {
        let bytes =
            |pages: i64| u64::try_from(pages).ok().filter(|&pages| pages > 0).map(|pages| pages * procfs::page_size());
        let before_exit = bytes(counters.largest_before_exit).min(self.ceiling);
        sample.memory.peak_used_bytes =
            sample.memory.peak_used_bytes.max(bytes(counters.memory.largest)).max(before_exit);
    }

    /// Off the loop, since a job's files can hang.
    pub fn follow_files(&mut self, cgroup: &Arc<Cgroup>, sample: &mut Sample, now: Duration) {
        sample.details.file_bytes = self.files.collect().or(sample.details.file_bytes);
        if self.is_refaulting && now >= self.next_files {
            let cgroup = cgroup.clone();
            self.files.start(move || file_bytes(&cgroup));
            self.next_files = now + FILES_EVERY;
        }
    }
}

/// A watermark that stands still may be an earlier job's.
fn risen_watermark(last: Last, now: Last) -> Option<u64> {
    now.watermark.filter(|_| now.watermark > last.watermark)
}

/// The kernel's watermark takes in the cache, so it shows a peak only beyond what the cache can have held.
/// `cache` gives the cache at a reading, and the bytes that had passed through it by then.
fn peak_between(last: Last, now: Last, cache: fn(Last) -> (u64, u64)) -> Option<u64> {
    let [(cache_then, passed_then), (cache_now, passed_now)] = [last, now].map(cache);
    let most_cache = cache_now.max(cache_then + passed_now.saturating_sub(passed_then));
    risen_watermark(last, now)?.checked_sub(most_cache)
}

pub fn take_kills(counters: &MemoryCounters, sample: &mut Sample) {
    sample.memory.oom_kills = Some(counters.oom_kills.into());
    let victim = || Victim { pid: counters.victim_pid, name: process_name(&counters.victim_name) };
    sample.memory.oom_victim = (counters.victim_pid != 0).then(victim);
}

/// The job's open files, and the parts of files that it has mapped. Each file counts once.
fn file_bytes(cgroup: &Cgroup) -> u64 {
    let mut sizes = BTreeMap::<u64, u64>::new();
    let mut note =
        |inode, bytes: u64| _ = sizes.entry(inode).and_modify(|size| *size = bytes.max(*size)).or_insert(bytes);
    for thread in cgroup.living_threads().into_iter().take(MOST_PROCESSES) {
        for map in
            Process::new(thread).and_then(|process| process.maps()).into_iter().flatten().filter(|map| map.inode != 0)
        {
            note(map.inode, map.address.1 - map.address.0);
        }
        let links = fs::read_dir(format!("/proc/{thread}/fd")).into_iter().flatten().flatten();
        let files = links.filter_map(|link| fs::metadata(link.path()).ok()).filter(|file| file.is_file());
        files.for_each(|file| note(file.ino(), file.len()));
    }
    sizes.values().fold(0, |sum, size| sum.saturating_add(*size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_watermark_is_a_peak_only_if_it_has_risen_and_cache_cannot_explain_it() {
        let last = Last { watermark: Some(100), cache: 20, named_cache: 20, moved: 1000, charged: 0 };
        let peak = |watermark, cache, moved| {
            peak_between(last, Last { watermark: Some(watermark), cache, moved, ..last }, |then| {
                (then.cache, then.moved)
            })
        };
        assert_eq!(peak(320, 20, 1000), Some(300));
        assert_eq!(peak(100, 0, 1000), None, "an earlier job's");
        assert_eq!(peak(320, 20, 1290), Some(10), "a file that was written and deleted");
        assert_eq!(peak(320, 310, 1000), Some(10), "a file that was mapped");
    }

    #[test]
    fn memory_given_back_before_an_exit_counts_only_as_far_as_the_cgroup_was_charged() {
        let peak = |ceiling| {
            let (meter, mut sample) = (MemoryMeter { ceiling, ..MemoryMeter::default() }, Sample::default());
            meter.take_peak(&JobCounters { largest_before_exit: 200, ..JobCounters::ZERO }, &mut sample);
            sample.memory.peak_used_bytes.map(|bytes| bytes / procfs::page_size())
        };
        let pages = |count| Some(count * procfs::page_size());
        assert_eq!([pages(210), pages(3), None].map(peak), [Some(200), Some(3), None]);
    }

    #[test]
    fn a_reading_in_the_middle_of_an_unmapping_does_not_lower_the_peak() {
        let (mut meter, mut sample, page) = (MemoryMeter::default(), Sample::default(), procfs::page_size());
        for (current, anonymous, file) in [(0, 0, 0), (350, 160, 150)] {
            let pages = |key| match key {
                "anon" => anonymous,
                "file" => file,
                _ => 0,
            };
            let lines = KEYS.map(|key| vec![pages(key) * page]);
            let files = MemoryFiles { current: current * page, lines, watermark: Some(current * page) };
            meter.take_files(files, &mut sample);
        }
        meter.take_peak(&JobCounters { largest_before_exit: 200, ..JobCounters::ZERO }, &mut sample);
        assert_eq!(sample.memory.peak_used_bytes, Some(200 * page));
    }
}
