//! Each rule on both sides of each of its thresholds, and the figures that it then gives.

use super::{detector::Detector, *};
use crate::{config::Config, core::limits_of, model::*};

const MIB: f64 = (1 << 20) as f64;
/// No total starts from zero.
const FIRST_SECOND: u32 = 1000;

/// One rule, with the action `hold` after 40 s, and a job of two CPUs.
struct Trial {
    rule: &'static str,
    config: Config,
    limits: Limits,
    sample: Sample,
    history: History,
}

impl Trial {
    fn of(rule: &'static str, keys: &str) -> Self {
        let action = if keys.contains("action") { "" } else { "action = 'hold'" };
        let config = Config::parse(&format!("[rules.{rule}]\nafter = '40s'\n{action}\n{keys}")).unwrap();
        let limits = limits_of(&config, &JobSpec::default(), Abilities::default(), 2, false);
        Self { rule, config, limits, sample: Sample::default(), history: History::default() }
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// Observes a minute of a job that does nothing, but for what `change` sets for each time `t`.
    fn minute(self, change: impl Fn(&mut Observation, f64)) -> Self {
        self.lasting(60, change)
    }

    fn lasting(mut self, seconds: u32, change: impl Fn(&mut Observation, f64)) -> Self {
        for t in (FIRST_SECOND..=FIRST_SECOND + seconds).map(f64::from) {
            let mut seen = Observation { at: t, ..Observation::default() };
            let Observation { cpu, system_cpu, read, written, socket_mark, processes, failed_exits, crashes, .. } =
                &mut seen;
            for total in [cpu, system_cpu, read, written, socket_mark, processes, failed_exits, crashes] {
                *total = Some(1.0);
            }
            change(&mut seen, t);
            self.history.observe(&seen.into(), &self.config.rules, &self.limits);
        }
        self
    }

    fn case(&self) -> Case<'_> {
        Case::of(&self.sample, &self.limits)
    }

    fn verdict(&self) -> Option<Verdict> {
        judge(&self.history, &self.config.rules, &self.case())
            .into_iter()
            .find(|verdict| verdict.rule.name() == self.rule)
    }

    fn action(&self) -> Option<Action> {
        self.verdict().map(|verdict| verdict.action)
    }

    #[track_caller]
    fn gives(&self, action: Action, words: &str) {
        let verdict = self.verdict();
        assert!(verdict.as_ref().is_some_and(|it| it.action == action && it.reason.contains(words)), "{verdict:?}");
    }

    /// The rule's line in `explain`.
    fn check(&self) -> String {
        let checks = checks(&self.history, &self.config.rules, &self.case());
        let Check { action, reading, threshold, .. } =
            checks.iter().find(|check| check.rule.name() == self.rule).unwrap();
        format!("{}: {reading} / {threshold}", action.name())
    }
}

fn exempt(trial: &mut Trial) {
    trial.limits.may_look_hung = true;
}

fn locked(threads: u32) -> Waits {
    Waits { lock: threads, ..Waits::default() }
}

const HOLD: Option<Action> = Some(Action::Hold);
const REPORT: Option<Action> = Some(Action::Report);

#[test]
fn hung_evicts_only_for_tasks_that_wait_for_each_other_and_have_not_run_for_half_its_time() {
    let waiting = |waits| Trial::of("hung", "").minute(|seen, _| seen.waits = waits);
    let none = Waits::default();
    waiting(Some(Waits { child: 1, ..locked(2) }))
        .gives(Action::Hold, "1m; the limit is 40s. Its tasks wait on a lock (2), a child (1). ");
    waiting(Some(Waits { pipe: 1, ..none })).gives(Action::Hold, "a pipe (1)");
    for waits in [
        Waits { outside: 1, ..locked(2) },
        Waits { uninterruptible: 1, ..locked(2) },
        Waits { stopped: 1, ..locked(2) },
        Waits { child: 1, ..none },
    ] {
        waiting(Some(waits)).gives(Action::Report, "Something outside");
    }
    for waits in [Waits { timer: 1, ..locked(2) }, Waits { runnable: 1, ..locked(2) }, none] {
        waiting(Some(waits)).gives(Action::Report, "sleeps or polls");
    }
    assert_eq!(waiting(None).action(), None);

    let running_until = |last: f64| {
        Trial::of("hung", "")
            .minute(|seen, t| *seen = Observation { cpu: Some(t.min(last) / 64.0), waits: Some(locked(2)), ..*seen })
    };
    assert_eq!([1040.0, 1041.0].map(|last| running_until(last).action()), [HOLD, REPORT]);
}

