//! Writes the dashboards' JSON files.

fn main() -> std::io::Result<()> {
    let write = |(name, dashboard): &(_, _)| {
        std::fs::write(format!("{}/grafana/{name}.json", env!("CARGO_MANIFEST_DIR")), format!("{dashboard:#}\n"))
    };
    slotguard_dashboards::dashboards().iter().try_for_each(write)
}
