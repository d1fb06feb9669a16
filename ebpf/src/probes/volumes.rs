//! Each job's totals on each file system.

use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, BPF_NOEXIST},
    helpers::generated::{bpf_get_current_cgroup_id, bpf_get_smp_processor_id},
    macros::map,
    maps::HashMap,
};
use slotguard_common::{
    MAX_JOBS, MAX_VOLUMES_PER_JOB, OTHER_DEVICES, STRIPES, Stripe, Stripes, VolumeBytes, VolumeKey, lost,
};

use crate::{
    jobs::{Job, current_job},
    kernel::{Struct, atomic_add, count_lost, offset},
};

#[map]
static VOLUMES: HashMap<VolumeKey, Stripes> = HashMap::with_max_entries(MAX_JOBS, BPF_F_NO_PREALLOC);

static NOTHING: Stripes = Stripes::ZERO;

#[inline(always)]
fn of_this_cpu(stripes: *mut Stripes) -> &'static mut Stripe {
    // SAFETY: the helper takes no arguments, and the pointer is a value in a live map. Callers add atomically.
    unsafe { &mut (*stripes).0[bpf_get_smp_processor_id() as usize % STRIPES] }
}

#[inline(always)]
pub fn stripe(job: u32, file_system: impl Struct, device: u32) -> Option<&'static mut Stripe> {
    let key = VolumeKey { job, device };
    VOLUMES.get_ptr_mut(key).or_else(|| first_use(key, file_system)).map(of_this_cpu)
}

#[inline(always)]
pub fn totals(job: u32, file_system: impl Struct, device: u32) -> Option<&'static mut VolumeBytes> {
    stripe(job, file_system, device).map(|stripe| &mut stripe.bytes)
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

#[inline(always)]
pub fn totals_of_current_payload() -> Option<&'static mut VolumeBytes> {
    // SAFETY: the helper takes no arguments.
    VOLUMES.get_ptr_mut(of_payload(unsafe { bpf_get_current_cgroup_id() })).map(|all| &mut of_this_cpu(all).bytes)
}

#[inline(always)]
pub fn add_payload(cgroup: u64) {
    add(of_payload(cgroup));
}

#[inline(always)]
pub fn remove_payload(cgroup: u64) {
    let _ = VOLUMES.remove(of_payload(cgroup));
}

#[inline(always)]
#[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would not fit on a probe's stack")]
fn add(key: VolumeKey) -> bool {
    VOLUMES.insert(key, &NOTHING, BPF_NOEXIST.into()).is_ok()
}

#[inline(always)]
fn first_use(mut key: VolumeKey, file_system: impl Struct) -> Option<*mut Stripes> {
    if !stores_files(file_system) {
        return None;
    }
    let job: Job = current_job().filter(|job| job.id as u32 == key.job)?;
    if job.counters.volumes >= MAX_VOLUMES_PER_JOB {
        key.device = OTHER_DEVICES;
    }
    if add(key) {
        atomic_add(&mut job.counters.volumes, 1);
    }
    let totals = VOLUMES.get_ptr_mut(key);
    if totals.is_none() {
        count_lost(lost::IO);
    }
    totals
}

/// The kernel's interfaces, and its internal mounts (memfd, shared memory), have "regular files" too.
#[inline(always)]
fn stores_files(file_system: impl Struct) -> bool {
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
