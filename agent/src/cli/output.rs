//! Standard output.

use std::{
    io::{ErrorKind, Write},
    path::Path,
    process::ExitCode,
};

use anyhow::Result;

/// A reader that has seen enough, such as `head`, is no error.
pub fn print(text: &str) -> Result<ExitCode> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

/// For the flag `--write`.
pub fn print_or_write(text: &str, file: Option<&Path>) -> Result<ExitCode> {
    file.map_or_else(|| print(text), |file| crate::paths::replace_whole(file, text).map(|()| ExitCode::SUCCESS))
}

pub fn print_json(value: &impl serde::Serialize) -> Result<ExitCode> {
    print(&(serde_json::to_string_pretty(value)? + "\n"))
}
