//! A cgroup's block I/O, with each byte counted once. `io.stat` counts it on a logical volume or an array, and again on
//! each device below.

use std::{collections::BTreeMap, fs, path::Path};

use crate::model::Block;

/// The disks right below each device, by `major:minor`.
#[derive(Debug, Default)]
pub struct Stacks(BTreeMap<String, Vec<String>>);

impl Stacks {
    pub fn totals(&mut self, io_stat: &str) -> Block {
        self.totals_with(io_stat, |device| disks_below(Path::new("/sys/dev/block"), device))
    }

    fn totals_with(&mut self, io_stat: &str, below: impl Fn(&str) -> Vec<String>) -> Block {
        let devices: Vec<(&str, &str)> = io_stat.lines().filter_map(|line| line.split_once(' ')).collect();
        for (device, _) in devices.iter().filter(|_| devices.len() > 1) {
            if !self.0.contains_key(*device) {
                self.0.insert((*device).into(), below(device));
            }
        }
        let total = |key: &str| {
            let bytes = |figures: &str| figures.split(' ').find_map(|word| word.strip_prefix(key)?.parse::<u64>().ok());
            let from_above = |disk: &str| {
                let lies_on_it =
                    |upper: &str| self.0.get(upper).is_some_and(|disks| disks.iter().any(|own| own == disk));
                let uppers = devices.iter().filter(|(upper, _)| lies_on_it(upper));
                uppers.filter_map(|(_, figures)| bytes(figures)).sum::<u64>()
            };
            let own = |(device, figures): &(&str, &str)| Some(bytes(figures)?.saturating_sub(from_above(device)));
            devices.iter().filter_map(own).sum()
        };
        Block { read_bytes: Some(total("rbytes=")), write_bytes: Some(total("wbytes=")) }
    }
}

/// `io.stat` counts a partition's bytes under its disk.
fn disks_below(devices: &Path, device: &str) -> Vec<String> {
    let parts = fs::read_dir(devices.join(device).join("slaves")).into_iter().flatten().flatten();
    let disk =
        |part: &Path| fs::read_to_string(part.join(if part.join("partition").exists() { "../dev" } else { "dev" }));
    parts.filter_map(|part| Some(disk(&part.path()).ok()?.trim().to_owned())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_counts_once_through_any_stack() {
        let below = |device: &str| match device {
            "253:0" => vec!["9:0".into()],
            "9:0" => vec!["8:0".into(), "8:16".into()],
            _ => Vec::new(),
        };
        for (io_stat, written) in [
            ("", 0),
            ("8:0 rbytes=1 xwbytes=9 wbytes=20\n8:16 wbytes=2\n", 22),
            ("253:0 wbytes=10\n9:0 wbytes=10\n8:0 wbytes=10\n8:16 wbytes=10\n", 10),
            ("9:0 wbytes=10\n8:0 wbytes=5\n8:16 wbytes=5\n", 10),
            ("9:0 wbytes=10\n8:0 wbytes=17\n8:16 wbytes=10\n7:0 \n", 17),
        ] {
            assert_eq!(Stacks::default().totals_with(io_stat, below).write_bytes, Some(written), "{io_stat}");
        }
    }

    #[test]
    fn a_partition_stands_for_its_disk() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        ["sda/sda2", "253:0/slaves"].iter().for_each(|path| fs::create_dir_all(at(path)).unwrap());
        for (file, text) in [("sda/dev", "8:0\n"), ("sda/sda2/dev", "8:2\n"), ("sda/sda2/partition", "2\n")] {
            fs::write(at(file), text).unwrap();
        }
        std::os::unix::fs::symlink("../../sda/sda2", at("253:0/slaves/sda2")).unwrap();
        assert_eq!(disks_below(root.path(), "253:0"), ["8:0"]);
    }
}
