//! A cgroup's file I/O by the names of its mounts, from the probes' totals by device.

use std::{collections::BTreeMap, sync::Arc};

use slotguard_common::OTHER_DEVICES;

use super::{
    cgroup::Cgroup,
    clock,
    host_mounts::HostMounts,
    mount_names::MountNames,
    probes::{Probes, Volume},
};
use crate::model::{OTHER_MOUNTS, Sample, Sign, VolumeIo};

/// The bytes that went to and from the tmpfs mounts that a job has written to. Those are memory, and pass through no cache.
#[derive(Clone, Copy, Default)]
pub struct InMemory {
    pub read: u64,
    pub written: u64,
}

#[derive(Default)]
pub struct VolumeMeter {
    pub in_memory: InMemory,
    names: MountNames,
    /// The totals of the file systems that have gone. The probes count them among the other devices.
    retired: Vec<VolumeIo>,
    /// The growth on the retired file systems that were shared volumes, by the volume's name.
    retired_growth: BTreeMap<String, i64>,
    /// The device that each shared volume last had.
    shared_devices: BTreeMap<String, u32>,
}

impl VolumeMeter {
    /// `cgroup` is there while it has processes.
    pub fn read(
        &mut self,
        volumes: &[Volume],
        probes: &Probes,
        host: &HostMounts,
        cgroup: Option<&Arc<Cgroup>>,
        sample: &mut Sample,
    ) {
        let mut by_mount = self.retired.clone();
        for volume in volumes.iter().filter(|volume| !volume.is_empty()) {
            let Some(figures) = self.named(volume, probes, host, cgroup) else { continue };
            let mut figures = vec![figures];
            if volume.device == OTHER_DEVICES {
                let as_others = |retired: &VolumeIo| VolumeIo { mount: OTHER_MOUNTS.into(), ..retired.clone() };
                Sign::Minus.merge_volumes(&mut figures, &self.retired.iter().map(as_others).collect::<Vec<_>>());
                // Sums of seconds need not cancel exactly.
                figures.retain(|rest| rest.read_bytes + rest.write_bytes + rest.operations.unwrap_or(0) > 0);
            }
            Sign::Plus.merge_volumes(&mut by_mount, &figures);
        }
        // A wait that ends while it is read can seem a moment longer, and a counter must not fall.
        for (volume, earlier) in by_mount.iter_mut().zip(sample.io.volumes.iter().flatten()) {
            if volume.mount == earlier.mount && volume.wait_seconds < earlier.wait_seconds {
                volume.wait_seconds = earlier.wait_seconds;
            }
        }
        sample.io.read_bytes = Some(volumes.iter().map(|volume| volume.bytes.read).sum());
        sample.io.write_bytes = Some(volumes.iter().map(|volume| volume.bytes.written).sum());
        sample.io.volumes = Some(by_mount);
        let in_memory = || {
            volumes
                .iter()
                .filter(|volume| volume.calls.is_in_memory != 0 && volume.device != OTHER_DEVICES)
                .map(|volume| volume.bytes)
        };
        self.in_memory = InMemory {
            read: in_memory().map(|bytes| bytes.read).sum(),
            written: in_memory().map(|bytes| bytes.written).sum(),
        };

        self.shared_devices.extend(probes.shared_volumes.clone());
        let grown = |(name, &shared): (&String, &u32)| {
            let now = volumes.iter().find(|volume| volume.device == shared).map_or(0, |volume| volume.bytes.grown);
            (name.clone(), now + self.retired_growth.get(name).unwrap_or(&0))
        };
        sample.growth = probes.shared_volumes.iter().map(grown).collect();
    }

    /// Keeps the last totals of a file system that has gone, under the name that it had.
    pub fn retire(&mut self, volume: &Volume, probes: &Probes, host: &HostMounts) {
        let figures = self.named(volume, probes, host, None);
        Sign::Plus.merge_volumes(&mut self.retired, figures.as_slice());
        // The rest show among the other mounts.
        self.retired.retain(|retired| retired.mount != OTHER_MOUNTS);
        for (name, _) in self.shared_devices.extract_if(.., |_, device| *device == volume.device) {
            *self.retired_growth.entry(name).or_default() += volume.bytes.grown;
        }
        self.names.forget(volume.device);
    }

    fn named(
        &mut self,
        &Volume { device, bytes, calls }: &Volume,
        probes: &Probes,
        host: &HostMounts,
        cgroup: Option<&Arc<Cgroup>>,
    ) -> Option<VolumeIo> {
        let of_host = host.get(device);
        // Its counts outlast the mount.
        let is_watched = probes.watches_mount(device) || calls.half_operations != 0 || calls.waits.0 != 0;
        Some(VolumeIo {
            mount: of_host.map(|mount| &*mount.name).or_else(|| self.names.of(device, cgroup))?.into(),
            read_bytes: bytes.read,
            write_bytes: bytes.written,
            operations: is_watched.then_some(calls.half_operations.div_ceil(2)),
            wait_seconds: is_watched.then(|| calls.waits.seconds(clock::monotonic_nanoseconds())),
            outside_scratch: (calls.outside_scratch != 0).then_some(true),
            host_device: of_host.filter(|mount| !mount.is_an_overlay).map(|_| device),
        })
    }
}
