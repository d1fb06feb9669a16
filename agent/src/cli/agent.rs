use std::{
    fs::{self, File},
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::Notify,
};
use tracing::{error, info, warn};

use crate::{
    config::{CONTROL_SOCKET, Config, Listen, RUNTIME_DIR},
    enforce::records::Records,
    engine::Engine,
    export::{
        control, http,
        webhook::{self, Webhook},
    },
    model::Mode,
    scheduler::{Patterns, Scheduler, htcondor},
};

const TELL_WATCHDOG_EVERY: Duration = Duration::from_secs(5);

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
    /// The config, and the webhook's token.
    fn load(&self) -> Result<(Config, Option<String>)> {
        let mut config = Config::load(self.config.as_deref())?;
        config.mode = self.mode.unwrap_or(config.mode);
        config.listen = self.listen.clone().unwrap_or(config.listen);
        super::require_root("agent")?;
        let token = webhook::read_token(&config.webhook)?;
        Ok((config, token))
    }
}

pub async fn execute(arguments: Arguments) -> Result<ExitCode> {
    // SAFETY: the call takes integers. An arena for each thread would cost memory that `malloc_trim` cannot return.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    let (config, token) = arguments.load()?;
    let (_lock, records) = claim_runtime_directory()?;
    let metrics = config.listen.bind().with_context(|| format!("cannot listen on {}", config.listen))?;
    // Each job holds a descriptor.
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    let [terminate, interrupt, hangup] =
        [SignalKind::terminate(), SignalKind::interrupt(), SignalKind::hangup()].map(signal);
    let (mut terminate, mut interrupt, mut hangup) = (terminate?, interrupt?, hangup?);

    let mut engine = start_engine(&config, records).await?;
    let webhook = Arc::new(Webhook::new(engine.desk()));
    webhook.set_token(token);
    let address = metrics.local_addr()?;
    on_its_own_thread(http::serve(metrics, engine.snapshots(), webhook.clone()))?;
    on_its_own_thread(
        control::Server::new(engine.snapshots(), engine.desk(), config.htcondor.user.clone()).serve(control::listen()?),
    )?;
    info!(mode = config.mode.name(), metrics = %address, "agent ready");
    tell_systemd(NotifyState::Ready);
    let mut told_watchdog = Instant::now();
    loop {
        tokio::select! {
            () = engine.step() => {}
            _ = hangup.recv() => match arguments.load() {
                Ok((new, token)) => {
                    config.needs_restart_for(&new).for_each(|key| warn!("the new value of {key} needs a restart"));
                    info!(mode = new.mode.name(), "config reloaded");
                    webhook.set_token(token);
                    engine.reconfigure(new);
                }
                Err(error) => error!("the old config stays: {error:#}"),
            },
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
        if told_watchdog.elapsed() >= TELL_WATCHDOG_EVERY {
            tell_systemd(NotifyState::Watchdog);
            return_free_memory();
            told_watchdog = Instant::now();
        }
    }
    info!("agent stopping");
    let _ = fs::remove_file(CONTROL_SOCKET);
    engine.stop().await;
    Ok(ExitCode::SUCCESS)
}

async fn start_engine(config: &Config, records: Records) -> Result<Engine> {
    let wake = Arc::new(Notify::new());
    let mut schedulers: Vec<Box<dyn Scheduler>> = Vec::new();
    if config.htcondor.enabled && htcondor::tools::is_installed() {
        schedulers.push(Box::new(htcondor::Htcondor::start(&config.htcondor, wake.clone()).await));
    } else if config.htcondor.enabled {
        info!("HTCondor's tools are not on PATH, so only cgroup patterns are followed");
    }
    schedulers.push(Box::new(Patterns::new(config.patterns.clone())));
    let mut engine = Engine::new(config.clone(), schedulers, &config.wanted_probes(true), records, wake)?;
    engine.settle().await;
    Ok(engine)
}

/// So that no caller can delay the engine, or the other server.
fn on_its_own_thread(server: impl Future<Output = Result<()>> + Send + 'static) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    std::thread::spawn(move || runtime.block_on(server).inspect_err(|error| error!("a server has stopped: {error:#}")));
    Ok(())
}

/// Reading the kernel's BTF, a scrape or a burst of jobs each leave megabytes that glibc would keep.
fn return_free_memory() {
    // SAFETY: the call takes an integer, and touches only memory that is free.
    unsafe { libc::malloc_trim(0) };
}

fn tell_systemd(state: NotifyState) {
    // If this fails, systemd's own timeout says so.
    let _ = sd_notify::notify(false, &[state]);
}

pub fn claim_runtime_directory() -> Result<(File, Records)> {
    let directory = Path::new(RUNTIME_DIR);
    let records = directory.join("jobs");
    fs::create_dir_all(&records).with_context(|| format!("cannot create {}", records.display()))?;
    fs::set_permissions(directory, fs::Permissions::from_mode(0o755))?;
    fs::set_permissions(&records, fs::Permissions::from_mode(0o700))?;
    // Whoever can open the file can take the lock.
    let lock = File::options().create(true).append(true).mode(0o600).open(directory.join("agent.lock"))?;
    ensure!(lock.try_lock().is_ok(), "another agent is running");
    Ok((lock, Records(Some(records))))
}
