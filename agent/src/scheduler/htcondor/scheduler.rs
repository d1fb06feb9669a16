//! HTCondor's jobs. Identity and requests come from the startd, because a job can rewrite its own ad files.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::Context;
use tokio::sync::{mpsc, watch};

use super::{
    ads,
    docker::Containers,
    final_figures::Reporter,
    limits,
    poller::{Poller, Requests, Settings},
    prompts, scratch,
    standing::Standing,
    start_log, starters, tools, unrelayed,
};
use crate::{
    config::{self, Config},
    control::Link,
    model::{
        Abilities, Description, EvictionOrder, Identity, JobSpec, PoolCount, Problem, Request, Source, Starts, Watch,
    },
    scheduler::interface::{Call, Cause, Inquiry, News, Scheduler, ScratchFinder},
    sensors::{Cgroup, Probes, clock},
};

/// The relay asks each second.
const RELAYED_WITHIN: Duration = Duration::from_secs(8);

pub struct Htcondor {
    settings: watch::Receiver<Settings>,
    requests: Arc<Requests>,
    containers: Containers,
    /// The way to the relay. `None` until the driver has given it.
    link: Option<Link>,
    config: watch::Sender<config::Htcondor>,
}

impl Htcondor {
    pub async fn start(config: &Config, news: mpsc::UnboundedSender<News>) -> Self {
        let mut poller = Poller::new(config.htcondor.poll_interval, news);
        let (settings, requests, containers) =
            (poller.settings.subscribe(), poller.requests.clone(), poller.containers.clone());
        // The poller tries again, and reports a failure then.
        let _ = poller.survey().await;
        tokio::spawn(poller.run());
        let config = watch::Sender::new(config.htcondor.clone());
        Self { settings, requests, containers, link: None, config }
    }

    fn describe_container(&self, path: &str, cgroup: Option<&Cgroup>) -> Description {
        let (description, must_ask) = self.containers.describe(path, cgroup.map(|cgroup| cgroup.id));
        if must_ask {
            self.requests.ask(false);
        }
        description
    }
}

impl Scheduler for Htcondor {
    fn source(&self) -> Source {
        Source::Htcondor
    }

    fn abilities(&self) -> Abilities {
        Abilities {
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
        }
    }

    fn watches(&self) -> Vec<Watch> {
        let settings = self.settings.borrow();
        let of_containers = if settings.has_docker { self.containers.watches() } else { Vec::new() };
        settings.watches.iter().cloned().chain(of_containers).collect()
    }

    fn describe(&self, path: &str, cgroup: Option<&Cgroup>) -> Description {
        let covers = |watch: &Watch| path.starts_with(&watch.prefix) && path.matches('/').count() == watch.level;
        let settings = self.settings.borrow();
        if !settings.watches.iter().any(covers) {
            return if settings.is_known { self.describe_container(path, cgroup) } else { Description::Undecided };
        }
        // The starter sets the weight to 100 for each CPU.
        let cpus = cgroup.and_then(|cgroup| cgroup.number("cpu.weight")).map_or(1, |weight| (weight / 100).max(1));
        Description::Guess(JobSpec {
            identity: Identity { source: Source::Htcondor, ..Identity::default() },
            request: Request { cpus: Some(cpus as u32), ..Request::default() },
            pinned_by_scheduler: settings.sets_affinity,
            threads_per_cpu: settings.threads_per_cpu,
            ..JobSpec::default()
        })
    }

    fn ask(&self, with_history: bool) {
        if with_history { self.requests.ask(true) } else { self.requests.ask_unless_outstanding() }
    }

    /// A run lasts as long as its starter.
    fn is_over(&self, run: &Identity) -> bool {
        let settings = self.settings.borrow();
        let mut own = settings.starters.iter().filter(|(listed, _)| listed.is_same_run(run)).peekable();
        own.peek().is_some() && own.all(|&(_, starter)| starters::has_exited(starter))
    }

    /// The relay fetches the order, and puts it into the job's slot ad, where the drop-in's policy finds it.
    fn evict(&self, order: EvictionOrder) -> Call<()> {
        self.withdraw_eviction(&order.job);
        let delivered = self.link.as_ref().map(|link| {
            link.evictions.send_modify(|orders| orders.push(order.clone()));
            link.delivered_evictions.subscribe()
        });
        Box::pin(async move {
            let delivery = async { delivered?.wait_for(|orders| orders.contains(&order)).await.ok().map(drop) };
            let outcome = tokio::time::timeout(RELAYED_WITHIN, delivery).await.ok().flatten();
            outcome.context("the startd's relay has not asked for it; `slotguard doctor` shows whether the relay runs")
        })
    }

    fn withdraw_eviction(&self, run: &Identity) {
        if let Some(link) = &self.link {
            link.evictions.send_modify(|orders| orders.retain(|order| !order.job.is_same_run(run)));
        }
    }

    /// Only a startd's own cron job can add to its ads, so the relay fetches the snapshots.
    fn advertise(&mut self, link: &Link, probes: &mut Probes) {
        self.link = Some(link.clone());
        tokio::spawn(unrelayed::run(link.clone(), self.settings.clone()));
        tokio::spawn(prompts::serve(link.clone()));
        let reporter = Reporter {
            link: link.clone(),
            settings: self.settings.clone(),
            containers: self.containers.clone(),
            config: self.config.subscribe(),
        };
        if let Some(exits) = probes.main_exits() {
            std::thread::spawn(move || reporter.run(exits));
        }
    }

    fn problems(&self) -> Vec<Problem> {
        let (settings, now) = (self.settings.borrow(), clock::uptime());
        let has_a_relay = |startd: &Standing| self.link.as_ref().is_some_and(|link| startd.has_a_relay(&link.relays));
        settings.startds.iter().filter_map(|startd| startd.problem(has_a_relay(startd), now)).collect()
    }

    fn reconfigure(&mut self, config: &Config) {
        self.config.send_replace(config.htcondor.clone());
    }

    fn cause_of_end(&self, job: &Identity) -> Inquiry {
        let (log, job) = (job.slot_host().and_then(|name| self.settings.borrow().logs.get(name).cloned()), job.clone());
        Box::new(move || {
            Some(Cause {
                actor: "htcondor",
                text: start_log::cause_of_end(&log?, job.short_slot()?, job.id.as_ref()?)?,
            })
        })
    }

    fn scratch_finder(&self) -> ScratchFinder {
        let containers = self.containers.clone();
        Box::new(move |cgroup, first_pid| scratch::locate(cgroup, first_pid, &containers))
    }

    fn scratch_roots(&self) -> Vec<PathBuf> {
        self.settings.borrow().scratch_roots.clone()
    }

    fn count_permits(&self, limit: &str) -> Call<PoolCount> {
        let name = limit.to_owned();
        Box::pin(async move {
            let knob = format!("{}_LIMIT", name.to_uppercase());
            let limit = tools::output("condor_config_val", &["-negotiator", &knob]).await?;
            let limit = limit
                .trim()
                .parse()
                .ok()
                .with_context(|| format!("the negotiator's {knob} is {:.40?}, not a number", limit.trim()))?;
            ads::pool_count(&limits::holders("").await?, &name, limit)
        })
    }
}
