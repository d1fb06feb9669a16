//! Runs a scheduler's command-line tools, each for a bounded time.

use std::{process::Stdio, time::Duration};

use anyhow::{Context, Result, ensure};
use tokio::{io::AsyncWriteExt, process::Command};

const TIMEOUT: Duration = Duration::from_secs(30);

pub fn is_on_path(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|directory| directory.join(program).exists())
}

pub async fn run(command: &mut Command, input: &str) -> Result<String> {
    let program = command.as_std().get_program().to_string_lossy().into_owned();
    command.env_remove("NOTIFY_SOCKET").kill_on_drop(true);
    let call = async {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let stdin = child.stdin.take();
        // A tool that stops reading says why in its status.
        let feed = async { stdin?.write_all(input.as_bytes()).await.ok() };
        tokio::join!(feed, child.wait_with_output()).1
    };
    let output = tokio::time::timeout(TIMEOUT, call)
        .await
        .with_context(|| format!("{program} gave no answer in {TIMEOUT:?}"))?
        .with_context(|| format!("cannot run {program}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program} failed: {}", complaint.trim().lines().next().unwrap_or("no message"));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
