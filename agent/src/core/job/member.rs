//! One of a job's cgroups, and the part of its readings that is the job's.

use std::time::Duration;

use crate::{
    core::{
        messages::Effect,
        record::{Arrival, Membership},
    },
    model::{CgroupId, Depth, Found, Occupancy, Reading, Sample, Sign},
};

/// A systemd unit is empty for a moment between its commands.
const EMPTY_FOR: Duration = Duration::from_millis(1500);
const MOST_ARRIVALS: usize = 16;

pub struct Member {
    record: Membership,
    /// Readings from before this time are of another job.
    since: Duration,
    reading: Option<Box<Reading>>,
    /// When the cgroup's files were last read.
    read_at: Option<Duration>,
    was_alive: bool,
    empty_since: Option<Duration>,
    /// A closed fork gate is held against the job only in readings from this time on.
    pub gate_since: Option<Duration>,
    /// When whoever started the job said that it is over.
    pub exited_at: Option<Duration>,
}

/// What happened in a cgroup from one arrival to the next.
pub struct Stretch {
    pub arrival: Arrival,
    pub totals: Sample,
}

impl Member {
    pub fn new(record: Membership, now: Duration) -> Self {
        Self {
            record,
            since: now,
            reading: None,
            read_at: None,
            was_alive: false,
            empty_since: None,
            gate_since: None,
            exited_at: None,
        }
    }

    /// Notes how the cgroup was when it was found. Its first reading may come too late to tell when it began.
    pub fn seen(self, found: &Found) -> Self {
        Self { was_alive: found.occupancy == Occupancy::Populated || found.first_pid.is_some(), ..self }
    }

    pub fn id(&self) -> CgroupId {
        self.record.cgroup
    }

    pub fn path(&self) -> &str {
        &self.record.path
    }

    pub fn record(&self) -> &Membership {
        &self.record
    }

    pub fn reading(&self) -> Option<&Reading> {
        self.reading.as_deref()
    }

    pub fn read_at(&self) -> Option<Duration> {
        self.read_at
    }

    /// Whether the cgroup's files have been read since `time`, and since the last arrival.
    pub fn is_read_since(&self, time: Duration) -> bool {
        self.read_at >= Some(time) && self.record.arrivals.iter().all(|arrival| arrival.totals.is_some())
    }

    pub fn is(&self, occupancy: Occupancy) -> bool {
        self.reading().is_some_and(|reading| reading.occupancy == occupancy)
    }

    pub fn has_run(&self) -> bool {
        self.was_alive || self.reading().is_some_and(|reading| reading.first_pid.is_some())
    }

    /// Whether the probes' first process came into a cgroup that was already in use. That happens if the cgroup is older
    /// than the probes' entry for it.
    pub fn takes_for_an_arrival(&self, first_pid: u32) -> bool {
        let had_none = |reading: &Reading| !reading.from_birth && reading.first_pid.is_none();
        let is_noted = self.record.arrivals.iter().any(|arrival| arrival.pid == first_pid);
        self.was_alive && self.reading().is_some_and(had_none) && !is_noted
    }

    pub fn has_arrival(&self, pid: u32, at: Duration) -> bool {
        self.record.arrivals.iter().any(|arrival| (arrival.pid, arrival.at) == (pid, at))
    }

    pub fn has_arrivals(&self) -> bool {
        !self.record.arrivals.is_empty()
    }

    /// Asks the schedulers what the cgroup is.
    pub fn describe(&self) -> Effect {
        Effect::Describe { cgroup: self.id(), path: self.path().into() }
    }

    /// Whether the cgroup cannot wait for its turn to be read.
    pub fn is_urgent(&self) -> bool {
        self.empty_since.is_some() || self.exited_at.is_some() || !self.is_read_since(Duration::ZERO)
    }

    pub fn take_reading(&mut self, reading: Box<Reading>) {
        let is_too_shallow = self.read_at.is_none() && reading.depth < Depth::SetUp;
        if is_too_shallow || reading.at < self.reading().map_or(self.since, |latest| latest.at) {
            return;
        }
        if reading.depth >= Depth::Usage {
            let is_alive = reading.occupancy == Occupancy::Populated;
            self.read_at = Some(reading.at);
            self.was_alive |= is_alive;
            self.empty_since = (!is_alive).then(|| self.empty_since.unwrap_or(reading.at));
        }
        let unread = self.record.arrivals.iter_mut().filter(|arrival| arrival.totals.is_none());
        for arrival in unread.filter(|arrival| arrival.at <= reading.at && reading.depth >= Depth::Usage) {
            arrival.totals = Some(reading.sample.totals().into());
        }
        self.reading = Some(reading);
    }

