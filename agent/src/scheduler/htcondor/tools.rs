//! HTCondor's command-line tools.

use anyhow::Result;
use tokio::process::Command;

use crate::scheduler::tools::{is_on_path, run};

pub fn is_installed() -> bool {
    is_on_path("condor_config_val")
}

pub async fn output(program: &str, arguments: &[&str]) -> Result<String> {
    converse(program, arguments, "").await
}

pub async fn converse(program: &str, arguments: &[&str], input: &str) -> Result<String> {
    run(Command::new(program).args(arguments), input).await
}
