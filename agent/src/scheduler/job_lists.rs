//! Reads a list of jobs from either scheduler's tools.

use std::io::Read;

use anyhow::Result;

use super::{htcondor::ad_lists, slurm::sacct};
use crate::model::JobView;

/// Enough to reach the first name in the list, in any encoding.
const HEAD_BYTES: u64 = 4096;

pub fn each_job(mut input: impl Read, visit: impl FnMut(JobView)) -> Result<()> {
    let mut head = Vec::new();
    input.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    let is_of_slurm = sacct::begins_a_list(&encoding_rs::UTF_8.decode(&head).0);
    let whole = head.chain(input);
    if is_of_slurm { sacct::each_job(whole, visit) } else { ad_lists::each_job(whole, visit) }
}
