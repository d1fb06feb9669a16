//! Which job a task belongs to. Registers a job's cgroup before its first process runs.
//!
//! Hooks: the tracepoints `cgroup_mkdir`, `cgroup_attach_task` and `cgroup_rmdir`.

use aya_ebpf::{
    bindings::{BPF_ANY, BPF_F_NO_PREALLOC, BPF_NOEXIST},
    helpers::generated::{bpf_get_current_ancestor_cgroup_id, bpf_get_current_cgroup_id, bpf_probe_read_kernel_str},
    macros::{btf_tracepoint, map},
    maps::{Array, HashMap, LpmTrie, PerCpuArray, RingBuf, lpm_trie::Key},
    programs::BtfTracePointContext,
};
use aya_log_ebpf::warn;
use slotguard_common::{
    ABSENT, CGROUP_PATH_LEN, Gate, JobCounters, JobEvent, MAX_JOBS, MAX_LEVELS, PayloadCounters, Settings,
    WATCH_PREFIX_LEN, WatchKey, job_event, lost,
};

use crate::kernel::{Address, Struct, atomic_add, count_lost, current_task, entry, offset};

#[map]
pub static SETTINGS: Array<Settings> = Array::with_max_entries(1, 0);
/// Each payload's counts, by the id of its sub-cgroup.
#[map]
pub static PAYLOADS: HashMap<u64, PayloadCounters> = HashMap::with_max_entries(MAX_JOBS, BPF_F_NO_PREALLOC);
/// Each watch holds the gate that its jobs start with.
#[map]
static WATCHES: LpmTrie<WatchKey, Gate> = LpmTrie::with_max_entries(1024, 0);
#[map]
pub static JOBS: HashMap<u64, JobCounters> = HashMap::with_max_entries(MAX_JOBS, BPF_F_NO_PREALLOC);
#[map]
pub static GATES: HashMap<u64, Gate> = HashMap::with_max_entries(MAX_JOBS, BPF_F_NO_PREALLOC);
#[map]
static JOB_EVENTS: RingBuf = RingBuf::with_byte_size(256 * 1024, 0);

/// A tag for the last cgroup seen on this CPU, and its [`Owner`]. One word, because a probe can be preempted.
#[map]
static LAST_SEEN: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

static NEWBORN: JobCounters = JobCounters { from_birth: 1, ..JobCounters::ZERO };

/// Unwrap an `Option<Job>` at once. If it is kept, the compiler may load the undefined `id` of a `None`, which the
/// verifier of Linux 5.10 refuses.
pub struct Job {
    pub id: u64,
    pub counters: &'static mut JobCounters,
}

#[inline(always)]
pub fn current_job() -> Option<Job> {
    with_current_job(None, Some)
}

/// `id` is the low half of it.
#[inline(always)]
pub fn counters_if_current(id: u32) -> Option<&'static mut JobCounters> {
    with_current_job(None, |job| (job.id as u32 == id).then_some(job.counters))
}

/// The low half of it, or 0. An `Option` here would leave an undefined value that Linux 6.1's verifier refuses.
#[inline(never)]
fn current_job_id() -> u32 {
    with_current_job(0, |job| job.id as u32)
}

#[inline(always)]
fn with_current_job<T>(none: T, some: impl FnOnce(Job) -> T) -> T {
    if offset!(cgroup.has_ancestor_helper) == 0 {
        let cgroup = cgroup_of_task(current_task());
        return find_job(|level| ancestor_id(cgroup, level), none, some);
    }
    // SAFETY: the helper takes an integer and gives 0 for a level below the task's cgroup.
    find_job(|level| unsafe { bpf_get_current_ancestor_cgroup_id(level.into()) }, none, some)
}

/// Whose a cgroup is. The low half of a cgroup's id never has its top bit set.
#[derive(Clone, Copy)]
pub struct Owner(u64);

impl Owner {
    const IN_A_PAYLOAD: u64 = 1 << 31;

