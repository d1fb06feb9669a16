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
    let cap = caps.into_iter().flatten().reduce(f64::min);
    let cpu = CpuLimits {
        weight: own.cpu.weight.filter(|_| !own.cpu.idle).map(|each| (each * u64::from(limits.cpus)).min(10_000)),
        idle: own.cpu.idle,
        cap,
        is_for_a_storm: storm_cap.is_some() && cap == storm_cap,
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
        // A step's sub-cgroups are its scheduler's.
        forbids_sub_cgroups: !own.tasks.sub_cgroups && !job.abilities.has_steps,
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::core::fixtures::*;

    fn planned(keys: &str, change: impl FnOnce(&mut Job)) -> Plan {
        let config = enforcing(&format!("tasks = {{ max = 100, per_extra_cpu = 0 }}\n{keys}"));
        let mut job = job_with(1, |job| job.spec.request.cpus = Some(3));
        change(&mut job);
        let limits = limits_for(&config, &job.spec);
        let gate = fork_gate(&limits, job.is_named());
        plan(
            &config,
            Grounds { job: &job, limits: &limits, gate, cpuset: None, storm_cap: None, is_being_set_up: false },
        )
    }

    fn giving(rule: &'static str, action: Action) -> impl FnOnce(&mut Job) {
        move |job| job.assessment.impose(verdict(rule, action))
    }

    #[test]
    fn each_throttle_limits_only_what_its_rule_is_about() {
        let plain = Quota { tasks: Some(100), ..Quota::default() };
        let capped = |cap| Quota { cpu: CpuLimits { cap: Some(cap), ..CpuLimits::default() }, ..plain.clone() };
        let throttled = |rule| planned("", giving(rule, Action::Throttle)).quota;
        assert_eq!(planned("", giving("hung", Action::Report)), Plan { quota: plain.clone(), ..Plan::default() });
        assert_eq!([throttled("cpu_overuse"), throttled("hung")], [capped(3.0), capped(0.5)]);
        let io = IoLimits { write_bytes: Some(1 << 20), ..IoLimits::default() };
        assert_eq!(throttled("disk_limit"), Quota { io, ..plain.clone() });
        let tasks = |tasks| planned("", |job| job.assessment.judgement.throttled_tasks = Some(tasks)).quota.tasks;
        assert_eq!([tasks(40), tasks(400)], [Some(40), Some(100)]);
    }

    #[test]
    fn the_sites_limits_spare_an_unnamed_jobs_weight_and_a_pardoned_jobs_memory() {
        assert_eq!(
            planned("cpu = { weight = 50, cap = true }", |_| {}).quota.cpu,
            CpuLimits { weight: Some(150), cap: Some(3.0), ..CpuLimits::default() }
        );
        assert_eq!(planned("cpu.weight = 50", |job| job.past.named_at = None).quota.cpu, CpuLimits::default());
        assert_eq!(
            planned("cpu = { weight = 50, idle = true }", |_| {}).quota.cpu,
            CpuLimits { idle: true, ..CpuLimits::default() }
        );
        let memory_high = |is_pardoned| {
            let plan = planned("memory.limit = true", |job| {
                job.spec.request.memory_bytes = Some(1 << 30);
                job.assessment.judgement.pardoned = is_pardoned;
            });
            plan.quota.memory_high
        };
        assert_eq!([false, true].map(memory_high), [Some(1 << 30), None]);
    }

    #[test]
    fn only_an_armed_gate_that_has_closed_or_an_urgent_eviction_freezes_a_job() {
        let bomb = Some(Bomb { limit: BombLimit::Tasks, tasks: 100, copies: 90 });
        let freezes =
            |keys, bomb| planned(keys, |job| job.sample.shape = Some(Shape { bomb, ..Shape::default() })).freezes();
        assert_eq!(
            [freezes("", bomb), freezes("", None), freezes("rules.fork_bomb.action = 'report'", bomb)],
            [true, false, false]
        );
        assert_eq!(["disk_limit", "hung"].map(|rule| planned("", giving(rule, Action::Hold)).freezes()), [true, false]);
    }

    #[test]
    fn a_gate_has_the_jobs_limits_unless_the_rule_is_off() {
        let gate = |keys, may_stop| fork_gate(&limits_for(&enforcing(keys), &spec(1)), may_stop);
        let usual = ForkGate { task_limit: 4096, is_armed: true, ..ForkGate::default() };
        assert_eq!([gate("", true), gate("", false)], [usual, ForkGate { is_armed: false, ..usual }]);
        assert_eq!(gate("rules.fork_bomb.swarm = 50", true), ForkGate { swarm_limit: Some(50), ..usual });
        assert_eq!(gate("rules.fork_bomb.action = 'off'", true), ForkGate::default());
    }

    #[test]
    fn a_persons_order_stands_apart_from_the_rules_and_keeps_the_whole_retirement() {
        let config = enforcing("eviction.max_retirement = '20s'");
        let (hung, admin) = (verdict("hung", Action::Hold), verdict("admin", Action::Requeue));
        let of = |verdicts: &[&Verdict], by_admin| {
            let verdicts = verdicts.iter().copied().cloned().collect();
            let plan = evictions(&config, &Judgement { verdicts, by_admin, ..Judgement::default() });
            [plan.eviction, plan.ordered_eviction]
                .map(|eviction| eviction.map(|it| (it.verdict.action, it.max_retirement)))
        };
        let (ordered, limited) = (Some((Action::Requeue, None)), Some(at(20)));
        assert_eq!(of(&[&admin], true), [ordered, ordered]);
        assert_eq!(of(&[&admin], false), [Some((Action::Requeue, limited)), None]);
        assert_eq!(of(&[&hung, &admin], true), [Some((Action::Hold, limited)), ordered]);
    }
}
