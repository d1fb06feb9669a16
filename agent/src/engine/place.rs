//! Gives each job its CPUs, and moves jobs where that makes room on one node.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use tracing::{info, warn};

use super::{Engine, decide::OURSELVES, job::Job, lend::Usage};
use crate::{
    enforce::Migration,
    model::{Cpuset, Event, Hints, IdSet, Mode, Source, Topology, Wish},
    placement::{self, Seat},
    scheduler::RUN_PARENT,
    sensors::{self, Watch, census, clock},
};

const MOVED_LATELY: Duration = Duration::from_secs(600);

/// The machine as placement sees it.
#[derive(Default)]
pub struct Floor {
    pub topology: Topology,
    pub cpus: IdSet,
    online: String,
    pub has_changed: bool,
    /// By the jobs of other engines.
    pub taken_elsewhere: IdSet,
    /// What no seat may have: reserved CPUs, fixed slots and other engines' jobs.
    pub set_aside: IdSet,
    pub next_lending: Option<Instant>,
}

/// A job's part in placement.
#[derive(Default)]
pub struct Seating {
    /// From its wrapper.
    pub hints: Option<Hints>,
    /// The CPUs that the cgroups above it do not allow. `None` before its first turn.
    pub barred: Option<IdSet>,
    pub takes_part: bool,
    pub gang: Option<String>,
    pub borrowed: IdSet,
    pub usage: Usage,
    pub migration: Option<Migration>,
}

impl Floor {
    pub fn read() -> Self {
        let online = sensors::topology::online_cpus();
        let topology = sensors::topology::of_this_machine().unwrap_or_else(|error| {
            warn!("jobs get no cpuset: {error:#}");
            Topology::default()
        });
        Self { cpus: topology.cpus(), topology, online, has_changed: true, ..Self::default() }
    }
}

impl Job {
    pub(super) fn own_cpus(&self) -> IdSet {
        self.record.cpuset.as_ref().map(|cpuset| cpuset.cpus.clone()).unwrap_or_default()
    }

    pub(super) fn is_anchored(&self) -> bool {
        self.record.anchored || self.meter.sample.signs.has_set_affinity || !self.spec.gpus.is_empty()
    }

    /// `run` and the wrapper give it. A job that ran before it was placed has had neither.
    fn gets_our_environment(&self, has_wrapper: bool) -> bool {
        match self.spec.identity.source {
            Source::Run => true,
            Source::Pattern => false,
            Source::Htcondor => has_wrapper && !self.record.ran_unplaced,
        }
    }

    /// Looks at every thread, so it is asked only of a job that is about to get other CPUs.
    pub(super) fn turns_out_anchored(&mut self, probes: &sensors::Probes) -> bool {
        let has_called = probes.counters(self.id).is_some_and(|counters| counters.has_set_affinity == 1);
        let has_signs =
            |cgroup: &_| sensors::Cgroup::has_narrowed_its_affinity(cgroup) || census::has_pinned_memory(cgroup);
        self.record.anchored = self.is_anchored() || has_called || self.cgroup.as_deref().is_some_and(has_signs);
        self.record.anchored
    }
}

impl Engine {
    pub(super) fn is_placing(&self) -> bool {
        self.config.mode == Mode::Enforce && self.config.placement.enabled && !self.floor.cpus.is_empty()
    }

    pub(super) fn place(&mut self, now: Instant, is_tick: bool) {
        if is_tick && self.floor.online != sensors::topology::online_cpus() {
            self.floor = Floor { taken_elsewhere: self.floor.taken_elsewhere.clone(), ..Floor::read() };
            info!(cpus = %self.floor.cpus, "the machine's CPUs have changed");
            self.jobs
                .values_mut()
                .for_each(|job| job.seating.barred = job.seating.barred.as_ref().map(|_| IdSet::default()));
        }
        let has_changed = std::mem::take(&mut self.floor.has_changed);
        let mut touched = if has_changed { self.arrange() } else { Vec::new() };
        if self.is_placing() {
            if is_tick || has_changed {
                touched.extend(self.bind_memory());
            }
            touched.extend(self.lend(now, is_tick || has_changed));
        }
        touched.sort_unstable();
        touched.dedup();
        self.outbox.is_stale |= !touched.is_empty();
        for id in touched {
            self.with_job(id, Self::act);
        }
    }

