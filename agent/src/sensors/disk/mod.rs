//! Live disk usage of one job's scratch directory.
//!
//! The probes name the entries that changed. Once a second a round measures those, on a thread of the job's own with
//! one call outstanding, so that no job's files can delay the driver or another job.

mod directory;
mod drift;
mod extents;
mod follower;
mod ledger;
mod root;
mod sharing;
mod survey;
mod tally;
mod unlinked;
mod walker;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use foldhash::HashSet;
use tokio::sync::oneshot::{self, error::TryRecvError};
use tracing::warn;

pub use self::root::Location;
use self::{
    root::Root,
    survey::{News, Survey},
};
use super::{Cgroup, Change, Probes, background::in_background};
use crate::{config, model::Disk};

/// More changes than this in one round are dropped for a walk.
const MAX_PENDING: usize = 65_536;
/// With no changes, a round only reads the volume's free space and starts the slow check. One job on each volume is prompt.
const IDLE_ROUND_EVERY: Duration = Duration::from_secs(60);
const PROMPT_ROUND_EVERY: Duration = Duration::from_secs(5);

enum State {
    Opening(oneshot::Receiver<Option<Result<Root>>>, Arc<Cgroup>),
    Idle(Box<Survey>),
    Busy(oneshot::Receiver<Box<Survey>>),
    Failed,
}

pub struct DiskMeter {
    state: State,
    /// Set while it takes the probes' events.
    pub device: Option<u32>,
    root_device: u32,
    pending: HashSet<Change>,
    lost_events: bool,
    last_round: Instant,
}

impl DiskMeter {
    /// `locate` may block. If it gives `None`, the job has no scratch directory.
    pub fn open(job: Arc<Cgroup>, locate: impl FnOnce(&Cgroup) -> Option<Location> + Send + 'static) -> Self {
        let cgroup = job.clone();
        Self {
            state: State::Opening(in_background(move || locate(&cgroup).as_ref().map(Root::open)), job),
            device: None,
            root_device: 0,
            pending: HashSet::default(),
            lost_events: false,
            last_round: Instant::now(),
        }
    }

    pub fn note(&mut self, change: Change) {
        if self.pending.len() >= MAX_PENDING {
            self.note_lost_events();
        } else if self.device.is_some() {
            self.pending.insert(change);
        }
    }

    pub fn note_lost_events(&mut self) {
        self.lost_events = true;
    }

    pub fn is_busy(&self) -> bool {
        matches!(self.state, State::Opening(..) | State::Busy(_))
    }

    pub fn is_complete(&self) -> bool {
        matches!(&self.state, State::Idle(survey) if survey.is_complete()) || matches!(self.state, State::Failed)
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.state, State::Idle(_))
    }

    pub fn is_stale(&self, now: Instant, is_prompt: bool) -> bool {
        self.is_idle() && now >= self.last_round + if is_prompt { PROMPT_ROUND_EVERY } else { IDLE_ROUND_EVERY }
    }

    pub fn has_news(&self) -> bool {
        matches!(&self.state, State::Idle(survey) if !self.pending.is_empty() || self.lost_events || survey.has_work())
    }

    /// The probes' epoch must have moved on since the last change was noted, or a later write could go unreported.
    pub fn start_round(&mut self, now: Instant, limit_bytes: Option<u64>, is_last: bool) {
        if !self.is_idle() {
            return;
        }
        let State::Idle(mut survey) = std::mem::replace(&mut self.state, State::Failed) else { return };
        let changes = std::mem::take(&mut self.pending).into_iter().collect();
        let news = News { changes, lost_events: std::mem::take(&mut self.lost_events), is_last, limit_bytes };
        self.last_round = now;
        self.state = State::Busy(in_background(move || {
            survey.round(news);
            survey
        }));
    }

    /// A new reading, if a round has ended.
    pub fn collect(&mut self, probes: &mut Probes, config: &config::Disk) -> Option<Disk> {
        match &mut self.state {
            State::Opening(receiver, job) => match receiver.try_recv() {
                Ok(Some(Ok(root))) => {
                    let has_events = root.suits_a_ledger && probes.follow_scratch(job.id, root.key());
                    (self.root_device, self.device) = (root.device, has_events.then_some(root.device));
                    self.state = State::Idle(Survey::new(root, job.clone(), config, has_events).into());
                }
                Ok(Some(Err(error))) => {
                    warn!(cgroup = job.path, "the job's disk usage is unknown: {error:#}");
                    self.state = State::Failed;
                }
                Err(TryRecvError::Empty) => {}
                Ok(None) | Err(TryRecvError::Closed) => self.state = State::Failed,
            },
            State::Busy(receiver) => match receiver.try_recv() {
                Ok(survey) => {
                    let reading = survey.reading.clone();
                    self.device = survey.wants_changes().then_some(self.root_device);
                    self.state = State::Idle(survey);
                    return Some(reading);
                }
                Err(TryRecvError::Empty) => {}
                Err(TryRecvError::Closed) => {
                    (self.state, self.device) = (State::Failed, None);
                    return Some(Disk::default());
                }
            },
            State::Idle(_) | State::Failed => {}
        }
        None
    }
}
