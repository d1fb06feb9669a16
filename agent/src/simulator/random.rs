//! A node's life, drawn from a seed: a time of jobs and faults, a time of calm, and then an empty node.

use std::{
    collections::BTreeSet,
    panic::catch_unwind,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use strum::VariantArray;

use super::{
    agent::Faults,
    pool::Health,
    simulation::{STEP, Simulation},
    workload::{Program, Stage, slot_name},
};

use crate::core::Mark;

/// One seed in this many has a full node, on which the jobs take turns to be read.
const SEEDS_FOR_EACH_FULL_NODE: u64 = 200;
const SMALL_NODE: Size = Size { cpus: 8, slots: 5, most_cpus_for_a_job: 3, submissions_per_step: 1 };
const FULL_NODE: Size = Size { cpus: 256, slots: 256, most_cpus_for_a_job: 1, submissions_per_step: 64 };
const PILOTS_SLOT: &str = "slot4@node";
const BUSY_SECONDS: u64 = 240;
const CALM_SECONDS: u64 = 130;
/// Past the longest that the core waits for anything.
const EMPTY_SECONDS: u64 = 150;
const SEEDS_IN_CHECK: u64 = 24;
/// From this many seeds on, a run must reach every mark. A shorter run need not reach these.
const SEEDS_FOR_EVERY_MARK: u64 = 2000;
const RARE_MARKS: [Mark; 7] = [
    Mark::CgroupDisowned,
    Mark::OlderCgroupLeft,
    Mark::PayloadAcquitted,
    Mark::PayloadKilled,
    Mark::StaleCountsDropped,
    Mark::HalfSavedHandoverDropped,
    Mark::JobsTakeTurns,
];

struct Size {
    cpus: u32,
    slots: usize,
    most_cpus_for_a_job: u32,
    submissions_per_step: usize,
}

/// Which faults a seed has. Leaving some out lets the others go deeper, and lets the checks ask for more.
#[derive(Debug, Default)]
struct Kinds {
    crashes: bool,
    stalls: bool,
    silences: bool,
    lost_events: bool,
    /// Like a fault, one that ends before it is found leaves no trace.
    containers: bool,
    rates: Faults,
}

#[derive(Default)]
struct Ends {
    downtime: Duration,
    startds: [Duration; 2],
    lost_events: Duration,
}

fn keys(random: &mut fastrand::Rng) -> String {
    let mode = if random.u8(..4) == 0 { "watch" } else { "enforce" };
    let on_crashes = random.choice(["hold", "throttle"]).unwrap();
    let on_storms = random.choice(["report", "throttle"]).unwrap();
    let [lending, cap, kills] = [(); 3].map(|()| random.bool());
    format!(
        "mode = '{mode}'\nplacement.lending = {lending}\ncpu.cap = {cap}\nbreaker.evictions_per_hour = 1000\npilots.slots = ['{PILOTS_SLOT}']\n\
         eviction = {{ grace = '3s', overdue_after = '10s', kill_when_overdue = {kills} }}\n\
         rules.hung = {{ after = '8s', action = 'requeue' }}\nrules.spinning = {{ after = '8s', action = '{on_crashes}' }}\n\
         rules.io_storm = {{ after = '8s', action = '{on_storms}' }}"
    )
}

fn kinds(random: &mut fastrand::Rng) -> Kinds {
    if random.u8(..4) == 0 {
        return Kinds::default();
    }
    let [late, lost, failed, failed_saves] = [(); 4].map(|()| if random.bool() { random.f64() * 0.2 } else { 0.0 });
    let [crashes, stalls, silences, lost_events, containers] = [(); 5].map(|()| random.bool());
    // What could not be saved cannot be recovered.
    let failed_saves = if crashes { 0.0 } else { failed_saves };
    Kinds {
        crashes,
        stalls,
        silences,
        lost_events,
        containers,
        rates: Faults { late, lost, failed, failed_saves, ..Faults::default() },
    }
}

/// Returns the marks that the node has reached.
fn simulate(seed: u64, is_verbose: bool) -> BTreeSet<Mark> {
    let mut random = fastrand::Rng::with_seed(!seed);
    let size = if (seed + 1).is_multiple_of(SEEDS_FOR_EACH_FULL_NODE) { FULL_NODE } else { SMALL_NODE };
    let mut node = Simulation::with_cpus(size.cpus, seed, &keys(&mut random));
    let (kinds, mut ends) = (kinds(&mut random), Ends::default());
    let has_hooks = seed % 3 == 2;
    node.is_verbose = is_verbose;
    node.say(|| format!("{kinds:?}, {:?} mode", node.config.mode));
    let Faults { late, lost, failed, failed_saves, .. } = kinds.rates;
    let Kinds { crashes, stalls, silences, lost_events, containers, .. } = kinds;
    node.dies_between_saves = crashes && seed.is_multiple_of(4);
    if crashes || stalls || silences || lost_events || containers || late + lost + failed + failed_saves > 0.0 {
        node.checks.calm_since = None;
        node.checks.has_had_faults = true;
        node.world.faults = kinds.rates.clone();
    }
    for _ in 0..BUSY_SECONDS * 4 {
        (0..size.submissions_per_step).for_each(|_| submit(&mut node, &size, has_hooks, containers, &mut random));
        use_the_node(&mut node, &mut random);
        add_faults(&mut node, &kinds, &mut ends, &mut random);
        node.advance();
    }

    node.say(|| "the faults stop".into());
    node.world.faults = Faults::default();
    node.world.pool.startds = [Health::Well; 2];
    node.world.pool.is_controller_down = false;
    node.world.kernel.loses_events = false;
    node.world.kernel.mount_stalls = false;
    node.effects_left = None;
    node.dies_between_saves = false;
    node.stalled_until = Duration::ZERO;
    node.checks.calm_since.get_or_insert(node.world.now);
    if !node.has_agent() {
        node.start_agent();
    }
    for number in 0..node.world.pool.runs.len() {
        node.world.pool.resume(number, &mut node.world.kernel);
        node.run(number).claim.take_if(|claim| claim.is_held);
    }
    node.pass(CALM_SECONDS);
    let now = node.world.now;
    node.world.pool.runs.iter_mut().for_each(|run| run.killed_at = Some(now));
    node.pass(EMPTY_SECONDS);
    node.checks.aftermath(&node.world);
    node.marks()
}

/// Whether something happens in this step that does so once in `seconds`, on average.
fn once_in(seconds: f64, random: &mut fastrand::Rng) -> bool {
    random.f64() < STEP.as_secs_f64() / seconds
}

fn up_to(seconds: u64, random: &mut fastrand::Rng) -> Duration {
    // Short times are the likelier, since races live there.
    Duration::from_secs(seconds).mul_f64(random.f64().powi(2))
}

/// Now and then submits a job, if there is room for it.
fn submit(node: &mut Simulation, size: &Size, has_hooks: bool, has_containers: bool, random: &mut fastrand::Rng) {
    let now = node.world.now;
    let live = || node.world.pool.runs.iter().filter(|run| run.stage != Stage::Done);
    let cpus = random.u32(1..=size.most_cpus_for_a_job);
    let slot = (random.u8(..5) > 0).then(|| random.usize(..size.slots));
    let name = slot.map(slot_name);
    let has_room = || live().map(|run| run.cpus()).sum::<u32>() + cpus <= size.cpus;
    if once_in(1.0, random) && has_room() && (name.is_none() || live().all(|run| run.spec.identity.slot != name)) {
        let program = random
            .choice(if random.clone().u8(..3) == 0 { &Program::RUNAWAYS[..] } else { &Program::HONEST })
            .copied()
            .unwrap();
        let number = node.submit(program, cpus, slot);
        let run = node.run(number);
        run.stage = Stage::Waiting { until: now + up_to(2, random) };
        run.ends_at = (run.is_honest() || random.u8(..4) == 0).then(|| now + up_to(150, random));
        run.leaves_a_child = random.u8(..6) == 0;
        run.leaves_its_cgroup = random.u8(..5) == 0;
        if has_hooks && run.is_batch() {
            run.give_to_hooks();
            run.leaves_its_cgroup = false;
        } else if has_containers && run.is_batch() && random.bool() {
            run.spec.starts_unprepared = true;
            run.leaves_its_cgroup = false;
        }
    }
}

/// What users, admins, a file server and a healthy scheduler do.
fn use_the_node(node: &mut Simulation, random: &mut fastrand::Rng) {
    let now = node.world.now;
    node.world.pool.transfer = up_to(4, random);
    node.world.pool.remnants_stay = up_to(100, random);
    node.world.kernel.kills_take = up_to(8, random);
    node.world.kernel.mount_stalls ^= once_in(if node.world.kernel.mount_stalls { 30.0 } else { 60.0 }, random);
    for number in 0..node.world.pool.runs.len() {
        let (pool, kernel) = (&mut node.world.pool, &mut node.world.kernel);
        let run = &pool.runs[number];
        if run.stage != Stage::Running || run.dies_at.is_some() {
            continue;
        }
        let is_still = run.cgroup.and_then(|id| kernel.cgroups.get(&id)).is_none_or(|cgroup| cgroup.is_frozen);
        let (is_batch, is_attended) = (run.is_batch(), run.is_batch() && pool.attends(run));
        let is_a_pilot = run.spec.identity.slot.as_deref() == Some(PILOTS_SLOT) && run.program == Program::Computes;
        let event = if run.suspended_since.is_some() && is_attended && once_in(15.0, random) {
            pool.resume(number, kernel);
            "is resumed"
        } else if is_attended && run.killed_at.is_none() && once_in(80.0, random) {
            pool.suspend(number, kernel, now);
            "is suspended"
        } else if is_batch && !is_still && run.is_honest() && once_in(60.0, random) {
            pool.checkpoint(number, kernel, now + up_to(20, random));
            "checkpoints"
        } else if is_batch && !is_still && once_in(80.0, random) {
            pool.add_helper(number, kernel, random.bool(), now + up_to(20, random), now);
            "gets a helper"
        } else if is_a_pilot && !is_still && once_in(10.0, random) {
            // Two trees come near the pilot's limit. With anything more, they would be larger than it, and rightly be killed.
            let has_trees = number.is_multiple_of(2);
            if has_trees && kernel.payloads(run.cgroup.unwrap()).count() >= 2 {
                continue;
            }
            let program = if has_trees {
                Program::Tree
            } else {
                random.choice([Program::Bomb, Program::Computes, Program::Sleeps]).unwrap()
            };
            pool.add_payload(number, kernel, program, now);
            "starts a payload"
        } else if is_batch
            && !is_still
            && !run.is_hooked()
            && run.program == Program::Computes
            && run.claim.is_none()
            && once_in(15.0, random)
        {
            node.claim(number);
            "claims a licence"
        } else if run.claim.is_some() && !run.awaits_a_claim() && once_in(30.0, random) {
            node.run(number).claim = None;
            "returns its licence"
        } else if once_in(300.0, random) {
            node.evict(number, random.bool());
            "is evicted by an admin"
        } else if once_in(if is_still { 10.0 } else { 300.0 }, random) {
            node.pardon(number);
            "is pardoned"
        } else {
            continue;
        };
        node.say(|| format!("job {number} {event}"));
    }
    if node.world.now >= node.stalled_until && once_in(80.0, random) {
        node.reload(&keys(random));
    }
    if once_in(100.0, random) {
        node.epoch_offset = random.u64(1_000_000_000..2_000_000_000);
        node.checks.handovers.clock_stepped_at = Some(now);
    }
}

fn add_faults(node: &mut Simulation, kinds: &Kinds, ends: &mut Ends, random: &mut fastrand::Rng) {
    let now = node.world.now;
    if node.has_agent() {
        ends.downtime = now + up_to(20, random);
    } else if now >= ends.downtime {
        node.say(|| "the agent starts".into());
        node.start_agent();
    }
    if kinds.crashes && node.effects_left.is_none() && once_in(25.0, random) {
        node.effects_left = Some(random.usize(..40));
    }
    if kinds.stalls && once_in(40.0, random) {
        node.stalled_until = now + up_to(15, random);
    }
    for (health, ends_at) in node.world.pool.startds.iter_mut().zip(&mut ends.startds) {
        if now >= *ends_at {
            *health = Health::Well;
            if kinds.silences && once_in(40.0, random) {
                *health = random.choice([Health::Refuses, Health::Silent]).unwrap();
                *ends_at = now + up_to(60, random);
            }
        }
    }
    if kinds.lost_events && once_in(40.0, random) {
        ends.lost_events = now + up_to(5, random);
    }
    node.world.pool.is_controller_down = node.world.pool.startds[0] == Health::Silent;
    node.world.kernel.loses_events = now < ends.lost_events;
}

#[test]
fn whatever_happens_on_a_node_the_checks_hold() {
    let number =
        |name| std::env::var(name).ok().filter(|text| !text.is_empty()).map(|text| text.parse::<u64>().expect(name));
    if let Some(seed) = number("SEED") {
        return drop(simulate(seed, true));
    }
    let (seeds, next) = (number("SEEDS").unwrap_or(SEEDS_IN_CHECK), AtomicU64::new(0));
    let reached = Mutex::new(BTreeSet::new());
    let work = || {
        let own = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed)).take_while(|&seed| seed < seeds);
        own.filter(|&seed| {
            let outcome = catch_unwind(|| simulate(seed, false)).map(|marks| reached.lock().unwrap().extend(marks));
            outcome.inspect_err(|_| eprintln!("that was seed {seed}")).is_err()
        })
        .collect::<Vec<_>>()
    };
    let mut failed: Vec<u64> = std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..std::thread::available_parallelism().unwrap().get()).map(|_| scope.spawn(work)).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    failed.sort_unstable();
    assert!(
        failed.is_empty(),
        "{} of {seeds} seeds fail; `make simulate SEED={}` replays the first",
        failed.len(),
        failed[0]
    );
    let reached = reached.into_inner().unwrap();
    let is_due = |mark: &&Mark| seeds >= if RARE_MARKS.contains(mark) { SEEDS_FOR_EVERY_MARK } else { SEEDS_IN_CHECK };
    let missed: Vec<_> = Mark::VARIANTS.iter().filter(is_due).filter(|mark| !reached.contains(mark)).collect();
    assert!(missed.is_empty(), "{seeds} seeds never reach these branches: {missed:?}");
}