#[test]
fn hung_takes_any_output_and_work_past_its_floors_for_progress() {
    let is_hung = |change: fn(&mut Observation, f64)| {
        let trial =
            Trial::of("hung", "cpu_floor = '25%'").minute(|seen, t| (seen.waits = Some(locked(2)), change(seen, t)).1);
        trial.verdict().is_some()
    };
    assert!(is_hung(|seen, t| seen.cpu = Some(0.25 * t)) && is_hung(|seen, t| seen.read = Some(16_384.0 * t)));
    let progress: [fn(&mut Observation, f64); 6] = [
        |seen, t| seen.cpu = Some(0.26 * t),
        |seen, t| seen.cpu_stall = Some(0.26 * t),
        |seen, t| seen.thrashed = Some(0.26 * t),
        |seen, t| seen.read = Some(16_385.0 * t),
        |seen, t| seen.written = Some(t),
        |seen, t| seen.socket_mark = Some(t),
    ];
    assert_eq!(progress.map(is_hung), [false; 6]);
}

#[test]
fn a_quiet_job_costs_a_census_only_from_a_quarter_of_the_time() {
    let costs = [9, 10].map(|seconds| {
        let trial = Trial::of("hung", "").lasting(seconds, |_, _| {});
        trial.history.census_interval(&trial.config.rules, &trial.case())
    });
    assert_eq!(costs, [None, Some(3.9)]);
    assert_eq!(Trial::of("hung", "").with(exempt).lasting(10, |_, _| {}).check(), "off: no progress for 10s / 40s");
}

fn spinning(keys: &str, change: impl Fn(&mut Observation, f64)) -> Trial {
    Trial::of("spinning", &format!("system_time = '75%'\nfailed_processes = '75%'\n{keys}")).minute(change)
}

#[test]
fn spinning_in_the_kernel_needs_a_quarter_of_a_cpu_and_no_reading() {
    let burning = |cpu: f64, share: f64, read: f64, refaulted: f64| {
        spinning("", |seen, t| {
            *seen = Observation {
                cpu: Some(cpu * t),
                system_cpu: Some(share * cpu * t),
                read: Some(read * t),
                refaulted: Some(refaulted * t),
                ..*seen
            };
        })
    };
    burning(0.25, 0.75, 16_384.0, 0.0).gives(Action::Report, "for 1m; the limit is 40s. 75% of the time");
    for trial in [
        burning(0.125, 1.0, 0.0, 0.0),
        burning(1.0, 0.7, 0.0, 0.0),
        burning(1.0, 1.0, 16_385.0, 0.0),
        burning(1.0, 1.0, 0.0, MIB),
    ] {
        assert_eq!(trial.action(), None);
    }
}

#[test]
fn spinning_on_processes_needs_a_failure_every_other_second_and_evicts_only_for_crashes() {
    let starting = |started: f64, failed: f64, crashed: f64| {
        spinning("", |seen, t| {
            *seen = Observation {
                cpu: Some(t),
                processes: Some(started * t),
                failed_exits: Some(failed * t),
                crashes: Some(crashed * t),
                ..*seen
            };
        })
    };
    starting(0.5, 0.5, 0.5).gives(Action::Hold, "30 of its processes started and crashed");
    starting(0.5, 0.5, 0.25).gives(Action::Report, "30 of its processes started and failed");
    starting(3.0, 2.0, 0.0).gives(Action::Report, "120 of its processes started and failed");
    assert_eq!([starting(0.25, 0.25, 0.25).action(), starting(3.25, 2.0, 0.0).action()], [None; 2]);
}

