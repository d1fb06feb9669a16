use std::{path::PathBuf, process::ExitCode};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::json;

use super::{output::print, show::cpu_map};
use crate::{
    model::{IdSet, Preference, Topology},
    placement::{
        Placement,
        churn::Node,
        memory::{self, MemoryUser},
    },
    sensors::topology,
    units::parse_size,
};

/// That Linux supports. A job may ask for more than this machine has, since a site can overcommit.
const MOST_CPUS: usize = 8192;

/// Show where jobs would be placed, on this machine or any other
#[derive(clap::Args)]
#[command(after_help = "Example:\n  slotguard plan --topology node.xml --jobs 8,4:mem=16G,end:0,2:gpu=CUDA0,4:spread")]
pub struct Arguments {
    /// As `lstopo --of xml` writes it [default: this machine]
    #[arg(long, value_name = "FILE")]
    topology: Option<PathBuf>,
    /// An hwloc description in place of a file, such as "pack:2 numa:1 core:8 pu:2"
    #[arg(long, value_name = "TEXT", conflicts_with = "topology")]
    synthetic: Option<String>,
    /// Arrivals in CPUs, each with any of :mem=SIZE :gpu=NAME :numa :socket :chiplet :spread; end:K ends arrival K,
    /// counted from 0
    #[arg(long, value_name = "EVENTS", value_delimiter = ',', required = true)]
    jobs: Vec<String>,
    /// CPUs to keep for the system, such as 0-1
    #[arg(long, value_name = "CPUS")]
    reserved: Option<IdSet>,
    /// Print {"jobs": [...]}
    #[arg(long)]
    json: bool,
}

pub fn execute(arguments: Arguments) -> Result<ExitCode> {
    let topology = match (&arguments.topology, &arguments.synthetic) {
        (Some(file), _) => topology::of_file(file)?,
        (_, Some(description)) => topology::synthetic(description)?,
        _ => topology::of_this_machine()?,
    };
    let mut node = Node::new(&topology);
    node.reserved = arguments.reserved.unwrap_or_default();
    for event in arguments.jobs.iter().map(|event| event.trim()) {
        play(&mut node, event).with_context(|| format!("{event:?} in --jobs"))?;
    }

    let user = |placement: &Placement| MemoryUser {
        local: (!placement.held.is_empty()).then(|| topology.mems_near(&placement.held)),
        limit_bytes: Some(placement.memory_bytes),
        is_bound: true,
    };
    let users: Vec<_> = node.jobs.iter().map(user).collect();
    let bound = memory::bindable(&topology.memory, &users);
    let rows = node.jobs.iter().zip(&node.histories).zip(users.into_iter().zip(bound));
    let jobs = rows.map(|((placement, history), (user, is_bound))| cpu_map::Placed {
        job: history.arrival,
        is_bound: !placement.held.is_empty(),
        cpus: match placement.held.is_empty() {
            true if placement.cpus >= topology.cpus().len() => topology.cpus(),
            true => topology.cpus().without(&node.reserved),
            false => placement.held.clone(),
        },
        mems: user.local.filter(|_| is_bound).unwrap_or_else(|| topology.mems()),
    });
    let jobs: Vec<_> = jobs.collect();
    if !arguments.json {
        return print(&cpu_map::text(&topology, &node.reserved, &jobs, node.moves));
    }
    let object =
        |job: &cpu_map::Placed| json!({"job": job.job, "cpus": *job.cpus, "mems": *job.mems, "bound": job.is_bound});
    print(&format!("{}\n", json!({"jobs": jobs.iter().map(object).collect::<Vec<_>>(), "moves": node.moves})))
}

fn play(node: &mut Node, event: &str) -> Result<()> {
    match event.strip_prefix("end:") {
        Some(arrival) => ensure!(
            arrival.parse().is_ok_and(|arrival| node.end(arrival)),
            "no such arrival is running; end:K names an earlier job, counting from 0"
        ),
        None => node.start(arrival(node.topology, event)?),
    }
    Ok(())
}

fn arrival(topology: &Topology, event: &str) -> Result<Placement> {
    let mut words = event.split(':');
    let cpus = words.next().and_then(|cpus| cpus.parse().ok()).filter(|cpus| (1..=MOST_CPUS).contains(cpus));
    let mut placement = Placement {
        cpus: cpus.with_context(|| format!("expected a number of CPUs from 1 to {MOST_CPUS}, or end:K"))?,
        move_cost: Some(0),
        ..Placement::default()
    };
    for word in words {
        match (word.split_once('='), Preference::named(word)) {
            (Some(("mem", size)), _) => placement.memory_bytes = parse_size(size).map_err(|error| anyhow!(error))?,
            (Some(("gpu", name)), _) => {
                let near = topology.cpus_near(&[name.into()]);
                let known: Vec<_> = topology.gpus.iter().flat_map(|gpu| &gpu.names[1..]).collect();
                ensure!(!near.is_empty(), "this topology has no such GPU; it has {known:?}");
                placement.near.add(&near);
                placement.move_cost = None;
            }
            (_, Some(preference)) if preference != Preference::SelfManaged => placement.preference = Some(preference),
            _ => bail!("{word:?} is none of mem=SIZE, gpu=NAME, numa, socket, chiplet and spread"),
        }
    }
    Ok(placement)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_that_no_machine_could_meet_is_an_error() {
        let machine = topology::synthetic("numa:1 core:2 pu:1").unwrap();
        for event in ["0", "8193", "99999999999", "99999999999999999999999", "-1"] {
            assert!(arrival(&machine, event).unwrap_err().to_string().contains("from 1 to 8192"), "{event}");
        }
        assert_eq!(arrival(&machine, "8").unwrap().cpus, 8);
    }
}
