//! Lends free and idle CPUs to busy jobs. An owner keeps its CPUs in its cpuset, so a loan only shares them.

use std::time::Duration;

use crate::model::{Core, IdSet, Topology};

/// A demand rises at once, and falls only after this long, so that loans do not flap.
const HELD_FOR: Duration = Duration::from_secs(10);
/// Use of less than this much of a CPU does not need one.
const SLACK: f64 = 0.25;
/// A job whose tasks wait for a CPU this share of the time is short of CPUs.
const STALLED: f64 = 0.2;

/// How many CPUs a job has wanted lately.
#[derive(Clone, Copy, Debug, Default)]
pub struct Demand {
    /// `None` before the first reading.
    pub cpus: Option<usize>,
    highest_since: usize,
    age: Duration,
}

impl Demand {
    /// `used` is in CPUs and `stalled` a share, both over `elapsed`.
    pub fn observe(&mut self, own: usize, borrowed: usize, used: f64, stalled: f64, elapsed: Duration) {
        let wanted = match stalled > STALLED {
            true if used >= 0.75 * own as f64 => 2 * (own + borrowed).min(used.ceil() as usize),
            true => own,
            false => (used - SLACK).ceil() as usize,
        };
        let level = *self.cpus.get_or_insert(own);
        self.highest_since = self.highest_since.max(wanted);
        self.age += elapsed;
        if wanted >= level || self.age >= HELD_FOR {
            *self = Self { cpus: Some(self.highest_since), ..Self::default() };
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Participant {
    pub own: IdSet,
    pub demand: usize,
    pub barred: IdSet,
    pub borrowed: IdSet,
}

/// Shares out the `free` CPUs and those that their owners do not need, evenly and nearest first.
pub fn lend(topology: &Topology, free: &IdSet, jobs: &mut [Participant]) {
    let idle = jobs.iter().flat_map(|job| job.own.iter().skip(job.demand));
    let mut offered: IdSet = idle.chain(free.iter()).copied().collect();
    let wants: Vec<_> = jobs.iter().map(|job| job.demand.saturating_sub(job.own.len())).collect();
    let turns = (0..wants.iter().copied().max().unwrap_or(0))
        .flat_map(|turn| wants.iter().enumerate().filter(move |(_, want)| **want > turn));
    let mut shares = vec![0; jobs.len()];
    turns.take(offered.len()).for_each(|(job, _)| shares[job] += 1);

    for (job, &share) in jobs.iter_mut().zip(&shares) {
        job.borrowed = job.borrowed.within(&offered).iter().copied().take(share).collect();
        offered = offered.without(&job.borrowed);
    }
    for (job, share) in jobs.iter_mut().zip(shares).filter(|(job, share)| job.borrowed.len() < *share) {
        let homes: Vec<&Core> = topology.cores.iter().filter(|core| !core.cpus.is_disjoint(&job.own)).collect();
        let distance = |core: &&Core| {
            let from =
                |home: &&Core| [home.socket != core.socket, home.domain != core.domain, home.chiplet != core.chiplet];
            homes.iter().map(from).min()
        };
        let mut cores: Vec<&Core> = topology.cores.iter().filter(|core| !core.cpus.is_disjoint(&offered)).collect();
        cores.sort_by_cached_key(distance);
        let nearest = cores.iter().flat_map(|core| core.cpus.intersection(&offered));
        let allowed = nearest.filter(|cpu| !job.barred.contains(cpu));
        job.borrowed.add(&allowed.take(share - job.borrowed.len()).copied().collect());
        offered = offered.without(&job.borrowed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sensors::topology::synthetic;

    #[test]
    fn loans_are_near_even_and_steady_and_end_with_the_owners_need() {
        let machine = synthetic("numa:2 core:4 pu:1").unwrap();
        let job = |own: &str, demand| Participant { own: own.parse().unwrap(), demand, ..Participant::default() };
        let mut jobs = [job("7", 9), job("0", 9), job("1-3", 1)];
        let round = |jobs: &mut [Participant; 3]| {
            lend(&machine, &"4-5".parse().unwrap(), jobs);
            jobs.each_ref().map(|job| job.borrowed.to_string())
        };
        assert_eq!(round(&mut jobs), ["4-5", "2-3", ""]);
        assert_eq!(round(&mut jobs), ["4-5", "2-3", ""]);
        jobs[2].demand = 3;
        assert_eq!(round(&mut jobs), ["4", "5", ""]);
    }

    #[test]
    fn a_demand_rises_at_once_and_falls_after_ten_seconds() {
        let mut demand = Demand::default();
        let mut after = |seconds: u64, used, stalled| {
            (0..seconds).for_each(|_| demand.observe(2, 0, used, stalled, Duration::from_secs(1)));
            demand.cpus.unwrap()
        };
        assert_eq!([after(9, 0.0, 0.0), after(1, 0.0, 0.0), after(1, 0.5, 0.5)], [2, 0, 2]);
        assert_eq!([after(9, 1.0, 0.0), after(1, 1.0, 0.0), after(1, 2.0, 0.9)], [2, 1, 4]);
    }

    #[test]
    fn a_job_that_waits_without_using_its_own_cpus_wants_no_more() {
        let wanted = |used| {
            let mut demand = Demand::default();
            demand.observe(4, 0, used, 0.9, Duration::from_secs(1));
            demand.cpus
        };
        assert_eq!([2.9, 3.0, 4.0].map(wanted), [4, 6, 8].map(Some));
    }

    #[test]
    fn a_demand_is_what_is_used_less_a_little_or_if_stalled_twice_what_the_job_has_and_uses() {
        let wanted = |borrowed, used, stalled| {
            let mut demand = Demand::default();
            demand.observe(2, borrowed, used, stalled, HELD_FOR);
            demand.cpus.unwrap()
        };
        assert_eq!(
            [wanted(0, 1.25, 0.2), wanted(0, 1.3, 0.2), wanted(0, 1.5, 0.21), wanted(3, 9.0, 0.9), wanted(3, 3.5, 0.9)],
            [1, 2, 4, 10, 8]
        );
    }

    #[test]
    fn a_loan_is_no_larger_than_the_wish_and_comes_from_the_nearest_allowed_cpus() {
        let borrowed = |free: &str, barred: &str, had: &str, demand| {
            let [free, own, barred, borrowed] = [free, "7", barred, had].map(|cpus| cpus.parse().unwrap());
            let mut jobs = [Participant { own, demand, barred, borrowed }];
            lend(&synthetic("pack:2 numa:2 l3:2 core:2 pu:1").unwrap(), &free, &mut jobs);
            jobs[0].borrowed.to_string()
        };
        assert_eq!([1, 2, 3, 4].map(|demand| borrowed("0,4,6,8", "", "", demand)), ["", "6", "4,6", "0,4,6"]);
        assert_eq!([borrowed("0,4,6", "6", "", 2), borrowed("0,4,6", "", "0", 3)], ["4", "0,6"]);
    }
}
