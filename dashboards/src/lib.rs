//! Files that an admin gives to Prometheus. The guest tests run them on a real server.

pub const PROMETHEUS_CONFIG: &str = include_str!("../prometheus.yml");