    /// The low half of its id, or 0 for none.
    #[inline(always)]
    pub fn job(self) -> u32 {
        (self.0 & (Self::IN_A_PAYLOAD - 1)) as u32
    }

    #[inline(always)]
    pub fn is_in_a_payload(self) -> bool {
        self.0 >= Self::IN_A_PAYLOAD
    }
}

/// Needs no hash look-up as a rule, and may name a job that has ended.
#[inline(always)]
pub fn likely_job(settings: &Settings) -> Owner {
    // Keeps the tags of neighbouring generations far apart, since the ids of living cgroups are close together.
    const SPREAD: u32 = 0x9e37_79b9;

    let Some(seen) = LAST_SEEN.get_ptr_mut(0) else { return Owner(0) };
    // SAFETY: the helper works in every context, and the pointer is this CPU's element of a live map.
    unsafe {
        let cgroup = bpf_get_current_cgroup_id();
        let tag = u64::from((cgroup as u32).wrapping_add(settings.generation.wrapping_mul(SPREAD))) << 32;
        let mut owner = seen.read_volatile() ^ tag;
        if owner >> 32 != 0 {
            owner = current_job_id().into();
            if owner != 0 && PAYLOADS.get_ptr(cgroup).is_some() {
                owner |= Owner::IN_A_PAYLOAD;
            }
            if bpf_get_current_cgroup_id() == cgroup {
                seen.write_volatile(tag | owner);
            }
        }
        Owner(owner)
    }
}

/// The low half of its id, or 0.
#[inline(always)]
pub fn likely_job_id() -> u32 {
    SETTINGS.get(0).map_or(0, |settings| likely_job(settings).job())
}

/// Makes each CPU forget what it knows of cgroups and files.
#[inline(always)]
pub fn start_generation() {
    if let Some(settings) = SETTINGS.get_ptr_mut(0) {
        // SAFETY: the pointer is an element of a live map.
        atomic_add(unsafe { &mut (*settings).generation }, 1);
    }
}

#[inline(always)]
pub fn cgroup_of_task(task: impl Struct) -> Address {
    task.follow(offset!(cgroup.task_css_set)).follow(offset!(cgroup.css_set_cgroup)).address()
}

#[inline(always)]
pub fn job_of_task(task: impl Struct) -> Option<Job> {
    job_of_cgroup(cgroup_of_task(task))
}

#[inline(always)]
pub fn job_of_cgroup(cgroup: Address) -> Option<Job> {
    find_job(|level| ancestor_id(cgroup, level), None, Some)
}

#[inline(always)]
fn find_job<T>(ancestor_at: impl Fn(u8) -> u64, none: T, some: impl FnOnce(Job) -> T) -> T {
    let Some(settings) = SETTINGS.get(0) else { return none };
    for &level in settings.levels.iter().take(MAX_LEVELS) {
        if level == 0 {
            break;
        }
        let id = ancestor_at(level);
        if id != 0
            && let Some(counters) = entry(&JOBS, &id)
        {
            return some(Job { id, counters });
        }
    }
    none
}

#[inline(always)]
pub fn ancestor_id(cgroup: Address, level: u8) -> u64 {
    if cgroup.get::<u32>(offset!(cgroup.level)) < level.into() {
        return 0;
    }
    let position = u32::from(level) * 8;
    match offset!(cgroup.ancestors) {
        ABSENT => cgroup.get(offset!(cgroup.ancestor_ids) + position),
        ancestors => cgroup_id(cgroup.follow(ancestors + position)),
    }
}

#[inline(always)]
pub fn cgroup_id(cgroup: Address) -> u64 {
    cgroup.follow(offset!(cgroup.node)).get(offset!(cgroup.node_id))
}

/// The tracepoints fire for v1 hierarchies too, whose ids overlap with the unified one's.
#[inline(always)]
pub fn is_unified(cgroup: Address) -> bool {
    cgroup.follow(offset!(cgroup.root)).get::<u32>(offset!(cgroup.root_hierarchy_id)) == 0
}

