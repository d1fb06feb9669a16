//! The argument of `--ads`.

use std::{fs::File, path::Path};

use anyhow::{Context, Result};

use crate::{model::JobView, scheduler::htcondor::ad_lists};

pub fn each_job(path: &Path, visit: impl FnMut(JobView)) -> Result<()> {
    if path == "-" {
        return ad_lists::each_job(std::io::stdin().lock(), visit).context("cannot read the standard input");
    }
    let read = || ad_lists::each_job(File::open(path)?, visit);
    read().with_context(|| format!("cannot read {}", path.display()))
}
