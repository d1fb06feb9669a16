//! Gives each job its CPUs and memory nodes, and moves jobs where that makes room on one node.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    binding::{self, Candidate, MOVES_AT_ONCE},
    effect::{Effect, Level},
    job::Job,
    jobs::Jobs,
    outbox::{Need, OURSELVES, Outbox},
    record::PlacementRecord,
    watch_mode,
};
use crate::{
    config::Config,
    model::{Assignment, Cpuset, Event, Hints, IdSet, JobKey, Machine, Pinning, Preference, Source, Topology},
    placement::{self, Placement},
};

const MOVED_LATELY: Duration = Duration::from_secs(600);
const INSPECTION_LASTS: Duration = Duration::from_secs(3);
/// A job whose threads cannot be looked at stays where it is.
const INSPECTED_WITHIN: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Placements {
    topology: Topology,
    cpus: IdSet,
    available_memory: BTreeMap<u32, u64>,
    /// By the jobs of other slotguard processes.
    taken_elsewhere: IdSet,
    /// Those, reserved CPUs, fixed slots and the CPUs of recovered jobs.
    set_aside: IdSet,
    is_stale: bool,
    needs_reading: bool,
    moves: u64,
    jobs: BTreeMap<JobKey, Box<Entry>>,
}

#[derive(Default)]
struct Entry {
    record: PlacementRecord,
    /// From its held start.
    hints: Option<Hints>,
    /// The CPUs that the cgroups above it do not allow. `None` before its first turn.
    barred: Option<IdSet>,
    takes_part: bool,
    /// It has been given its CPUs, or none.
    is_decided: bool,
    lacks_cpus: bool,
    gang: Option<String>,
    inspected_at: Option<Duration>,
    awaits_inspection_since: Option<Duration>,
    /// Where its pages go, once its cpuset allows that.
    migration: Option<IdSet>,
}

