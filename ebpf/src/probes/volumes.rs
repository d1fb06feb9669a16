//! Each job's totals on each file system. They start in a hash map, and a busy one goes on in a slot for each CPU.

use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST},
    helpers::generated::{bpf_get_current_cgroup_id, bpf_get_smp_processor_id},
    macros::map,
    maps::{HashMap, PerCpuArray},
};
use slotguard_common::{
    CpuTotals, MAX_JOBS, MAX_VOLUMES_PER_JOB, OTHER_DEVICES, STRIPES, Stripe, Stripes, TOTAL_SLOTS, VolumeKey, lost,
};

use crate::{
    jobs::counters_if_current,
    kernel::{Struct, atomic_add, count_lost, offset},
};

#[map]
static VOLUMES: HashMap<VolumeKey, Stripes> = HashMap::with_max_entries(MAX_JOBS, BPF_F_NO_PREALLOC);

#[map]
static CPU_TOTALS: PerCpuArray<CpuTotals> = PerCpuArray::with_max_entries(TOTAL_SLOTS, 0);
/// The agent empties a slot before it frees it.
#[map]
static SLOT_OWNERS: HashMap<u32, VolumeKey> = HashMap::with_max_entries(TOTAL_SLOTS, BPF_F_NO_PREALLOC);

const USES_FOR_A_SLOT: u64 = 64;
const SLOTS_TRIED: u32 = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Total {
    Read,
    Written,
    HalfOperations,
}

static NOTHING: Stripes = Stripes::ZERO;

#[inline(always)]
fn of_this_cpu(stripes: *mut Stripes) -> &'static mut Stripe {
    // SAFETY: the helper takes no arguments, and the pointer is a value in a live map. Callers add atomically.
    unsafe { &mut (*stripes).0[bpf_get_smp_processor_id() as usize % STRIPES] }
}

/// `inode` is any on that device.
#[inline(always)]
pub fn stripe(job: u32, inode: impl Struct, device: u32) -> Option<&'static mut Stripe> {
    let key = VolumeKey { job, device };
    VOLUMES.get_ptr_mut(key).or_else(|| first_use(key, inode.follow(offset!(file.inode_super)))).map(of_this_cpu)
}

/// Gives the slot to which the next amount can go straight, or 0.
#[inline(always)]
pub fn add(stripe: &mut Stripe, key: VolumeKey, total: Total, amount: u64) -> u32 {
    let slot = stripe.slot as u32 % TOTAL_SLOTS;
    if slot != 0 {
        add_in_slot(slot, total, amount);
        return slot;
    }
    add_in_stripe(stripe, total, amount);
    stripe.uses += 1;
    if stripe.uses.is_multiple_of(USES_FOR_A_SLOT) {
        take_slot(stripe, key);
    }
    0
}

#[inline(always)]
fn add_in_stripe(stripe: &mut Stripe, total: Total, amount: u64) {
    let counter = match total {
        Total::Read => &mut stripe.bytes.read,
        Total::Written => &mut stripe.bytes.written,
        Total::HalfOperations => &mut stripe.calls.half_operations,
    };
    atomic_add(counter, amount);
}

#[inline(always)]
pub fn add_in_slot(slot: u32, total: Total, amount: u64) {
    let Some(totals) = CPU_TOTALS.get_ptr_mut(slot) else { return };
    // SAFETY: the pointer is this CPU's element of a live map. The add is atomic, since a probe can be preempted.
    let totals = unsafe { &mut *totals };
    let counter = match total {
        Total::Read => &mut totals.read,
        Total::Written => &mut totals.written,
        Total::HalfOperations => &mut totals.half_operations,
    };
    atomic_add(counter, amount);
}

