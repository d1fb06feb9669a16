//! Gets each job's final figures and its advice into its ad, as the job ends.

use std::{
    io,
    pin::pin,
    task::{Context, Poll, Waker},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use slotguard_common::MainExit;
use tokio::sync::watch;
use tracing::{debug, info, warn};

use super::{
    ad::Ad,
    attributes::{PEAK_SCRATCH, kibibytes},
    checkpoints,
    docker::Containers,
    job_ads,
    poller::Settings,
    scratch, start_log,
    update_ad::{HeldAd, LOOK_EVERY},
    wording,
};
use crate::scheduler::figures;
use crate::{
    config,
    control::Link,
    model::{AdFacts, Answer, CgroupId, Failed, JobView, Order, Request, printable},
    sensors::{MainExits, clock},
};

/// The advice, and the run that it is about. A starter copies only names that end so, and the access point's transform
/// derives `SlotguardAdvice` from them.
const ADVICE: &str = "SlotguardAdviceOnUsage";
const ADVICE_RUN: &str = "SlotguardAdviceRunUsage";

/// The longest for which a starter is kept waiting.
const ANSWERED_WITHIN: Duration = Duration::from_millis(1800);
/// After an exit that is older, the starter may be removing the job's scratch.
const FRESH_NANOSECONDS: u64 = 1_000_000_000;

#[derive(Clone)]
pub struct Reporter {
    pub link: Link,
    pub settings: watch::Receiver<Settings>,
    pub containers: Containers,
    pub config: watch::Receiver<config::Htcondor>,
}

impl Reporter {
    /// A starter goes on within a millisecond of its job's exit, so this has a thread that does nothing else.
    pub fn run(self, mut exits: MainExits) {
        if let Err(error) = run_before_other_threads() {
            info!(
                "on a busy node some jobs may get no final figures, since the agent cannot have a real-time thread: {error}"
            );
        }
        let (mut last_pid, mut last_failure) = (0, None);
        loop {
            let exit = exits.next_exit();
            // Two threads of one process can each take themselves for the last.
            if std::mem::replace(&mut last_pid, exit.pid) == exit.pid {
                continue;
            }
            let failure = self.begin(exit).err().map(|error| error.to_string());
            if let Some(cause) = failure.filter(|cause| last_failure.as_ref() != Some(cause)) {
                warn!("a job's ad gets no final figures: {cause}");
                last_failure = Some(cause);
            }
        }
    }

    /// Makes the job's starter wait, if the process was the main one of an HTCondor job.
    fn begin(&self, exit: MainExit) -> io::Result<()> {
        let has_the_drop_in = || self.settings.borrow().startds.iter().any(|startd| startd.reads_unrelayed);
        if !self.config.borrow().final_figures || !has_the_drop_in() {
            return Ok(());
        }
        let starter =
            self.containers.starter_of(exit.pid as i32).or((exit.is_first == 1).then_some(exit.parent as i32));
        let Some((starter, is_nested)) = starter.and_then(|pid| Some((pid, scratch::is_nested(pid)?))) else {
            return Ok(());
        };
        // Only a few attributes, since the starter is not yet waiting.
        if checkpoints::is_one(&job_ad_of(starter, checkpoints::is_read), exit.status) {
            return Ok(());
        }
        if clock::monotonic_nanoseconds() >= exit.at + FRESH_NANOSECONDS {
            return Err(io::Error::other("the agent heard of the job's exit too late"));
        }
        let (held, reporter) = (HeldAd::of_starter(starter, is_nested)?, self.clone());
        let finish = move || {
            if let Err(error) = reporter.finish(exit, starter, held) {
                info!(process = exit.pid, "a job's ad may get no final figures: {error:#}");
            }
        };
        thread::Builder::new().spawn(finish).map(drop)
    }

    fn finish(&self, exit: MainExit, starter: i32, mut held: HeldAd) -> Result<()> {
        // `run` has said so if this fails.
        let _ = run_before_other_threads();
        let mut question = pin!(self.link.ask(Order::LastLook { cgroup: CgroupId(exit.job) }));
        let deadline = Instant::now() + ANSWERED_WITHIN;
        let answer = loop {
            if let Poll::Ready(answer) = question.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                break answer?;
            }
            ensure!(Instant::now() < deadline, "the job's last readings took too long");
            held.stay_in_place("")?;
            thread::sleep(LOOK_EVERY);
        };
        let Answer::Job(job) = answer else { return Ok(()) };
        let ad = job_ad_of(starter, is_read);
        let mut job =
            JobView { failed: Failed::with_status(exit.status), interrupted: self.was_interrupted(&job), ..*job };
        if !self.config.borrow().peers_in_ads {
            job.sample.network.forget_addresses();
        }
        let Some(lines) = lines(job, &ad) else { return Ok(()) };
        let milliseconds = clock::monotonic_nanoseconds().saturating_sub(exit.at) / 1_000_000;
        debug!(process = exit.pid, milliseconds, "a job's final figures are ready");
        ensure!(held.deliver(&lines)?, "its starter did not come to read them");
        Ok(())
    }

    /// A job can answer a soft kill with code 0.
    fn was_interrupted(&self, job: &JobView) -> bool {
        let identity = &job.identity;
        let log = identity.slot_host().and_then(|name| self.settings.borrow().logs.get(name).cloned());
        let cause = || start_log::cause_of_end(&log?, identity.short_slot()?, identity.id.as_ref()?);
        cause().is_some()
    }
}

