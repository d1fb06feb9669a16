//! The argument of `--ads`.

use std::{fs::File, path::Path};

use anyhow::{Context, Result};

use crate::{model::JobView, scheduler::job_lists};

pub fn each_job(path: &Path, visit: impl FnMut(JobView)) -> Result<()> {
    if path == "-" {
        return job_lists::each_job(std::io::stdin().lock(), visit).context("cannot read the standard input");
    }
    let read = || job_lists::each_job(File::open(path)?, visit);
    read().with_context(|| format!("cannot read {}", path.display()))
}
