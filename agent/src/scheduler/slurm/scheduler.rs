//! Slurm's jobs. Identity and requests come from slurmctld, because a job chooses its own environment.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering},
};

use anyhow::Result;
use tokio::{
    sync::{mpsc, watch},
    task::spawn_blocking,
};

use super::{
    accounting::Addition,
    cgroups::{self, SCOPE, Step, StepKind},
    eviction::Evictor,
    runs::{self, Eviction, Name, SharedRuns},
    scratch,
    settings::Settings,
    spool::Spool,
    surveyor::{Surveyor, Wishes},
    tools::{Tools, short_host_name},
    upkeep,
};
use crate::{
    config::{self, Config, RUNTIME_DIR},
    control::Link,
    model::{
        Abilities, Description, EvictionOrder, Identity, JobSpec, JobView, Problem, ProblemKind, Source, Starts, Watch,
    },
    scheduler::{
        interface::{Call, News, Scheduler, ScratchFinder},
        tools::is_on_path,
    },
    sensors::{Cgroup, CgroupTree, Probes, clock},
};

pub struct Slurm {
    tools: Tools,
    tree: CgroupTree,
    runs: SharedRuns,
    wishes: Arc<Wishes>,
    config: watch::Sender<config::Slurm>,
    scopes: watch::Receiver<Vec<String>>,
    /// Where slurmd will probably make its scope, so that a job which follows at once is not missed.
    likely_scopes: Vec<String>,
    /// `None` until slurmctld has been asked.
    settings: watch::Receiver<Option<Result<Settings, String>>>,
    look_up_failure: watch::Receiver<Option<String>>,
    spool: Arc<Spool>,
    /// `None` until the driver has given it.
    link: Option<Link>,
}

impl Slurm {
    pub fn start(config: &Config, tools: Tools, news: mpsc::UnboundedSender<News>) -> Result<Self> {
        let has_slurmd = is_on_path("slurmd");
        let expects_slurmd = has_slurmd || config.slurm.bin.is_some();
        let (tree, config) = (CgroupTree::find()?, watch::Sender::new(config.slurm.clone()));
        let (scopes, settings) = (watch::Sender::new(cgroups::scopes(&tree)), watch::Sender::new(None));
        let surveyor = Surveyor {
            tools: tools.clone(),
            tree: tree.clone(),
            runs: SharedRuns::default(),
            config: config.subscribe(),
            wishes: Arc::default(),
            news,
            failure: watch::Sender::new(None),
            own_name: Default::default(),
        };
        let likely_scopes =
            [SCOPE.into(), format!("{}_{SCOPE}", short_host_name())].map(|name| format!("/system.slice/{name}"));
        let slurm = Self {
            runs: surveyor.runs.clone(),
            wishes: surveyor.wishes.clone(),
            scopes: scopes.subscribe(),
            likely_scopes: if has_slurmd { likely_scopes.into() } else { Vec::new() },
            settings: settings.subscribe(),
            look_up_failure: surveyor.failure.subscribe(),
            spool: Arc::new(Spool::open(Path::new(RUNTIME_DIR).join("slurm"))),
            link: None,
            tools,
            tree,
            config,
        };
        tokio::spawn(surveyor.clone().name_runs());
        tokio::spawn(surveyor.list_runs());
        tokio::spawn(upkeep::follow_settings(slurm.tools.clone(), scopes.subscribe(), settings));
        tokio::spawn(upkeep::follow_scopes(slurm.tree.clone(), scopes, expects_slurmd));
        tokio::spawn(slurm.spool.clone().run(slurm.tools.clone()));
        Ok(slurm)
    }

    fn may_have_accounting(&self) -> bool {
        !matches!(&*self.settings.borrow(), Some(Ok(settings)) if !settings.has_accounting())
    }
}

impl Scheduler for Slurm {
    fn source(&self) -> Source {
        Source::Slurm
    }

    fn abilities(&self) -> Abilities {
        Abilities {
            lists_jobs: true,
            reuses_cgroups: false,
            has_steps: true,
            sees_ends: true,
            evicts: true,
            advertises: true,
            starts: Starts::Held,
            owns_cpusets: true,
            sets_task_limits: false,
            has_pool_limits: false,
            takes_estimates: true,
        }
    }

    fn watches(&self) -> Vec<Watch> {
        let found = self.scopes.borrow();
        let scopes = if found.is_empty() { &self.likely_scopes } else { &found };
        scopes.iter().map(|scope| cgroups::watch(scope)).collect()
    }

