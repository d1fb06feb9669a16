use std::{
    ffi::OsString,
    fs::File,
    io::Write,
    num::NonZeroU32,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, ensure};
use nix::unistd::User;

use crate::{
    config::{Config, parse_size},
    engine::single::{self, Outcome},
    model::{JobSpec, Mode, Request, Scratch},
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
    super::require_root("run")?;
    let find_user = |name: &String| User::from_name(name)?.with_context(|| format!("there is no user {name:?}"));
    let user = arguments.user.as_ref().map(find_user).transpose()?;
    // Opened first: a bad path should not cost a whole run, and the job could put a link there.
    let create = |path: &PathBuf| File::create(path).with_context(|| format!("cannot write {}", path.display()));
    let report = arguments.report.as_ref().map(create).transpose()?;
    let trace = arguments.trace.as_ref().map(create).transpose()?;
    let request = Request {
        cpus: Some(arguments.cpus.get()),
        memory_bytes: arguments.memory,
        tasks: arguments.tasks.map(|tasks| tasks.get().into()),
        disk_bytes: arguments.disk,
        disk_stated: arguments.disk.is_some(),
    };
    let scratch = arguments.scratch.or(arguments.disk.map(|_| ".".into()));
    let scratch = scratch.map(|path| {
        prepare_scratch(&path, user.as_ref()).with_context(|| format!("cannot use {} as scratch", path.display()))
    });
    let job = JobSpec { request, scratch: scratch.transpose()?, ..JobSpec::default() };

    let (outcome, job) = single::run(config, job, user, &arguments.command, trace).await?;
    if let Some(mut report) = report {
        writeln!(report, "{}", serde_json::to_string_pretty(&job)?).context("cannot write the report")?;
    }
    Ok(match outcome {
        _ if job.eviction.is_some() => STOPPED_BY_RULE.into(),
        Outcome::Exited(code) => code.into(),
        Outcome::NotStarted(error) => super::not_started(&arguments.command[0], &error),
    })
}

fn prepare_scratch(path: &Path, user: Option<&User>) -> Result<Scratch> {
    if !path.try_exists()? {
        std::fs::create_dir_all(path)?;
        std::os::unix::fs::lchown(path, user.map(|user| user.uid.as_raw()), user.map(|user| user.gid.as_raw()))?;
    }
    ensure!(path.is_dir(), "it is not a directory");
    Ok(Scratch::Path(path.canonicalize()?))
}
