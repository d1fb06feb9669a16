//! Adds and subtracts readings. One that is unknown adds nothing, and no total goes below zero.

use std::ops::{Add, Sub};

use serde::{Deserialize, Serialize};

/// The name for the mounts that are not counted apart.
pub const OTHER_MOUNTS: &str = "other";
/// A job can mount file systems under ever new names.
const MOST_MOUNTS: usize = 128;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct VolumeIo {
    pub mount: String,
    pub read_bytes: u64,
    pub write_bytes: u64,
    /// The operations and the wait are known only on a watched mount.
    pub operations: Option<u64>,
    pub wait_seconds: Option<f64>,
    /// Whether the job has written there outside its scratch directory.
    pub outside_scratch: Option<bool>,
    /// The device, if the host has mounted this file system and it is no overlay.
    #[serde(skip)]
    pub host_device: Option<u32>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Sign {
    Plus = 1,
    Minus = -1,
}

pub trait Amount: Copy + Default + PartialOrd + Add<Output = Self> + Sub<Output = Self> {}

impl Amount for u64 {}
impl Amount for f64 {}

impl Sign {
    pub(super) fn apply<T: Amount>(self, own: T, other: T) -> T {
        match self {
            Self::Plus => own + other,
            Self::Minus if own > other => own - other,
            Self::Minus => T::default(),
        }
    }

    pub fn merge<T: Amount>(self, own: &mut Option<T>, other: Option<T>) {
        match (*own, other) {
            (Some(amount), Some(other)) => *own = Some(self.apply(amount, other)),
            (None, _) if self == Self::Plus => *own = other,
            _ => {}
        }
    }

    pub(super) fn merge_each<T: Amount>(self, own: &mut Vec<T>, others: &[T]) {
        own.resize(own.len().max(others.len()), T::default());
        own.iter_mut().zip(others).for_each(|(own, &other)| *own = self.apply(*own, other));
    }

    pub fn merge_volumes(self, volumes: &mut Vec<VolumeIo>, others: &[VolumeIo]) {
        for other in others {
            let find = |mount: &str| volumes.binary_search_by(|own| own.mount.as_str().cmp(mount));
            let has_room = volumes.len() < MOST_MOUNTS || find(&other.mount).is_ok();
            let mount = if has_room { &other.mount } else { OTHER_MOUNTS };
            let index = find(mount).unwrap_or_else(|index| {
                volumes.insert(index, VolumeIo { mount: mount.into(), ..VolumeIo::default() });
                index
            });
            let own = &mut volumes[index];
            own.read_bytes = self.apply(own.read_bytes, other.read_bytes);
            own.write_bytes = self.apply(own.write_bytes, other.write_bytes);
            self.merge(&mut own.operations, other.operations);
            self.merge(&mut own.wait_seconds, other.wait_seconds);
            own.outside_scratch = own.outside_scratch.max(other.outside_scratch).filter(|_| own.write_bytes > 0);
            own.host_device = own.host_device.or(other.host_device);
        }
        volumes.retain(|volume| {
            volume.read_bytes + volume.write_bytes + volume.operations.unwrap_or(0) > 0
                || volume.wait_seconds > Some(0.0)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mounts_past_the_most_add_up_as_others() {
        let mut volumes = Vec::new();
        for number in 0..1000 {
            let volume = VolumeIo { mount: format!("/{number}"), read_bytes: 1, ..VolumeIo::default() };
            Sign::Plus.merge_volumes(&mut volumes, &[volume]);
        }
        assert_eq!(
            (volumes.len(), volumes.iter().map(|volume| volume.read_bytes).sum::<u64>()),
            (MOST_MOUNTS + 1, 1000)
        );
    }
}
