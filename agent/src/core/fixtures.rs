//! Jobs, readings and listings for the tests of single decisions. Job `n` runs in cgroup `n`, on slot `n`.

pub use std::time::Duration;

pub use super::{
    job::{Job, Jobs, Member, Phase},
    messages::{Effect, Level, Need, Now, Outbox},
    record::{JobRecord, Judgement, Membership, Past},
    state::State,
};
use crate::sensors::topology::synthetic;
pub use crate::{config::Config, model::*};

/// The wall clock at boot.
pub const EPOCH: u64 = 1_800_000_000;
/// The second in which every job was found, began and was named.
pub const START: u64 = 10;
/// The abilities of a scheduler with slots, which is the default source here and in the simulator.
pub const BATCH: Abilities = Abilities {
    lists_jobs: true,
    reuses_cgroups: true,
    has_steps: false,
    sees_ends: true,
    evicts: true,
    advertises: true,
    starts: Starts::Held,
    owns_cpusets: false,
    sets_task_limits: false,
    has_pool_limits: true,
    takes_estimates: true,
};

pub fn at(second: u64) -> Duration {
    Duration::from_secs(second)
}

pub fn ids(list: &str) -> IdSet {
    list.parse().unwrap()
}

pub fn enforcing(keys: &str) -> Config {
    Config::parse(&format!("mode = 'enforce'\n{keys}")).unwrap()
}

pub fn now(second: u64) -> Now {
    Now { uptime: at(second), epoch_seconds: EPOCH + second }
}

pub fn outbox(second: u64) -> Outbox {
    Outbox { now: now(second), ..Outbox::default() }
}

/// Two NUMA nodes of four CPUs each.
pub fn topology() -> Topology {
    synthetic("pack:2 numa:1 core:4 pu:1").unwrap()
}

/// A node in enforce mode at this second.
pub fn node_with(keys: &str, second: u64, jobs: impl IntoIterator<Item = Job>) -> State {
    let abilities = [(Source::default(), BATCH), (Source::Hooked, Abilities { has_steps: true, ..BATCH })];
    let mut state = State::new(enforcing(keys).into(), abilities.into(), topology(), Vec::new());
    for job in jobs {
        job.members.iter().for_each(|member| state.cgroups.open(member.id(), member.path(), &mut state.out));
        state.jobs.add(job.into());
    }
    state.out = outbox(second);
    state
}

pub fn table(jobs: impl IntoIterator<Item = Job>) -> Jobs {
    node_with("", START, jobs).jobs
}

pub fn path(number: u64) -> String {
    format!("/jobs/slot{number}")
}

pub fn spec(number: u64) -> JobSpec {
    let identity = Identity {
        id: Some(format!("{number}.0")),
        global_id: Some(format!("ap#{number}.0")),
        slot: Some(format!("slot{number}@node")),
        started_at: Some(EPOCH + START),
        ..Identity::default()
    };
    JobSpec { identity, request: Request { cpus: Some(1), ..Request::default() }, ..JobSpec::default() }
}

/// A full reading of a cgroup that the probes have counted from its birth.
pub fn reading(second: u64, occupancy: Occupancy) -> Reading {
    Reading {
        at: at(second),
        depth: Depth::SetUp,
        occupancy,
        is_registered: true,
        from_birth: true,
        allowed_cpus: Some(ids("0-7")),
        ..Reading::default()
    }
}

pub fn unread_member(number: u64) -> Member {
    Member::new(
        Membership { cgroup: CgroupId(number), path: path(number), baseline: None, arrivals: Vec::new() },
        at(START),
    )
}

pub fn member(number: u64) -> Member {
    let mut member = unread_member(number);
    member.take_reading(reading(START, Occupancy::Populated).into());
    member
}

/// A job of one CPU that runs, and has been read and named.
pub fn job(number: u64) -> Job {
    let start = Some(at(START));
    let past = Past {
        found_at: at(START),
        began: start,
        named_at: start,
        cgroup_endings: vec![path(number)],
        ..Past::default()
    };
    let judgement = Judgement { mode: Mode::Enforce, ..Judgement::default() };
    let mut job = *Job::new(JobKey(number), Phase::Running, JobRecord { past, judgement, ..JobRecord::default() });
    job.spec = spec(number);
    job.abilities = BATCH;
    job.attach(member(number));
    job
}

