//! All the places where one job keeps files, measured together: its scratch, and perhaps a container's writable layer.

use std::sync::Arc;

use anyhow::Result;

use super::{
    own_volume::OwnVolume,
    root::{Location, Root},
    survey::{News, Survey},
};
use crate::{
    config,
    model::Disk,
    sensors::{Cgroup, Probes},
};

#[derive(Default)]
pub struct Opened {
    volumes: Vec<OwnVolume>,
    roots: Vec<Root>,
    /// Where to look for deleted files that are still open, if not only in the cgroup that the meter is for.
    users: Option<Arc<Cgroup>>,
    /// The probes can add up the space of new files themselves. They know a job by its device, so it must have one root.
    suits_fresh_trees: bool,
}

impl Opened {
    pub fn at(locations: Vec<Location>) -> Result<Self> {
        let mut opened = Self::default();
        for location in locations {
            match location {
                Location::Path(path) => opened.roots.push(Root::at(&path)?),
                Location::Shared(path, users) => {
                    opened.roots.push(Root::at(&path)?);
                    opened.users = Some(users.into());
                }
                Location::SeenBy { pid, path } => opened.roots.push(Root::seen_by(pid, path)?),
                Location::VolumeOf(pid) => opened.volumes.push(OwnVolume::of(pid)?),
            }
        }
        opened.suits_fresh_trees =
            opened.volumes.is_empty() && matches!(&opened.roots[..], [root] if root.allocates_by_the_block());
        Ok(opened)
    }
}

pub struct Places {
    volumes: Vec<OwnVolume>,
    trees: Vec<Survey>,
    peak_bytes: Option<u64>,
}

impl Places {
    pub fn follow(
        Opened { volumes, roots, users, suits_fresh_trees }: Opened,
        job: &Arc<Cgroup>,
        probes: &mut Probes,
        config: &config::Disk,
    ) -> Self {
        volumes.iter().for_each(|volume| _ = probes.follow_scratch(job.id, volume.root));
        let mut trees = Vec::with_capacity(roots.len());
        for root in roots {
            let has_events = root.suits_a_ledger && probes.follow_scratch(job.id, root.key());
            let fresh = (has_events && suits_fresh_trees).then(|| probes.fresh_trees(job.id, root.device)).flatten();
            trees.push(Survey::new(root, users.as_ref().unwrap_or(job).clone(), config, has_events, fresh));
        }
        Self { volumes, trees, peak_bytes: None }
    }

    /// The devices on which the meter takes the probes' events.
    pub fn devices(&self) -> Vec<u32> {
        let trees = self.trees.iter().filter(|tree| tree.wants_changes()).map(Survey::device);
        self.volumes.iter().map(|volume| volume.root.device).chain(trees).collect()
    }

    pub fn has_work(&self) -> bool {
        self.trees.iter().any(Survey::has_work) || self.volumes.iter().any(|volume| volume.reading.method.is_none())
    }

    pub fn is_complete(&self) -> bool {
        self.trees.iter().all(Survey::is_complete)
    }

    pub fn round(&mut self, mut news: News) {
        self.volumes.iter_mut().for_each(OwnVolume::round);
        let mut trees = self.trees.iter_mut().peekable();
        while let Some(tree) = trees.next() {
            let mut changes =
                if trees.peek().is_some() { news.changes.clone() } else { std::mem::take(&mut news.changes) };
            changes.retain(|change| change.event.device == tree.device());
            tree.round(News { changes, ..news });
        }
        self.peak_bytes = self.peak_bytes.max(self.reading().bytes);
    }

    /// The method and the free space are those of the first place.
    pub fn reading(&self) -> Disk {
        let parts =
            || self.volumes.iter().map(|volume| &volume.reading).chain(self.trees.iter().map(|tree| &tree.reading));
        let sum = |of: fn(&Disk) -> Option<u64>| parts().map(of).sum::<Option<u64>>();
        Disk {
            bytes: sum(|part| part.bytes),
            sure_bytes: sum(|part| part.sure_bytes),
            peak_bytes: self.peak_bytes,
            upper_bound: parts().any(|part| part.upper_bound),
            files: sum(|part| part.files),
            drift_bytes: parts().filter_map(|part| part.drift_bytes).reduce(u64::saturating_add),
            walks: parts().filter_map(|part| part.walks).max(),
            ..parts().next().cloned().unwrap_or_default()
        }
    }
}
