//! The name of each file system that the host has mounted.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use super::mounts::{self, Mount};

/// By device. A name lasts until the file system has gone, which can be long after its last mount has.
#[derive(Default)]
pub struct HostMounts(BTreeMap<u32, HostMount>);

pub struct HostMount {
    pub name: String,
    pub is_an_overlay: bool,
    is_mounted: bool,
}

impl HostMounts {
    pub fn get(&self, device: u32) -> Option<&HostMount> {
        self.0.get(&device)
    }

    /// A name only widens while its file system stays mounted, since what has been counted under it can be of a part
    /// that is no longer there.
    pub fn update(&mut self, table: &[Mount]) {
        let mut by_device = BTreeMap::<u32, Vec<&Mount>>::new();
        table.iter().for_each(|mount| by_device.entry(mount.device).or_default().push(mount));
        for (&device, mounts) in &by_device {
            let name = mounts::name_for(mounts);
            let earlier = self.get(device).filter(|known| known.is_mounted).map(|known| Path::new(&known.name));
            let name = earlier.and_then(|earlier| wider(earlier, &name)).unwrap_or(name).to_string_lossy().into_owned();
            self.0.insert(device, HostMount { name, is_an_overlay: mounts[0].kind == "overlay", is_mounted: true });
        }
        self.0.iter_mut().for_each(|(device, known)| known.is_mounted = by_device.contains_key(device));
    }

    /// Forgets a file system that has gone.
    pub fn forget(&mut self, device: u32) {
        self.0.remove(&device);
    }
}

/// The name that is true of both, or `None` if only the later one can be.
fn wider(earlier: &Path, later: &Path) -> Option<PathBuf> {
    let is_a_source = earlier.is_relative();
    is_a_source
        .then(|| earlier.into())
        .or_else(|| mounts::common_part([earlier, later]).filter(|part| part.parent().is_some()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn automounts_of_one_export_keep_a_name_that_is_true_of_all_until_the_file_system_goes() {
        let mut host = HostMounts::default();
        let mut name_with = |mounts: &[(&str, &str)]| {
            let line = |(point, source): &(_, _)| format!("9 1 0:50 / {point} rw - nfs4 server:{source} rw\n");
            host.update(&mounts::parse(mounts.iter().map(line).collect::<String>().as_bytes()));
            host.get(50).unwrap().name.clone()
        };
        let [al, bob, data] = [("/home/al", "/export/al"), ("/home/bob", "/export/bob"), ("/data", "/export/data")];
        assert_eq!([&[al][..], &[al, bob], &[bob], &[]].map(&mut name_with), ["/home/al", "/home", "/home", "/home"]);
        assert_eq!(
            [&[data][..], &[data, al], &[al]].map(&mut name_with),
            ["/data", "server:/export", "server:/export"]
        );
    }
}