#[test]
fn a_crash_loop_fails_quickly_or_fills_its_time_and_evicts_only_for_quick_crashes() {
    let looping = |cpu: f64, started: f64, failed: f64, crashed: f64, share: f64| {
        Trial::of("crash_loop", "").minute(|seen, t| {
            let [processes, repeated_failures, repeated_crashes, repeated_seconds, half] =
                [started, failed, crashed, share, cpu / 2.0].map(|rate| Some(rate * t));
            *seen = Observation {
                cpu: half,
                cpu_stall: half,
                processes,
                repeated_failures,
                repeated_crashes,
                repeated_seconds,
                ..*seen
            };
        })
    };
    looping(0.25, 1.0, 1.0, 0.5, 0.0).gives(Action::Hold, "crashed 28 times in 56s");
    looping(0.25, 1.0, 1.0, 0.25, 0.0).gives(Action::Report, "crashed 14 times");
    looping(0.25, 1.125, 1.0, 0.0, 0.0).gives(Action::Report, "failed 56 times");
    looping(0.25, 1.0, 0.5, 0.5, 0.75).gives(Action::Report, "crashed 28 times");
    looping(0.125, 0.125, 0.125, 0.125, 0.0).gives(Action::Report, "crashed 7 times");
    for trial in [
        looping(0.125, 1.0, 1.0, 0.0, 1.0),
        looping(1.0, 1.25, 1.0, 1.0, 0.5),
        looping(1.0, 0.5, 0.5, 0.5, 0.5),
        looping(1.0, 0.0, 0.0, 0.0, 1.0),
    ] {
        assert_eq!(trial.check(), "hold: one command failing for 0s / 40s");
    }
}

#[test]
fn task_limit_needs_enough_refusals_at_the_jobs_own_cap_or_one_at_the_end_of_a_long_chain() {
    let refused = |keys, share, rate: f64| {
        Trial::of("task_limit", keys).minute(|seen, t| {
            *seen = Observation {
                refused: Some(t),
                refused_at_a_cap: Some(rate * t),
                peak_tasks_share: Some(share),
                ..*seen
            };
        })
    };
    refused("refusals = 56", 1.0, 1.0)
        .gives(Action::Hold, "56 forks were refused in 56s, at the job's limit of 4608 tasks");
    assert_eq!(
        [refused("refusals = 57", 1.0, 1.0), refused("", 0.99, 1.0), refused("", 1.0, 0.0)].map(|trial| trial.action()),
        [None; 3]
    );

    let chained = |rate, limit, peak, length, may_be_longer| {
        refused("", 1.0, rate).with(|trial| {
            trial.sample.forks = Forks { limit: Some(limit), peak: Some(peak), ..Forks::default() };
            trial.sample.details.chain = Some(Chain { length, may_be_longer, name: "sh".into() });
        })
    };
    chained(1.0, 100, 100, 50, false).gives(Action::Hold, "a chain of 50 processes");
    chained(0.0, 100, 100, 20, true).gives(Action::Report, "a chain of 20 or more processes");
    let actions = [(100, 100, 49), (100, 99, 50), (20, 20, 15), (20, 20, 16)]
        .map(|(limit, peak, length)| chained(0.0, limit, peak, length, false).action());
    assert_eq!(actions, [None, None, None, REPORT]);
}

