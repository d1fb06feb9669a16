//! The files that an admin gives to Prometheus, Alertmanager and Grafana. The guest tests run them on real servers.

mod grafana;
mod pages;

pub use pages::dashboards;

pub const PROMETHEUS_CONFIG: &str = include_str!("../prometheus.yml");
pub const POOL_PROMETHEUS_CONFIG: &str = include_str!("../prometheus-pool.yml");
pub const ALERTMANAGER_CONFIG: &str = include_str!("../alertmanager.yml");
pub const RULES: &str = include_str!("../rules.yml");
pub const RULE_TESTS: &str = include_str!("../rules.test.yml");

/// The queries of each dashboard, with Grafana's variables left in.
pub fn queries_by_dashboard() -> Vec<(&'static str, Vec<String>)> {
    dashboards().iter().map(|(name, dashboard)| (*name, grafana::queries(dashboard))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_json_files_are_current() {
        for (name, dashboard) in dashboards() {
            let text = std::fs::read_to_string(format!("{}/grafana/{name}.json", env!("CARGO_MANIFEST_DIR"))).unwrap();
            assert!(text == format!("{dashboard:#}\n"), "{name}: run `cargo run -p slotguard-dashboards`");
        }
    }

    #[test]
    fn the_dashboards_of_the_pool_read_only_recording_rules() {
        for query in dashboards()[..4].iter().flat_map(|(_, dashboard)| grafana::queries(dashboard)) {
            assert_eq!(query.matches("slotguard_").count(), query.matches(":slotguard_").count(), "{query}");
        }
    }

    #[test]
    fn every_alert_has_a_runbook_and_tests() {
        let alerts: Vec<_> = RULES.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
        assert_eq!(alerts.len(), 19);
        for alert in alerts {
            assert!(include_str!("../../docs/alerts.md").contains(&format!("### {alert}\n")), "{alert}");
            assert_eq!(RULE_TESTS.matches(&format!("alertname: {alert}")).count(), 2, "{alert}");
        }
    }
}
