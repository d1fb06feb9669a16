//! The one place where verdicts and limits become what is done to a job.

use crate::{
    config::Config,
    core::{job::Job, record::Judgement},
    model::{Action, Assignment, CpuLimits, Eviction, ForkGate, IoLimits, Limits, Rule, Setting, Verdict},
    policy::{self, Throttle},
};

/// How a job should stand. The default is a job left alone.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    pub quota: Quota,
    /// The fork gate has stopped the job.
    pub is_stopped: bool,
    pub eviction: Option<Eviction>,
    /// The eviction that a person has ordered, whatever the rules say.
    pub ordered_eviction: Option<Eviction>,
}

/// What each of a job's cgroups may use.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Quota {
    pub tasks: Option<u64>,
    pub cpuset: Option<Assignment>,
    pub io: IoLimits,
    pub cpu: CpuLimits,
    pub memory_high: Option<u64>,
    pub forbids_sub_cgroups: bool,
}

impl Plan {
    pub fn freezes(&self) -> bool {
        self.is_stopped || self.eviction.as_ref().is_some_and(|eviction| eviction.at_once)
    }
}

impl Quota {
    /// The quota as settings, in the order of [`Setting::LIFTED`].
    pub fn settings(self) -> [Setting; 6] {
        [
            Setting::Tasks(self.tasks),
            Setting::Cpuset(self.cpuset),
            Setting::Io(self.io),
            Setting::Cpu(self.cpu),
            Setting::Memory(self.memory_high),
            Setting::SubCgroups(self.forbids_sub_cgroups),
        ]
    }
}

/// The terms on which the kernel stops a fork bomb by itself, since the agent would be too slow.
pub fn fork_gate(limits: &Limits, may_stop: bool) -> ForkGate {
    if limits.on_fork_bomb == Action::Off {
        return ForkGate::default();
    }
    ForkGate {
        task_limit: limits.tasks,
        swarm_limit: limits.swarm_is_a_bomb.then_some(limits.swarm),
        is_armed: may_stop && limits.on_fork_bomb.evicts(),
        ..ForkGate::default()
    }
}

pub struct Grounds<'a> {
    pub job: &'a Job,
    pub limits: &'a Limits,
    pub gate: ForkGate,
    pub cpuset: Option<Assignment>,
    /// The CPUs to which `io_storm` throttles the job, if it does.
    pub storm_cap: Option<f64>,
    /// The scheduler may be about to write a lower task limit, between slotguard's reading and its writing.
    pub is_being_set_up: bool,
}

pub fn plan(config: &Config, Grounds { job, limits, gate, cpuset, storm_cap, is_being_set_up }: Grounds) -> Plan {
    let judgement = &job.assessment.judgement;
    let own = config.for_job(&job.spec.identity);
    let throttles = |throttle| judgement.throttles(throttle);
    let requested = (own.cpu.cap || throttles(Throttle::RequestedCpus)).then_some(limits.cpus.into());
    let caps = [requested, throttles(Throttle::HalfACpu).then_some(0.5), storm_cap];
    let cpu = CpuLimits {
        weight: own.cpu.weight.filter(|_| !own.cpu.idle).map(|each| (each * u64::from(limits.cpus)).min(10_000)),
        idle: own.cpu.idle,
        cap: caps.into_iter().flatten().reduce(f64::min),
    };
    let memory_high = own.memory.high_bytes(job.spec.request.memory_bytes, job.sample.details.memory_max);
    let fixed_memory = config.fixed_slot(&job.spec.identity).and_then(|slot| slot.memory);
    let quota = Quota {
        tasks: (!is_being_set_up).then(|| judgement.throttled_tasks.unwrap_or(limits.tasks).min(limits.tasks)),
        cpuset,
        io: own.io.limits().tightest(if throttles(Throttle::Io) {
            config.io_throttle.limits()
        } else {
            IoLimits::default()
        }),
        // An unnamed job keeps its weight, since the guess of its CPUs may come from that.
        cpu: if job.is_named() { cpu } else { CpuLimits::default() },
        memory_high: memory_high.into_iter().chain(fixed_memory).min().filter(|_| !judgement.pardoned),
        forbids_sub_cgroups: !own.tasks.sub_cgroups,
    };
    Plan {
        quota,
        is_stopped: gate.is_armed && job.sample.shape.is_some_and(|shape| shape.bomb.is_some()),
        ..evictions(config, judgement)
    }
}

/// The plan with nothing but the evictions that the verdicts call for.
pub fn evictions(config: &Config, judgement: &Judgement) -> Plan {
    Plan {
        eviction: eviction(config, judgement, |_| true),
        ordered_eviction: eviction(config, judgement, |verdict| is_ordered(judgement, verdict)),
        ..Plan::default()
    }
}

fn is_ordered(judgement: &Judgement, verdict: &Verdict) -> bool {
    verdict.rule == Rule::ADMIN && judgement.by_admin
}

fn eviction(config: &Config, judgement: &Judgement, counts: impl Fn(&Verdict) -> bool) -> Option<Eviction> {
    let evicting = || judgement.verdicts.iter().filter(|verdict| verdict.action.evicts() && counts(verdict));
    Some(Eviction {
        verdict: evicting().rev().max_by_key(|verdict| verdict.action)?.clone(),
        at_once: judgement.at_once || evicting().any(|verdict| policy::traits(&verdict.rule).is_urgent),
        max_retirement: config
            .eviction
            .max_retirement
            .filter(|_| evicting().any(|verdict| !is_ordered(judgement, verdict))),
    })
}