    pub(super) fn cpuset(&self, job: &Job) -> Option<Cpuset> {
        let (floor, reserved) = (&self.floor, &self.config.placement.reserved_cpus);
        let own = job.record.cpuset.as_ref().filter(|_| self.is_placing());
        if let Some(own) = own {
            return Some(Cpuset {
                cpus: [&own.cpus, &job.seating.borrowed].into_iter().collect(),
                mems: own.mems.clone(),
            });
        }
        let keeps_off_reserved = job.seating.takes_part && !reserved.is_empty();
        let unbound =
            keeps_off_reserved.then(|| Cpuset { cpus: floor.cpus.without(reserved), mems: floor.topology.mems() });
        unbound.filter(|unbound| !unbound.cpus.is_empty())
    }

    /// Gives the jobs whose walls must change.
    fn arrange(&mut self) -> Vec<u64> {
        let (is_placing, config) = (self.is_placing(), self.config.clone());
        let fixed = config.slots.iter().map(|slot| &slot.cpus);
        let mut set_aside: IdSet =
            fixed.chain([&config.placement.reserved_cpus, &self.floor.taken_elsewhere]).collect();
        if is_placing {
            set_aside.add(&self.cpus_of_runs());
        }
        let (mut parties, mut outcome) = (BTreeMap::<u64, Vec<u64>>::new(), Vec::new());
        let mut first_of_gang = BTreeMap::new();
        for job in self.jobs.values_mut() {
            if job.awaits_confirmation() {
                set_aside.add(&job.own_cpus());
                continue;
            }
            // The startd takes longer to answer than a wrapper should wait, so a plain job is placed on the guess.
            let is_plain = job.seating.hints == Some(Hints { cpus: job.spec.request.cpus, has_wishes: false });
            if job.known_since.is_none() && !(is_plain && config.slots.is_empty() && config.gangs.is_empty()) {
                continue;
            }
            job.record.ran_unplaced |= !is_placing || (!job.meter.from_birth && job.record.cpuset.is_none());
            job.seating.takes_part = is_placing && takes_part(job, &self.floor.cpus);
            job.seating.gang = config.gang(&job.spec.identity).map(|gang| gang.name.clone());
            match (config.fixed_slot(&job.spec.identity), &job.seating.gang) {
                _ if !job.seating.takes_part => outcome.push((job.id, IdSet::default())),
                (Some(slot), _) => outcome.push((job.id, slot.cpus.within(&self.floor.cpus))),
                (None, Some(gang)) => {
                    parties.entry(*first_of_gang.entry(gang.clone()).or_insert(job.id)).or_default().push(job.id)
                }
                (None, None) => drop(parties.insert(job.id, vec![job.id])),
            }
        }
        self.floor.set_aside = set_aside;
        let parties: Vec<Vec<u64>> = parties.into_values().collect();
        let seats = self.seat(&parties);
        outcome.extend(
            parties.iter().zip(seats).flat_map(|(ids, seat)| ids.iter().map(move |&id| (id, seat.held.clone()))),
        );
        outcome
            .into_iter()
            .filter_map(|(id, cpus)| self.with_job(id, |engine, job| engine.reseat(job, cpus))?.then_some(id))
            .collect()
    }

    /// Tries again whenever a job that would move turns out to be anchored.
    fn seat(&mut self, parties: &[Vec<u64>]) -> Vec<Seat> {
        loop {
            let before: Vec<Seat> = parties.iter().map(|ids| self.seat_of(ids)).collect();
            let mut seats = before.clone();
            placement::arrange(&self.floor.topology, &self.floor.set_aside, &mut seats, self.config.placement.regroup);
            let mut is_sound = true;
            for ((ids, old), new) in parties.iter().zip(&before).zip(&seats) {
                if old.move_cost.is_some() && !old.held.is_subset(&new.held) {
                    for id in ids {
                        is_sound &= self.jobs.get_mut(id).is_none_or(|job| !job.turns_out_anchored(&self.probes));
                    }
                }
            }
            if is_sound {
                return seats;
            }
        }
    }

