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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    use Occupancy::{Empty, Populated, Removed};

    fn counted(second: u64, forks: u64) -> Box<Reading> {
        let mut reading = reading(second, Populated);
        reading.sample.forks.processes = Some(forks);
        reading.sample.cpu_seconds = Some(forks as f64);
        reading.into()
    }

    fn after(readings: &[(u64, Occupancy)]) -> Member {
        let mut member = unread_member(1);
        readings.iter().for_each(|&(second, occupancy)| member.take_reading(reading(second, occupancy).into()));
        member
    }

    fn forks(member: &Member) -> Option<u64> {
        member.sample()?.forks.processes
    }

    #[test]
    fn a_reading_counts_only_if_it_is_the_latest_and_the_first_only_if_it_is_whole() {
        let mut member = unread_member(1);
        let mut take = |second, depth, count| {
            member.take_reading(Reading { depth, ..*counted(second, count) }.into());
            (forks(&member), member.read_at().map(|time| time.as_secs()), member.is_urgent())
        };
        assert_eq!(take(START - 1, Depth::SetUp, 1), (None, None, true));
        assert_eq!(take(START, Depth::Everything, 2), (None, None, true));
        assert_eq!(take(START, Depth::SetUp, 3), (Some(3), Some(START), false));
        assert_eq!(take(12, Depth::Counters, 4), (Some(4), Some(START), false));
        assert_eq!(take(11, Depth::SetUp, 5), (Some(4), Some(START), false));
        assert_eq!(take(12, Depth::Usage, 6), (Some(6), Some(12), false));
        assert_eq!([12, 13].map(|second| member.is_read_since(at(second))), [true, false]);
        member.exited_at = Some(at(12));
        assert!(member.is_urgent() && after(&[(10, Empty)]).is_urgent());
    }

    #[test]
    fn a_cgroup_is_finished_once_removed_or_once_it_has_stayed_empty() {
        // Before the job has begun, after that, and where no further process is expected.
        let finished = |readings: &[_]| {
            [(false, true), (true, false), (true, true)]
                .map(|(has_begun, is_final)| after(readings).is_finished(has_begun, is_final))
        };
        assert_eq!(finished(&[]), [false; 3]);
        assert_eq!(finished(&[(10, Removed)]), [true; 3]);
        assert_eq!(finished(&[(10, Empty), (11, Empty)]), [false; 3]);
        assert_eq!(finished(&[(10, Populated), (11, Empty), (12, Empty)]), [false, false, true]);
        assert_eq!(finished(&[(10, Empty), (12, Empty)]), [false, true, true]);
        assert_eq!(finished(&[(10, Empty), (12, Populated)]), [false; 3]);

        let mut member = after(&[(10, Empty), (20, Empty)]);
        member.note_start(at(20));
        assert!(!member.is_finished(true, false));
    }

    #[test]
    fn a_cgroup_has_run_if_any_source_has_seen_a_process_in_it() {
        let found = |occupancy, first_pid| {
            let description = Description::Undecided;
            let found = Found {
                cgroup: CgroupId(1),
                path: path(1),
                description,
                occupancy,
                has_run: false,
                is_registered: true,
                first_pid,
            };
            unread_member(1).seen(&found).has_run()
        };
        assert_eq!([found(Empty, None), found(Populated, None), found(Empty, Some(7))], [false, true, true]);
        let mut member = after(&[(10, Empty)]);
        assert!(!member.has_run() && after(&[(10, Populated), (11, Empty)]).has_run());
        member.take_reading(Reading { first_pid: Some(7), ..reading(11, Empty) }.into());
        assert!(member.has_run());
    }

    #[test]
    fn the_probes_first_process_is_an_arrival_only_in_a_cgroup_that_was_in_use_before_them() {
        let adopted = |occupancy, from_birth, first_pid| {
            let mut member = unread_member(1);
            member.take_reading(Reading { from_birth, first_pid, ..reading(10, occupancy) }.into());
            member
        };
        let others = [adopted(Empty, false, None), adopted(Populated, true, None), adopted(Populated, false, Some(7))];
        assert!(others.iter().all(|member| !member.takes_for_an_arrival(7)));
        let mut member = adopted(Populated, false, None);
        member.note_arrival(7, at(11));
        assert_eq!([7, 8].map(|pid| member.takes_for_an_arrival(pid)), [false, true]);
        assert_eq!(
            [(7, 11), (7, 12), (8, 11)].map(|(pid, second)| member.has_arrival(pid, at(second))),
            [true, false, false]
        );
    }

    #[test]
    fn totals_stand_still_from_an_arrival_until_it_is_confirmed() {
        let mut member = member(1);
        member.note_arrival(7, at(12));
        member.take_reading(counted(11, 5));
        member.take_reading(Reading { depth: Depth::Counters, ..*counted(12, 8) }.into());
        assert!(!member.is_read_since(at(11)) && member.is_urgent());
        member.take_reading(counted(12, 10));
        member.take_reading(counted(13, 25));
        member.confirm(at(11));
        assert_eq!((forks(&member), member.has_arrivals()), (Some(10), true));
        member.confirm(at(12));
        assert_eq!((forks(&member), member.has_arrivals()), (Some(25), false));
    }

    #[test]
    fn a_split_gives_each_arrival_what_was_counted_until_the_next() {
        let mut member = unread_member(1);
        for (pid, second, count) in [(7, 12, 10), (8, 14, 25)] {
            member.note_arrival(pid, at(second));
            member.take_reading(counted(second, count));
        }
        member.take_reading(counted(16, 45));
        let stretches: Vec<_> =
            member.split().iter().map(|it| (it.arrival.pid, it.arrival.is_late, it.totals.forks.processes)).collect();
        assert_eq!((stretches, forks(&member)), (vec![(7, true, Some(15)), (8, false, Some(20))], Some(20)));
        let lasting = member.lasting_totals().unwrap();
        assert_eq!((lasting.cpu_seconds, lasting.forks.processes), (Some(45.0), None));

        (0..99).for_each(|pid| member.note_arrival(pid, at(20)));
        assert_eq!((member.record().arrivals.len(), member.has_arrival(98, at(20))), (MOST_ARRIVALS, true));
    }

    #[test]
    fn a_closed_gate_counts_only_in_readings_from_when_it_had_the_jobs_own_terms() {
        let mut closed = reading(12, Populated);
        closed.sample.shape =
            Some(Shape { bomb: Some(Bomb { limit: BombLimit::Tasks, tasks: 9, copies: 9 }), ..Shape::default() });
        let mut member = member(1);
        member.take_reading(closed.into());
        let counts = [None, Some(13), Some(12), Some(11)].map(|since| {
            member.gate_since = since.map(at);
            member.sample().unwrap().shape.unwrap().bomb.is_some()
        });
        assert_eq!(counts, [false, false, true, true]);
    }
}
