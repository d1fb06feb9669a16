use std::{
    fs,
    path::PathBuf,
    process::ExitCode,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};
use tracing::{error, info, warn};

use super::process::require_root;
use crate::{
    config::{CONTROL_SOCKET, Config, DEFAULT_PATH, Listen},
    control::{self, Credentials, Port, web::Web},
    driver::{Driver, Parts, RecordFiles},
    model::Mode,
    scheduler::{Patterns, Scheduler, htcondor, slurm},
    sensors::node,
};

const TELL_WATCHDOG_EVERY: Duration = Duration::from_secs(5);
const WORTH_TRIMMING_BYTES: u64 = 1 << 20;

/// Run the daemon
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slotguard agent --mode enforce")]
pub struct Arguments {
    /// [default: /etc/slotguard/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// [default: the config's, or watch]
    #[arg(long)]
    mode: Option<Mode>,
    /// Where to serve /metrics [default: the config's, or 127.0.0.1:9765]
    #[arg(long, value_name = "ADDR")]
    listen: Option<Listen>,
}

impl Arguments {
    fn load(&self) -> Result<(Config, Credentials)> {
        let mut config = Config::load(self.config.as_deref())?;
        config.mode = self.mode.unwrap_or(config.mode);
        config.listen = self.listen.clone().unwrap_or(config.listen);
        require_root("agent")?;
        let credentials = Credentials::read(&config)?;
        Ok((config, credentials))
    }

    /// The node's drop-in belongs to the node's own config, and not to one that is being tried out.
    fn keep_drop_in_current(&self, config: &Config) {
        if config.htcondor.enabled && self.config.as_ref().is_none_or(|path| path == DEFAULT_PATH) {
            htcondor::drop_in_file::keep_current(config);
        }
    }
}

pub async fn execute(arguments: Arguments) -> Result<ExitCode> {
    // SAFETY: the call takes integers. An arena for each thread would cost memory that `malloc_trim` cannot return.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    let (config, credentials) = arguments.load()?;
    let records = RecordFiles::lock()?;
    let metrics = config.listen.bind().with_context(|| {
        format!(
            "cannot listen on {}; end the program that has this port, or change `listen` in the config",
            config.listen
        )
    })?;
    // Each job holds a descriptor.
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    let [terminate, interrupt, hangup] =
        [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()].map(signal);
    let (mut terminate, mut interrupt, mut hangup) = (terminate?, interrupt?, hangup?);

    arguments.keep_drop_in_current(&config);
    let (started_at, web) = (Instant::now(), Arc::new(Web::default()));
    let mut driver = start_driver(&config, records).await?;
    let server =
        Arc::new(control::Server::new(driver.link(), web.clone(), config.listen.clone(), config.htcondor.user.clone()));
    let port = Arc::new(Port::new(driver.link(), server.clone(), web, started_at));
    port.configure(&config, credentials);
    let address = metrics.local_addr()?;
    on_its_own_thread(port.clone().serve(metrics))?;
    on_its_own_thread(server.serve(control::listen()?))?;
    info!(mode = config.mode.name(), metrics = %address, "agent ready");
    tell_systemd(NotifyState::Ready);
    let (mut told_watchdog, mut trimmed_bytes) = (Instant::now(), 0);
    loop {
        tokio::select! {
            () = driver.turn() => {}
            _ = hangup.recv() => match arguments.load() {
                Ok((new, credentials)) => {
                    config.needs_restart_for(&new).for_each(|key| warn!("the new value of {key} needs a restart"));
                    port.configure(&new, credentials);
                    arguments.keep_drop_in_current(&new);
                    info!(mode = new.mode.name(), "config reloaded");
                    driver.reload(new);
                }
                Err(error) => error!("the old config stays: {error:#}"),
            },
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
        if told_watchdog.elapsed() >= TELL_WATCHDOG_EVERY {
            tell_systemd(NotifyState::Watchdog);
            return_free_memory(&mut trimmed_bytes);
            told_watchdog = Instant::now();
        }
    }
    info!("agent stopping");
    let _ = fs::remove_file(CONTROL_SOCKET);
    driver.stop().await;
    Ok(ExitCode::SUCCESS)
}

async fn start_driver(config: &Config, records: RecordFiles) -> Result<Driver> {
    let (sender, news) = mpsc::unbounded_channel();
    let mut schedulers: Vec<Box<dyn Scheduler>> = Vec::new();
    if config.htcondor.enabled && htcondor::tools::is_installed() {
        schedulers.push(Box::new(htcondor::Htcondor::start(config, sender.clone()).await));
    }
    let slurm = slurm::Tools::find(&config.slurm);
    let has_slurm = slurm.is_some();
    if let Some(tools) = slurm {
        schedulers.push(Box::new(slurm::Slurm::start(config, tools, sender)?));
    }
    if schedulers.is_empty() && (config.htcondor.enabled || config.slurm.enabled) {
        info!("neither HTCondor's tools nor Slurm's are on PATH, so only cgroup patterns are followed");
    }
    schedulers.push(Box::new(Patterns::new(config.patterns.clone(), has_slurm)));
    let (probes, records) = (config.wanted_probes(true), Some(records));
    let mut driver = Driver::new(Parts { config: config.clone(), schedulers, news, probes, records, trace: None })?;
    driver.start().await;
    Ok(driver)
}

/// Runs a server on its own thread, so that no caller can delay the driver or the other server.
fn on_its_own_thread(server: impl Future<Output = Result<()>> + Send + 'static) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    std::thread::spawn(move || runtime.block_on(server).inspect_err(|error| error!("a server has stopped: {error:#}")));
    Ok(())
}

/// Reading the kernel's BTF, a scrape or a burst of jobs each leave megabytes that glibc would keep. The little that each
/// round of readings takes is left, since it would only be faulted in again. `least_bytes` is what the last trim left.
fn return_free_memory(least_bytes: &mut u64) {
    let resident = || node::own_memory_bytes().unwrap_or(u64::MAX);
    if resident().abs_diff(*least_bytes) > WORTH_TRIMMING_BYTES {
        // SAFETY: the call takes an integer, and touches only memory that is free.
        unsafe { libc::malloc_trim(0) };
        *least_bytes = resident();
    }
}

fn tell_systemd(state: NotifyState) {
    // If this fails, systemd's own timeout says so.
    let _ = sd_notify::notify(false, &[state]);
}
