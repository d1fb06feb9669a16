//! A cgroup's memory apart from its cache, and the peak of that.
//!
//! No one source has the peak. Readings miss what comes and goes between them, the kernel's watermark takes in the cache,
//! and the probes see each process apart. So the peak has a lower bound, which some source has shown, and an upper one.

use slotguard_common::{JobCounters, MemoryCounters};

use super::{Cgroup, census::process_name, volumes::InMemory};
use crate::model::{Sample, Victim};

/// Fewer are read back by any job on a busy node.
const NOTABLE_BYTES: u64 = 512 << 10;

const KEYS: [&str; 15] = [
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
    "active_anon",
    "inactive_anon",
    "unevictable",
    "swapcached",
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
    /// The most that the job has had mapped from its own cache.
    own_mapped: u64,
}

/// What the last reading of the cgroup's files found. Sizes are in bytes.
#[derive(Clone, Copy, Default)]
struct Last {
    watermark: Option<u64>,
    /// All that was charged and not in use. That includes pages which a process has unmapped and the kernel has yet to free.
    cache: u64,
    /// The part of that which the kernel counts as cache.
    named_cache: u64,
    /// What had passed through the cache.
    moved: u64,
    /// The moved bytes that were written, or read from a disk, and so were surely charged to the job.
    charged: u64,
    /// Resident, and with the pages that were freed lazily.
    anonymous: u64,
    shared: u64,
    kernel: u64,
    swapped: u64,
    /// What had been written to a tmpfs.
    written_to_memory: u64,
    /// The probes' highest sum of the processes' anonymous memory.
    sampled_peak: u64,
}

/// What has been read of a cgroup that may have vanished meanwhile.
pub struct MemoryFiles {
    current: u64,
    lines: [Vec<u64>; KEYS.len()],
    watermark: Option<u64>,
    /// This takes in the pages that zswap has compressed, and those that are both swapped out and resident.
    swap: Option<u64>,
    /// The size to which zswap has compressed them.
    compressed: u64,
}

impl MemoryFiles {
    pub fn read(cgroup: &Cgroup, current: u64) -> Option<Self> {
        // First, so that cache which comes in between can only lower what it says of the peak.
        let watermark = cgroup.number("memory.peak");
        // Before the lines, so that a page which is swapped out in between is not counted twice.
        let swap = cgroup.number("memory.swap.current");
        let compressed = swap.filter(|&bytes| bytes > 0).and_then(|_| cgroup.number("memory.zswap.current"));
        Some(Self { current, lines: cgroup.by_node(KEYS)?, watermark, swap, compressed: compressed.unwrap_or(0) })
    }

    fn by_node(&self, key: &str) -> &[u64] {
        &self.lines[KEYS.iter().position(|known| *known == key).expect("the key is one of KEYS")]
    }

    fn sum(&self, keys: &[&str]) -> u64 {
        keys.iter().flat_map(|key| self.by_node(key)).sum()
    }
}

fn bytes(pages: i64) -> u64 {
    pages.max(0) as u64 * procfs::page_size()
}

impl MemoryMeter {
    /// The sample's counts of I/O must be no older than the files. `counters` is `None` without the `memory_peak` probe.
    pub fn take_files(
        &mut self,
        files: &MemoryFiles,
        counters: Option<&JobCounters>,
        tmpfs: InMemory,
        sample: &mut Sample,
    ) {
        self.take_details(files, sample);
        let peaks = counters.unwrap_or(&JobCounters::ZERO).peaks;
        let [anonymous, shared, mapped] = ["anon", "shmem", "file_mapped"].map(|key| files.sum(&[key]));
        let kernel = files.sum(&["kernel_stack", "pagetables", "slab_unreclaimable"]);
        // These lists lack the pages that were freed lazily, and have those that are on their way to swap.
        let listed = files.sum(&["active_anon", "inactive_anon"]);
        let resident = match peaks.has_freed_lazily {
            0 => (anonymous + shared).max(listed),
            _ => listed + files.sum(&["unevictable"]),
        };
        let swapped = files.swap.map(|bytes| bytes.saturating_sub(files.sum(&["swapcached"])));
        let cached = files.sum(&["file", "slab_reclaimable"]).saturating_sub(shared);
        // Some sites have the pool's huge pages charged, which only later kernels show in the lines.
        let unexplained = files.current.saturating_sub(anonymous + shared + kernel + cached + files.compressed);
        let used = resident + kernel + unexplained.min(bytes(peaks.largest_huge));
        let cache = files.current.saturating_sub(used + files.compressed);

        let [read, written, read_from_disks] =
            [sample.io.read_bytes, sample.io.write_bytes, sample.block.read_bytes].map(Option::unwrap_or_default);
        let charged = written.saturating_sub(tmpfs.written) + read_from_disks;
        let now = Last {
            watermark: files.watermark,
            cache,
            named_cache: cache.min(cached),
            moved: charged + read.saturating_sub(tmpfs.read),
            charged,
            anonymous,
            shared,
            kernel,
            swapped: swapped.unwrap_or(0),
            written_to_memory: tmpfs.written,
            sampled_peak: bytes(peaks.sum),
        };
        let (last, memory) = (self.last.replace(now), &mut sample.memory);
        memory.used_bytes = Some(used);
        memory.cache_bytes = Some(cache);
        memory.swap_bytes = swapped;
        memory.peak_bytes =
            memory.peak_bytes.max(Some(files.current)).max(last.and_then(|last| risen_watermark(last, now)));
        memory.peak_used_bytes = memory.peak_used_bytes.max(Some(used + now.swapped));
        // The watermark takes in lazily freed pages too.
        if let Some(last) = last.filter(|_| peaks.has_freed_lazily == 0) {
            let unseen_peak = peak_between(last, now, |then| (then.cache, then.moved));
            memory.peak_used_bytes = memory.peak_used_bytes.max(unseen_peak);
            self.ceiling = self.ceiling.max(peak_between(last, now, |then| (then.named_cache, then.charged)));
        }
        if counters.is_some() {
            let last = last.unwrap_or_default();
            let most_charged = now.watermark.map_or(u64::MAX, |bytes| bytes + last.swapped.max(now.swapped));
            memory.peak_possible_bytes =
                memory.peak_possible_bytes.max(Some(most_between(last, now).min(most_charged)));
        }
        self.own_mapped = self.own_mapped.max(mapped.saturating_sub(shared));
        let reused = files.sum(&["active_file"]).max(self.own_mapped);
        memory.peak_reused_cache_bytes = memory.peak_reused_cache_bytes.max(Some(reused));
    }