/// Every CPU tries the same ones in the same order, and so comes to the same.
#[inline(never)]
fn take_slot(stripe: &mut Stripe, key: VolumeKey) {
    let first = (key.job.wrapping_mul(0x85eb_ca6b) ^ key.device).wrapping_mul(0x9e37_79b9) >> 21;
    for slot in (0..SLOTS_TRIED).map(|tried| (first + tried) % (TOTAL_SLOTS - 1) + 1) {
        let _ = SLOT_OWNERS.insert(slot, key, BPF_NOEXIST.into());
        // SAFETY: RCU keeps the value's memory valid until the program ends.
        if unsafe { SLOT_OWNERS.get(slot) } == Some(&key) {
            stripe.slot = slot.into();
            return;
        }
    }
}

/// Allocates nothing, and works from outside the job.
#[inline(always)]
pub fn known_stripe(job: u32, device: u32) -> Option<&'static mut Stripe> {
    let of = |device| VOLUMES.get_ptr_mut(VolumeKey { job, device });
    of(device).or_else(|| of(OTHER_DEVICES)).map(of_this_cpu)
}

#[inline(always)]
fn of_payload(cgroup: u64) -> VolumeKey {
    VolumeKey { job: cgroup as u32, device: OTHER_DEVICES }
}

/// A payload takes no slot, since it ends without the agent.
#[inline(always)]
pub fn add_for_current_payload(total: Total, amount: u64) {
    // SAFETY: the helper takes no arguments.
    if let Some(stripes) = VOLUMES.get_ptr_mut(of_payload(unsafe { bpf_get_current_cgroup_id() })) {
        add_in_stripe(of_this_cpu(stripes), total, amount);
    }
}

#[inline(always)]
pub fn add_payload(cgroup: u64) {
    insert(of_payload(cgroup));
}

#[inline(always)]
pub fn remove_payload(cgroup: u64) {
    let _ = VOLUMES.remove(of_payload(cgroup));
}

#[inline(always)]
#[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would not fit on a probe's stack")]
fn insert(key: VolumeKey) -> bool {
    VOLUMES.insert(key, &NOTHING, BPF_NOEXIST.into()).is_ok()
}

#[inline(always)]
fn first_use(mut key: VolumeKey, file_system: impl Struct) -> Option<*mut Stripes> {
    if !stores_files(file_system) {
        return None;
    }
    let counters = counters_if_current(key.job)?;
    if counters.volumes >= MAX_VOLUMES_PER_JOB {
        key.device = OTHER_DEVICES;
    }
    if insert(key) {
        atomic_add(&mut counters.volumes, 1);
    }
    let totals = VOLUMES.get_ptr_mut(key);
    if totals.is_none() {
        count_lost(lost::IO);
    }
    totals
}

/// The kernel's interfaces, and its internal mounts (memfd, shared memory), have "regular files" too.
#[inline(always)]
pub fn stores_files(file_system: impl Struct) -> bool {
    const KERNEL_MOUNT: u64 = 1 << 22;
    const NO_USER: u64 = 1 << 31;
    const PROC: u64 = 0x9fa0;
    const SYSFS: u64 = 0x6265_6572;
    const CGROUP: u64 = 0x0027_e0eb;
    const CGROUP2: u64 = 0x6367_7270;
    const DEBUGFS: u64 = 0x6462_6720;
    const TRACEFS: u64 = 0x7472_6163;
    const SECURITYFS: u64 = 0x7363_6673;
    const SELINUXFS: u64 = 0xf97c_ff8c;
    const CONFIGFS: u64 = 0x6265_6570;
    const BPFFS: u64 = 0xcafe_4a11;
    const MQUEUE: u64 = 0x1980_0202;
    const BINFMT: u64 = 0x4249_4e4d;
    const EFIVARFS: u64 = 0xde5e_81e4;
    const RESCTRL: u64 = 0x0765_5821;

    let magic: u64 = file_system.get(offset!(file.super_magic));
    file_system.get::<u64>(offset!(file.super_flags)) & (KERNEL_MOUNT | NO_USER) == 0
        && !matches!(magic, PROC | SYSFS | CGROUP | CGROUP2 | DEBUGFS | TRACEFS | SECURITYFS | SELINUXFS)
        && !matches!(magic, CONFIGFS | BPFFS | MQUEUE | BINFMT | EFIVARFS | RESCTRL)
}
