//! A walk over a tree of any depth, which can pause after any entry.

use std::{
    ffi::{CStr, CString},
    fs::File,
    os::fd::OwnedFd,
};

use rustix::fs::Dir;

use super::directory::{self, Node};

/// Levels further up are closed, and opened again on the way back.
const OPEN_LEVELS: usize = 16;
const MAX_DEPTH: usize = 1 << 20;

pub enum Step {
    Entry {
        parent: u64,
        name: CString,
        node: Node,
    },
    /// Every entry of this directory has been given.
    Listed(u64),
    Done,
    /// The tree moved from under the walk.
    Lost,
}

struct Level {
    listing: Option<Box<Dir>>,
    inode: u64,
    position: i64,
}

pub struct Walker(Vec<Level>);

impl Walker {
    pub fn new(start: OwnedFd, inode: u64) -> Self {
        Self(vec![Level { listing: Dir::new(start).ok().map(Box::new), inode, position: 0 }])
    }

    pub fn step(&mut self) -> Step {
        loop {
            let Some(level) = self.0.last_mut() else { return Step::Done };
            let Some(listing) = &mut level.listing else { return Step::Lost };
            let entry = match listing.read() {
                Some(Ok(entry)) => entry,
                Some(Err(_)) => return Step::Lost,
                None => return self.ascend(),
            };
            level.position = entry.offset();
            let name = entry.file_name();
            if ![c".", c".."].contains(&name)
                && let Some(node) = listing.fd().ok().and_then(|at| directory::measure(at, name))
            {
                return Step::Entry { parent: level.inode, name: name.into(), node };
            }
        }
    }

    /// Goes into the directory that the last step gave. False if it is no longer there.
    pub fn descend(&mut self, name: &CStr, inode: u64) -> bool {
        let at = self.0.last().filter(|_| self.0.len() < MAX_DEPTH).and_then(|level| level.listing.as_ref()?.fd().ok());
        let Some(opened) = at.and_then(|at| directory::open(at, &[name], inode)) else { return false };
        if let Some(distant) = self.0.len().checked_sub(OPEN_LEVELS) {
            self.0[distant].listing = None;
        }
        self.0.extend(Self::new(opened, inode).0);
        true
    }

    /// Opens the file that the last step gave.
    pub fn open_file(&self, name: &CStr) -> Option<File> {
        directory::open_file(self.0.last()?.listing.as_ref()?.fd().ok()?, name)
    }

    fn ascend(&mut self) -> Step {
        let Some(finished) = self.0.pop() else { return Step::Done };
        if let Some(above) = self.0.last_mut().filter(|level| level.listing.is_none()) {
            above.listing = finished.listing.and_then(|below| {
                let mut listing = Dir::new(directory::open_parent(below.fd().ok()?, above.inode)?).ok()?;
                listing.seek(above.position).ok()?;
                Some(Box::new(listing))
            });
        }
        Step::Listed(finished.inode)
    }
}