#[test]
fn memory_limit_needs_a_full_job_that_stands_still_and_takes_a_census_only_without_pressure_figures() {
    let stalling = |share, stalled: Option<f64>| {
        let waits = Some(Waits { memory: 1, ..Waits::default() });
        Trial::of("memory_limit", "").minute(|seen, t| {
            *seen = Observation { memory_share: Some(share), thrashed: stalled.map(|rate| rate * t), waits, ..*seen };
        })
    };
    stalling(0.9, Some(0.5)).gives(
        Action::Hold,
        "filled 90% of its memory, page cache aside, and stood still for 50% of 1m; the limit is 50%",
    );
    stalling(0.9, None).gives(Action::Hold, "100% of 1m");
    assert_eq!([stalling(0.89, Some(1.0)).action(), stalling(1.0, Some(0.49)).action()], [None; 2]);
    let interval = |trial: Trial| trial.history.census_interval(&trial.config.rules, &trial.case());
    assert_eq!(
        [stalling(0.9, None), stalling(0.89, None), stalling(0.9, Some(0.5))].map(interval),
        [Some(0.9), None, None]
    );
}

/// A job that reads back 1 MiB a second, and spends these shares of its time on work and in the kernel.
fn reading_back(work: f64, system: f64, change: fn(&mut Observation, f64)) -> Trial {
    Trial::of("thrashing", "").minute(|seen, t| {
        *seen = Observation {
            cpu: Some((work + system) * t),
            system_cpu: Some(system * t),
            refaulted: Some(MIB * t),
            memory_fill: Some(0.8),
            ..*seen
        };
        change(seen, t);
    })
}

#[test]
fn thrashing_needs_a_full_and_busy_job_that_loses_half_its_time_and_evicts_only_a_hopeless_one() {
    reading_back(0.25, 0.25, |_, _| {})
        .gives(Action::Report, "50% of 1m reading back 60.0 MiB that did not fit in its memory; the limit is 50%");
    reading_back(0.0625, 0.5625, |_, _| {}).gives(Action::Hold, "90%");
    reading_back(0.0, 1.0, |seen, _| seen.memory_fill = None).gives(Action::Report, "100%");
    reading_back(0.125, 0.125, |seen, t| seen.io_stall = Some(0.25 * t)).gives(Action::Report, "75%");
    reading_back(0.125, 0.125, |seen, t| seen.memory_stall = Some(0.375 * t)).gives(Action::Report, "75%");
    reading_back(0.125, 0.125, |seen, t| seen.cpu_stall = Some(0.125 * t)).gives(Action::Report, "50%");
    for trial in [
        reading_back(0.26, 0.25, |_, _| {}),
        reading_back(0.0, 0.24, |_, _| {}),
        reading_back(0.0, 1.0, |seen, _| seen.memory_fill = Some(0.79)),
        reading_back(0.0, 1.0, |seen, t| seen.refaulted = Some((MIB - 1.0) * t)),
        reading_back(0.0, 1.0, |seen, t| seen.written = Some((MIB + 1.0) * t)),
    ] {
        assert_eq!(trial.action(), None);
    }
}

#[test]
fn a_thrashing_job_needs_its_own_memory_and_its_files_and_half_again_at_least() {
    let trial = reading_back(0.0, 1.0, |_, _| {});
    let needed = |used, cache, files| {
        let mut sample = Sample {
            memory: Memory { used_bytes: Some(used), cache_bytes: Some(cache), ..Memory::default() },
            ..Sample::default()
        };
        sample.details.file_bytes = Some(files);
        trial.history.thrashing.needed_bytes(&trial.config.rules.thrashing, &sample)
    };
    assert_eq!(
        [needed(100, 20, 500), needed(100, 20, 10), needed(100, 20, 1 << 40), needed(0, 0, 0)],
        [Some(600), Some(180), Some(120 + (60 << 20)), None]
    );
}

#[test]
fn cpu_overuse_needs_four_threads_a_cpu_and_evicts_only_for_half_as_much_again_as_was_requested() {
    let crowded = |runnable, cpu: f64| {
        let waits = Some(Waits { runnable, ..Waits::default() });
        Trial::of("cpu_overuse", "").minute(|seen, t| *seen = Observation { cpu: Some(cpu * t), waits, ..*seen })
    };
    crowded(9, 3.0).gives(Action::Hold, "9 threads wanted to run at once for 1m; the limit for a 2-CPU job is 8");
    assert_eq!([crowded(8, 2.9).action(), crowded(7, 8.0).action()], [REPORT, None]);
    let interval = |tasks| {
        let trial = crowded(1, 1.0).with(|trial| trial.sample.forks.live = Some(tasks));
        trial.history.census_interval(&trial.config.rules, &trial.case())
    };
    assert_eq!([7, 8].map(interval), [None, Some(3.9)]);
}