    fn take_details(&mut self, files: &MemoryFiles, sample: &mut Sample) {
        let nodes = files.by_node("anon").iter().zip(files.by_node("file_mapped"));
        self.resident_by_node = nodes.map(|(anonymous, mapped)| anonymous + mapped).collect();
        sample.details.anonymous_by_node = files.by_node("anon").into();
        sample.details.unreclaimable_bytes = Some(files.sum(&["anon", "shmem"]));
        let refaulted = files.sum(&["workingset_refault_anon", "workingset_refault_file"]) * procfs::page_size();
        self.is_refaulting =
            sample.details.refaulted_bytes.replace(refaulted).is_some_and(|before| before + NOTABLE_BYTES <= refaulted);
    }

    /// Allows for what a cgroup may have used between its last reading and its removal.
    pub fn take_removal(&self, counters: &JobCounters, tmpfs: InMemory, sample: &mut Sample) {
        let last = self.last.unwrap_or_default();
        let end = Last { written_to_memory: tmpfs.written, sampled_peak: bytes(counters.peaks.sum), ..last };
        sample.memory.peak_possible_bytes = sample.memory.peak_possible_bytes.max(Some(most_between(last, end)));
    }

    /// Takes what the probes have seen of single processes.
    pub fn take_samples(&self, counters: &JobCounters, sample: &mut Sample) {
        let (memory, peaks) = (&mut sample.memory, &counters.peaks);
        let known = |bytes| Some(bytes).filter(|&bytes| bytes > 0);
        // A process's own watermark takes in the files that it once had mapped, and the cgroup's the cache that has gone
        // since. What both allow for is taken to be the job's own memory, and the rest to be files.
        let before_exit = known(bytes(counters.largest_before_exit)).filter(|_| peaks.has_freed_lazily == 0);
        memory.peak_used_bytes =
            memory.peak_used_bytes.max(known(bytes(counters.memory.largest))).max(before_exit.min(self.ceiling));
        let unmapped = before_exit.unwrap_or(0).saturating_sub(memory.peak_used_bytes.unwrap_or(0));
        // Only the job's own cache tells whether its processes map the same files. It has them if it has most of one's.
        let largest = bytes(peaks.largest_mapped);
        let together = if self.own_mapped > largest / 2 { 0 } else { bytes(peaks.mapped) };
        memory.peak_reused_cache_bytes = memory.peak_reused_cache_bytes.max(known(largest.max(together).max(unmapped)));
        memory.peak_huge_bytes = Some(bytes(peaks.largest_huge));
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

/// The most that the job can have used between two readings, if each kind of its memory peaked at the same moment.
fn most_between(last: Last, now: Last) -> u64 {
    let sampled = if now.sampled_peak > last.sampled_peak { now.sampled_peak } else { 0 };
    let private = sampled.max(last.anonymous + last.swapped).max(now.anonymous + now.swapped);
    let shared = now.shared.max(last.shared + now.written_to_memory.saturating_sub(last.written_to_memory));
    private + shared + last.kernel.max(now.kernel)
}

pub fn take_kills(counters: &MemoryCounters, sample: &mut Sample) {
    sample.memory.oom_kills = Some(counters.oom_kills.into());
    let victim = || Victim { pid: counters.victim_pid, name: process_name(&counters.victim_name) };
    sample.memory.oom_victim = (counters.victim_pid != 0).then(victim);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One cgroup's readings. Sizes are in pages.
    struct Readings {
        meter: MemoryMeter,
        sample: Sample,
        counters: JobCounters,
        watermark: u64,
        swap: u64,
        tmpfs: InMemory,
    }

    impl Readings {
        fn new() -> Self {
            let (meter, sample, tmpfs) = Default::default();
            Self { meter, sample, counters: JobCounters::ZERO, watermark: 0, swap: 0, tmpfs }.read(0, &[])
        }

        fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
            change(&mut self);
            self
        }

        fn read(mut self, current: u64, lines: &[(&str, u64)]) -> Self {
            let page = procfs::page_size();
            let lines = KEYS.map(|key| lines.iter().filter(|line| line.0 == key).map(|line| line.1 * page).collect());
            self.watermark = self.watermark.max(current);
            let [current, watermark, swap] = [current, self.watermark, self.swap].map(|pages| pages * page);
            let files = MemoryFiles { current, lines, watermark: Some(watermark), swap: Some(swap), compressed: 0 };
            self.meter.take_files(&files, Some(&self.counters), self.tmpfs, &mut self.sample);
            self.meter.take_samples(&self.counters, &mut self.sample);
            self
        }

        /// The known peak, the possible one, and the reused files.
        fn peaks(&self) -> [u64; 3] {
            let memory = &self.sample.memory;
            [memory.peak_used_bytes, memory.peak_possible_bytes, memory.peak_reused_cache_bytes]
                .map(|bytes| bytes.unwrap() / procfs::page_size())
        }
    }

    #[test]
    fn a_watermark_is_a_peak_only_if_it_has_risen_and_cache_cannot_explain_it() {
        let last = Last { watermark: Some(100), cache: 20, moved: 1000, ..Last::default() };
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
    fn what_a_process_gave_back_before_its_exit_is_its_own_as_far_as_the_cgroup_was_charged_and_else_files() {
        let exited = || Readings::new().with(|job| job.counters.largest_before_exit = 200);
        // The reading comes in the middle of the unmapping.
        assert_eq!(exited().read(350, &[("anon", 160), ("file", 150)]).peaks(), [200, 160, 0]);
        assert_eq!(exited().read(3, &[("anon", 3)]).peaks(), [3, 3, 197]);
    }

    #[test]
    fn a_page_counts_once_whether_it_is_resident_swapped_out_or_both() {
        let lines = [("anon", 240), ("inactive_anon", 256), ("swapcached", 36)];
        let job = Readings::new().with(|job| job.swap = 180).read(256, &lines);
        assert_eq!((job.peaks()[0], job.sample.memory.swap_bytes), (400, Some(144 * procfs::page_size())));
    }

    #[test]
    fn lazily_freed_pages_are_possible_and_not_known_to_be_needed() {
        let job = Readings::new().with(|job| {
            job.counters.peaks.has_freed_lazily = 1;
            job.counters.peaks.sum = 500;
            job.counters.largest_before_exit = 500;
            job.counters.memory.largest = 100;
        });
        assert_eq!(job.read(500, &[("anon", 500), ("active_anon", 40)]).read(0, &[]).peaks(), [100, 500, 0]);
    }

    #[test]
    fn a_tmpfs_file_that_comes_and_goes_between_two_readings_is_no_cache() {
        let wrote = |job: &mut Readings| {
            let bytes = 300 * procfs::page_size();
            job.tmpfs = InMemory { read: bytes, written: bytes };
            job.sample.io.read_bytes = Some(bytes);
            job.sample.io.write_bytes = Some(bytes);
            job.watermark = job.watermark.max(300);
        };
        assert_eq!(Readings::new().with(wrote).read(0, &[]).peaks(), [300, 300, 0]);
        let once_larger = Readings::new().read(900, &[("file", 900)]);
        assert_eq!(once_larger.with(wrote).read(0, &[]).peaks(), [0, 300, 0]);
    }

    #[test]
    fn the_processes_together_can_have_used_no_more_than_the_cgroup_was_charged() {
        let grew = |job: &mut Readings| job.counters.peaks.sum = 400;
        let cached = |pages| Readings::new().read(pages, &[("file", pages)]).with(grew);
        assert_eq!([900, 250].map(|pages| cached(pages).read(0, &[]).peaks()[1]), [400, 250]);
        let removed = cached(250).with(|job| job.meter.take_removal(&job.counters, job.tmpfs, &mut job.sample));
        assert_eq!(removed.peaks()[1], 400);
    }

    #[test]
    fn mapped_files_count_whoever_has_cached_them_and_huge_pages_only_where_they_are_charged() {
        let maps = |job: &mut Readings| {
            job.counters.peaks.largest_mapped = 300;
            job.counters.peaks.mapped = 600;
        };
        let own = [("file", 300), ("file_mapped", 300)];
        assert_eq!(Readings::new().with(maps).read(300, &own).peaks(), [0, 0, 300]);
        assert_eq!(Readings::new().with(maps).read(0, &[]).peaks(), [0, 0, 600]);
        let huge =
            |current| Readings::new().with(|job| job.counters.peaks.largest_huge = 200).read(current, &[("anon", 2)]);
        assert_eq!([2, 202].map(|current| huge(current).peaks()[0]), [2, 202]);
        assert_eq!(huge(2).sample.memory.peak_huge_bytes, Some(200 * procfs::page_size()));
    }
}
