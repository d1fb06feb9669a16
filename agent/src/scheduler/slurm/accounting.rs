//! Adds a run's reason and figures to the `SystemComment` of its accounting record, through slurmdbd alone.
//!
//! jobstats and many sites replace `AdminComment`, and the owner has `Comment` and `Extra`. Slurm cannot append, so each
//! node reads the comment and writes it back. The nodes of one job take turns, and each looks again afterwards.
//!
//! On MariaDB's default settings, slurmdbd loses a transaction, or exits, when two change one record at once. slurmctld
//! changes a record as the job and each of its steps end, so an ended run's figures wait until that is over.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{
    allocation::Allocation,
    comments,
    parts::{self, Part},
    record::Record,
    sacct,
    tools::Tools,
    wording,
};
use crate::{config, model::JobView, sensors::clock};

/// Each node of a job writes the parts of all, so a larger job stores only a reason.
const MOST_NODES: u32 = 16;
/// A turn is two of the spool's rounds, so a write that is a round late still keeps clear of the next node's.
const TURN_SECONDS: u64 = 4;
/// The last steps end after their job has.
const AT_REST_AFTER_SECONDS: u64 = 5;
/// With this margin for slurmctld's own delay, the first reading usually finds the record at rest.
const FIRST_READ_AFTER_SECONDS: u64 = 2 * AT_REST_AFTER_SECONDS;
/// Without extern steps, a job can outlast its part on one node by more than the spool would keep the figures.
const WRITTEN_ANYWAY_AFTER_SECONDS: u64 = 12 * 3600;

/// What is to be added to one record.
#[derive(Clone, Serialize, Deserialize)]
pub struct Addition {
    pub id: String,
    pub number: u64,
    pub restarts: u64,
    reason: Option<String>,
    part: Option<Part>,
    /// How many turns the job's nodes have between them, and which one is this node's.
    turns: u64,
    own_turn: u64,
    /// Seconds since the epoch.
    pub made_at: u64,
    pub due_at: u64,
}

#[derive(Debug, PartialEq)]
pub enum Next {
    Write(String),
    /// slurmctld has not passed the run, or all of its end, on to slurmdbd yet.
    Wait,
    Done,
    GiveUp(&'static str),
}

impl Addition {
    /// `None` if there is nothing to store.
    pub fn of(job: &JobView, run: &Allocation, config: &config::Slurm) -> Option<Self> {
        let reason = job
            .verdict
            .as_ref()
            .filter(|_| job.eviction.is_some())
            .map(|verdict| wording::for_the_record(verdict, run));
        let is_notable = !job.verdicts_given.is_empty() || job.sample.memory.oom_kills > Some(0);
        let is_long = job.run_seconds >= Some(config.min_job_age.as_secs_f64());
        let is_wanted = config.store_figures && run.nodes <= MOST_NODES && (is_long || is_notable);
        let part = is_wanted.then(|| job.clone()).and_then(|mut job| {
            if !config.store_peers {
                job.sample.network.forget_addresses();
            }
            Part::of(job, &run.node, run.restarts)
        });
        let now = clock::seconds_since_epoch();
        let mut addition = (reason.is_some() || part.is_some()).then(|| Self {
            id: run.id.clone(),
            number: run.number,
            restarts: run.restarts,
            reason,
            part,
            turns: run.nodes.min(MOST_NODES).into(),
            own_turn: (run.node_index % MOST_NODES).into(),
            made_at: now,
            due_at: now,
        })?;
        addition.put_off_until(now + FIRST_READ_AFTER_SECONDS);
        Some(addition)
    }

    pub fn is_shared(&self) -> bool {
        self.turns > 1
    }

    /// The turns go by the clock, since the nodes of a job need not see its end at the same time.
    pub fn put_off_until(&mut self, earliest: u64) {
        self.due_at = earliest;
        if self.is_shared() {
            let offset = TURN_SECONDS * self.own_turn;
            self.due_at = earliest.saturating_sub(offset).next_multiple_of(TURN_SECONDS * self.turns) + offset;
        }
    }

    /// For a run that has ended on this node.
    pub fn next_after_the_end(&self, records: &[Record], now: u64) -> Next {
        let ended_at = self.latest(records).map(|record| record.time.end).filter(|&end| end > 0);
        let is_at_rest = ended_at.is_some_and(|end| now >= end + AT_REST_AFTER_SECONDS);
        match self.next(records) {
            Next::Write(_) if !is_at_rest && now < self.made_at + WRITTEN_ANYWAY_AFTER_SECONDS => Next::Wait,
            next => next,
        }
    }

