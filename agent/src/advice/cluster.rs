//! The jobs that were submitted together: their spread, their outliers, and one request that fits them all.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{
    fit::Fit,
    idle_tally::add_idle_time,
    needs::{Basis, Need, Resource, peak_memory, ran_out_of},
};
use crate::model::{Change, IdleHours, JobState, JobView, QueueStatus, Topic};

/// A job stands out with this many times the median.
const OUTLYING: f64 = 2.0;
/// The least by which it must pass the median, in seconds, CPUs, and bytes of memory and of disk.
const NOTABLE: [f64; 4] = [60.0, 0.5, (128 << 20) as f64, (512 << 20) as f64];
/// A retry costs a run, so it is for a quarter of the jobs at most.
const USUAL_SHARE: f64 = 0.75;
const HISTOGRAM_BARS: usize = 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Figure {
    Seconds,
    Cpus,
    MemoryBytes,
    DiskBytes,
}

const FIGURES: [Figure; 4] = [Figure::Seconds, Figure::Cpus, Figure::MemoryBytes, Figure::DiskBytes];

/// All that is kept of a job, so that a million fit into memory.
#[derive(Clone, Copy)]
struct Member {
    process: u32,
    /// Of several ads of one job, the one with the highest rank tells most.
    rank: u16,
    status: QueueStatus,
    is_final: bool,
    ran_out_of: Option<Topic>,
    /// By [`FIGURES`]. What is unknown is not a number.
    figures: [f32; 4],
    /// By [`Resource::ALL`]. Sizes are in mebibytes.
    bases: [Option<Basis>; 4],
    amounts: [[u32; 2]; 4],
}

#[derive(Default)]
pub struct Cluster {
    members: Vec<Member>,
    can_retry: bool,
    core_hours: f64,
    idle: IdleHours,
}

#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Summary {
    pub jobs: usize,
    pub statuses: BTreeMap<QueueStatus, usize>,
    /// How many of the jobs have run, and how many have figures that include their end.
    pub jobs_that_ran: usize,
    pub final_jobs: usize,
    pub spread: BTreeMap<Figure, Spread>,
    /// These two are of the runs that have ended with final figures.
    pub core_hours: f64,
    #[serde(flatten)]
    pub idle: IdleHours,
    /// Those that ran out of something come first, and then those that are furthest from the median.
    pub outliers: Vec<Outlier>,
    /// The requests that would fit every job, where they differ enough from the present ones.
    #[serde(skip)]
    pub changes: Vec<Change>,
    /// Enough jobs were measured to their end to tell whether less memory would do.
    #[serde(skip)]
    pub is_memory_known: bool,
    #[serde(skip)]
    pub retry: Option<Retry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Spread {
    /// The least and the most that a job asked for.
    pub asked: Option<[f64; 2]>,
    pub least: f64,
    pub median: f64,
    pub ninetieth_percentile: f64,
    pub most: f64,
    /// How many jobs lie in each equal part of the range from zero to `most`.
    #[serde(skip)]
    pub histogram: [u32; HISTOGRAM_BARS],
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Outlier {
    pub process: u32,
    pub figure: Figure,
    /// `None` if the job ran out.
    pub value: Option<f64>,
}

/// A smaller request of memory for most jobs, and a second run with more for the rest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Retry {
    pub usual_bytes: u64,
    pub most_bytes: u64,
    pub larger_jobs: usize,
}

fn unit(resource: Resource) -> u64 {
    if matches!(resource, Resource::Memory | Resource::Disk) { 1 << 20 } else { 1 }
}

/// The queue's word for the state of a job that the node has seen.
fn status_of(job: &JobView) -> QueueStatus {
    match job.from_ad.as_ref() {
        Some(ad) => ad.status,
        None if job.state != JobState::Ended => QueueStatus::Running,
        None if job.interrupted || job.eviction.is_some() => QueueStatus::Evicted,
        None if job.failed.is_some() => QueueStatus::Failed,
        None => QueueStatus::Completed,
    }
}