/// Gives the current thread the lowest real-time priority, which the threads that it starts do not inherit.
fn run_before_other_threads() -> io::Result<()> {
    let priority = libc::sched_param { sched_priority: 1 };
    // SAFETY: the call only reads `priority`.
    let result =
        unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK, &raw const priority) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

fn job_ad_of(starter: i32, is_wanted: fn(&str) -> bool) -> Ad {
    Ad::in_file(format!("/proc/{starter}/cwd/.job.ad").as_ref(), is_wanted)
}

/// Whether [`lines`] needs the attribute.
fn is_read(name: &str) -> bool {
    let is_own = [ADVICE, "InteractiveJob"].iter().any(|wanted| wanted.eq_ignore_ascii_case(name));
    is_own || job_ads::is_read(name) || checkpoints::is_read(name)
}

/// The attributes for a job that the node has seen end. `ad` is the job's own file, by which it can only mislead its owner.
fn lines(job: JobView, ad: &Ad) -> Option<String> {
    // Until the startd has named a job that checkpoints, its last part is taken for the whole.
    let may_lack_parts = checkpoints::are_taken(ad) && job.identity.id.is_none();
    if !job.is_final || may_lack_parts || ad.is("InteractiveJob") {
        return None;
    }
    let (run, own_request) = (ad.number("JobCurrentStartDate")?, job_ads::request(ad));
    let mut job = JobView {
        // The slot can be larger than what the job asked for.
        request: Request {
            disk_stated: job.request.disk_stated,
            disk_bytes: if job.request.disk_stated { own_request.disk_bytes } else { job.request.disk_bytes },
            ..own_request
        },
        from_ad: Some(AdFacts { is_final: true, ..job_ads::facts(ad) }.into()),
        ..job
    };
    job.identity.id = ad.job_id();

    let quoted = |figures: Option<String>| Some(format!("\"{}\"", figures?));
    // This syntax has an escape for a quote, and none for a backslash.
    let advice = wording::in_one_line(&job).map(|text| printable(&text).replace('\\', "/").replace('"', "\\\""));
    let attributes = [
        (job_ads::FIGURES, Some(quoted(figures::encode(&job, Some(run)))?)),
        (job_ads::FINAL_FIGURES, quoted(figures::encode_in_full(&job, run))),
        (PEAK_SCRATCH, job.sample.disk.peak_bytes.map(|bytes| format!("{}.0", kibibytes(bytes)))),
        (ADVICE_RUN, advice.as_ref().map(|_| run.to_string())),
        (ADVICE, advice.map(|text| format!("\"{text}\"")).or(ad.get(ADVICE).map(|_| "undefined".into()))),
    ];
    Some(attributes.into_iter().filter_map(|(name, value)| Some(format!("{name} = {}\n", value?))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::JobState;

    const JOB_AD: &str =
        "ClusterId = 8\nProcId = 0\nJobCurrentStartDate = 1000\nRequestCpus = 1\nRequestMemory = 2000\n";

    fn written(more: &str, change: impl FnOnce(&mut JobView)) -> Option<Ad> {
        let mut job = JobView { state: JobState::Ended, is_final: true, run_seconds: Some(45.0), ..JobView::default() };
        job.identity.id = Some("8.0".into());
        job.sample.memory.peak_used_bytes = Some(400 << 20);
        job.sample.memory.peak_possible_bytes = Some(400 << 20);
        change(&mut job);
        let lines = lines(job, &Ad::of_lines(&format!("{JOB_AD}{more}"), is_read))?;
        Some(Ad::of_lines(&format!("{JOB_AD}{lines}"), |_| true))
    }

    #[test]
    fn the_ad_gets_final_figures_and_the_advice_that_a_report_gives_from_them() {
        let mut ad = written("", |_| {}).unwrap();
        let advice = "It asked for 2 GiB and used 400 MiB at most: request_memory = 500M would do.";
        assert_eq!((ad.text(ADVICE).as_deref(), ad.number(ADVICE_RUN)), (Some(advice), Some(1000)));
        ad.take_line("RemoteWallClockTime = 46", |_| true);
        assert_eq!(wording::in_one_line(&job_ads::view(&ad)).as_deref(), Some(advice));
    }

    #[test]
    fn a_run_that_did_not_finish_gets_figures_and_takes_back_an_earlier_runs_advice() {
        let changes: [fn(&mut JobView); 2] = [|job| job.interrupted = true, |job| job.failed = Some(Failed::Code(2))];
        for change in changes {
            let ad = written("", change).unwrap();
            assert!(ad.text(job_ads::FINAL_FIGURES).is_some() && ad.get(ADVICE).is_none());
            assert_eq!(written(&format!("{ADVICE} = \"old\""), change).unwrap().get(ADVICE), Some(&().into()));
        }
    }

    #[test]
    fn nothing_is_final_of_a_job_that_was_seen_in_part() {
        let checkpoints = "WantFTOnCheckpoint = true";
        assert!(written(checkpoints, |_| {}).is_some());
        assert!(written(checkpoints, |job| job.identity.id = None).is_none());
        assert!(written("", |job| job.identity.id = None).is_some());
        assert!(written("", |job| job.is_final = false).is_none());
    }

    #[test]
    fn a_name_that_the_job_chose_stays_within_the_advice() {
        let ad = written("", |job| {
            job.sample.memory.oom_kills = Some(1);
            job.sample.memory.oom_victim = Some(crate::model::Victim { pid: 1, name: "\\\"\nA = \"".into() });
        });
        assert!(
            ad.as_ref().unwrap().text(ADVICE).unwrap().contains("killed /\"?A = \": try")
                && ad.unwrap().get("A").is_none()
        );
    }
}
