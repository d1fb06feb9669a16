//! The parts of Grafana's JSON that the dashboards use.

use serde_json::{Value, json};

const PANELS_IN_A_ROW: usize = 3;
const HEIGHT: usize = 8;
const TO_NODE: &str = "/d/slotguard-node?${datasource:queryparam}&${__url_time_range}&var-node=";
const TO_JOB: &str = "/d/slotguard-job?${datasource:queryparam}&${__url_time_range}&var-node=";

fn source() -> Value {
    json!({"type": "prometheus", "uid": "${datasource}"})
}

/// `lines` are queries with their legends.
pub fn graph(title: &str, unit: &str, lines: &[(&str, &str)]) -> Value {
    let target = |((query, legend), id): (&(&str, &str), char)| json!({"refId": id, "datasource": source(), "expr": query, "legendFormat": legend});
    let by_job = lines.iter().any(|(_, legend)| legend.contains("job_id"));
    let link = json!({"title": "This job", "url": format!("{TO_JOB}${{__field.labels.instance}}&var-job=${{__field.labels.job_id}}")});
    json!({
        "type": "timeseries",
        "title": title,
        "targets": lines.iter().zip('A'..).map(target).collect::<Vec<_>>(),
        "fieldConfig": {"defaults": {"unit": unit, "min": 0, "links": Vec::from_iter(by_job.then_some(link))}, "overrides": []},
    })
}

/// The values now, largest first, under the heading `column`.
pub fn table(title: &str, column: &str, unit: &str, query: &str) -> Value {
    let link = |field: &str, title: &str, url: String| json!({"matcher": {"id": "byName", "options": field}, "properties": [{"id": "links", "value": [{"title": title, "url": url}]}]});
    let overrides = [
        link("instance", "This node", format!("{TO_NODE}${{__data.fields.instance}}")),
        link("job_id", "This job", format!("{TO_JOB}${{__data.fields.instance}}&var-job=${{__data.fields.job_id}}")),
        json!({"matcher": {"id": "byName", "options": column}, "properties": [{"id": "unit", "value": unit}]}),
    ];
    let columns =
        json!({"excludeByName": {"Time": true, "__name__": true, "job": true}, "renameByName": {"Value": column}});
    json!({
        "type": "table",
        "title": title,
        "targets": [{"refId": "A", "datasource": source(), "expr": query, "instant": true, "format": "table"}],
        "transformations": [{"id": "organize", "options": columns}],
        "fieldConfig": {"defaults": {"noValue": "none"}, "overrides": overrides},
    })
}

pub fn variable(name: &str, series: &str, label: &str, takes_many: bool) -> Value {
    json!({
        "type": "query", "name": name, "datasource": source(), "query": format!("label_values({series}, {label})"),
        "refresh": 2, "sort": 1, "multi": takes_many, "includeAll": takes_many, "allValue": ".*",
    })
}

pub fn annotation(name: &str, query: &str, title: &str) -> Value {
    json!({"name": name, "datasource": source(), "enable": true, "iconColor": "red", "expr": query, "titleFormat": title, "step": "15s"})
}

pub fn dashboard(name: &str, variables: &[Value], annotations: &[Value], mut panels: Vec<Value>) -> Value {
    let width = 24 / PANELS_IN_A_ROW;
    for (index, panel) in panels.iter_mut().enumerate() {
        (panel["id"], panel["datasource"]) = ((index + 1).into(), source());
        panel["gridPos"] = json!({"x": index % PANELS_IN_A_ROW * width, "y": index / PANELS_IN_A_ROW * HEIGHT, "w": width, "h": HEIGHT});
    }
    let choice = json!({"type": "datasource", "name": "datasource", "label": "data source", "query": "prometheus"});
    let siblings = json!({
        "title": "slotguard", "type": "dashboards", "tags": ["slotguard"], "icon": "dashboard", "tooltip": "",
        "asDropdown": false, "targetBlank": false, "includeVars": false, "keepTime": true,
    });
    json!({
        "uid": format!("slotguard-{name}"), "title": format!("slotguard {name}"), "tags": ["slotguard"], "schemaVersion": 39,
        "time": {"from": "now-6h", "to": "now"}, "refresh": "1m", "graphTooltip": 1, "links": [siblings],
        "templating": {"list": ([&[choice], variables].concat())}, "annotations": {"list": annotations}, "panels": panels,
    })
}

pub fn queries(dashboard: &Value) -> Vec<String> {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let targets = list(&dashboard["panels"]).into_iter().flat_map(|panel| list(&panel["targets"]));
    targets
        .chain(list(&dashboard["annotations"]["list"]))
        .filter_map(|target| target["expr"].as_str().map(String::from))
        .collect()
}