impl Placements {
    pub fn new(topology: Topology) -> Self {
        Self { cpus: topology.cpus(), topology, ..Self::default() }
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    pub fn cpu_count(&self) -> usize {
        self.cpus.len()
    }

    pub fn set_aside(&self) -> &IdSet {
        &self.set_aside
    }

    pub fn moves(&self) -> u64 {
        self.moves
    }

    pub fn recover(&mut self, moves: u64) {
        self.moves = moves;
    }

    pub fn is_on(&self, config: &Config) -> bool {
        watch_mode::changes_jobs(config.mode) && config.placement.enabled && !self.cpus.is_empty()
    }

    pub fn add(&mut self, key: JobKey, record: PlacementRecord) {
        self.jobs.insert(key, Entry { record, ..Entry::default() }.into());
    }

    pub fn remove(&mut self, key: JobKey) {
        self.jobs.remove(&key);
    }

    fn entry(&mut self, key: JobKey) -> &mut Entry {
        self.jobs.get_mut(&key).expect("each job has an entry")
    }

    pub fn record(&self, key: JobKey) -> &PlacementRecord {
        &self.jobs[&key].record
    }

    pub fn own_cpus(&self, key: JobKey) -> Option<&IdSet> {
        self.record(key).cpuset.as_ref().map(|cpuset| &cpuset.cpus)
    }

    pub fn gang(&self, key: JobKey) -> Option<&str> {
        self.jobs[&key].gang.as_deref()
    }

    /// `None` before its first turn.
    pub fn barred(&self, key: JobKey) -> Option<&IdSet> {
        self.jobs[&key].barred.as_ref()
    }

    pub fn is_decided(&self, key: JobKey) -> bool {
        self.jobs[&key].is_decided
    }

    /// It should have CPUs of its own, and too few are free.
    pub fn lacks_cpus(&self, key: JobKey) -> bool {
        self.jobs[&key].lacks_cpus
    }

    pub fn is_immovable(&self, job: &Job) -> bool {
        self.record(job.key).is_immovable || job.sample.details.has_set_affinity || !job.spec.gpus.is_empty()
    }

    pub fn assignment(&self, key: JobKey, borrowed: &IdSet, config: &Config) -> Option<Assignment> {
        let (entry, reserved) = (&self.jobs[&key], &config.placement.reserved_cpus);
        if let Some(Cpuset { cpus, mems }) = entry.record.cpuset.clone().filter(|_| self.is_on(config)) {
            return Some(Assignment { own: cpus, shared: borrowed.clone(), mems });
        }
        let shared = (entry.takes_part && !reserved.is_empty()).then(|| self.cpus.without(reserved));
        let shared = shared.filter(|cpus| !cpus.is_empty())?;
        Some(Assignment { own: IdSet::default(), shared, mems: self.topology.mems() })
    }

    /// The jobs are arranged again after the next reading of the machine.
    pub fn note_change(&mut self) {
        (self.is_stale, self.needs_reading) = (true, true);
    }

    /// Whether that reading cannot wait for the next tick.
    pub fn take_need_of_reading(&mut self) -> bool {
        std::mem::take(&mut self.needs_reading)
    }

    pub fn is_stale(&self) -> bool {
        self.is_stale
    }

    /// False if it had them already.
    pub fn take_hints(&mut self, key: JobKey, hints: Hints) -> bool {
        let is_new = self.entry(key).hints.replace(hints).is_none();
        if is_new {
            self.note_change();
        }
        is_new
    }

    /// A job that was placed on a guess is placed again if the guess left out what matters.
    pub fn note_name(&mut self, job: &Job) {
        if job.spec.preference.is_some() || !job.spec.gpus.is_empty() {
            self.entry(job.key).record.cpuset = None;
        }
    }

    /// A job with no cgroup needs no CPUs, and the slot's next job may.
    pub fn release(&mut self, key: JobKey, out: &mut Outbox) {
        let entry = self.entry(key);
        let record = PlacementRecord { ran_unplaced: entry.record.ran_unplaced, ..PlacementRecord::default() };
        if entry.record.cpuset.is_some() {
            out.push(Effect::StopMigration(key));
        }
        *entry = Entry { record, gang: entry.gang.take(), ..Entry::default() };
        self.note_change();
    }

    /// For a job that starts again in a cgroup that was placed before it was named.
    pub fn hand_over(&mut self, from: JobKey, to: JobKey) {
        *self.entry(to) = std::mem::take(self.entry(from));
    }

    pub fn take_machine(&mut self, machine: Machine, out: &mut Outbox) {
        if let Some(topology) = machine.new_topology {
            (self.cpus, self.topology, self.is_stale) = (topology.cpus(), topology, true);
            out.log(Level::Info, None, None, format!("the machine's CPUs are now {}", self.cpus));
            self.jobs
                .values_mut()
                .filter_map(|entry| entry.barred.as_mut())
                .for_each(|barred| *barred = IdSet::default());
        }
        self.is_stale |= std::mem::replace(&mut self.taken_elsewhere, machine.taken_cpus) != self.taken_elsewhere;
        self.available_memory = machine.available_memory;
    }

    /// Whether its threads have been looked at within `lately`. Asks for that if not.
    pub fn is_inspected(&mut self, job: &Job, lately: Duration, out: &mut Outbox) -> bool {
        let (entry, now) = (self.entry(job.key), out.now.uptime);
        let is_inspected = entry.inspected_at.is_some_and(|then| now - then < lately);
        if !is_inspected {
            entry.awaits_inspection_since.get_or_insert(now);
            out.push(Effect::Inspect { job: job.key, cgroups: job.cgroups() });
        }
        is_inspected
    }

    pub fn was_ever_inspected(&self, key: JobKey) -> bool {
        self.jobs[&key].inspected_at.is_some()
    }

    pub fn take_inspection(&mut self, key: JobKey, pinning: Pinning, now: Duration) {
        let Some(entry) = self.jobs.get_mut(&key).filter(|entry| entry.awaits_inspection_since.is_some()) else {
            return;
        };
        let record = &mut entry.record;
        record.is_immovable |= pinning.has_set_affinity || (pinning.has_pinned_memory && record.cpuset.is_some());
        (entry.inspected_at, entry.awaits_inspection_since) = (Some(now), None);
        self.needs_reading |= self.is_stale;
    }

    /// Gives the jobs whose own CPUs have changed. It stays stale while it waits for an inspection.
    pub fn arrange(&mut self, jobs: &Jobs, config: &Config, out: &mut Outbox) -> Vec<JobKey> {
        let (is_on, fixed) = (self.is_on(config), config.slots.iter().map(|slot| &slot.cpus));
        let waits = |job: &&Job| !job.is_read() || job.is_recovered();
        let recovered = jobs.iter().filter(waits).filter_map(|job| self.own_cpus(job.key));
        self.set_aside =
            fixed.chain([&config.placement.reserved_cpus, &self.taken_elsewhere]).chain(recovered).collect();
        self.is_stale = false;

        let (mut groups, mut outcome) = (Vec::<Vec<&Job>>::new(), Vec::new());
        let mut gangs = BTreeMap::new();
        for job in jobs.iter().filter(|job| !waits(job)) {
            if !self.take_turn(job, is_on, config, out) {
                continue;
            }
            match (config.fixed_slot(&job.spec.identity), config.gang(&job.spec.identity)) {
                _ if !self.jobs[&job.key].takes_part => outcome.push((job, IdSet::default())),
                (Some(slot), _) => outcome.push((job, slot.cpus.within(&self.cpus))),
                _ if job.spec.shares_cpus => outcome.push((job, IdSet::default())),
                (None, gang) => {
                    let index = gang.map_or(groups.len(), |gang| *gangs.entry(&gang.name).or_insert(groups.len()));
                    groups.resize_with(groups.len().max(index + 1), Vec::new);
                    groups[index].push(job);
                }
            }
        }
        let Some(placed) = self.place(&groups, config, out) else {
            self.is_stale = true;
            return Vec::new();
        };
        let mut lacking = BTreeSet::new();
        for (group, placement) in groups.iter().zip(placed) {
            outcome.extend(group.iter().map(|&job| (job, placement.held.clone())));
            // One that takes the whole machine needs no cpuset.
            let has_enough =
                !placement.held.is_empty() || (placement.cpus == self.cpus.len() && self.set_aside.is_empty());
            lacking.extend(group.iter().map(|job| job.key).filter(|_| !has_enough));
        }
        for (job, _) in &outcome {
            if std::mem::replace(&mut self.entry(job.key).lacks_cpus, lacking.contains(&job.key))
                != lacking.contains(&job.key)
            {
                out.need(job.key, Need::Show);
            }
        }
        outcome.into_iter().filter_map(|(job, cpus)| self.give(job, cpus, out).then_some(job.key)).collect()
    }

    /// False if it must wait.
    fn take_turn(&mut self, job: &Job, is_on: bool, config: &Config, out: &mut Outbox) -> bool {
        let entry = &self.jobs[&job.key];
        // A scheduler takes longer to answer than a start should wait, so a plain job is placed on the guess.
        let is_plain = entry.hints == Some(Hints { cpus: job.spec.request.cpus, has_preferences: false });
        let has_cpus = entry.record.cpuset.is_some();
        let (is_first_turn, ran_before) =
            (entry.barred.is_none(), (job.past.is_adopted || job.spec.starts_unprepared) && !has_cpus);
        if !(job.is_named() || has_cpus || (is_plain && config.slots.is_empty() && config.gangs.is_empty()))
            || (is_on && is_first_turn && ran_before && !self.is_inspected(job, Duration::MAX, out))
        {
            self.is_stale |= job.is_named();
            return false;
        }
        let (all, entry) = (&self.cpus, self.jobs.get_mut(&job.key).expect("each job has an entry"));
        if is_on && is_first_turn {
            let allowed =
                job.members.iter().map(|member| member.reading().and_then(|reading| reading.allowed_cpus.as_ref()));
            let barred: Vec<_> =
                allowed.map(|allowed| allowed.map_or_else(|| all.clone(), |cpus| all.without(cpus))).collect();
            entry.barred = Some(barred.iter().collect());
        }
        // A cpuset would cut across CPUs that someone else has chosen for the job.
        let has_pinned_itself = entry.record.is_immovable || (!is_first_turn && job.sample.details.has_set_affinity);
        let manages_itself = job.spec.preference == Some(Preference::SelfManaged)
            && config.for_job(&job.spec.identity).may_manage_itself;
        let chooses = job.spec.pinned_by_scheduler || manages_itself || (has_pinned_itself && !has_cpus);
        let takes_part = is_on && job.spec.request.cpus.is_some() && !chooses;
        let (gang, ran_unplaced) = (config.gang(&job.spec.identity).map(|gang| &gang.name), !is_on || ran_before);
        if (entry.takes_part, entry.gang.as_ref()) != (takes_part, gang) || (ran_unplaced && !entry.record.ran_unplaced)
        {
            (entry.takes_part, entry.gang) = (takes_part, gang.cloned());
            entry.record.ran_unplaced |= ran_unplaced;
            out.need(job.key, Need::Review);
        }
        true
    }

    /// `None` while a job that would move is being inspected.
    fn place(&mut self, groups: &[Vec<&Job>], config: &Config, out: &mut Outbox) -> Option<Vec<Placement>> {
        let (mut silent, now) = (BTreeSet::new(), out.now.uptime);
        loop {
            let before: Vec<Placement> = groups.iter().map(|group| self.request(group, &silent, config, now)).collect();
            let mut after = before.clone();
            placement::arrange(&self.topology, &self.set_aside, &mut after, config.placement.regroup);
            let moves =
                |(old, new): &(&Placement, &Placement)| old.move_cost.is_some() && !old.held.is_subset(&new.held);
            let moving = groups.iter().zip(before.iter().zip(&after)).filter(|(_, pair)| moves(pair));
            let unsure: Vec<&&Job> = moving
                .flat_map(|(group, _)| group)
                .filter(|job| !self.is_inspected(job, INSPECTION_LASTS, out))
                .collect();
            if unsure.is_empty() {
                return Some(after);
            }
            for job in unsure {
                self.jobs[&job.key].awaits_inspection_since.filter(|&since| now >= since + INSPECTED_WITHIN)?;
                silent.insert(job.key);
            }
        }
    }

    fn request(&self, group: &[&Job], silent: &BTreeSet<JobKey>, config: &Config, now: Duration) -> Placement {
        let mut sum = Placement { move_cost: Some(0), ..Placement::default() };
        for job in group {
            let (entry, details, request) = (&self.jobs[&job.key], &job.sample.details, &job.spec.request);
            sum.cpus += request.cpus.unwrap_or(1) as usize * job.spec.threads_per_cpu.unwrap_or(1) as usize;
            sum.memory_bytes += request.memory_bytes.or(details.memory_max).unwrap_or(0);
            let own_preference = job.spec.preference.filter(|&preference| preference != Preference::SelfManaged);
            sum.preference = entry.gang.as_ref().map(|_| Preference::Numa).or(own_preference);
            // `run` and the drop-in give it. A job that ran before it was placed has had neither.
            let has_our_environment = job.source() == Source::Run
                || (job.source().is_batch_system() && config.wrapper.enabled && !entry.record.ran_unplaced);
            sum.counts_cores |= request.cpus > Some(1) && !has_our_environment && job.spec.threads_per_cpu.is_none();
            sum.near.add(&self.topology.cpus_near(&job.spec.gpus));
            entry.record.cpuset.iter().for_each(|cpuset| sum.held.add(&cpuset.cpus));
            entry.barred.iter().for_each(|barred| sum.barred.add(barred));
            let fullest = (0..).zip(&details.anonymous_by_node).max_by_key(|(_, bytes)| **bytes);
            if let Some((node, _)) = fullest.filter(|(_, bytes)| **bytes > MOVES_AT_ONCE) {
                let domains = self.topology.domains.iter().filter(|domain| domain.mems.contains(&node));
                sum.home = domains.map(|domain| &domain.cpus).collect();
            }
            let moved_lately = entry.record.moved_at.is_some_and(|at| now < at + MOVED_LATELY);
            let cost = placement::move_cost(details.anonymous_by_node.iter().sum(), moved_lately);
            let may_move = !self.is_immovable(job) && !silent.contains(&job.key);
            sum.move_cost = sum.move_cost.filter(|_| may_move).map(|others| others + cost);
        }
        sum
    }

    /// False if it has them already.
    fn give(&mut self, job: &Job, cpus: IdSet, out: &mut Outbox) -> bool {
        let (topology, entry) = (&self.topology, self.jobs.get_mut(&job.key).expect("each job has an entry"));
        let old = entry.record.cpuset.as_ref().map(|cpuset| cpuset.cpus.clone()).unwrap_or_default();
        if !std::mem::replace(&mut entry.is_decided, true) {
            out.need(job.key, Need::Show);
        }
        if cpus == old {
            return false;
        }
        let near = topology.mems_near(&cpus);
        let changes_node = old.is_empty() || topology.mems_near(&old) != near;
        if !cpus.is_empty() && !old.is_subset(&cpus) && !cpus.is_subset(&old) {
            (entry.record.moved_at, self.moves) = (Some(out.now.uptime), self.moves + 1);
            out.note(job.key, Event::Moved, OURSELVES, format!("from CPUs {old} to {cpus}"));
        }
        if changes_node {
            let has_memory =
                !old.is_empty() || job.sample.details.anonymous_by_node.iter().sum::<u64>() > MOVES_AT_ONCE;
            entry.migration = (!cpus.is_empty() && has_memory).then_some(near);
            out.push(Effect::StopMigration(job.key));
        }
        let mems =
            entry.record.cpuset.take().filter(|_| !changes_node).map_or_else(|| topology.mems(), |kept| kept.mems);
        entry.record.cpuset = (!cpus.is_empty()).then_some(Cpuset { cpus, mems });
        out.need(job.key, Need::Review);
        true
    }

    /// For a job whose cpuset is in force.
    pub fn start_migration(&mut self, job: &Job, config: &Config, out: &mut Outbox) {
        if let Some(nodes) = self.entry(job.key).migration.take() {
            let bytes_per_second = config.placement.migration_rate;
            out.push(Effect::Migrate { job: job.key, cgroups: job.cgroups(), nodes, bytes_per_second });
        }
    }

    pub fn binds_memory(&self, config: &Config) -> bool {
        self.is_on(config) && self.topology.memory.len() > 1
    }

    /// `others` are the memory limits of jobs that another slotguard process guards.
    pub fn bind_memory(
        &mut self,
        jobs: &Jobs,
        others: impl Iterator<Item = Option<u64>>,
        config: &Config,
        out: &mut Outbox,
    ) {
        if !self.binds_memory(config) || self.jobs.values().all(|entry| entry.record.cpuset.is_none()) {
            return;
        }
        let candidates: Vec<_> =
            jobs.with_cgroups().map(|job| Candidate { job, record: self.record(job.key) }).collect();
        let nodes = binding::nodes(&candidates, others, self.available_memory.clone(), &self.topology, config);
        let all = self.topology.mems();
        for (job, nodes) in jobs.with_cgroups().zip(nodes).filter(|(job, _)| job.is_read() && !job.is_recovered()) {
            let mems = nodes.as_ref().unwrap_or(&all);
            if let Some(cpuset) = self.entry(job.key).record.cpuset.as_mut().filter(|cpuset| cpuset.mems != *mems) {
                cpuset.mems = mems.clone();
                out.need(job.key, Need::Review);
            }
        }
    }
}
