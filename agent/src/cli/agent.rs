use std::{
    fs::{self, File},
    net::SocketAddr,
    os::unix::fs::{OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    process::ExitCode,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::Notify,
};
use tracing::info;

use crate::{
    config::{CONTROL_SOCKET, Config, RUNTIME_DIR},
    enforce::records::Records,
    engine::Engine,
    export::{control, http},
    model::Mode,
    scheduler::{Patterns, Scheduler, htcondor},
};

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
    listen: Option<SocketAddr>,
}

pub async fn execute(arguments: Arguments) -> Result<ExitCode> {
    let mut config = Config::load(arguments.config.as_deref())?;
    config.mode = arguments.mode.unwrap_or(config.mode);
    config.listen = arguments.listen.unwrap_or(config.listen);
    super::require_root("agent")?;
    let (_lock, records) = claim_runtime_directory()?;
    let metrics =
        TcpListener::bind(config.listen).await.with_context(|| format!("cannot listen on {}", config.listen))?;
    // Each job holds a descriptor.
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);

    let wake = Arc::new(Notify::new());
    let mut schedulers: Vec<Box<dyn Scheduler>> = Vec::new();
    if config.htcondor.enabled && htcondor::tools::is_installed() {
        schedulers.push(Box::new(htcondor::Htcondor::start(&config.htcondor, wake.clone()).await));
    } else if config.htcondor.enabled {
        info!("HTCondor's tools are not on PATH, so only cgroup patterns are followed");
    }
    schedulers.push(Box::new(Patterns::new(config.patterns.clone())));
    let mut engine = Engine::new(config.clone(), schedulers, &config.wanted_probes(true), records, wake)?;
    engine.step().await;

    let visitors = engine.visitors.clone();
    let server = control::Server {
        snapshots: engine.snapshots(),
        on_report: Box::new(move |job| visitors.report(job)),
        scheduler_user: config.htcondor.user,
    };
    tokio::spawn(server.serve(control::listen()?));
    info!(mode = config.mode.name(), metrics = %metrics.local_addr()?, "agent ready");
    tokio::spawn(http::serve(metrics, engine.snapshots()));
    loop {
        tokio::select! {
            () = engine.step() => {}
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
    }
    info!("agent stopping; task limits and cpusets stay in force");
    let _ = fs::remove_file(CONTROL_SOCKET);
    Ok(ExitCode::SUCCESS)
}

fn claim_runtime_directory() -> Result<(File, Records)> {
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
