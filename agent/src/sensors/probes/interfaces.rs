//! What the network probe must know of the node's interfaces, in order to count a packet as they do.

use std::{collections::BTreeMap, fs, path::Path};

use slotguard_common::Interface;

/// By index. `root` is `/sys/class/net`.
pub fn list(root: &Path) -> BTreeMap<u32, Interface> {
    let describe = |path: &Path| {
        let number = |file| fs::read_to_string(path.join(file)).ok()?.trim().parse().ok();
        Some((number("ifindex")?, Interface { mtu: number("mtu")?, counts_segments: has_a_wire(path).into() }))
    };
    fs::read_dir(root).into_iter().flatten().flatten().filter_map(|entry| describe(&entry.path())).collect()
}

/// Whether the interface is a network card, or lies on one as a bond or a VLAN does. virtio passes merged packets on whole.
fn has_a_wire(interface: &Path) -> bool {
    if let Ok(driver) = fs::read_link(interface.join("device/driver")) {
        return !driver.ends_with("virtio_net");
    }
    let mut entries = fs::read_dir(interface).into_iter().flatten().flatten();
    entries.any(|entry| entry.file_name().as_encoded_bytes().starts_with(b"lower_") && has_a_wire(&entry.path()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn only_a_card_and_what_lies_on_one_count_segments() {
        let root = tempfile::tempdir().unwrap();
        let interfaces = [
            ("card", "device/driver", "../drivers/mlx5_core"),
            ("virtio", "device/driver", "../drivers/virtio_net"),
            ("bond", "lower_card", "../card"),
            ("vlan", "lower_bond", "../bond"),
            ("bridge", "lower_virtio", "../virtio"),
        ];
        for ((name, link, target), index) in interfaces.into_iter().zip(1..) {
            let folder = root.path().join(name);
            fs::create_dir_all(folder.join("device")).unwrap();
            fs::write(folder.join("ifindex"), format!("{index}\n")).unwrap();
            fs::write(folder.join("mtu"), "9000\n").unwrap();
            symlink(target, folder.join(link)).unwrap();
        }
        let expected = [1, 0, 1, 1, 0].map(|counts_segments| Interface { mtu: 9000, counts_segments });
        assert_eq!(list(root.path()), (1..).zip(expected).collect());
    }
}