    fn describe(&self, path: &str, cgroup: Option<&Cgroup>) -> Description {
        let Some(step) = Step::at(path) else { return Description::NotAJob };
        let mut runs = self.runs.lock();
        // Every scan comes by here, and a login shows in the step's CPU time.
        let use_of_extern =
            cgroup.filter(|_| step.kind == StepKind::Extern).and_then(|step| Some((step.id, step.cpu_seconds()?)));
        if use_of_extern.is_some()
            && runs.current.get(step.job).is_some_and(|run| run.extern_without_login == use_of_extern)
        {
            return Description::Undecided;
        }
        let run = runs.see_step(&step, runs::sight(&self.tree, step.job), clock::uptime());
        match run.name {
            Name::Awaited => self.wishes.for_a_look_up.notify_one(),
            Name::Unknown => return Description::NotAJob,
            Name::Known(_) => {}
        }
        if step.kind == StepKind::Extern {
            // Slurm's placeholder would keep every job from looking idle or deadlocked.
            if !cgroup.is_some_and(cgroups::has_a_login) {
                run.extern_without_login = use_of_extern.filter(|_| run.allocation().is_some());
                return Description::Undecided;
            }
            run.has_had_a_login = true;
        }
        if let Some(step) =
            cgroup.filter(|step| cgroups::lacks_controllers(step)).and_then(|step| self.tree.reopen(path, step.id))
        {
            spawn_blocking(move || cgroups::enable_controllers(&step));
        }
        run.spec(&self.config.borrow()).map(Description::Known).unwrap_or_else(|| {
            run.guessed_steps.insert(path.into());
            // With no request, the job gets the limits for all the CPUs that its cgroup may use.
            Description::Guess(JobSpec {
                identity: Identity { source: Source::Slurm, ..Identity::default() },
                ..JobSpec::default()
            })
        })
    }

    fn ask(&self, with_history: bool) {
        self.wishes.has_asked.store(true, Ordering::Relaxed);
        self.wishes.for_history.fetch_or(with_history, Ordering::Relaxed);
        self.wishes.for_a_listing.notify_one();
    }

    fn is_over(&self, run: &Identity) -> bool {
        let (mut runs, now) = (self.runs.lock(), clock::uptime());
        if let Some(job) = runs.path_of(run).map(String::from) {
            runs.see(&job, runs::sight(&self.tree, &job), now);
        }
        runs.find(run).is_some_and(|run| run.is_over(now))
    }

    fn evict(&self, order: EvictionOrder) -> Call<()> {
        match self.runs.lock().find(&order.job) {
            Some(run) if run.eviction == Eviction::None => run.eviction = Eviction::Ordered,
            Some(_) => {}
            None => {
                return Box::pin(async { anyhow::bail!("slurmctld has not said yet whether it still runs the job") });
            }
        }
        let (tools, runs, config, wishes) =
            (self.tools.clone(), self.runs.clone(), self.config.borrow().clone(), self.wishes.clone());
        let evictor =
            Evictor { tools, runs, config, link: self.link.clone(), has_accounting: self.may_have_accounting(), order };
        Box::pin(async move { evictor.carry_out().await.inspect(|()| wishes.for_a_listing.notify_one()) })
    }

    fn withdraw_eviction(&self, run: &Identity) {
        let mut runs = self.runs.lock();
        let run = runs.find(run).filter(|run| !run.is_over(clock::uptime()));
        if let Some(run) = run.filter(|run| matches!(run.eviction, Eviction::Ordered | Eviction::Announced)) {
            run.eviction = Eviction::None;
            run.must_ask_again = true;
            self.wishes.for_a_look_up.notify_one();
        }
    }

    fn advertise(&mut self, link: &Link, _: &mut Probes) {
        self.link = Some(link.clone());
        tokio::spawn(upkeep::keep_health_current(self.tools.clone(), link.clone(), self.config.subscribe()));
    }

    fn take_end(&self, job: &JobView) {
        if !self.may_have_accounting() {
            return;
        }
        let run = self.runs.lock().find(&job.identity).and_then(|run| run.allocation().cloned());
        if let Some(addition) = run.and_then(|run| Addition::of(job, &run, &self.config.borrow())) {
            self.spool.add(addition);
        }
    }

    /// A batch script may go on after a step has failed, and Slurm kills its own placeholder at every job's end.
    fn tells_the_outcome(&self, path: &str) -> bool {
        Step::at(path).is_none_or(|step| match step.kind {
            StepKind::Batch => true,
            StepKind::Extern => false,
            StepKind::Other => !self.runs.lock().current.get(step.job).is_some_and(|run| run.has_a_batch_step),
        })
    }

    fn scratch_finder(&self) -> ScratchFinder {
        let (runs, tree) = (self.runs.clone(), self.tree.clone());
        Box::new(move |step, _| {
            let job = Step::at(&step.path).map(|step| step.job).unwrap_or_default();
            let directory = runs.lock().current.get(job).and_then(|run| run.scratch.clone());
            directory
                .zip(tree.open(job).ok())
                .map_or(Vec::new(), |(directory, job)| scratch::locate(directory, step, job))
        })
    }

    fn scratch_roots(&self) -> Vec<PathBuf> {
        let runs = self.runs.lock();
        scratch::root(&self.config.borrow(), runs.current.values().find_map(|run| run.scratch.as_deref()))
            .into_iter()
            .collect()
    }

    fn problems(&self) -> Vec<Problem> {
        let of_settings = match &*self.settings.borrow() {
            _ if self.scopes.borrow().is_empty() => None,
            None => Some("slurmctld has not answered yet".into()),
            Some(Err(cause)) => Some(cause.clone()),
            Some(Ok(settings)) => {
                (!settings.has_cgroups()).then(|| "slurm.conf lacks ProctrackType=proctrack/cgroup".into())
            }
        };
        let of_jobs =
            self.look_up_failure.borrow().as_ref().map(|cause| format!("Slurm does not say who its jobs are: {cause}"));
        of_settings.or(of_jobs).map(|cause| ProblemKind::Scheduler.because(cause)).into_iter().collect()
    }

    fn reconfigure(&mut self, config: &Config) {
        self.config.send_replace(config.slurm.clone());
    }
}