pub fn job_with(number: u64, change: impl FnOnce(&mut Job)) -> Job {
    let mut job = job(number);
    change(&mut job);
    job
}

pub fn job_in(number: u64, phase: Phase) -> Job {
    job_with(number, |job| {
        job.phase = phase;
        if matches!(phase, Phase::Unnamed { .. } | Phase::EmptyUnnamed { .. }) {
            job.spec = JobSpec::default();
            job.past.named_at = None;
            job.past.cgroup_endings.clear();
        }
        if matches!(phase, Phase::Empty { .. } | Phase::EmptyUnnamed { .. } | Phase::Over { .. } | Phase::Ended { .. })
        {
            job.members.clear();
        }
    })
}

pub fn unnamed(number: u64) -> Job {
    job_in(number, Phase::Unnamed { since: at(START) })
}

pub fn placed(number: u64, cpus: &str) -> Job {
    job_with(number, |job| {
        job.spec.request.cpus = Some(ids(cpus).len() as u32);
        job.cpus.record.cpuset = Some(Cpuset { cpus: ids(cpus), mems: ids("0-1") });
        job.cpus.barred = Some(IdSet::default());
        job.cpus.takes_part = true;
        job.cpus.is_decided = true;
    })
}

/// Gives the job's first cgroup a reading.
pub fn read(job: &mut Job, second: u64, change: impl FnOnce(&mut Reading)) {
    let mut reading = reading(second, Occupancy::Populated);
    change(&mut reading);
    job.members[0].take_reading(reading.into());
    job.sum_up();
}

pub fn listed(number: u64) -> Listed {
    Listed {
        spec: spec(number),
        activity: Activity::Running,
        cgroup_endings: vec![path(number)],
        gaps: Vec::new(),
        gpu: None,
    }
}

/// A question that the only daemon has answered within the same second.
pub fn listing(second: u64, running: impl IntoIterator<Item = Listed>) -> Listing {
    Listing {
        source: Source::default(),
        daemon: "node".into(),
        daemons: ["node".into()].into(),
        asked: at(second),
        received: at(second),
        running: running.into_iter().collect(),
    }
}

pub fn verdict(rule: &'static str, action: Action) -> Verdict {
    Verdict { rule: Rule::named(rule), action, reason: format!("{rule}: a reason.") }
}

/// An eviction with no hurry, and all of the site's retirement.
pub fn gentle_eviction() -> Eviction {
    Eviction { verdict: verdict("admin", Action::Hold), at_once: false, max_retirement: None }
}

pub fn limits_for(config: &Config, spec: &JobSpec) -> Limits {
    super::limits_of(config, spec, BATCH, 8, false)
}

/// Takes the effects out, and returns the names of their variants.
pub fn take_effects(out: &mut Outbox) -> Vec<String> {
    let name = |effect: Effect| format!("{effect:?}").chars().take_while(char::is_ascii_alphabetic).collect();
    out.effects.drain(..).map(name).collect()
}

/// Takes out what the jobs need, by their numbers.
pub fn take_needs(out: &mut Outbox) -> Vec<(u64, Need)> {
    std::mem::take(&mut out.needs).into_iter().map(|(key, need)| (key.0, need)).collect()
}

/// Takes out the questions to the scheduler. Returns `None` if there was none, and otherwise whether it was for history.
pub fn take_question(out: &mut Outbox) -> Option<bool> {
    std::mem::take(&mut out.asks).into_values().next()
}

/// Lets every write succeed, until none is left. Returns the settings in the order written.
pub fn settle(cgroups: &mut super::limits::cgroups::Cgroups, out: &mut Outbox) -> Vec<Setting> {
    let mut written = Vec::new();
    loop {
        cgroups.flush(out);
        let writes: Vec<_> = out.effects.extract_if(.., |effect| matches!(effect, Effect::Write { .. })).collect();
        if writes.is_empty() {
            return written;
        }
        for write in writes {
            let Effect::Write { cgroup, setting, .. } = write else { unreachable!() };
            cgroups.finish(cgroup, setting.clone(), Ok(()), out);
            written.push(setting);
        }
    }
}
