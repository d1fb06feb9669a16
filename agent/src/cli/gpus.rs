use std::process::ExitCode;

use anyhow::Result;

use crate::sensors::gpus;

/// Print what NVIDIA's driver says of each GPU, as a line of JSON every two seconds
#[derive(clap::Args)]
#[command(after_help = "The agent runs this itself while a job has a GPU.\n\nExample:\n  slotguard gpus | head -n 1")]
pub struct Arguments {}

pub fn execute() -> Result<ExitCode> {
    match gpus::print_readings() {
        Err(error) if error.downcast_ref().map(std::io::Error::kind) != Some(std::io::ErrorKind::BrokenPipe) => {
            Err(error)
        }
        _ => Ok(ExitCode::SUCCESS),
    }
}
