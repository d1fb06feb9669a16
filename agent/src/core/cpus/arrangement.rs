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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    fn arranged(State { arrangement, jobs, config, out, .. }: &mut State) -> Vec<String> {
        arrange(arrangement, jobs, config, out);
        jobs.iter().map(|job| job.cpus.own().map(IdSet::to_string).unwrap_or_default()).collect()
    }

    fn wanting(number: u64, cpus: u32) -> Job {
        job_with(number, |job| job.spec.request.cpus = Some(cpus))
    }

    #[test]
    fn placement_needs_enforce_mode_and_cpus_and_binds_memory_only_with_several_nodes() {
        let state = |topology, config: Config| {
            let machine = Arrangement::new(topology);
            [machine.is_on(&config), machine.binds_memory(&config)]
        };
        let one_node = crate::sensors::topology::synthetic("numa:1 core:4 pu:1").unwrap();
        assert_eq!([state(topology(), enforcing("")), state(one_node, enforcing(""))], [[true, true], [true, false]]);
        for (topology, config) in [
            (topology(), Config::default()),
            (topology(), enforcing("placement.enabled = false")),
            (Topology::default(), enforcing("")),
        ] {
            assert_eq!(state(topology, config), [false; 2]);
        }
    }

    #[test]
    fn a_job_with_no_cpus_of_its_own_gets_a_cpuset_only_to_keep_it_off_reserved_cpus() {
        let shared = |takes_part, reserved| {
            let config = enforcing(&format!("placement.reserved_cpus = '{reserved}'"));
            let assignment =
                Arrangement::new(topology()).assignment(&job_with(1, |job| job.cpus.takes_part = takes_part), &config);
            assignment.map(|assignment| assignment.shared)
        };
        assert_eq!(
            [shared(true, "0"), shared(false, "0"), shared(true, ""), shared(true, "0-7")],
            [Some(ids("1-7")), None, None, None]
        );
    }

    #[test]
    fn new_cpus_or_a_change_in_what_others_have_taken_call_for_a_new_arrangement() {
        let State { mut arrangement, mut jobs, mut out, .. } =
            node_with("", 20, [job_with(1, |job| job.cpus.barred = Some(ids("7")))]);
        let mut is_stale_after = |was_stale, new_topology, taken| {
            arrangement.is_stale = was_stale;
            arrangement.take_machine(
                Machine { new_topology, taken_cpus: ids(taken), ..Machine::default() },
                &mut jobs,
                &mut out,
            );
            arrangement.is_stale
        };
        let staleness = [
            is_stale_after(false, None, ""),
            is_stale_after(true, None, ""),
            is_stale_after(false, None, "0"),
            is_stale_after(false, Some(topology()), "0"),
        ];
        assert_eq!(
            (staleness, &jobs.get(JobKey(1)).unwrap().cpus.barred),
            ([false, true, true, true], &Some(IdSet::default()))
        );
    }

    #[test]
    fn the_cpus_of_a_recovered_or_unread_job_go_to_no_other() {
        let (mut recovered, mut unread) = (placed(1, "0-1"), placed(2, "2-5"));
        recovered.phase = Phase::Recovered { since: at(20) };
        unread.members = vec![unread_member(2)];
        let mut state = node_with("", 20, [recovered, unread, wanting(3, 2), unnamed(4)]);
        assert_eq!(arranged(&mut state), ["0-1", "2-5", "6-7", ""]);
        assert_eq!((&state.arrangement.set_aside, state.arrangement.is_stale), (&ids("0-5"), false));

        let mut state = node_with("", 20, [job_with(1, |job| job.past.is_adopted = true)]);
        arranged(&mut state);
        assert!(state.arrangement.is_stale, "a named job awaits its inspection");
    }

    #[test]
    fn a_job_lacks_cpus_unless_it_has_them_or_takes_a_whole_machine_with_none_set_aside() {
        let lacks = |keys, cpus| {
            let mut state = node_with(keys, 20, [wanting(1, cpus)]);
            arranged(&mut state);
            state.jobs.iter().all(|job| job.cpus.lacks_cpus)
        };
        assert_eq!(
            [lacks("", 7), lacks("", 8), lacks("", 9), lacks("placement.reserved_cpus = '0'", 8)],
            [false, false, true, true]
        );
    }

    #[test]
    fn a_job_moves_only_after_a_fresh_inspection_and_stays_if_that_takes_a_second() {
        let crowded = || node_with("", 20, [placed(1, "0-1"), placed(2, "4-5"), wanting(3, 4)]);
        let (mut inspected, mut silent) = (crowded(), crowded());
        for state in [&mut inspected, &mut silent] {
            assert_eq!(
                (arranged(state), state.arrangement.is_stale),
                (["0-1", "4-5", ""].map(String::from).into(), true)
            );
            assert_eq!(take_effects(&mut state.out), ["Inspect"]);
        }
        inspected.jobs.iter_mut().for_each(|job| _ = job.cpus.take_inspection(Pinning::default(), at(20)));
        assert_eq!(
            (arranged(&mut inspected), inspected.arrangement.moves),
            (["6-7", "4-5", "0-3"].map(String::from).into(), 1)
        );

        silent.out = outbox(21);
        assert_eq!(arranged(&mut silent)[2], "", "the other job is inspected next");
        silent.out = outbox(22);
        assert_eq!(arranged(&mut silent), ["0-1", "4-5", "2-3,6-7"]);
    }

    #[test]
    fn only_a_change_of_place_is_a_move_and_only_a_change_of_node_takes_pages_and_binding_along() {
        let given = |old: &str, new, bytes: u64| {
            let (mut job, mut machine) = (placed(1, old), Arrangement::new(topology()));
            job.cpus.record.cpuset = (!old.is_empty()).then(|| Cpuset { cpus: ids(old), mems: ids("0") });
            job.sample.details.anonymous_by_node = vec![bytes];
            give(&mut job, ids(new), false, &mut machine, &mut outbox(20));
            (machine.moves, job.cpus.migration, job.cpus.record.cpuset.map(|cpuset| cpuset.mems))
        };
        let (bound, unbound) = (Some(ids("0")), Some(ids("0-1")));
        assert_eq!([given("0", "0-1", 0), given("0-1", "0", 0)], [(0, None, bound.clone()), (0, None, bound.clone())]);
        assert_eq!(given("0", "1", 0), (1, None, bound));
        assert_eq!(given("0", "4", 0), (1, Some(ids("1")), unbound.clone()));
        assert_eq!(given("0", "", 1 << 30), (0, None, None));
        assert_eq!(
            [1 << 20, 64 << 20, 65 << 20].map(|bytes| given("", "4", bytes)),
            [None, None, Some(ids("1"))].map(|nodes| (0, nodes, unbound.clone()))
        );
    }

    #[test]
    fn a_first_decision_or_a_new_lack_of_cpus_is_shown() {
        let (mut job, mut machine, mut out) = (job(1), Arrangement::new(topology()), outbox(20));
        let shown = [false, false, true, true].map(|lacks_cpus| {
            give(&mut job, IdSet::default(), lacks_cpus, &mut machine, &mut out);
            take_needs(&mut out).len()
        });
        assert_eq!(shown, [1, 0, 1, 0]);
    }

    #[test]
    fn a_job_without_cgroups_keeps_only_its_gang_and_that_it_ran_unplaced() {
        let (mut job, mut out) = (placed(1, "0"), outbox(20));
        job.cpus.gang = Some("pair".into());
        job.cpus.record.ran_unplaced = true;
        release(&mut job, &mut out);
        assert_eq!(
            (job.cpus.own(), job.cpus.gang.as_deref(), job.cpus.record.ran_unplaced),
            (None, Some("pair"), true)
        );
        assert_eq!((take_effects(&mut out), out.must_arrange), (vec!["StopMigration".into()], true));
    }
}
