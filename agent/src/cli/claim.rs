use std::{ffi::OsString, process::ExitCode, time::Duration};

use anyhow::Result;
use tokio::time::{sleep, timeout};

use super::process::replace_with;
use crate::{
    control::{self, Refusal, Request},
    model::{Answer, PermitState},
};

const TIMED_OUT: u8 = 124;

/// Inside a job: wait for a concurrency limit, and hold it while a command runs
#[derive(clap::Args)]
#[command(after_help = "Exits as its command did; 124, 125, 126 or 127 as timeout(1) does.\n\n\
                        Example:\n  slotguard claim matlab --timeout 2h -- matlab -batch fit")]
pub struct Arguments {
    /// A limit that the site lists in claims.allowed
    name: String,
    /// Give up after waiting this long [default: never]
    #[arg(long, value_name = "TIME", value_parser = crate::units::parse_time)]
    timeout: Option<Duration>,
    #[arg(required = true, last = true, value_name = "CMD")]
    command: Vec<OsString>,
}

/// The permit belongs to this process, which becomes the command.
pub async fn execute(Arguments { name, timeout: patience, command }: Arguments) -> Result<ExitCode> {
    let (request, mut last_failure) = (Request::Permit { name: name.clone() }, None);
    let wait = async {
        loop {
            match control::call(&request).await {
                Ok(Answer::Permit(PermitState::Held)) => return Ok(()),
                Err(error) if error.is::<Refusal>() => return Err(error),
                Err(error) if last_failure.replace(error.to_string()).is_none() => {
                    eprintln!("slotguard: waiting: {error:#}")
                }
                _ => {}
            }
            sleep(Duration::from_secs(1)).await;
        }
    };
    let Ok(outcome) = timeout(patience.unwrap_or(Duration::MAX), wait).await else {
        eprintln!("slotguard: no {name:?} came free in time");
        return Ok(TIMED_OUT.into());
    };
    outcome.map(|()| replace_with(&command, |_| {}))
}
