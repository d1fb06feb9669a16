//! The best free CPUs for one job.

use std::{cmp::Reverse, collections::BTreeMap};

use super::{Placement, supply::Supply};
use crate::model::{Core, IdSet, Preference};

/// A core and those of its threads that the job could have.
struct Open<'a> {
    core: &'a Core,
    free: Vec<u32>,
}

/// How many threads to take from which cores.
type Choice<'a> = Vec<(&'a Open<'a>, usize)>;
type Level = fn(&Core) -> usize;

const SOCKET: Level = |core| core.socket;
const DOMAIN: Level = |core| core.domain;
const CHIPLET: Level = |core| core.chiplet;
const CORE: Level = |core| core.cpus.first().map_or(0, |&cpu| cpu as usize);

/// `None` if too few of the CPUs that `is_offered` accepts are free.
pub fn best(supply: &Supply, job: &Placement, is_offered: impl Fn(u32) -> bool) -> Option<IdSet> {
    let is_open = |&cpu: &u32| supply.is_free(cpu) && is_offered(cpu) && !job.barred.contains(&cpu);
    let cores = supply.topology.cores.iter();
    let threads = if job.counts_cores { 1 } else { usize::MAX };
    let cores =
        cores.map(|core| Open { core, free: core.cpus.iter().copied().filter(is_open).take(threads).collect() });
    let cores: Vec<Open> = cores.filter(|core| !core.free.is_empty()).collect();
    let everywhere: Vec<&Open> = cores.iter().collect();
    if room(&everywhere) < job.cpus {
        return None;
    }
    if job.preference == Some(Preference::Spread) {
        return Some(spread(&everywhere, &[DOMAIN, CHIPLET, CORE]).into_iter().take(job.cpus).collect());
    }

    let chiplets = groups(&everywhere, CHIPLET);
    let chiplet_room: BTreeMap<_, _> = chiplets.iter().map(|cores| (cores[0].core.chiplet, room(cores))).collect();
    let near = everywhere.iter().copied().filter(|open| open.core.cpus.is_subset(&job.near)).collect();
    let scopes = [chiplets, groups(&everywhere, DOMAIN), groups(&everywhere, SOCKET), vec![near, everywhere]];
    let choices = scopes.iter().flatten().filter(|scope| room(scope) >= job.cpus);
    let choices = choices.map(|scope| fill(scope, job.cpus, &[DOMAIN, CHIPLET, CORE]));
    let choice = choices.min_by_key(|choice| score(supply, job, choice, &chiplet_room))?;
    Some(choice.iter().flat_map(|(open, count)| &open.free[..*count]).copied().collect())
}

fn room(cores: &[&Open]) -> usize {
    cores.iter().map(|core| core.free.len()).sum()
}

fn groups<'a>(cores: &[&'a Open<'a>], level: Level) -> Vec<Vec<&'a Open<'a>>> {
    let mut groups = BTreeMap::<usize, Vec<_>>::new();
    cores.iter().for_each(|&open| groups.entry(level(open.core)).or_default().push(open));
    groups.into_values().collect()
}

/// At each level, takes the largest groups whole until the rest fits in one, and then the tightest of those.
fn fill<'a>(cores: &[&'a Open<'a>], mut wanted: usize, levels: &[Level]) -> Choice<'a> {
    let Some((&level, below)) = levels.split_first() else { return vec![(cores[0], wanted)] };
    let mut groups: Vec<_> = groups(cores, level).into_iter().map(|group| (room(&group), group)).collect();
    groups.sort_by_key(|(room, _)| Reverse(*room));
    let mut choice = Choice::new();
    for (index, (room, largest)) in groups.iter().enumerate() {
        if *room >= wanted {
            let fitting = groups[index..].iter().take_while(|(room, _)| *room >= wanted);
            let tightest = fitting.min_by_key(|(room, _)| room).map_or(largest, |(_, group)| group);
            choice.extend(fill(tightest, wanted, below));
            break;
        }
        choice.extend(largest.iter().map(|&open| (open, open.free.len())));
        wanted -= room;
    }
    choice
}

/// Lower is better, and each figure counts before all that follow it.
fn score(supply: &Supply, job: &Placement, choice: &Choice, chiplet_room: &BTreeMap<usize, usize>) -> [usize; 11] {
    let touched = |level: Level| {
        let mut groups: Vec<_> = choice.iter().map(|(open, _)| level(open.core)).collect();
        groups.sort_unstable();
        groups.dedup();
        groups
    };
    let outside =
        |cpus: &IdSet| choice.iter().filter(|(open, _)| !open.core.cpus.is_subset(cpus)).map(|(_, count)| count).sum();
    let (sockets, domains, chiplets) = (touched(SOCKET), touched(DOMAIN), touched(CHIPLET));
    let free_memory: i64 = domains.iter().map(|&domain| supply.free_memory[domain].max(0)).sum();
    let lacks_memory = free_memory < job.memory().max(1);
    [
        outside(&job.near),
        match job.preference {
            Some(Preference::Socket) => sockets.len(),
            Some(Preference::Chiplet) => chiplets.len(),
            _ => 0,
        },
        domains.len(),
        outside(&job.home),
        lacks_memory.into(),
        sockets.len(),
        chiplets.len(),
        choice.len(),
        // The tightest fit keeps large gaps for large jobs.
        domains.iter().map(|&domain| supply.free_cpus[domain]).sum(),
        choice.iter().filter(|(open, count)| *count < open.free.len()).count(),
        chiplets.iter().map(|chiplet| chiplet_room[chiplet]).sum(),
    ]
}

/// Every CPU, in an order that visits each group in turn at each level.
fn spread(cores: &[&Open], levels: &[Level]) -> Vec<u32> {
    let Some((&level, below)) = levels.split_first() else { return cores[0].free.clone() };
    let mut orders: Vec<_> = groups(cores, level).iter().map(|group| spread(group, below)).collect();
    orders.sort_by_key(|order| Reverse(order.len()));
    (0..orders[0].len()).flat_map(|turn| orders.iter().filter_map(move |order| order.get(turn))).copied().collect()
}
