//! All that the core remembers.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{
    cpus::arrangement::Arrangement,
    job::Jobs,
    life::{Lives, listings::Listings, runs::Runs},
    limits::{cgroups::Cgroups, claims::Counting},
    messages::{Outbox, Ticket},
    node::Node,
    saved::store::Store,
    shown::publisher::Publisher,
    verdicts::{disks::Volumes, judging::Tally, mounts::Mounts, replies::Reply},
};
use crate::{
    config::Config,
    model::{Abilities, CgroupId, ProbeStatus, Source, Topology},
};

/// The core's state machine. Whoever drives it must:
///
/// 1. Pass [`Input::Start`](super::Input::Start) to [`step`](super::step) first, and only once.
/// 2. Pass a time that never goes back.
/// 3. Begin the effects of each step in order, before the next step. A crash may cut the list short anywhere.
/// 4. Pass [`Input::Timer`](super::Input::Timer) once [`Self::wake_at`] has come, and ask again after each step.
///
/// The result of an effect may come late or never. Results of one kind about one cgroup or job must keep their order.
#[derive(Default)]
pub struct State {
    pub(super) config: Arc<Config>,
    pub(super) jobs: Jobs,

    // What the jobs share.
    pub(super) node: Node,
    pub(super) listings: Listings,
    pub(super) cgroups: Cgroups,
    pub(super) arrangement: Arrangement,
    pub(super) tally: Tally,
    pub(super) volumes: Volumes,
    pub(super) mounts: Mounts,
    pub(super) counting: Counting,
    pub(super) runs: Runs,

    // What is on its way out.
    pub(super) replies: Vec<Reply>,
    /// Who waits for the last view of the job that ends with each cgroup.
    pub(super) last_looks: Vec<(Ticket, CgroupId)>,
    pub(super) store: Store,
    pub(super) publisher: Publisher,
    pub(super) out: Outbox,
}

impl State {
    pub fn new(
        config: Arc<Config>,
        schedulers: BTreeMap<Source, Abilities>,
        topology: Topology,
        probes: Vec<ProbeStatus>,
    ) -> Self {
        assert!(schedulers.values().all(|abilities| abilities.is_consistent()), "an ability lacks one that it needs");
        let node = Node { probes, ..Node::default() };
        Self { config, jobs: Jobs::new(schedulers), node, arrangement: Arrangement::new(topology), ..Self::default() }
    }

    /// Makes each observation of a job an effect too.
    pub fn tracing(mut self, is_tracing: bool) -> Self {
        self.node.is_tracing = is_tracing;
        self
    }

    /// When the core next needs its timer, as a time since boot.
    pub fn wake_at(&self) -> Duration {
        let alarm = self.out.alarms.first().map(|(time, _)| *time);
        alarm.into_iter().chain(self.publisher.due_at()).fold(self.node.next_tick, Duration::min)
    }

    #[cfg(test)]
    pub fn marks(&self) -> &std::collections::BTreeSet<super::messages::Mark> {
        &self.out.marks
    }

    pub(super) fn lives(&mut self) -> Lives<'_> {
        let Self { jobs, cgroups, listings, config, out, .. } = self;
        Lives { jobs, cgroups, listings, config, out }
    }
}
