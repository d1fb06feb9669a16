//! Reads mount tables, to put a name to a device number.

use std::{
    ffi::OsString,
    fmt::Display,
    fs::File,
    io::Read,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

/// A job with a mount namespace of its own decides how long its table is.
const MAX_TABLE_BYTES: u64 = 4 << 20;

#[derive(Debug, PartialEq)]
pub struct Mount {
    pub id: u64,
    /// The kernel's own numbering, as the probes report it.
    pub device: u32,
    /// The directory of the file system that is mounted here.
    pub root: PathBuf,
    pub point: PathBuf,
    pub kind: String,
    pub source: PathBuf,
    /// The writable layer, if the mount is an overlay.
    pub upper_layer: Option<PathBuf>,
}

/// The kinds that have no disk and no server, and those on disks whose device numbers do not show it.
const LOCAL_KINDS: [&str; 33] = [
    "autofs",
    "bcachefs",
    "binder",
    "binfmt_misc",
    "bpf",
    "btrfs",
    "cgroup",
    "cgroup2",
    "configfs",
    "debugfs",
    "devpts",
    "devtmpfs",
    "efivarfs",
    "erofs",
    "fusectl",
    "hugetlbfs",
    "mqueue",
    "nfsd",
    "nsfs",
    "overlay",
    "pidfs",
    "proc",
    "pstore",
    "ramfs",
    "resctrl",
    "rootfs",
    "rpc_pipefs",
    "securityfs",
    "selinuxfs",
    "sysfs",
    "tmpfs",
    "tracefs",
    "zfs",
];
/// The kinds of file system that have a server or peers although they have a block device.
const SHARED_ON_A_DEVICE: [&str; 4] = ["fuseblk", "gfs2", "gpfs", "ocfs2"];

impl Mount {
    /// `fuse` for `fuse.sshfs`.
    pub fn main_kind(&self) -> &str {
        self.kind.split('.').next().unwrap_or_default()
    }

    /// A network or FUSE file system. It goes by what is local, so that one which nobody has thought of counts too.
    pub fn is_shared(&self) -> bool {
        let kind = self.main_kind();
        // Lustre makes up a device number from its server's name.
        let has_a_disk = self.device >> 20 != 0 && self.source.starts_with("/");
        SHARED_ON_A_DEVICE.contains(&kind) || !(has_a_disk || LOCAL_KINDS.contains(&kind))
    }
}

/// The mounts that a process sees; `self` is the agent.
pub fn of(process: impl Display) -> Vec<Mount> {
    let mut table = Vec::new();
    match File::open(format!("/proc/{process}/mountinfo"))
        .and_then(|file| file.take(MAX_TABLE_BYTES).read_to_end(&mut table))
    {
        Ok(_) => parse(&table),
        Err(_) => Vec::new(),
    }
}

/// A name that is true of all these mounts of one file system: where the whole of it is mounted, or else the folder that
/// holds its parts, or else their source. Automounts from one export are such parts.
pub fn name_for(mounts: &[&Mount]) -> PathBuf {
    // NFS gives the part in its source, and other kinds in their root.
    let part = |mount: &Mount| mount.source.join(mount.root.strip_prefix("/").unwrap_or(&mount.root));
    let parts: Vec<PathBuf> = mounts.iter().map(|mount| part(mount)).collect();
    let Some(whole) = common_part(parts.iter().map(PathBuf::as_path)) else { return PathBuf::new() };
    let of_the_whole = mounts.iter().zip(&parts).filter(|(_, part)| **part == whole).map(|(mount, _)| &mount.point);
    let holds_them = |folder: &PathBuf| folder.parent().is_some() || mounts.iter().any(|mount| mount.point == *folder);
    let folder = || common_part(mounts.iter().map(|mount| &*mount.point)).filter(holds_them);
    let source = || Some(whole.clone()).filter(|source| !source.as_os_str().is_empty());
    let name = of_the_whole.min_by_key(|point| point.as_os_str().len()).cloned().or_else(folder).or_else(source);
    name.unwrap_or_else(|| mounts[0].point.clone())
}

/// The longest path with which they all start, which may be empty. `None` if there are none.
pub fn common_part<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Option<PathBuf> {
    let common = |a: &'a Path, b: &Path| a.ancestors().find(|part| b.starts_with(part)).unwrap_or(Path::new(""));
    paths.into_iter().reduce(|a, b| common(a, b)).map(PathBuf::from)
}

/// The name that [`name_for`] gives, if the table has that device.
pub fn name_of(table: &[Mount], device: u32) -> Option<String> {
    let mounts: Vec<_> = table.iter().filter(|mount| mount.device == device).collect();
    (!mounts.is_empty()).then(|| name_for(&mounts).to_string_lossy().into_owned())
}

pub fn device_of(status: &rustix::fs::Statx) -> u32 {
    device(status.stx_dev_major, status.stx_dev_minor)
}

/// The file system mounted at exactly this path. It asks no server, so a dead one cannot block it.
pub fn device_at(mounts: &[Mount], point: &Path) -> Option<u32> {
    mounts.iter().rfind(|mount| mount.point == point).filter(|mount| mount.kind != "autofs").map(|mount| mount.device)
}

/// The path within its file system of what is seen at `path` through that mount.
pub fn inner_path(mounts: &[Mount], mount_id: u64, path: &Path) -> Option<PathBuf> {
    let mount = mounts.iter().find(|mount| mount.id == mount_id)?;
    Some(mount.root.join(path.strip_prefix(&mount.point).unwrap_or(Path::new(""))))
}

pub fn device(major: u32, minor: u32) -> u32 {
    major << 20 | minor
}

pub fn device_label(device: u32) -> String {
    format!("{}:{}", device >> 20, device & 0xf_ffff)
}

pub(super) fn parse(table: &[u8]) -> Vec<Mount> {
    let mount = |line: &[u8]| {
        let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
        let text = |index: usize| str::from_utf8(fields.get(index)?).ok();
        let (major, minor) = text(2)?.split_once(':')?;
        let separator = fields.iter().position(|field| field == b"-")?;
        let mut options = fields.last()?.split(|&byte| byte == b',');
        Some(Mount {
            id: text(0)?.parse().ok()?,
            device: device(major.parse().ok()?, minor.parse().ok()?),
            root: unescape(fields.get(3)?),
            point: unescape(fields.get(4)?),
            kind: text(separator + 1)?.to_owned(),
            source: unescape(fields.get(separator + 2)?),
            upper_layer: options.find_map(|option| option.strip_prefix(b"upperdir=")).map(unescape),
        })
    };
    table.split(|&byte| byte == b'\n').filter_map(mount).collect()
}

/// The kernel writes white space and backslashes as three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        path.push(digits.iter().fold(0, |byte, digit| byte << 3 | (digit & 7)));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn names_a_device_by_its_whole_mount() {
        let mounts = parse(
            b"30 1 8:1 /execute/dir_7/tmp /tmp rw master:1 - ext4 /dev/sda1 rw\n\
              31 1 8:1 / /mnt/my\\040disk rw - ext4 /dev/sda1 rw\n\
              32 1 0:40 / /\xff rw - tmpfs none rw\n",
        );
        let names = [8 << 20 | 1, 40, 41].map(|device| name_of(&mounts, device));
        assert_eq!(names.each_ref().map(Option::as_deref), [Some("/mnt/my disk"), Some("/\u{fffd}"), None]);
        assert_eq!(inner_path(&mounts, 30, Path::new("/tmp/a")), Some("/execute/dir_7/tmp/a".into()));
        assert_eq!(["/tmp/", "/tmp/a"].map(|path| device_at(&mounts, Path::new(path))), [Some(device(8, 1)), None]);
    }

    #[test]
    fn what_has_a_server_is_shared_whatever_its_kind() {
        for (device, kind_and_source, is_shared) in [
            ("0:51", "nfs4 home:/export", true),
            ("0:52", "fuse cvmfs2", true),
            ("0:53", "fuse.bindfs /srv/data", true),
            ("0:54", "ceph 10.0.0.1:6789:/", true),
            ("2445:61106", "lustre 10.0.0.2@o2ib:/work", true),
            ("152:1", "gpfs /dev/gpfs0", true),
            ("0:55", "newfs somewhere", true),
            ("8:1", "ext4 /dev/sda1", false),
            ("7:0", "squashfs /dev/loop0", false),
            ("0:33", "btrfs /dev/sda2", false),
            ("0:34", "autofs auto.home", false),
            ("0:35", "tmpfs none", false),
        ] {
            let mounts = parse(format!("1 1 {device} / /a rw - {kind_and_source} rw").as_bytes());
            assert_eq!(mounts[0].is_shared(), is_shared, "{kind_and_source}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_mount_point_comes_back_whole(name in prop::collection::vec(1_u8.., 0..30)) {
            let mut line = b"1 1 0:1 / /".to_vec();
            for &byte in &name {
                if b" \t\n\\".contains(&byte) { line.extend(format!("\\{byte:03o}").bytes()) } else { line.push(byte) }
            }
            line.extend(b" rw - tmpfs none rw");
            let mounts = parse(&line);
            prop_assert_eq!(&mounts[0].point.as_os_str().as_encoded_bytes()[1..], name);
        }
    }

    #[test]
    fn subvolumes_are_named_by_the_mount_that_holds_the_others_or_else_by_their_disk() {
        let mounts = parse(
            b"1 0 0:30 /@ / rw - btrfs /dev/sda2 rw\n2 1 0:30 /@home /home rw - btrfs /dev/sda2 rw\n\
            3 1 0:31 /a /a rw - btrfs /dev/sdb rw\n4 1 0:31 /b /b rw - btrfs /dev/sdb rw\n",
        );
        assert_eq!([30, 31].map(|device| name_of(&mounts, device).unwrap()), ["/", "/dev/sdb"]);
    }
}
