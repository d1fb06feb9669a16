//! Runs HTCondor's command-line tools, each for a bounded time.

use std::{collections::HashMap, io::Write, time::Duration};

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

const TIMEOUT: Duration = Duration::from_secs(30);

pub fn is_installed() -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|directory| directory.join("condor_config_val").exists())
}

pub async fn output(program: &str, arguments: &[&str]) -> Result<String> {
    converse(program, arguments, "").await
}

/// `input` must fit in a pipe.
pub async fn converse(program: &str, arguments: &[&str], input: &str) -> Result<String> {
    let (stdin, mut feed) = std::io::pipe()?;
    feed.write_all(input.as_bytes())?;
    drop(feed);
    let call =
        Command::new(program).args(arguments).env_remove("NOTIFY_SOCKET").stdin(stdin).kill_on_drop(true).output();
    let output = tokio::time::timeout(TIMEOUT, call)
        .await
        .with_context(|| format!("{program} gave no answer in {TIMEOUT:?}"))?
        .with_context(|| format!("cannot run {program}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program} failed: {}", complaint.trim().lines().next().unwrap_or("no message"));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// The startd's settings, expanded.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Knobs(HashMap<&'static str, String>);

impl Knobs {
    const NAMES: [&str; 7] = [
        "BASE_CGROUP",
        "EXECUTE",
        "STARTD_ADDRESS_FILE",
        "STARTD_HISTORY",
        "STARTD_LOG",
        "ASSIGN_CPU_AFFINITY",
        "ENFORCE_CPU_AFFINITY",
    ];

    pub async fn read() -> Result<Self> {
        // Asked for by name, an unset knob is an error and shifts the lines that follow.
        let macros = Self::NAMES.map(|name| format!("$({name})")).join("\t");
        let line = output("condor_config_val", &["-subsystem", "STARTD", "-macro", &format!("[{macros}]")]).await?;
        let values = line.trim().strip_prefix('[').and_then(|line| line.strip_suffix(']'));
        let values = values.with_context(|| format!("condor_config_val answered {line:?}"))?.split('\t');
        Ok(Self(Self::NAMES.into_iter().zip(values.map(String::from)).collect()))
    }

    pub fn get(&self, name: &str) -> &str {
        self.0.get(name).map_or("", |value| value.trim())
    }

    /// `ASSIGN_CPU_AFFINITY` is an expression, so anything but a plain no counts.
    pub fn set_affinity(&self) -> bool {
        ["ASSIGN_CPU_AFFINITY", "ENFORCE_CPU_AFFINITY"]
            .iter()
            .any(|name| !matches!(self.get(name).to_lowercase().as_str(), "" | "false" | "0"))
    }

    /// The startd's address needs no collector and no name look-up.
    pub fn startd_address(&self) -> Result<String> {
        let path = self.get("STARTD_ADDRESS_FILE");
        let text = std::fs::read_to_string(path).with_context(|| format!("the startd is not running: no {path}"))?;
        Ok(text.lines().next().unwrap_or_default().to_owned())
    }
}
