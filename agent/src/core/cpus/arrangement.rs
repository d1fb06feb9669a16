//! Gives each job its own CPUs, and moves jobs where that makes room on one NUMA node.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::demands::{self, MOVES_AT_ONCE};
use crate::{
    config::Config,
    core::{
        job::{Job, JobCpus, Jobs, Loan},
        limits::{cgroups::Cgroups, watch_mode},
        messages::{Effect, Level, Mark, Need, OURSELVES, Outbox},
        record::PlacementRecord,
    },
    model::{Assignment, Cpuset, Event, IdSet, Machine, Topology},
    placement::{self, Placement},
};

/// A job is moved only if its threads were checked for pinning within this time.
const INSPECTION_LASTS: Duration = Duration::from_secs(3);
/// A job whose threads cannot be checked within this time stays where it is.
const INSPECTED_WITHIN: Duration = Duration::from_secs(1);

/// The machine that the jobs share.
#[derive(Default)]
pub struct Arrangement {
    pub topology: Topology,
    pub cpus: IdSet,
    /// Bytes on each memory node that are free, or are cache.
    pub available_memory: BTreeMap<u32, u64>,
    /// The CPUs that another slotguard process has given to its jobs.
    taken_elsewhere: IdSet,
    /// The CPUs that placement may not give out: those, reserved CPUs, fixed slots and the CPUs of recovered jobs.
    pub set_aside: IdSet,
    /// The jobs must be arranged again after the next reading of the machine.
    pub is_stale: bool,
    /// How many jobs have been moved since boot.
    pub moves: u64,
}

impl Arrangement {
    pub fn new(topology: Topology) -> Self {
        Self { cpus: topology.cpus(), topology, ..Self::default() }
    }

    pub fn is_on(&self, config: &Config) -> bool {
        watch_mode::changes_jobs(config.mode) && config.placement.enabled && !self.cpus.is_empty()
    }

    pub fn binds_memory(&self, config: &Config) -> bool {
        self.is_on(config) && self.topology.memory.len() > 1
    }

    /// The cpuset that the job should have. A job with no CPUs of its own gets one only to keep it off the reserved CPUs.
    pub fn assignment(&self, job: &Job, config: &Config) -> Option<Assignment> {
        if let Some(Cpuset { cpus, mems }) = job.cpus.record.cpuset.clone().filter(|_| self.is_on(config)) {
            return Some(Assignment { own: cpus, shared: job.loan.borrowed.clone(), mems });
        }
        let reserved = &config.placement.reserved_cpus;
        let shared = (job.cpus.takes_part && !reserved.is_empty()).then(|| self.cpus.without(reserved));
        let shared = shared.filter(|cpus| !cpus.is_empty())?;
        Some(Assignment { own: IdSet::default(), shared, mems: self.topology.mems() })
    }

    pub fn take_machine(&mut self, machine: Machine, jobs: &mut Jobs, out: &mut Outbox) {
        if let Some(topology) = machine.new_topology {
            self.cpus = topology.cpus();
            self.topology = topology;
            self.is_stale = true;
            out.log(Level::Info, None, None, format!("the machine's CPUs are now {}", self.cpus));
            // A CPU that was offline was barred to every job.
            jobs.iter_mut().filter_map(|job| job.cpus.barred.as_mut()).for_each(|barred| *barred = IdSet::default());
        }
        self.is_stale |= self.taken_elsewhere != machine.taken_cpus;
        self.taken_elsewhere = machine.taken_cpus;
        self.available_memory = machine.available_memory;
    }
}

/// Gives every job that is ready its CPUs. The arrangement stays stale while it waits for an inspection.
pub fn arrange(machine: &mut Arrangement, jobs: &mut Jobs, config: &Config, out: &mut Outbox) {
    let is_ready = |job: &Job| job.is_read() && !job.is_recovered();
    let of_waiting_jobs = jobs.iter().filter(|job| !is_ready(job)).filter_map(|job| job.cpus.own());
    let fixed = config.slots.iter().map(|slot| &slot.cpus);
    machine.set_aside =
        fixed.chain([&config.placement.reserved_cpus, &machine.taken_elsewhere]).chain(of_waiting_jobs).collect();
    machine.is_stale = false;

    // Each group is one job, or the jobs of one gang.
    let mut groups = Vec::<Vec<&mut Job>>::new();
    let mut groups_of_gangs = BTreeMap::new();
    let mut outside_groups = Vec::new();
    for job in jobs.iter_mut().filter(|job| is_ready(job)) {
        if !demands::admit(job, &machine.cpus, machine.is_on(config), config, out) {
            machine.is_stale |= job.is_named();
            continue;
        }
        match (config.fixed_slot(&job.spec.identity), config.gang(&job.spec.identity)) {
            _ if !job.cpus.takes_part => outside_groups.push((job, IdSet::default())),
            (Some(slot), _) => outside_groups.push((job, slot.cpus.within(&machine.cpus))),
            _ if job.spec.shares_cpus => outside_groups.push((job, IdSet::default())),
            (None, gang) => {
                let index =
                    gang.map_or(groups.len(), |gang| *groups_of_gangs.entry(&gang.name).or_insert(groups.len()));
                groups.resize_with(groups.len().max(index + 1), Vec::new);
                groups[index].push(job);
            }
        }
    }
    let Some(placed) = place(machine, &mut groups, config, out) else {
        machine.is_stale = true;
        return;
    };
    for (job, cpus) in outside_groups {
        give(job, cpus, false, machine, out);
    }
    for (group, Placement { held, cpus, .. }) in groups.into_iter().zip(placed) {
        // A job that takes the whole machine needs no cpuset.
        let lacks_cpus = held.is_empty() && !(cpus == machine.cpus.len() && machine.set_aside.is_empty());
        group.into_iter().for_each(|job| give(job, held.clone(), lacks_cpus, machine, out));
    }
}