#[test]
fn gpu_idle_goes_by_the_times_of_the_monitors_reports() {
    let holding = |count, change: fn(&mut Observation, f64)| {
        let trial = Trial::of("gpu_idle", "floor = '25%'")
            .with(|trial| trial.sample.gpu = Some(GpuUse { count, ..GpuUse::default() }));
        trial.minute(|seen, t| {
            let reported_at = (t / 20.0).floor() * 20.0;
            *seen = Observation { gpu_busy: Some(0.2 * reported_at), gpu_read_at: Some(reported_at), ..*seen };
            change(seen, t);
        })
    };
    holding(1, |seen, t| seen.read = Some((MIB - 1.0) * t))
        .gives(Action::Report, "used 20% of its GPU for 1m; the limit is 25%");
    holding(2, |_, _| {}).gives(Action::Report, "its GPUs for");
    for trial in [
        holding(1, |seen, _| seen.gpu_busy = seen.gpu_read_at.map(|time| 0.25 * time)),
        holding(1, |seen, t| seen.read = Some(MIB * t)),
        holding(1, |seen, t| seen.paused = t == 1030.0),
    ] {
        assert_eq!(trial.action(), None);
    }
    assert_eq!(holding(1, |_, _| {}).check(), "report: idle GPUs for 1m / 40s");
    assert_eq!(Trial::of("gpu_idle", "").check(), "report: no GPU / 40s");
}

/// A job of three threads, two of them blocked, that polls and writes this many bytes a second.
fn blocked(trial: Trial, bytes: f64, change: fn(&mut Observation, f64)) -> Trial {
    trial.with(|trial| trial.sample.forks.live = Some(3)).minute(|seen, t| {
        *seen = Observation { cpu: Some(t / 64.0), written: Some(bytes * t), waits: Some(locked(2)), ..*seen };
        change(seen, t);
    })
}

#[test]
fn stalled_needs_a_trickle_of_output_and_two_threads_that_stay_on_their_locks_for_half_its_time() {
    let trial = || Trial::of("stalled", "");
    blocked(trial(), 16_384.0, |seen, t| seen.waits = seen.waits.filter(|_| t >= 1040.0))
        .gives(Action::Report, "2 of its threads have not left their locks for 20s");
    for trial in [
        blocked(trial(), 16_385.0, |_, _| {}),
        blocked(trial(), 0.0, |_, _| {}),
        blocked(trial(), 1.0, |seen, t| seen.cpu = Some(t)),
        blocked(trial(), 1.0, |seen, _| seen.waits = Some(locked(1))),
        blocked(trial(), 1.0, |seen, t| seen.waits = Some(Waits { lock_mark: t as u32, ..locked(2) })),
        blocked(trial(), 1.0, |seen, t| seen.waits = seen.waits.filter(|_| t > 1040.0)),
        blocked(trial().with(exempt), 1.0, |_, _| {}),
    ] {
        assert_eq!(trial.action(), None);
    }
}

#[test]
fn stalled_costs_a_census_only_with_three_threads() {
    let interval = |trial: Trial| trial.history.stalled.census_interval(&trial.config.rules.stalled, &trial.case());
    let silent = |trial| blocked(trial, 0.0, |_, _| {});
    let trial = || Trial::of("stalled", "");
    let with_two = silent(trial()).with(|trial| trial.sample.forks.live = Some(2));
    assert_eq!([silent(trial()), silent(trial().with(exempt)), with_two].map(interval), [Some(3.9), None, None]);
}

