//! Runs the `waits` probe over all tasks, from any thread.

use std::{
    io::{self, Read},
    os::fd::{AsFd, OwnedFd},
};

use anyhow::Result;
use aya::Ebpf;
use slotguard_common::{ListedFile, ListedThread, record};

use super::{hooks, linker, loader::built_in, maps::plain_data};

pub struct ThreadLister {
    link: OwnedFd,
    bytes: Vec<u8>,
}

#[derive(Clone, Debug, Default)]
pub struct Thread {
    pub listed: ListedThread,
    pub files: Vec<ListedFile>,
}

impl ThreadLister {
    pub fn link(ebpf: &mut Ebpf) -> Result<Self> {
        Ok(Self { link: linker::link_lister(built_in(ebpf, hooks::THREAD_LISTER)?.fd()?.as_fd())?, bytes: Vec::new() })
    }

    /// The threads of every job.
    pub fn list(&mut self) -> io::Result<Vec<Thread>> {
        self.bytes.clear();
        // `File` itself would first ask for its size.
        linker::start_listing(self.link.as_fd())?.take(u64::MAX).read_to_end(&mut self.bytes)?;
        let (mut threads, mut rest) =
            (Vec::<Thread>::with_capacity(self.bytes.len() / size_of::<ListedThread>()), &self.bytes[..]);
        while let Some(kind) = plain_data::<u32>(rest) {
            let len = if kind == record::THREAD {
                threads.extend(plain_data(rest).map(|listed| Thread { listed, files: Vec::new() }));
                size_of::<ListedThread>()
            } else {
                threads.last_mut().into_iter().for_each(|thread| thread.files.extend(plain_data::<ListedFile>(rest)));
                size_of::<ListedFile>()
            };
            rest = rest.get(len..).unwrap_or_default();
        }
        Ok(threads)
    }
}
