//! What slotguard calls a Slurm job. A report joins the node's view to the accounting record by this, so both build it here.

use crate::model::{Identity, Source};

/// A run, as slurmctld or its accounting record tells of it. Slurm leaves a text empty where it has none.
pub struct Names<'a> {
    pub id: String,
    pub cluster: &'a str,
    pub number: u64,
    pub partition: &'a str,
    /// `None` for a job that has not started.
    pub nodes: Option<&'a str>,
    pub user: &'a str,
    pub account: &'a str,
    pub started_at: Option<u64>,
}

impl From<Names<'_>> for Identity {
    fn from(names: Names) -> Self {
        Self {
            id: Some(names.id),
            global_id: Some(format!("{}#{}", names.cluster, names.number)),
            slot: names.nodes.map(|nodes| format!("{}@{nodes}", names.partition)),
            owner: known(names.user),
            group: known(names.account),
            source: Source::Slurm,
            started_at: names.started_at,
        }
    }
}

pub fn known(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.into())
}

/// A job's id as `squeue` shows it, and as the tools must be given it. To them, the own number of an array's last task, or
/// of the first part of a heterogeneous job, means all the others too.
pub fn job_id(number: u64, array: (Option<u64>, Option<u64>), heterogeneous: (Option<u64>, Option<u64>)) -> String {
    match (array, heterogeneous) {
        ((Some(array @ 1..), Some(task)), _) => format!("{array}_{task}"),
        (_, (Some(first @ 1..), offset)) => format!("{first}+{}", offset.unwrap_or(0)),
        _ => number.to_string(),
    }
}
