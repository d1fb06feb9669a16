use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::Result;

use super::{
    ads,
    output::{print, print_json},
    show::{digest, usage},
};
use crate::{
    advice::{self, Tally, wasted_cores},
    config::STATE_DIR,
    control,
    export::journal,
    model::{Grouping, UsageRow},
    scheduler,
    sensors::clock,
    units::parse_time,
};

/// Sum up finished jobs, and rank their owners by what they left unused
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  slotguard usage --by program --since 7d\n  condor_history -json | slotguard usage --ads -\n  \
 sacct -aD -S now-7days --json | slotguard usage --ads -\n  \
 condor_history ada -json | slotguard usage --ads - --since 7d --digest | mail -E -s 'Your jobs' ada"
)]
pub struct Arguments {
    #[arg(long, default_value = "owner")]
    by: Grouping,
    /// Only the jobs that ended within this time, such as 7d
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Duration>,
    /// The waste to rank by
    #[arg(long, default_value = "all")]
    sort: Waste,
    /// Read job ads from here, or from - for the standard input: a history file, -json, -jsonl or -long output, or that of sacct --json
    #[arg(long, value_name = "FILE")]
    ads: Option<PathBuf>,
    /// Print a few lines for each row whose requests should change, fit to be mailed, and nothing for the rest
    #[arg(long)]
    digest: bool,
    /// Print {"rows": [...]}
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Waste {
    /// A core counts as much as 4 GiB, and a GPU as much as 16 cores
    All,
    Cpu,
    Memory,
    Gpu,
}

#[derive(serde::Serialize)]
struct Listing {
    rows: Vec<UsageRow>,
}

pub async fn execute(Arguments { by, since, sort, ads, digest, json }: Arguments) -> Result<ExitCode> {
    let since = since.map_or(0, clock::epoch_seconds_ago);
    let mut rows = match ads {
        Some(path) => {
            let mut tally = Tally::new(by).with_digest(digest);
            ads::each_job(&path, |job| {
                if job.from_ad.as_ref().and_then(|ad| ad.ended_at).is_none_or(|end| end >= since) {
                    tally.add(&job, &advice::of(&job));
                }
            })?;
            tally.rows()
        }
        None if rustix::process::geteuid().is_root() => {
            journal::usage(STATE_DIR.as_ref(), Tally::new(by).with_digest(digest), since, |_| true)?
        }
        None => control::call(&control::Request::Usage { by, since, digest }).await?,
    };
    let waste = |row: &UsageRow| match sort {
        Waste::All => wasted_cores(row),
        Waste::Cpu => row.wasted_core_hours.unwrap_or(0.0),
        Waste::Memory => row.wasted_memory_gib_hours.unwrap_or(0.0),
        Waste::Gpu => row.wasted_gpu_hours.unwrap_or(0.0),
    };
    rows.sort_by(|a, b| waste(b).total_cmp(&waste(a)));
    for cluster in rows.iter_mut().flat_map(|row| &mut row.clusters) {
        cluster.submit = scheduler::submit_lines(cluster.source, &cluster.request, &cluster.changes);
    }
    match (json, digest) {
        (true, _) => print_json(&Listing { rows }),
        (_, true) => print(&digest::text(&rows)),
        _ => print(&usage::text(by, &rows)),
    }
}