#[test]
fn a_storm_is_at_the_rate_or_presses_against_its_cap_with_half_of_it() {
    let storming = |rate: f64, cpu: f64, storm_cap| {
        Trial::of("io_storm", "").minute(|seen, t| {
            *seen = Observation { operations: Some(rate * t), cpu: Some(cpu * t), storm_cap, ..*seen }
        })
    };
    storming(1000.0, 1.0, None).gives(Action::Report, "1000 file operations a second on shared file systems for 1m");
    assert_eq!(
        (storming(500.0, 0.25, Some(0.5)).action(), storming(1000.0, 1.0, None).history.io_storm.cap()),
        (REPORT, None)
    );
    assert_eq!(
        [storming(999.0, 1.0, None), storming(499.0, 0.5, Some(0.5)), storming(999.0, 0.24, Some(0.5))]
            .map(|trial| trial.action()),
        [None; 3]
    );
}

#[test]
fn a_throttle_follows_only_a_real_change_and_outlasts_the_storm_by_the_rules_time() {
    // A minute at 2,000 operations for each CPU second, and then these rates for so long.
    let then = |seconds: u32, rate: f64, cpu: f64| {
        Trial::of("io_storm", "action = 'throttle'").lasting(60 + seconds, |seen, t| {
            let (early, late) = (t.min(1060.0), (t - 1060.0).max(0.0));
            *seen =
                Observation { operations: Some(2000.0 * early + rate * late), cpu: Some(early + cpu * late), ..*seen };
        })
    };
    let caps = [(2, 2080.0, 1.0), (1, 4000.0, 1.0), (2, 4000.0, 1.0), (2, 0.0, 0.24), (2, 0.0, 0.25), (2, 10.0, 0.125)];
    let caps = caps.map(|(seconds, rate, cpu)| then(seconds, rate, cpu).history.io_storm.cap());
    assert_eq!(caps, [Some(0.5), Some(0.5), Some(0.25), Some(0.5), None, Some(12.5)]);
    // The calm is seen at the end of its first step of four seconds.
    assert_eq!([42, 43].map(|seconds| then(seconds, 0.0, 1.0).action()), [Some(Action::Throttle), None]);
}

#[test]
fn fork_bomb_shows_the_copies_that_its_threshold_is_about() {
    let check = |swarm_is_a_bomb, seen_swarm, bomb| {
        let mut trial = Trial::of("hung", "").lasting(0, |seen, _| seen.swarm = Some(seen_swarm));
        trial.rule = "fork_bomb";
        trial.limits.swarm_is_a_bomb = swarm_is_a_bomb;
        trial.sample.shape = Some(Shape { swarm: 200, brood: 300, bomb, ..Shape::default() });
        trial.check()
    };
    assert_eq!(check(false, 163, None), "hold: 300 multiplying copies / at 4608 tasks, or out of memory");
    assert_eq!(check(true, 164, None), "hold: 200 multiplying copies, growing / 164");
    assert_eq!(
        check(true, 164, Some(Bomb { limit: BombLimit::Swarm, tasks: 170, copies: 165 })),
        "hold: 165 multiplying copies / 164"
    );
}

#[test]
fn disk_limit_gives_the_usage_and_names_a_margin_or_a_full_volume_only_where_that_counts() {
    let reason = |bytes, action, must_make_room| {
        let mut trial = Trial::of("hung", "");
        trial.limits.disk = Some(DiskLimit { requested_bytes: 10, bytes, action, action_when_crowded: Action::Hold });
        trial.sample.disk.sure_bytes = Some(35);
        judge(&trial.history, &trial.config.rules, &Case { must_make_room, ..trial.case() }).remove(0).reason
    };
    assert!(reason(10, Action::Hold, true).contains("holds 35 B in its scratch directory, its limit is 10 B. "));
    assert!(
        reason(20, Action::Report, true).contains("its limit is 20 B (10 B and a margin), the volume is nearly full")
    );
}

#[test]
fn no_check_shows_a_harder_action_than_the_job_can_get() {
    assert_eq!(
        Trial::of("hung", "").with(|trial| trial.limits.hardest = Action::Report).check(),
        "report: no progress for 0s / 40s"
    );
}
