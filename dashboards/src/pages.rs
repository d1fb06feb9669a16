//! What each dashboard shows.

use serde_json::Value;

use crate::grafana::{annotation, dashboard, graph, table, variable};

pub fn dashboards() -> [(&'static str, Value); 3] {
    [("pool", pool()), ("node", node()), ("job", job())]
}

fn pool() -> Value {
    let chosen = r#"{instance=~"$node", owner=~"$owner"}"#;
    let worst = |rule: &str| format!("sort_desc(topk(10, instance_job:slotguard_{rule}{chosen}))");
    let by_owner = |title, unit, rule: &str| {
        graph(title, unit, &[(&format!("sum by (owner) (instance_owner:slotguard_{rule}{chosen})"), "{{owner}}")])
    };
    let actions = |mode: &str| {
        format!(
            r#"sort_desc(sum by (rule, action) (instance_rule:slotguard_actions:since_boot{{instance=~"$node", mode="{mode}"}}))"#
        )
    };
    let jobs = "instance_owner:slotguard_jobs:count";
    let panels = vec![
        table("Verdicts now", "verdicts", "none", &format!("instance_job:slotguard_verdict:owned{chosen}")),
        table("What watch mode would have done, since each node's boot", "jobs", "none", &actions("watch")),
        table("What was done, since each node's boot", "jobs", "none", &actions("enforce")),
        table("Most forks", "forks", "ops", &worst("forks:worst_rate5m")),
        table("Most file I/O", "I/O", "binBps", &worst("io_bytes:worst_rate5m")),
        table("Most disk against request", "used", "percentunit", &worst("disk_to_request:worst")),
        table(
            "Poorest NUMA locality",
            "locality",
            "percentunit",
            &format!("sort(bottomk(10, instance_job:slotguard_locality:worst{chosen}))"),
        ),
        table("Nodes with a probe down", "down", "none", r#"instance_probe:slotguard_probe:down{instance=~"$node"}"#),
        by_owner("Jobs by owner", "none", "jobs:count"),
        by_owner("CPUs in use by owner", "none", "cpu_seconds:rate5m"),
        by_owner("File I/O by owner", "binBps", "io_bytes:rate5m"),
        by_owner("Scratch in use by owner", "bytes", "disk_usage_bytes:sum"),
    ];
    dashboard(
        "pool",
        &[variable("node", "slotguard_agent_info", "instance", true), variable("owner", jobs, "owner", true)],
        &[],
        panels,
    )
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
            "Memory, with page cache",
            "bytes",
            &[(&of("memory_bytes"), "in use"), (&of("memory_request_bytes"), "request")],
        ),
        graph("CPUs", "none", &[(&rate("cpu_seconds_total"), "in use"), (&of("cpus"), "{{kind}}")]),
        graph("Forks", "ops", &[(&rate("forks_total"), "{{kind}}"), (&rate("forks_refused_total"), "refused")]),
        graph("File I/O", "binBps", &[(&rate("io_bytes_total"), "{{direction}} {{mount}}")]),
        graph("NUMA locality", "percentunit", &[(&of("numa_locality_ratio"), "locality")]),
        graph("Time stalled", "percentunit", &[(&rate("pressure_stalled_seconds_total"), "{{resource}}")]),
        table("Identity", "runs", "none", &of("info")),
    ];
    let job = variable("job", r#"slotguard_job_info{instance="$node", owner=~"$owner"}"#, "job_id", false);
    let annotations = [
        annotation("Verdicts", &of("verdict"), "{{rule}}"),
        annotation("Evictions", &format!("{} + 1", of("eviction_overdue")), "being evicted"),
    ];
    dashboard("job", &[&node_and_owner()[..], &[job]].concat(), &annotations, panels)
}
