use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::Result;
use clap::builder::PossibleValuesParser;

use super::{
    ads,
    output::{print, print_json},
    show::{explanation, from_ads},
};
use crate::{
    config::STATE_DIR,
    control::{self, Agent},
    export::journal,
    model::{Entry, EntryFilter},
    policy::RULES,
    scheduler::ad_verdicts::Collection,
    sensors::clock,
    units::parse_time,
};

/// List finished jobs, and what was decided and done
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  slotguard history --since 1d --rule fork_bomb\n  \
    { condor_q -allusers -json; condor_history -json; } | slotguard history --ads - --since 7d")]
pub struct Arguments {
    /// Only the entries of this job id, global job id or slot
    job: Option<String>,
    /// Only the entries within this time, such as 7d
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Duration>,
    /// Only the entries with a verdict of this rule
    #[arg(long, value_parser = PossibleValuesParser::new(RULES.iter().map(|rule| rule.name())))]
    rule: Option<String>,
    /// Only the entries of this user's jobs
    #[arg(long, value_name = "USER")]
    owner: Option<String>,
    /// List the verdicts in these job ads, or with - in the standard input: a history file, -json, -jsonl or -long output, or that of sacct --json
    #[arg(long, value_name = "FILE")]
    ads: Option<PathBuf>,
    /// The most entries to show, counted from the latest
    #[arg(long, value_name = "N", default_value = "1000")]
    limit: usize,
    /// Print {"entries": [...]}
    #[arg(long)]
    json: bool,
}

pub async fn execute(Arguments { job, since, rule, owner, ads, limit, json }: Arguments) -> Result<ExitCode> {
    let since = since.map_or(0, clock::epoch_seconds_ago);
    let filter = EntryFilter { job, since, rule, owner };
    let Some(path) = ads else {
        #[derive(serde::Serialize)]
        struct Listing {
            entries: Vec<Entry>,
        }
        let entries = entries(&Agent::Local, filter, limit).await?;
        return if json { print_json(&Listing { entries }) } else { print(&explanation::history(&entries)) };
    };
    let mut verdicts = Collection::default();
    ads::each_job(&path, |job| verdicts.add(&job, &filter))?;
    let report = from_ads::Verdicts::new(verdicts.into_list(), limit);
    if json { print_json(&report) } else { print(&report.text()) }
}

/// On its own node, root needs no agent.
pub async fn entries(agent: &Agent, filter: EntryFilter, limit: usize) -> Result<Vec<Entry>> {
    if matches!(agent, Agent::Local) && rustix::process::geteuid().is_root() {
        return journal::read(STATE_DIR.as_ref(), limit, &filter, |_| true);
    }
    agent.call(&control::Request::History { filter, limit }).await
}
