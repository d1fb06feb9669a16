//! Follows the host's mount table, and tells the probes and the core which mounts are watched.

use std::{collections::BTreeSet, fs::File};

use anyhow::{Context, Result};
use tokio::io::{Interest, unix::AsyncFd};

use crate::{
    config::Config,
    core::Input,
    model::WatchedMount,
    sensors::{HostMounts, Probes, mounts},
};

pub struct MountTable {
    pub names: HostMounts,
    /// The kernel signals each change on it, so an automounted folder is counted from its first moments.
    changes: AsyncFd<File>,
}

impl MountTable {
    pub fn open() -> Result<Self> {
        let table = File::open("/proc/self/mountinfo").context("cannot open the mount table")?;
        // SAFETY: a file owns its descriptor, and keeps the same one open until it is dropped.
        let changes =
            unsafe { AsyncFd::register_with_interest(table, Interest::PRIORITY) }.map_err(std::io::Error::from)?;
        Ok(Self { names: HostMounts::default(), changes })
    }

    /// Safe to cancel.
    pub async fn changed(&self) {
        match self.changes.ready(Interest::PRIORITY).await {
            Ok(mut ready) => ready.clear_ready(),
            Err(_) => std::future::pending().await,
        }
    }

    /// Reading the table asks no file server, so a dead one cannot block this.
    pub fn read(&mut self, config: &Config, probes: &mut Probes) -> Input {
        let table = mounts::of("self");
        self.names.update(&table);
        let chosen = table
            .iter()
            .filter(|mount| mount.kind != "autofs" && config.watches_mount(&mount.point, mount.is_shared()));
        let mut devices = BTreeSet::new();
        let watched = chosen.filter(|mount| devices.insert(mount.device)).map(|mount| WatchedMount {
            mount: self.names.get(mount.device).map(|known| known.name.clone()).unwrap_or_default(),
            source: mount.source.to_string_lossy().into_owned(),
            kind: mount.kind.clone(),
        });
        let watched = watched.collect();
        probes.watch_mounts(&devices);
        Input::Mounts(watched)
    }
}