    fn latest<'a>(&self, records: &'a [Record]) -> Option<&'a Record> {
        records.iter().filter(|record| record.job_id == self.number).max_by_key(|record| record.restart_cnt)
    }

    /// `sacctmgr` reaches only a job's latest record, and that of a requeued job's next run can come at any moment.
    fn next(&self, records: &[Record]) -> Next {
        match self.latest(records) {
            Some(latest) if latest.restart_cnt > self.restarts => Next::Done,
            Some(latest) if latest.restart_cnt == self.restarts && latest.has_state("REQUEUED") => Next::Done,
            Some(latest) if latest.restart_cnt == self.restarts => match &latest.comment.system {
                comment if !comments::may_be_extended(comment) => {
                    Next::GiveUp("its SystemComment would not stay as it is")
                }
                comment => parts::comment_with(comment, self.reason.as_deref(), self.part.as_ref())
                    .map_or(Next::Done, Next::Write),
            },
            _ => Next::Wait,
        }
    }

    pub async fn write(&self, tools: &Tools, comment: &str) -> Result<()> {
        let (job, value) = (format!("jobid={}", self.id), format!("SystemComment={comment}"));
        tools.output("sacctmgr", &["--immediate", "modify", "job", "where", &job, "set", &value]).await.map(drop)
    }

    /// For a run that is about to be requeued, whose record can then no longer be reached.
    pub async fn store_now(&self, tools: &Tools) -> Result<()> {
        match self.next(&read(tools, &[&self.id]).await?) {
            Next::Write(comment) => self.write(tools, &comment).await,
            Next::Wait => anyhow::bail!("slurmdbd does not have the job yet"),
            Next::GiveUp(cause) => anyhow::bail!(cause),
            Next::Done => Ok(()),
        }
    }
}

pub async fn read(tools: &Tools, ids: &[&str]) -> Result<Vec<Record>> {
    let arguments = ["--local", "--allusers", "--allocations", "--duplicates", "--json", "--jobs", &ids.join(",")];
    let (answer, mut records) = (tools.output("sacct", &arguments).await?, Vec::new());
    sacct::each_record(answer.as_bytes(), |record| records.push(record))?;
    Ok(records)
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;

    use super::*;
    use crate::{config::Config, scheduler::slurm::allocation::tests::allocation};

    pub fn addition(keys: &str, seconds: f64, oom_kills: u64) -> Option<Addition> {
        let mut job = JobView { run_seconds: Some(seconds), ..JobView::default() };
        job.sample.memory.oom_kills = Some(oom_kills);
        Addition::of(&job, &allocation(7, json!({"restart_cnt": 1})), &Config::parse(keys).unwrap().slurm)
    }

    #[test]
    fn a_short_job_costs_slurmdbd_nothing_unless_something_befell_it() {
        let stored = [("", 59.0, 0), ("", 60.0, 0), ("", 1.0, 1), ("slurm.store_figures = false", 60.0, 1)];
        assert_eq!(
            stored.map(|(keys, seconds, kills)| addition(keys, seconds, kills).is_some()),
            [false, true, true, false]
        );
    }

    #[test]
    fn a_record_is_not_written_while_slurmctld_may_still_change_it() {
        let mut addition = addition("", 60.0, 0).unwrap();
        assert_eq!(addition.due_at - addition.made_at, 10);
        addition.made_at = 1000;
        let is_written = |(end, now): (u64, u64)| {
            let record = json!({"job_id": 7, "restart_cnt": 1, "time": {"end": end}, "state": {"current": []}});
            let next = addition.next_after_the_end(&[serde_json::from_value(record).unwrap()], now);
            assert!(matches!(next, Next::Write(_) | Next::Wait), "{next:?}");
            next != Next::Wait
        };
        let cases = [(0, 1010), (0, 5000), (1008, 1012), (1008, 1013), (0, 1000 + 12 * 3600)];
        assert_eq!(cases.map(is_written), [false, false, false, true, true]);
    }

    #[test]
    fn the_nodes_of_a_job_are_due_a_turn_apart_whenever_each_has_seen_the_end() {
        let (mut random, usual) = (fastrand::Rng::with_seed(1), addition("", 60.0, 0).unwrap());
        for _ in 0..500 {
            let turns = random.u64(2..=MOST_NODES.into());
            let due_at = |own_turn| {
                let (mut addition, earliest) = (Addition { turns, own_turn, ..usual.clone() }, random.u64(1000..1100));
                addition.put_off_until(earliest);
                assert!((earliest..earliest + TURN_SECONDS * turns).contains(&addition.due_at));
                addition.due_at
            };
            let mut times: Vec<_> = (0..turns).map(due_at).collect();
            times.sort_unstable();
            assert!(times.windows(2).all(|pair| pair[1] - pair[0] >= TURN_SECONDS), "{times:?}");
        }
    }

    #[test]
    fn only_the_record_of_that_very_run_is_written_and_only_if_its_text_would_stay() {
        let next = |records: &[(u64, u64, &str)]| {
            // Each record's text is both its comment and its state.
            let record = |&(id, restarts, comment): &(u64, u64, &str)| {
                let state = json!({"current": [comment]});
                json!({"job_id": id, "restart_cnt": restarts, "comment": {"system": comment}, "time": {}, "state": state})
            };
            let records: Vec<Record> =
                records.iter().map(|it| serde_json::from_str(&record(it).to_string()).unwrap()).collect();
            addition("", 60.0, 0).unwrap().next(&records)
        };
        assert_eq!(
            [next(&[]), next(&[(7, 0, ""), (8, 1, "")]), next(&[(7, 1, ""), (7, 2, "")])],
            [Next::Wait, Next::Wait, Next::Done]
        );
        assert!(
            matches!(next(&[(7, 0, "old"), (7, 1, "site")]), Next::Write(comment) if comment.starts_with("site slotguard1{"))
        );
        assert_eq!([next(&[(7, 1, "REQUEUED")]), next(&[(7, 0, "REQUEUED")])], [Next::Done, Next::Wait]);
        assert!(matches!(next(&[(7, 1, "it's")]), Next::GiveUp(_)));
    }
}