    fn seat_of(&self, ids: &[u64]) -> Seat {
        let (topology, now) = (&self.floor.topology, clock::uptime().as_secs());
        let mut seat = Seat { move_cost: Some(0), ..Seat::default() };
        for job in ids.iter().map(|id| &self.jobs[id]) {
            let (signs, request) = (&job.meter.sample.signs, &job.spec.request);
            seat.cpus += request.cpus.unwrap_or(1) as usize;
            seat.memory_bytes += request.memory_bytes.or(signs.memory_max).unwrap_or(0);
            seat.wish = if job.seating.gang.is_some() {
                Some(Wish::Numa)
            } else {
                job.spec.wish.filter(|&wish| wish != Wish::SelfManaged)
            };
            seat.counts_cores |= request.cpus > Some(1) && !job.gets_our_environment(self.config.wrapper.enabled);
            seat.near.add(&topology.cpus_near(&job.spec.gpus));
            seat.held.add(&job.own_cpus());
            job.seating.barred.iter().for_each(|barred| seat.barred.add(barred));
            let fullest = signs.anonymous_by_node.iter().enumerate().max_by_key(|(_, bytes)| **bytes);
            if let Some((node, _)) = fullest.filter(|(_, bytes)| **bytes > super::bind::MOVES_AT_ONCE) {
                seat.home = topology
                    .domains
                    .iter()
                    .filter(|domain| domain.mems.contains(&(node as u32)))
                    .map(|domain| &domain.cpus)
                    .collect();
            }
            let moved_lately = job.record.moved_at.is_some_and(|at| now < at + MOVED_LATELY.as_secs());
            let cost = placement::move_cost(signs.anonymous_by_node.iter().sum(), moved_lately);
            seat.move_cost = seat.move_cost.filter(|_| !job.is_anchored()).map(|sum| sum + cost);
        }
        seat
    }

    /// Whether the job's walls must change.
    fn reseat(&mut self, job: &mut Job, cpus: IdSet) -> bool {
        let (old, topology) = (job.own_cpus(), &self.floor.topology);
        if cpus != old {
            let (mems, near) = (topology.mems(), topology.mems_near(&cpus));
            let changes_node = old.is_empty() || topology.mems_near(&old) != near;
            let kept = job.record.cpuset.take().filter(|_| !changes_node).map(|cpuset| cpuset.mems);
            job.record.cpuset = (!cpus.is_empty()).then(|| Cpuset { cpus: cpus.clone(), mems: kept.unwrap_or(mems) });
            (job.seating.borrowed, job.look_again) =
                (IdSet::default(), Some(Instant::now() + Duration::from_millis(100)));
            if !cpus.is_empty() && !old.is_subset(&cpus) && !cpus.is_subset(&old) {
                (job.record.moved_at, self.node.moves) = (Some(clock::uptime().as_secs()), self.node.moves + 1);
                info!(job = job.name(), from = %old, to = %cpus, "job moved");
                self.note(job, Event::Moved, OURSELVES, format!("from CPUs {old} to {cpus}"));
            }
            if changes_node {
                self.act(job);
                let has_memory = !old.is_empty()
                    || job.meter.sample.signs.anonymous_by_node.iter().sum::<u64>() > super::bind::MOVES_AT_ONCE;
                let cgroup = job.cgroup.as_ref().filter(|_| !cpus.is_empty() && has_memory);
                job.seating.migration =
                    cgroup.map(|cgroup| self.enforcer.migrate(cgroup, near, self.config.placement.migration_rate));
            }
        }
        job.walls.as_ref().is_none_or(|walls| walls.cpuset != self.cpuset(job))
    }

    fn cpus_of_runs(&self) -> IdSet {
        let runs = self.tree.list(&Watch { prefix: format!("{RUN_PARENT}/"), level: 2, only_jobs: false });
        let of_run = |(path, _): &(String, u64)| self.tree.open(path).ok()?.read("cpuset.cpus")?.parse().ok();
        runs.iter()
            .filter(|(_, id)| !self.jobs.contains_key(id))
            .filter_map(of_run)
            .collect::<Vec<IdSet>>()
            .iter()
            .collect()
    }
}

/// False where a cpuset would cut across CPUs that someone else has chosen for the job.
fn takes_part(job: &mut Job, all: &IdSet) -> bool {
    let Some(cgroup) = job.cgroup.clone() else { return false };
    let is_first_turn = job.seating.barred.is_none();
    if is_first_turn {
        job.seating.barred = Some(cgroup.allowed("cpus").map_or_else(|| all.clone(), |allowed| all.without(&allowed)));
        job.record.anchored |=
            !job.meter.from_birth && job.record.cpuset.is_none() && cgroup.has_narrowed_its_affinity();
    }
    let has_pinned_itself = job.record.anchored || (!is_first_turn && job.meter.sample.signs.has_set_affinity);
    let manages_itself = job.spec.wish == Some(Wish::SelfManaged) && job.config.placement.self_managed;
    let chooses_for_itself = manages_itself || (has_pinned_itself && job.record.cpuset.is_none());
    job.spec.request.cpus.is_some() && !job.spec.pinned_by_scheduler && !chooses_for_itself
}
