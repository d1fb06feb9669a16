//! The `starts` probe, which the agent attaches and the start keeper listens to.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, bail};
use aya::{
    Ebpf,
    maps::{Map, MapData, RingBuf},
};
use tokio::io::unix::AsyncFd;

use super::{
    hooks::START_HOLDER,
    linker,
    maps::{awaitable, plain_data},
};

/// The attached probe, as the keeper needs it.
pub struct StartHook {
    /// Closing its last copy detaches the probe.
    pub link: OwnedFd,
    /// The id of the ring buffer, for [`HeldStarts::open`].
    pub events_id: u32,
}

pub fn attach(ebpf: &Ebpf) -> Result<StartHook> {
    let Some(Map::RingBuf(events)) = ebpf.map("HELD_STARTS") else { bail!("the map HELD_STARTS was not built in") };
    let program = ebpf.program(START_HOLDER).context("the program was not built in")?;
    Ok(StartHook { events_id: events.info()?.id(), link: linker::attach_loaded(program.fd()?.as_fd())? })
}

/// The processes that the probe has stopped.
pub struct HeldStarts(AsyncFd<RingBuf<MapData>>);

impl HeldStarts {
    pub fn open(events_id: u32) -> Result<Self> {
        let map = MapData::from_id(events_id).context("cannot open the probe's events")?;
        Ok(Self(awaitable(Map::RingBuf(map).try_into()?)?))
    }

    /// Waits until [`Self::take`] may have something. Safe to cancel.
    pub async fn activity(&self) -> Result<()> {
        self.0.readable().await?.clear_ready();
        Ok(())
    }

    /// The ids of those that were stopped since the last call.
    pub fn take(&mut self) -> Vec<i32> {
        std::iter::from_fn(|| plain_data(&self.0.get_mut().next()?)).collect()
    }
}
