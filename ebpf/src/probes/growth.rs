//! Adds up each job's net growth on the shared volumes, without a call to their servers.
//!
//! Hook: entry to `security_file_open`. `files` reports the writes, truncations and removals.

use aya_ebpf::{
    bindings::BPF_ANY,
    macros::{fentry, map},
    maps::LruHashMap,
    programs::FEntryContext,
};
use slotguard_common::{FileKey, Settings};

use crate::{
    jobs::{Job, SETTINGS, current_job},
    kernel::{Address, REGULAR_FILE, Struct, Typed, atomic_add, file_key, file_type, offset},
    volumes,
};

/// How much of each file is accounted for: its size when a job opened it, and what was written since. Never more than
/// its size, so that an overwrite adds nothing, and a hole adds only as it is filled.
#[map]
static FILLED: LruHashMap<FileKey, u64> = LruHashMap::with_max_entries(8192, 0);

#[inline(always)]
pub fn is_followed(settings: &Settings, device: u32) -> bool {
    settings.shared_devices.iter().take_while(|&&shared| shared != 0).any(|&shared| shared == device)
}

#[inline(always)]
fn is_on_shared_volume(key: &FileKey) -> bool {
    SETTINGS.get(0).is_some_and(|settings| is_followed(settings, key.device))
}

#[inline(always)]
fn filled(key: &FileKey) -> Option<u64> {
    // SAFETY: RCU keeps the value's memory valid until the program ends.
    unsafe { FILLED.get(key) }.copied()
}

#[inline(always)]
fn charge(job: Job, inode: impl Struct, bytes: i64) {
    if let Some(stripe) = volumes::stripe(job.id as u32, inode, file_key(inode).device) {
        atomic_add(&mut stripe.bytes.grown, bytes);
    }
}

#[inline(never)]
pub fn resized(inode: Address, added: u64) {
    let Some(job) = current_job() else { return };
    let (key, size) = (file_key(inode), inode.get::<u64>(offset!(file.inode_size)));
    let before = filled(&key).unwrap_or(size);
    let after = before.wrapping_add(added).min(size);
    let _ = FILLED.insert(key, after, BPF_ANY.into());
    charge(job, inode, after.wrapping_sub(before) as i64);
}

#[inline(never)]
pub fn removed(inode: Typed) {
    let key = file_key(inode);
    if !is_on_shared_volume(&key) {
        return;
    }
    let Some(job) = current_job() else { return };
    let freed = filled(&key).unwrap_or_else(|| inode.get(offset!(file.inode_size)));
    let _ = FILLED.remove(key);
    charge(job, inode, (freed as i64).wrapping_neg());
}

#[fentry]
fn opening(ctx: FEntryContext) -> i32 {
    const FOR_WRITING: u32 = 2;

    let file = Typed(ctx.arg(0));
    let inode = file.follow(offset!(file.inode));
    if file.get::<u32>(offset!(file.mode)) & FOR_WRITING != 0 && file_type(inode) == REGULAR_FILE {
        let key = file_key(inode);
        if is_on_shared_volume(&key) && current_job().is_some() {
            let _ = FILLED.insert(key, inode.get::<u64>(offset!(file.inode_size)), BPF_ANY.into());
        }
    }
    0
}