/// Of several views of one job, the one with the highest rank tells most: that of its last run, and of its end.
pub fn rank(job: &JobView) -> u16 {
    let Some(ad) = &job.from_ad else { return 0 };
    let is_settled = matches!(ad.status, QueueStatus::Completed | QueueStatus::Failed | QueueStatus::Removed);
    let stage = match (job.state == JobState::Running, ad.is_of_one_run) {
        (true, _) => 0,
        (_, true) => 1,
        _ => 2 + u16::from(is_settled),
    };
    ad.runs.min(0x3fff) as u16 * 4 + stage
}

/// Whether the job has had a process, and so can say something of its size.
pub fn has_run(job: &JobView) -> bool {
    job.run_seconds > Some(0.0) || job.has_final_figures() || ran_out_of(job).is_some()
}

impl Member {
    fn need(&self, resource: Resource) -> Option<Need> {
        let [asked, enough] = self.amounts[resource as usize].map(|amount| u64::from(amount) * unit(resource));
        Some(Need { asked, enough, basis: self.bases[resource as usize]? })
    }

    fn figure(&self, figure: Figure) -> Option<f64> {
        Some(self.figures[figure as usize].into()).filter(|value: &f64| !value.is_nan())
    }
}

impl Cluster {
    /// A job may be added several times. Only a view of its highest [`rank`] counts.
    pub fn add(&mut self, process: u32, job: &JobView) {
        let bytes = |bytes: Option<u64>| bytes.map(|bytes| bytes as f64);
        let figures =
            [job.runnable_seconds(), job.average_cpus(), bytes(peak_memory(job)), bytes(job.sample.disk.peak_bytes)];
        let needs = Resource::ALL.map(|resource| resource.need(job).filter(|_| has_run(job)));
        let amounts = |resource: Resource| {
            let amounts = needs[resource as usize].map_or([0; 2], |need| [need.asked, need.enough]);
            amounts.map(|amount| amount.div_ceil(unit(resource)).try_into().unwrap_or(u32::MAX))
        };
        self.can_retry |= job.from_ad.as_ref().is_some_and(|ad| ad.can_retry);
        if let Some(seconds) = job.run_seconds.filter(|_| job.has_final_figures() && job.average_cpus().is_some()) {
            self.core_hours += seconds * f64::from(job.request.cpus.unwrap_or(1).max(1)) / 3600.0;
            add_idle_time(&mut self.idle, job);
        }
        self.members.push(Member {
            process,
            rank: rank(job),
            status: status_of(job),
            is_final: job.has_final_figures(),
            ran_out_of: ran_out_of(job),
            figures: figures.map(|figure| figure.filter(|_| has_run(job)).map_or(f32::NAN, |figure| figure as f32)),
            bases: needs.map(|need| need.map(|need| need.basis)),
            amounts: Resource::ALL.map(amounts),
        });
    }

    pub fn summary(mut self) -> Summary {
        self.members.sort_unstable_by_key(|member| (member.process, std::cmp::Reverse(member.rank)));
        self.members.dedup_by_key(|member| member.process);
        let count = |holds: fn(&&Member) -> bool| self.members.iter().filter(holds).count();
        let spread: BTreeMap<_, _> =
            FIGURES.into_iter().filter_map(|figure| Some((figure, self.spread(figure)?))).collect();
        let longest_seconds = spread.get(&Figure::Seconds).map_or(0.0, |spread| spread.most);
        let mut statuses = BTreeMap::new();
        self.members.iter().for_each(|member| *statuses.entry(member.status).or_default() += 1);
        let change = |resource| self.fit(resource, |_| true).change(resource, longest_seconds);
        Summary {
            jobs: self.members.len(),
            statuses,
            jobs_that_ran: count(|member| {
                member.bases.iter().any(Option::is_some) || member.figure(Figure::Seconds).is_some()
            }),
            final_jobs: count(|member| member.is_final),
            outliers: self.outliers(&spread),
            spread,
            changes: Resource::ALL.into_iter().filter_map(change).collect(),
            is_memory_known: self.fit(Resource::Memory, |_| true).is_known(),
            retry: self.retry().filter(|_| self.can_retry),
            core_hours: self.core_hours,
            idle: self.idle,
        }
    }

