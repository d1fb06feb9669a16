//! The exits of jobs' main processes, for a reader on a thread of its own.

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{MapData, RingBuf},
};
use rustix::event::{PollFd, PollFlags, poll};
use slotguard_common::MainExit;

use super::maps::plain_data;

pub struct MainExits(RingBuf<MapData>);

impl MainExits {
    pub fn take(ebpf: &mut Ebpf) -> Result<Self> {
        Ok(Self(ebpf.take_map("MAIN_EXITS").context("the map MAIN_EXITS has been taken")?.try_into()?))
    }

    /// Blocks until there is one. The first can be from before this agent started.
    pub fn next_exit(&mut self) -> MainExit {
        loop {
            if let Some(exit) = self.0.next().and_then(|event| plain_data(&event)) {
                return exit;
            }
            // Only a signal can make it fail.
            let _ = poll(&mut [PollFd::new(&self.0, PollFlags::IN)], None);
        }
    }
}
