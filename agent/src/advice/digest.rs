//! Finds the clusters whose requests should change, as jobs stream by, in bounded memory.

use std::{collections::BTreeMap, hash::BuildHasher};

use foldhash::{HashMap, HashSet, quality::FixedState};

use super::{
    cluster::has_run,
    fit::Fit,
    needs::{Basis, Resource, ran_out_of},
    waste::{self, Hours},
};
use crate::model::{Change, ClusterRow, JobView, QueueStatus, Request, Source};

/// Beyond this many, the half that have wasted least are given up.
const MOST_CLUSTERS: usize = 40_000;
const LONGEST_NAME: usize = 64;

#[derive(Default)]
pub struct Digest {
    /// By a hash of the cluster's queue, its number and the key of its row.
    clusters: HashMap<u64, Box<Sums>>,
    /// Advice from only the rest of such a cluster's jobs could be too small for the earlier ones.
    given_up: HashSet<u64>,
}

struct Sums {
    row: Option<String>,
    cluster: String,
    source: Source,
    request: Request,
    program: Option<String>,
    jobs: u64,
    lacking_jobs: u64,
    longest_seconds: f64,
    wasted: [f64; 3],
    fits: [Fit; 4],
}

impl Sums {
    fn changes(&self) -> impl Iterator<Item = Change> {
        Resource::ALL
            .into_iter()
            .filter_map(|resource| self.fits[resource as usize].change(resource, self.longest_seconds))
    }

    /// A cluster with jobs that lacked something comes first.
    fn compare(&self, other: &Self) -> std::cmp::Ordering {
        let by_waste = waste::in_cores(other.wasted).total_cmp(&waste::in_cores(self.wasted));
        (other.lacking_jobs > 0)
            .cmp(&(self.lacking_jobs > 0))
            .then(by_waste)
            .then_with(|| self.cluster.cmp(&other.cluster))
    }
}

impl Digest {
    /// `row` is the key under which the job is summed up.
    pub fn add(&mut self, row: &Option<String>, job: &JobView, hours: [Hours; 3]) {
        let Some(cluster) = job.identity.cluster().filter(|_| has_run(job)) else { return };
        let key = FixedState::default().hash_one((job.identity.queue(), cluster, row));
        if self.clusters.len() >= MOST_CLUSTERS && !self.clusters.contains_key(&key) {
            self.give_up_half();
        }
        if self.given_up.contains(&key) {
            return;
        }
        let new = || Sums {
            row: row.clone(),
            cluster: cluster.into(),
            source: job.identity.source,
            request: job.request.clone(),
            program: job.program.as_ref().map(|name| name.chars().take(LONGEST_NAME).collect()),
            jobs: 0,
            lacking_jobs: 0,
            longest_seconds: 0.0,
            wasted: [0.0; 3],
            fits: Default::default(),
        };
        let sums = self.clusters.entry(key).or_insert_with(|| new().into());
        sums.wasted.iter_mut().zip(hours).for_each(|(sum, hours)| *sum += hours.wasted.unwrap_or(0.0));
        // The job's next run tells more.
        if job.from_ad.as_ref().is_some_and(|ad| ad.status == QueueStatus::Evicted) && ran_out_of(job).is_none() {
            return;
        }
        let needs = Resource::ALL.map(|resource| resource.need(job));
        sums.jobs += 1;
        sums.lacking_jobs += u64::from(needs.iter().flatten().any(|need| need.basis == Basis::Lack));
        sums.longest_seconds = sums.longest_seconds.max(job.runnable_seconds().unwrap_or(0.0));
        sums.fits.iter_mut().zip(needs).for_each(|(fit, need)| need.into_iter().for_each(|need| fit.add(need)));
    }

    fn give_up_half(&mut self) {
        let mut clusters: Vec<_> = self.clusters.drain().collect();
        clusters.sort_unstable_by(|a, b| a.1.compare(&b.1));
        self.given_up.extend(clusters.drain(MOST_CLUSTERS / 2..).map(|(key, _)| key));
        self.clusters.extend(clusters);
    }

    /// The first `most` clusters of each row.
    pub fn by_row(self, most: usize) -> BTreeMap<Option<String>, Vec<ClusterRow>> {
        let mut clusters: Vec<_> = self.clusters.into_values().filter(|sums| sums.changes().next().is_some()).collect();
        clusters.sort_unstable_by(|a, b| a.compare(b));
        let mut rows = BTreeMap::<_, Vec<_>>::new();
        for sums in clusters {
            let changes = sums.changes().collect();
            let Sums { row, cluster, source, request, program, jobs, lacking_jobs, wasted, .. } = *sums;
            let [wasted_core_hours, wasted_memory_gib_hours, wasted_gpu_hours] = wasted;
            let row = rows.entry(row).or_default();
            if row.len() < most {
                row.push(ClusterRow {
                    cluster,
                    source,
                    request,
                    program,
                    jobs,
                    lacking_jobs,
                    wasted_core_hours,
                    wasted_memory_gib_hours,
                    wasted_gpu_hours,
                    changes,
                    submit: Vec::new(),
                });
            }
        }
        rows
    }
}