    fn needs(&self, resource: Resource) -> impl Iterator<Item = Need> {
        self.members.iter().filter_map(move |member| member.need(resource))
    }

    fn fit(&self, resource: Resource, counts: impl Fn(&Need) -> bool) -> Fit {
        let mut fit = Fit::default();
        self.needs(resource).filter(counts).for_each(|need| fit.add(need));
        fit
    }

    fn spread(&self, figure: Figure) -> Option<Spread> {
        let mut values: Vec<f64> = self.members.iter().filter_map(|member| member.figure(figure)).collect();
        values.sort_unstable_by(f64::total_cmp);
        let resource = match figure {
            Figure::Seconds => None,
            Figure::Cpus => Some(Resource::Cpus),
            Figure::MemoryBytes => Some(Resource::Memory),
            Figure::DiskBytes => Some(Resource::Disk),
        };
        let asked = || resource.into_iter().flat_map(|resource| self.needs(resource)).map(|need| need.asked);
        let (most, mut histogram) = (*values.last()?, [0; HISTOGRAM_BARS]);
        for value in &values {
            histogram[((value / most * HISTOGRAM_BARS as f64) as usize).min(HISTOGRAM_BARS - 1)] += 1;
        }
        Some(Spread {
            asked: asked().min().zip(asked().max()).map(|(least, most)| [least as f64, most as f64]),
            least: *values.first()?,
            median: percentile(&values, 0.5)?,
            ninetieth_percentile: percentile(&values, 0.9)?,
            most,
            histogram,
        })
    }

    /// Each job is named once, for what sets it furthest apart.
    fn outliers(&self, spread: &BTreeMap<Figure, Spread>) -> Vec<Outlier> {
        let of_member = |member: &Member| {
            let process = member.process;
            if let Some(topic) = member.ran_out_of {
                let figure = if topic == Topic::Disk { Figure::DiskBytes } else { Figure::MemoryBytes };
                return Some(Outlier { process, figure, value: None });
            }
            let stands_out = |(&figure, spread): (&Figure, &Spread)| {
                let least = (OUTLYING * spread.median).max(spread.median + NOTABLE[figure as usize]);
                Some(Outlier { process, figure, value: Some(member.figure(figure).filter(|&value| value >= least)?) })
            };
            spread.iter().filter_map(stands_out).max_by(|a, b| a.distance(spread).total_cmp(&b.distance(spread)))
        };
        let mut outliers: Vec<_> = self.members.iter().filter_map(of_member).collect();
        outliers
            .sort_unstable_by(|a, b| b.distance(spread).total_cmp(&a.distance(spread)).then(a.process.cmp(&b.process)));
        outliers
    }

    fn retry(&self) -> Option<Retry> {
        let memory = Resource::Memory;
        let mut needed: Vec<u64> = self.needs(memory).map(|need| need.enough).collect();
        needed.sort_unstable();
        let typical = percentile(&needed, USUAL_SHARE)?;
        let is_larger = |need: &Need| memory.is_worth_lowering(need.enough, typical);
        let usual_bytes = self.fit(memory, |need| !is_larger(need)).enough()?;
        let most_bytes = self.fit(memory, |_| true).enough()?;
        let larger_jobs = self.needs(memory).filter(is_larger).count();
        (larger_jobs > 0 && memory.is_worth_lowering(most_bytes, usual_bytes)).then_some(Retry {
            usual_bytes,
            most_bytes,
            larger_jobs,
        })
    }
}

impl Outlier {
    /// In multiples of the median, or of the least notable difference where that is more.
    fn distance(&self, spread: &BTreeMap<Figure, Spread>) -> f64 {
        let median = spread.get(&self.figure).map_or(0.0, |spread| spread.median);
        self.value.map_or(f64::INFINITY, |value| value / median.max(NOTABLE[self.figure as usize]))
    }
}

/// The least of the sorted values that has this share of them at or below it.
fn percentile<T: Copy>(sorted: &[T], share: f64) -> Option<T> {
    sorted.get(((sorted.len() as f64 * share).ceil() as usize).saturating_sub(1)).copied()
}