    /// Notes the job's first process. The time for which the cgroup stood empty before that says nothing of its end.
    pub fn note_start(&mut self, now: Duration) {
        self.empty_since = self.empty_since.map(|_| now);
    }

    /// Whether the job has left the cgroup. With `is_final`, an empty cgroup gets no time for the job's next process.
    pub fn is_finished(&self, has_begun: bool, is_final: bool) -> bool {
        let has_stayed_empty = |since| (is_final && self.was_alive) || self.read_at >= Some(since + EMPTY_FOR);
        self.is_read_since(Duration::ZERO)
            && (self.is(Occupancy::Removed) || (has_begun && self.empty_since.is_some_and(has_stayed_empty)))
    }

    pub fn note_arrival(&mut self, pid: u32, now: Duration) {
        self.record.arrivals.truncate(MOST_ARRIVALS - 1);
        self.record.arrivals.push(Arrival { at: now, pid, is_late: self.reading.is_none(), totals: None });
    }

    /// Notes that every process which arrived by `time` has turned out to be the job's own.
    pub fn confirm(&mut self, time: Duration) {
        self.record.arrivals.retain(|arrival| arrival.at > time);
    }

    /// The job's part of the last reading. The totals stand still from the first arrival that is not confirmed.
    pub fn sample(&self) -> Option<Box<Sample>> {
        let reading = self.reading()?;
        let mut sample = Box::new(reading.sample.clone());
        if let Some(totals) = self.record.arrivals.first().and_then(|arrival| arrival.totals.as_deref()) {
            sample.merge_totals(&reading.sample, Sign::Minus);
            sample.merge_totals(totals, Sign::Plus);
            sample.drop_peaks_of(&reading.sample);
            sample.keep_peaks(totals);
            sample.details.cgroup_peak = totals.details.cgroup_peak;
        }
        if let Some(shape) = sample.shape.as_mut().filter(|_| self.gate_since.is_none_or(|since| reading.at < since)) {
            shape.bomb = None;
            shape.payload_bomb = None;
        }
        subtract(&mut sample, self.record.baseline.as_deref());
        Some(sample)
    }

    /// The totals that the cgroup's files will pass on to the next job.
    pub fn lasting_totals(&self) -> Option<Box<Sample>> {
        let (sample, mut totals) = (&self.reading()?.sample, Box::<Sample>::default());
        totals.merge_cgroup_totals(sample, Sign::Plus);
        totals.details.cgroup_peak = sample.details.cgroup_peak;
        Some(totals)
    }

    /// Takes each arrival for another job, and returns what each has used. The member then belongs to the last of them.
    pub fn split(&mut self) -> Vec<Stretch> {
        let arrivals = std::mem::take(&mut self.record.arrivals);
        let latest = self.reading().map(|reading| reading.sample.totals()).unwrap_or_default();
        let stretch = |(index, arrival): (usize, &Arrival)| {
            let mut totals = arrivals.get(index + 1).and_then(|next| next.totals.as_deref()).unwrap_or(&latest).clone();
            subtract(&mut totals, arrival.totals.as_deref());
            Stretch { arrival: arrival.clone(), totals }
        };
        if let Some(last) = arrivals.last() {
            self.record.baseline = last.totals.clone();
            self.gate_since = None;
        }
        arrivals.iter().enumerate().map(stretch).collect()
    }
}

/// Leaves what has been added since `baseline`, and joins the figures that have two sources.
fn subtract(sample: &mut Sample, baseline: Option<&Sample>) {
    if let Some(baseline) = baseline {
        sample.merge_totals(baseline, Sign::Minus);
        sample.drop_peaks_of(baseline);
    }
    sample.forks.peak = sample.forks.peak.max(sample.details.cgroup_peak);
    sample.forks.refused = sample.forks.refused.max(sample.details.refused_at_a_cap);
    sample.memory.oom_kills = sample.memory.oom_kills.max(sample.details.cgroup_oom_kills);
}
