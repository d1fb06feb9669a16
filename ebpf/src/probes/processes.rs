//! The probes' entry for each process of a job, which `lineage` works on.

use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST},
    macros::map,
    maps::HashMap,
};
use slotguard_common::{Process, lost};
use slotguard_ebpf::lineage::Family;

use crate::kernel::{Address, Struct, atomic_add, count_lost, entry, offset};

#[map]
pub static PROCESSES: HashMap<u64, Process> = HashMap::with_max_entries(131_072, BPF_F_NO_PREALLOC);

pub struct Processes;

impl Family for Processes {
    #[inline(always)]
    fn with<T>(&self, key: u64, change: impl FnOnce(&mut Process) -> T) -> Option<T> {
        entry(&PROCESSES, &key).map(change)
    }

    #[inline(always)]
    fn insert(&self, key: u64, process: &Process) -> bool {
        PROCESSES.insert(key, process, BPF_NOEXIST.into()).inspect_err(|_| count_lost(lost::FORKS)).is_ok()
    }

    #[inline(always)]
    fn remove(&self, key: u64) -> bool {
        PROCESSES.remove(key).is_ok()
    }

    #[inline(always)]
    fn add(counter: &mut i32, amount: i32) {
        atomic_add(counter, amount);
    }
}

/// An entry can outlive its process, so the key holds more than the process id, which is reused.
#[inline(always)]
pub fn process_key(task: Address, job: u64) -> u64 {
    let started: u64 = task.follow(offset!(task.group_leader)).get(offset!(task.start_time));
    u64::from(task.get::<u32>(offset!(task.tgid))) << 32 | u64::from((started ^ job) as u32)
}