/// Returns each group's placement, or `None` while a job that would move is being inspected.
fn place(
    machine: &Arrangement,
    groups: &mut [Vec<&mut Job>],
    config: &Config,
    out: &mut Outbox,
) -> Option<Vec<Placement>> {
    let now = out.now.uptime;
    let mut uninspected = BTreeSet::new();
    loop {
        let demand = |group: &Vec<&mut Job>| demands::of_group(group, &uninspected, &machine.topology, config, now);
        let before: Vec<Placement> = groups.iter().map(demand).collect();
        let mut after = before.clone();
        placement::arrange(&machine.topology, &machine.set_aside, &mut after, config.placement.regroup);

        let moves =
            before.iter().zip(&after).map(|(old, new)| old.move_cost.is_some() && !old.held.is_subset(&new.held));
        let mut unsure = Vec::new();
        for job in groups.iter_mut().zip(moves).filter(|(_, moves)| *moves).flat_map(|(group, _)| group) {
            if !demands::inspect_unless_inspected(job, INSPECTION_LASTS, out) {
                unsure.push((job.key, job.cpus.awaits_inspection_since));
            }
        }
        if unsure.is_empty() {
            return Some(after);
        }
        for (key, asked_at) in unsure {
            asked_at.filter(|&then| now >= then + INSPECTED_WITHIN)?;
            uninspected.insert(key);
        }
    }
}

fn give(job: &mut Job, cpus: IdSet, lacks_cpus: bool, machine: &mut Arrangement, out: &mut Outbox) {
    if !job.cpus.is_decided || job.cpus.lacks_cpus != lacks_cpus {
        out.need(job.key, Need::Show);
    }
    job.cpus.is_decided = true;
    job.cpus.lacks_cpus = lacks_cpus;
    let old = job.cpus.own().cloned().unwrap_or_default();
    if cpus == old {
        return;
    }
    if !cpus.is_empty() && !old.is_subset(&cpus) && !cpus.is_subset(&old) {
        job.cpus.record.moved_at = Some(out.now.uptime);
        machine.moves += 1;
        out.mark(Mark::JobMoved);
        out.note(job.key, Event::Moved, OURSELVES, format!("from CPUs {old} to {cpus}"));
    }
    let topology = &machine.topology;
    let near = topology.mems_near(&cpus);
    let changes_node = old.is_empty() || topology.mems_near(&old) != near;
    if changes_node {
        let has_memory = !old.is_empty() || job.sample.details.anonymous_by_node.iter().sum::<u64>() > MOVES_AT_ONCE;
        job.cpus.migration = (!cpus.is_empty() && has_memory).then_some(near);
        out.push(Effect::StopMigration(job.key));
    }
    let kept = job.cpus.record.cpuset.take().filter(|_| !changes_node);
    let mems = kept.map_or_else(|| topology.mems(), |kept| kept.mems);
    job.cpus.record.cpuset = (!cpus.is_empty()).then_some(Cpuset { cpus, mems });
    job.loan = Loan::default();
    out.need(job.key, Need::Review);
}

/// Frees the CPUs of a job that has no cgroup left.
pub fn release(job: &mut Job, out: &mut Outbox) {
    if job.cpus.own().is_some() {
        out.push(Effect::StopMigration(job.key));
    }
    let record = PlacementRecord { ran_unplaced: job.cpus.record.ran_unplaced, ..PlacementRecord::default() };
    job.cpus = JobCpus { record, gang: job.cpus.gang.take(), ..JobCpus::default() };
    job.loan = Loan::default();
    out.must_arrange = true;
}

/// Has the job's pages follow it to its new CPUs. Its cpuset must be in force.
pub fn start_migration(job: &mut Job, config: &Config, out: &mut Outbox) {
    if let Some(nodes) = job.cpus.migration.take() {
        let bytes_per_second = config.placement.migration_rate;
        out.push(Effect::Migrate { job: job.key, cgroups: job.cgroups(), nodes, bytes_per_second });
    }
}

/// The job's cpuset, from when each of its cgroups has it until its CPUs are promised to another job.
pub fn in_force<'a>(job: &Job, cgroups: &'a Cgroups) -> Option<&'a Assignment> {
    let own = job.cpus.own().filter(|_| job.cpus.is_decided)?;
    let mut applied =
        job.members.iter().map(|member| cgroups.applied_cpuset(member.id()).filter(|set| set.own == *own));
    applied.next()?.filter(|_| applied.all(|cpuset| cpuset.is_some()))
}
