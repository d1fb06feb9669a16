//! What each dashboard shows.

use serde_json::Value;

use crate::grafana::{annotation, dashboard, graph, table, variable};

pub fn dashboards() -> [(&'static str, Value); 5] {
    [("pool", pool()), ("waste", waste()), ("mounts", mounts()), ("node", node()), ("job", job())]
}

const CHOSEN: &str = r#"{instance=~"$node", owner=~"$owner"}"#;

fn worst(rule: &str) -> String {
    format!("sort_desc(topk(10, instance_job:slotguard_{rule}{CHOSEN}))")
}

fn by_owner(title: &str, unit: &str, rule: &str) -> Value {
    graph(title, unit, &[(&format!("sum by (owner) (instance_owner:slotguard_{rule}{CHOSEN})"), "{{owner}}")])
}

fn nodes_and_owners() -> [Value; 2] {
    let jobs = "instance_owner:slotguard_jobs:count";
    [variable("node", "slotguard_agent_info", "instance", true), variable("owner", jobs, "owner", true)]
}

fn pool() -> Value {
    let actions = |mode: &str| {
        format!(
            r#"sort_desc(sum by (rule, action) (instance_rule:slotguard_actions:since_boot{{instance=~"$node", mode="{mode}"}}))"#
        )
    };
    let panels = vec![
        table("Verdicts now", "verdicts", "none", &format!("instance_job:slotguard_verdict:owned{CHOSEN}")),
        table("What watch mode would have done, since each node's boot", "jobs", "none", &actions("watch")),
        table("What was done, since each node's boot", "jobs", "none", &actions("enforce")),
        table("Most forks", "forks", "ops", &worst("forks:worst_rate5m")),
        table("Most file I/O", "I/O", "binBps", &worst("io_bytes:worst_rate5m")),
        table("Most disk against request", "used", "percentunit", &worst("disk_to_request:worst")),
        table(
            "Poorest NUMA locality",
            "locality",
            "percentunit",
            &format!("sort(bottomk(10, instance_job:slotguard_locality:worst{CHOSEN}))"),
        ),
        table("Nodes with a probe down", "down", "none", r#"instance_probe:slotguard_probe:down{instance=~"$node"}"#),
        by_owner("Jobs by owner", "none", "jobs:count"),
        by_owner("CPUs in use by owner", "none", "cpu_seconds:rate5m"),
        by_owner("File I/O by owner", "binBps", "io_bytes:rate5m"),
        by_owner("Scratch in use by owner", "bytes", "disk_usage_bytes:sum"),
    ];
    dashboard("pool", &nodes_and_owners(), &[], panels)
}

fn waste() -> Value {
    let kinds = [
        ("CPUs held and idle", "none", "idle_cpus:rate5m"),
        ("Memory requested beyond the peak", "bytes", "spare_memory_bytes:sum"),
        ("GPUs held and idle", "none", "idle_gpus:sum"),
    ];
    let ranking = |(title, unit, rule)| {
        table(
            &format!("{title}, now"),
            "wasted",
            unit,
            &format!("sort_desc(sum by (owner) (instance_owner:slotguard_{rule}{CHOSEN}))"),
        )
    };
    let mut panels = [kinds.map(ranking), kinds.map(|(title, unit, rule)| by_owner(title, unit, rule))].concat();
    panels.extend([
        table("Jobs with most idle CPUs", "idle", "none", &worst("idle_cpus:worst_rate5m")),
        by_owner("Disk requested and not in use", "bytes", "spare_disk_bytes:sum"),
        graph(
            "Jobs with a verdict",
            "none",
            &[(&format!("sum by (owner, rule) (instance_job:slotguard_verdict:owned{CHOSEN})"), "{{owner}} {{rule}}")],
        ),
    ]);
    dashboard("waste", &nodes_and_owners(), &[], panels)
}

fn mounts() -> Value {
    let chosen = r#"{instance=~"$node", mount=~"$mount", owner=~"$owner"}"#;
    let sum = |by: &str, rule: &str| format!("sum by ({by}) (instance_mount_owner:slotguard_{rule}:rate5m{chosen})");
    let by_mount_and_owner =
        |title, unit, rule| graph(title, unit, &[(&sum("mount, owner", rule), "{{owner}} on {{mount}}")]);
    let slow = r#"instance_mount:slotguard_slow:max{instance=~"$node", mount=~"$mount"}"#;
    let by_server = format!(
        "{} * on (instance, mount) group_left (source) ({slow} * 0 + 1)",
        sum("instance, mount, owner", "operations")
    );
    let busiest = format!("sort_desc(topk(20, instance_mount_job:slotguard_operations:worst_rate5m{chosen}))");
    let panels = vec![
        table(
            "Who is hammering each server",
            "operations",
            "ops",
            &format!("sort_desc(sum by (source, mount, owner) ({by_server}))"),
        ),
        table("The jobs with most operations", "operations", "ops", &busiest),
        graph("Nodes on which the mount is slow", "none", &[(&format!("sum by (mount) ({slow})"), "{{mount}}")]),
        by_mount_and_owner("Operations", "ops", "operations"),
        by_mount_and_owner("Bytes read and written", "binBps", "io_bytes"),
        by_mount_and_owner("Threads waiting", "none", "wait_seconds"),
    ];
    let mount = variable("mount", "instance_mount:slotguard_slow:max", "mount", true);
    dashboard("mounts", &[&[mount], &nodes_and_owners()[..]].concat(), &[], panels)
}

fn node_and_owner() -> [Value; 2] {
    [
        variable("node", "slotguard_agent_info", "instance", false),
        variable("owner", r#"slotguard_job_info{instance="$node"}"#, "owner", true),
    ]
}

fn node() -> Value {
    let of = |name: &str, labels: &str| format!(r#"slotguard_{name}{{instance="$node"{labels}}}"#);
    let rate = |name: &str| format!("rate({}[$__rate_interval])", of(name, ""));
    let owned = |query: String| {
        format!("{query} * on (instance, job_id, slot) group_left (owner) {}", of("job_info", r#", owner=~"$owner""#))
    };
    let by_job = |title, unit, query| graph(title, unit, &[(&owned(query), "{{job_id}} {{owner}}")]);
    let panels = vec![
        table("Slots on NUMA nodes", "CPUs", "none", &owned(of("job_numa_cpus", ""))),
        graph("Free CPUs", "none", &[(&of("node_free_cpus", ""), "NUMA node {{node}}")]),
        by_job("Borrowed CPUs", "none", of("job_cpus", r#", kind="borrowed""#)),
        by_job("CPUs in use", "none", rate("job_cpu_seconds_total")),
        by_job("NUMA locality", "percentunit", of("job_numa_locality_ratio", "")),
        graph("Pressure", "percentunit", &[(&of("node_pressure_ratio", ""), "{{resource}}")]),
        graph("Scratch volume", "bytes", &[(&of("node_scratch_bytes", ""), "{{kind}}")]),
        by_job("Scratch in use", "bytes", of("job_disk_usage_bytes", "")),
        graph(
            "File I/O by mount",
            "binBps",
            &[(&format!("sum by (mount, direction) ({})", rate("job_io_bytes_total")), "{{direction}} {{mount}}")],
        ),
        graph("The agent's share of one CPU", "percentunit", &[(&rate("agent_cpu_seconds_total"), "CPU")]),
        graph("The agent's memory", "bytes", &[(&of("agent_memory_bytes", ""), "resident")]),
        graph("Events lost", "ops", &[(&rate("events_lost_total"), "{{probe}}")]),
    ];
    dashboard(
        "node",
        &node_and_owner(),
        &[annotation("Verdicts", &of("job_verdict", ""), "{{job_id}}: {{rule}}")],
        panels,
    )
}

fn job() -> Value {
    let of = |name: &str| format!(r#"slotguard_job_{name}{{instance="$node", job_id="$job"}}"#);
    let rate = |name: &str| format!("rate({}[$__rate_interval])", of(name));
    let panels = vec![
        graph("Tasks", "none", &[(&of("tasks"), "now"), (&of("tasks_peak"), "peak"), (&of("tasks_limit"), "limit")]),
        graph(
            "Scratch",
            "bytes",
            &[
                (&of("disk_usage_bytes"), "in use"),
                (&of("disk_request_bytes"), "request"),
                (&of("disk_limit_bytes"), "limit"),
            ],
        ),
        graph(
            "Memory",
            "bytes",
            &[
                (&of("memory_used_bytes"), "used"),
                (&of("memory_cache_bytes"), "cache"),
                (&of("memory_peak_used_bytes"), "peak used"),
                (&of("memory_request_bytes"), "request"),
            ],
        ),
        graph("CPUs", "none", &[(&rate("cpu_seconds_total"), "in use"), (&of("cpus"), "{{kind}}")]),
        graph("Forks", "ops", &[(&rate("forks_total"), "{{kind}}"), (&rate("forks_refused_total"), "refused")]),
        graph("File I/O", "binBps", &[(&rate("io_bytes_total"), "{{direction}} {{mount}}")]),
        graph("NUMA locality", "percentunit", &[(&of("numa_locality_ratio"), "locality")]),
        graph("Time stalled", "percentunit", &[(&rate("pressure_stalled_seconds_total"), "{{resource}}")]),
        graph("Operations on shared file systems", "ops", &[(&rate("io_operations_total"), "{{mount}}")]),
        graph("Threads waiting for them", "none", &[(&rate("io_wait_seconds_total"), "{{mount}}")]),
        graph("GPU use since its start", "percentunit", &[(&of("gpu_utilization_ratio"), "busy")]),
        graph("OOM kills", "none", &[(&of("oom_kills_total"), "killed")]),
        table("Identity", "runs", "none", &of("info")),
    ];
    let job = variable("job", r#"slotguard_job_info{instance="$node", owner=~"$owner"}"#, "job_id", false);
    let annotations = [
        annotation("Verdicts", &of("verdict"), "{{rule}}"),
        annotation("Evictions", &format!("{} + 1", of("eviction_overdue")), "being evicted"),
    ];
    dashboard("job", &[&node_and_owner()[..], &[job]].concat(), &annotations, panels)
}
