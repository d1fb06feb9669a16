//! Reaches the agent of the node on which a job runs, for `explain`, `evict` and `pardon`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::{
    config::Config,
    control::{self, Agent, admins::Key, remote::Client},
    model::{Identity, JobState, JobView},
    scheduler::{
        Node,
        htcondor::{nodes, whereabouts},
    },
};

#[derive(clap::Args)]
pub struct KeyFile {
    /// The admin's key, for a job on another node [default: ~/.config/slotguard/admin.key]
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
}

impl KeyFile {
    pub fn path(&self) -> Result<PathBuf> {
        let usual = || Some(std::env::home_dir()?.join(".config/slotguard/admin.key"));
        self.key.clone().or_else(usual).context("you have no home directory; name the key with --key")
    }

    pub fn is_given(&self) -> bool {
        self.key.is_some() || self.path().is_ok_and(|path| path.exists())
    }

    /// The agent of the job's last slot. Its address comes from the collector, since an owner can edit the job's ad.
    pub async fn agent_of(&self, job: &JobView) -> Result<Agent> {
        let (key, config) = (Key::read(&self.path()?)?, Config::load(None)?.pool);
        let slot = job.identity.slot.as_deref().context("the job has not run yet")?;
        let has_the_slot = |node: &Node| node.startds.iter().any(|startd| startd == nodes::startd_of(slot));
        let node = nodes::ask(&config).await?.into_iter().find(has_the_slot);
        let node = node.with_context(|| format!("the collector does not know the node of {slot}"))?;
        let endpoint = node.endpoint.with_context(|| format!("{} has no slotguard", node.name))?;
        Ok(Agent::Remote { machine: node.name, endpoint, client: Client::new(&config)?, key: key.into() })
    }

    /// The running job of that name, on this node or else on any, and its agent.
    pub async fn running_job(&self, name: &str) -> Result<(Agent, Identity)> {
        let error = match control::running_jobs().await {
            Ok(jobs) => match control::only(name, jobs)? {
                Some(job) => return Ok((Agent::Local, job.identity)),
                None => control::no_running_job(name),
            },
            Err(error) => error,
        };
        if !whereabouts::can_look_for(name) {
            return Err(error);
        }
        let not_here = format!("on this host: {error:#}");
        ensure!(self.is_given(), "{not_here}. For a job on another node you need a key, as `slotguard pool key` makes");
        let job = whereabouts::find(name)
            .await
            .with_context(|| format!("{not_here}. In the pool, job {name:?} is not found"))?;
        ensure!(job.state == JobState::Running, "job {name} is not running");
        let agent = self.agent_of(&job).await?;
        let run = running_there(&agent, &job).await?;
        Ok((agent, run.with_context(|| format!("the agent of its node does not see job {name} running"))?.identity))
    }
}

/// The agent's own view of a job that an ad tells of. A parallel job can have several slots of one node.
pub async fn running_there(agent: &Agent, job: &JobView) -> Result<Option<JobView>> {
    let (wanted, jobs) = (&job.identity, agent.running_jobs().await?);
    Ok(jobs.into_iter().find(|job| (&job.identity.global_id, &job.identity.slot) == (&wanted.global_id, &wanted.slot)))
}
