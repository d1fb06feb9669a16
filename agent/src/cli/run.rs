use std::{
    ffi::OsString,
    io::Write,
    num::NonZeroU32,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result};
use nix::unistd::User;

use super::process::{not_started, require_root};
use crate::{
    config::Config,
    driver::single::{self, Outcome},
    model::{JobSpec, Mode, Request, Scratch},
    paths::{self, Output},
    units::parse_size,
};

pub const FAILED: u8 = 125;
const STOPPED_BY_RULE: u8 = 137;

/// Run one command as an enforced job
#[derive(clap::Args)]
#[command(after_help = "Exits as its command did; 137 if a rule stopped it; 125, 126 or 127 as timeout(1) does.\n\n\
                        Example:\n  slotguard run --cpus 4 --user ada --report job.json -- make -j8")]
pub struct Arguments {
    /// [default: /etc/slotguard/config.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// CPUs of its own
    #[arg(long, value_name = "N", default_value = "1")]
    cpus: NonZeroU32,
    /// Hard memory limit, such as 512MiB or 2G
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// Task limit [default: from the config and --cpus]
    #[arg(long, value_name = "N")]
    tasks: Option<NonZeroU32>,
    /// Most space in the scratch directory
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    disk: Option<u64>,
    /// The directory whose contents count as the job's; made if missing [default with --disk: the current one]
    #[arg(long, value_name = "DIR")]
    scratch: Option<PathBuf>,
    /// A GPU whose use counts as the job's, by its UUID or PCI address; may be repeated
    #[arg(long, value_name = "ID")]
    gpu: Vec<String>,
    /// Run the command as this user
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Write the final job object here, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Write the readings that the rules see here, a line of JSON each second
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub async fn execute(arguments: Arguments) -> Result<ExitCode> {
    let config = Config { mode: Mode::Enforce, ..Config::load(arguments.config.as_deref())? };
    require_root("run")?;
    let find_user = |name: &String| {
        User::from_name(name)?
            .with_context(|| format!("there is no user {name:?} on this machine; --user takes a login name"))
    };
    let user = arguments.user.as_ref().map(find_user).transpose()?;
    // Opened first: a bad path should not cost a whole run.
    let mut report = arguments.report.as_deref().map(Output::create).transpose()?;
    let trace = arguments.trace.as_deref().map(Output::create).transpose()?;
    let request = Request {
        cpus: Some(arguments.cpus.get()),
        memory_bytes: arguments.memory,
        tasks: arguments.tasks.map(|tasks| tasks.get().into()),
        disk_bytes: arguments.disk,
        disk_stated: arguments.disk.is_some(),
        layout: None,
    };
    let scratch = arguments.scratch.or(arguments.disk.map(|_| ".".into()));
    let owner = user.as_ref().map(|user| (user.uid.as_raw(), user.gid.as_raw()));
    let scratch = scratch.map(|path| {
        paths::make_directory(&path, owner).with_context(|| format!("cannot use {} as scratch", path.display()))
    });
    let program = Path::new(&arguments.command[0]).file_name().map(|name| name.to_string_lossy().into_owned());
    let scratch = scratch.transpose()?.map(Scratch::Path);
    let job = JobSpec { request, program, scratch, gpus: arguments.gpu, ..JobSpec::default() };

    let trace_file = trace.as_ref().map(|trace| trace.file.try_clone()).transpose()?;
    let (outcome, job) = single::run(config, job, user, &arguments.command, trace_file).await?;
    if let Some(report) = &mut report {
        writeln!(report.file, "{}", serde_json::to_string_pretty(&job)?).context("cannot write the report")?;
    }
    for error in report.into_iter().chain(trace).filter_map(|output| output.restore().err()) {
        tracing::warn!("the job has removed the report or the trace, and it cannot be put back: {error:#}");
    }
    Ok(match outcome {
        _ if job.eviction.is_some() => STOPPED_BY_RULE.into(),
        Outcome::Exited(code) => code.into(),
        Outcome::NotStarted(error) => not_started(&arguments.command[0], &error),
    })
}
