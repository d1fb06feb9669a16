//! How many entries each map has room for. None grows faster than the machine's CPUs.

/// An LRU map keeps up to 128 free entries for each CPU, and evicts live ones when the rest run out.
const LRU_ENTRIES_PER_CPU: u32 = 192;

/// `cpus` are those that the kernel could bring online. A ring buffer's size is in bytes, and a power of two.
pub fn of_maps(cpus: u32, max_jobs: u32, counts_growth: bool) -> [(&'static str, u32); 15] {
    let scaled = |each: u32, least: u32| cpus.saturating_mul(each).max(least);
    let lru = scaled(LRU_ENTRIES_PER_CPU, 8192);
    [
        ("JOBS", max_jobs),
        ("GATES", max_jobs),
        ("PAYLOADS", max_jobs),
        ("PROGRAMS", max_jobs),
        ("TRAFFIC", max_jobs),
        ("SCRATCHES", max_jobs.saturating_mul(2)),
        ("VOLUMES", max_jobs.saturating_mul(4).max(1024)),
        ("PROCESSES", scaled(1024, 65_536)),
        ("THREAD_CHARGES", scaled(1024, 32_768)),
        ("ADDRESS_SPACES", scaled(256, 8192)),
        ("REPORTED", lru),
        ("TRAPPED_CALLS", lru),
        ("FILLED", if counts_growth { lru } else { 1 }),
        ("JOB_EVENTS", scaled(1024, 256 << 10).next_power_of_two()),
        ("FILE_EVENTS", scaled(4096, 1 << 20).next_power_of_two()),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn twice_the_cpus_take_twice_the_entries_at_most_and_an_lru_map_outlasts_its_free_lists() {
        for cpus in 1..=512 {
            let (sizes, doubled) = (of_maps(cpus, 8192, true), of_maps(2 * cpus, 8192, true));
            for ((name, size), (_, larger)) in sizes.into_iter().zip(doubled) {
                assert!((size..=2 * size).contains(&larger), "{name} on {cpus} CPUs");
                assert!(
                    !["REPORTED", "TRAPPED_CALLS", "FILLED"].contains(&name) || size - 128 * cpus >= 2048,
                    "{name} on {cpus} CPUs"
                );
            }
        }
    }
}
