//! What slurmctld says of one job. Each look-up is one call, `REQUEST_JOB_INFO_SINGLE`.

use anyhow::{Context, Result};
use serde::Deserialize;

use super::{
    identity::{Names, job_id, known},
    tools::{Number, Tools},
};
use crate::{
    config,
    model::{Identity, JobSpec, Layout, Request, Scratch},
};

const LONGEST_NAME: usize = 200;

/// One run of a job, as one of its nodes has it.
#[derive(Clone, Debug, PartialEq)]
pub struct Allocation {
    /// It has no scratch and no limit on that yet.
    spec: JobSpec,
    pub number: u64,
    /// For the tools that must not touch the rest of an array.
    pub id: String,
    /// The id by which all parts of a heterogeneous job are ended, and the number of the part with the script.
    pub whole: (String, u64),
    pub restarts: u64,
    pub node: String,
    pub node_index: u32,
    pub nodes: u32,
    pub is_batch: bool,
    pub may_be_requeued: bool,
    pub is_running: bool,
    pub is_suspended: bool,
    pub admin_comment: String,
    tmp_bytes: Option<u64>,
}

#[derive(Deserialize)]
struct Answer {
    jobs: Vec<Job>,
}

#[derive(Deserialize)]
struct Job {
    job_id: u64,
    array_job_id: Number,
    array_task_id: Number,
    het_job_id: Number,
    het_job_offset: Number,
    cluster: String,
    name: String,
    user_id: u32,
    user_name: String,
    account: String,
    partition: String,
    job_state: Vec<String>,
    start_time: Number,
    restart_cnt: u64,
    batch_flag: bool,
    requeue: bool,
    admin_comment: String,
    tasks: Number,
    cpus_per_task: Number,
    memory_per_cpu: Number,
    minimum_tmp_disk_per_node: Number,
    tres_req_str: String,
    /// One for each node, such as `gpu:a100:2(IDX:0-1)`.
    #[serde(default)]
    gres_detail: Vec<String>,
    /// Empty once the job has been requeued.
    job_resources: Option<Resources>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Resources {
    nodes: Nodes,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Nodes {
    allocation: Vec<Node>,
}

#[derive(Deserialize)]
struct Node {
    name: String,
    cpus: Cpus,
    memory: Memory,
}

#[derive(Deserialize)]
struct Cpus {
    count: u32,
}

#[derive(Deserialize)]
struct Memory {
    /// In mebibytes.
    allocated: u64,
}

/// `name` is a job's own number, or the SLUID of a run. `None` if slurmctld knows no such job.
pub async fn look_up(tools: &Tools, name: &str, node: &str) -> Result<Option<Allocation>> {
    // `scontrol show job --json` would print an empty list for a controller that does not answer.
    match tools.output("squeue", &["--local", "--all", "--states=all", "--json", "--jobs", name]).await {
        Err(error) if error.to_string().contains("Invalid job id specified") => Ok(None),
        answer => Allocation::in_answer(&answer?, name, node).context("cannot read what `squeue --json` prints"),
    }
}

/// How many GPUs an entry of `gres_detail` has.
fn gpus_in(detail: &str) -> u32 {
    // The commas of a list of indexes come before its closing bracket.
    let count = |entry: &str| {
        entry.trim_start_matches(',').strip_prefix("gpu:")?.split('(').next()?.rsplit(':').next()?.parse::<u32>().ok()
    };
    detail.split(')').filter_map(count).fold(0, u32::saturating_add).min(1024)
}

impl Allocation {
    /// The number of an array's last task brings up the whole array.
    pub fn in_answer(json: &str, name: &str, node: &str) -> Result<Option<Self>> {
        let jobs = serde_json::from_str::<Answer>(json)?.jobs;
        let is_it = |job: &Job| name.parse().ok().is_none_or(|number: u64| job.job_id == number);
        Ok(jobs.into_iter().find(is_it).map(|job| Self::of(job, node)))
    }

    fn of(job: Job, node: &str) -> Self {
        let first_part = job.het_job_id.positive();
        let id = job_id(
            job.job_id,
            (job.array_job_id.get(), job.array_task_id.get()),
            (first_part, job.het_job_offset.get()),
        );
        let all = job.job_resources.as_ref().map_or(&[][..], |resources| &resources.nodes.allocation);
        let index = all.iter().position(|other| other.name == node);
        let (own, nodes) = (index.map(|index| &all[index]), all.len().max(1) as u32);
        let is_partial = nodes > 1 || first_part.is_some();
        let has_state = |state: &str| job.job_state.iter().any(|own| own == state);
        let gpus = index.and_then(|index| job.gres_detail.get(index)).map_or(0, |detail| gpus_in(detail));
        let user = known(&job.user_name).unwrap_or_else(|| job.user_id.to_string());
        let spec = JobSpec {
            identity: Identity::from(Names {
                id: id.clone(),
                cluster: &job.cluster,
                number: job.job_id,
                partition: &job.partition,
                nodes: Some(node),
                user: &user,
                account: &job.account,
                // The start of a job that has been requeued already is that of its next run.
                started_at: own.and(job.start_time.positive()),
            }),
            request: Request {
                cpus: own.map(|own| own.cpus.count).filter(|&cpus| cpus > 0),
                memory_bytes: own.map(|own| own.memory.allocated.saturating_mul(1 << 20)).filter(|&bytes| bytes > 0),
                layout: own.map(|own| layout(&job, own.cpus.count, nodes)),
                ..Request::default()
            },
            program: known(&job.name.chars().take(LONGEST_NAME).collect::<String>()),
            // Slurm's indexes need not be the driver's, so a job's GPUs are told by where it has processes.
            gpus: (0..gpus).map(|number| format!("CUDA{number}")).collect(),
            interactive: !job.batch_flag,
            parallel: is_partial,
            is_partial,
            ..JobSpec::default()
        };
        Self {
            spec,
            number: job.job_id,
            whole: first_part.map_or((id.clone(), job.job_id), |number| (number.to_string(), number)),
            id,
            restarts: job.restart_cnt,
            node: node.into(),
            node_index: index.unwrap_or(0) as u32,
            nodes,
            is_batch: job.batch_flag,
            may_be_requeued: job.batch_flag && job.requeue,
            is_running: has_state("RUNNING") || has_state("SUSPENDED"),
            is_suspended: has_state("SUSPENDED"),
            tmp_bytes: job.minimum_tmp_disk_per_node.positive().map(|mebibytes| mebibytes.saturating_mul(1 << 20)),
            admin_comment: job.admin_comment,
        }
    }

    pub fn identity(&self) -> &Identity {
        &self.spec.identity
    }

    pub fn spec(&self, config: &config::Slurm, has_scratch: bool) -> JobSpec {
        let disk_bytes = self.tmp_bytes.filter(|_| config.limit_tmp).or(config.disk).filter(|_| has_scratch);
        JobSpec {
            request: Request { disk_bytes, disk_stated: disk_bytes.is_some(), ..self.spec.request.clone() },
            scratch: has_scratch.then_some(Scratch::AskScheduler),
            ..self.spec.clone()
        }
    }
}

/// Of the job's part on a node that gives it `cpus`. Slurm does not say how many tasks each of several nodes has.
fn layout(job: &Job, cpus: u32, nodes: u32) -> Layout {
    let count = |number: u64| u32::try_from(number).ok();
    let asked = job.tres_req_str.split(',').find_map(|tres| tres.strip_prefix("cpu=")?.parse::<u32>().ok());
    let asked_cpus = asked.map_or(cpus, |asked| asked.div_ceil(nodes).min(cpus));
    let ranks = match nodes {
        1 => job.tasks.positive().and_then(count),
        _ => job.cpus_per_task.positive().and_then(count).map(|each| asked_cpus.div_ceil(each)),
    };
    Layout { nodes: 1, ranks, asked_cpus, memory_is_per_cpu: job.memory_per_cpu.positive().is_some() }
}

#[cfg(test)]
pub mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn number(number: u64) -> Value {
        json!({"set": true, "infinite": false, "number": number})
    }

    fn node(name: &str, cpus: u32) -> Value {
        json!({"name": name, "cpus": {"count": cpus}, "memory": {"allocated": 400 * cpus}})
    }

    fn job(id: u64, changes: Value) -> Value {
        let unset = json!({"set": false, "infinite": false, "number": 0});
        let mut job = json!({
            "job_id": id, "array_job_id": number(0), "array_task_id": unset, "het_job_id": number(0), "het_job_offset": number(0),
            "cluster": "test", "name": "fit", "user_id": 1000, "user_name": "ada", "account": "physics", "partition": "main",
            "job_state": ["RUNNING"], "start_time": number(1000), "restart_cnt": 0, "batch_flag": true, "requeue": true,
            "admin_comment": "", "tasks": number(1), "cpus_per_task": number(1), "memory_per_cpu": number(400),
            "minimum_tmp_disk_per_node": number(100), "tres_req_str": "cpu=1,mem=400M,node=1",
            "job_resources": {"nodes": {"allocation": [node("n1", 2)]}},
        });
        job.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        job
    }

    pub fn allocation(id: u64, changes: Value) -> Allocation {
        Allocation::in_answer(&json!({"jobs": [job(id, changes)]}).to_string(), &id.to_string(), "n1").unwrap().unwrap()
    }

    #[test]
    fn the_last_task_of_an_array_and_a_part_of_a_job_are_never_named_by_a_number_that_means_them_all() {
        let task = |id, index| job(id, json!({"array_job_id": number(7), "array_task_id": number(index)}));
        let array = json!({"jobs": [task(8, 0), task(7, 1)]}).to_string();
        let last = Allocation::in_answer(&array, "7", "n1").unwrap().unwrap();
        assert_eq!(
            (&*last.id, last.whole.clone(), last.identity().global_id.as_deref()),
            ("7_1", ("7_1".into(), 7), Some("test#7"))
        );
        assert_eq!(Allocation::in_answer(&array, "8", "n1").unwrap().unwrap().id, "7_0");
        let part = allocation(8, json!({"het_job_id": number(7), "het_job_offset": number(1)}));
        assert_eq!((&*part.id, part.whole.clone(), part.spec.is_partial), ("7+1", ("7".into(), 7), true));
    }

    #[test]
    fn a_node_has_its_own_share_of_a_job() {
        let resources = json!({"nodes": {"allocation": [node("n0", 4), node("n1", 2)]}});
        let details = ["gpu:4(IDX:0-3)", "gpu:a100:2(IDX:0,2),nic:1(IDX:0),gpu:t4:1(IDX:3)"];
        let spec =
            allocation(7, json!({"job_resources": resources, "tres_req_str": "cpu=6", "gres_detail": details})).spec;
        assert_eq!((spec.request.cpus, spec.request.memory_bytes, spec.gpus.len()), (Some(2), Some(800 << 20), 3));
        assert!(spec.is_partial && spec.identity.slot.as_deref() == Some("main@n1"));

        let whole_core = allocation(7, json!({})).spec;
        assert_eq!(
            whole_core.request.layout,
            Some(Layout { nodes: 1, ranks: Some(1), asked_cpus: 1, memory_is_per_cpu: true })
        );
        assert!(!whole_core.is_partial && !whole_core.interactive);
    }

    #[test]
    fn a_job_that_has_been_requeued_already_has_a_name_and_no_request() {
        for resources in [json!({}), Value::Null] {
            let job = allocation(7, json!({"job_resources": resources, "job_state": ["PENDING"]}));
            assert_eq!(
                (job.identity().started_at, &job.spec.request, job.is_running),
                (None, &Request::default(), false)
            );
        }
    }

    #[test]
    fn tmp_is_a_limit_only_where_the_site_says_so() {
        let limit = |keys: &str, has_scratch| {
            allocation(7, json!({})).spec(&config::Config::parse(keys).unwrap().slurm, has_scratch).request.disk_bytes
        };
        let both = "slurm = { limit_tmp = true, disk = '1G' }";
        assert_eq!(
            [limit("", true), limit("slurm.disk = '1G'", true), limit(both, true), limit(both, false)],
            [None, Some(1 << 30), Some(100 << 20), None]
        );
    }
}