#[inline(always)]
pub fn tell_agent(kind: u32, job: u64, number: u32, path: Address) {
    let Some(mut slot) = JOB_EVENTS.reserve::<JobEvent>(0) else {
        return count_lost(lost::JOBS);
    };
    let event = slot.as_mut_ptr();
    // SAFETY: `event` is reserved space of the right size. The helper ends the path with a zero, also on failure.
    unsafe {
        (*event).job = job;
        (*event).kind = kind;
        (*event).number = number;
        bpf_probe_read_kernel_str((&raw mut (*event).path).cast(), CGROUP_PATH_LEN as u32, path.0 as *const _);
    }
    slot.submit(0);
}

/// slurmstepd's cgroup lies beside that of its step's processes, and no prefix tells the two apart. `length` counts the
/// zero that ends the path.
#[inline(always)]
fn is_for_slurmstepd(path: Address, length: i64) -> bool {
    const ENDING: u64 = u64::from_le_bytes(*b"\0/slurm\0");

    length >= 8 && Address(path.0 + length as u64 - 8).get::<u64>(0) & !0xff == ENDING
}

/// Registers the watched cgroup that is, or holds, `cgroup`.
#[inline(always)]
fn register(ctx: &BtfTracePointContext, cgroup: Address, path: Address, is_new: bool) -> Option<()> {
    let mut key = Key::new(8 * size_of::<WatchKey>() as u32, WatchKey { level: 0, prefix: [0; WATCH_PREFIX_LEN] });
    let prefix = (&raw mut key.data.prefix).cast();
    // SAFETY: the helper writes at most the length of the prefix.
    let length = unsafe { bpf_probe_read_kernel_str(prefix, WATCH_PREFIX_LEN as u32, path.0 as *const _) };
    let is_a_daemons = is_for_slurmstepd(path, length);
    let depth: u32 = cgroup.get(offset!(cgroup.level));

    for &level in SETTINGS.get(0)?.levels.iter().take_while(|&&level| level != 0) {
        let is_at_the_level = depth == level.into();
        if depth < level.into() || (is_new && !is_at_the_level) || (is_a_daemons && is_at_the_level) {
            continue;
        }
        let id = ancestor_id(cgroup, level);
        if JOBS.get_ptr(id).is_some() {
            break;
        }
        key.data.level = level;
        let Some(gate) = WATCHES.get(&key) else { continue };
        #[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would not fit on a probe's stack")]
        if JOBS.insert(id, &NEWBORN, BPF_NOEXIST.into()).is_err() || GATES.insert(id, gate, BPF_ANY.into()).is_err() {
            warn!(ctx, "no room to register cgroup {}", id);
            count_lost(lost::JOBS);
        }
        start_generation();
        tell_agent(job_event::REGISTERED, id, level.into(), path);
        break;
    }
    Some(())
}

#[btf_tracepoint]
fn job_created(ctx: BtfTracePointContext) -> i32 {
    let cgroup = Address(ctx.arg(0));
    if is_unified(cgroup) {
        register(&ctx, cgroup, Address(ctx.arg(1)), true);
    }
    0
}

/// A scheduler may put a job into a cgroup that an earlier job left behind.
#[btf_tracepoint]
fn job_entered(ctx: BtfTracePointContext) -> i32 {
    let cgroup = Address(ctx.arg(0));
    if is_unified(cgroup) {
        register(&ctx, cgroup, Address(ctx.arg(1)), false);
    }
    0
}

#[btf_tracepoint]
fn job_removed(ctx: BtfTracePointContext) -> i32 {
    let cgroup = Address(ctx.arg(0));
    let id = cgroup_id(cgroup);
    if is_unified(cgroup) && JOBS.get_ptr(id).is_some() {
        tell_agent(job_event::REMOVED, id, 0, Address(0));
    }
    0
}
