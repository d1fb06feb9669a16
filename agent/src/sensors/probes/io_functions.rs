//! The functions through which each kind of file system reads and writes.

use super::btf::Btf;

const OWN_READ: &str = "own_read";
const OWN_WRITTEN: &str = "own_written";
pub const PROGRAMS: [&str; 5] = [OWN_READ, OWN_WRITTEN, "generic_read", "generic_written", "fuse_asked"];

/// A kernel function that reads or writes. Every such function takes two arguments.
#[derive(Clone, Copy)]
pub struct Function {
    pub name: &'static str,
    /// Where it is, unless that is built in.
    pub module: &'static str,
    pub program: &'static str,
}

/// `is_simple` in the probes lists the kinds that these serve.
const GENERIC_READ: Function = Function { name: "generic_file_read_iter", module: "", program: "generic_read" };
const GENERIC_WRITE: Function = Function { name: "generic_file_write_iter", module: "", program: "generic_written" };

/// The kinds of file system that hold no files of a job's.
pub const WITHOUT_FILES: [&str; 27] = [
    "autofs",
    "bdev",
    "binder",
    "binfmt_misc",
    "bpf",
    "cgroup",
    "cgroup2",
    "configfs",
    "cpuset",
    "debugfs",
    "devpts",
    "efivarfs",
    "fusectl",
    "mqueue",
    "nfsd",
    "nsfs",
    "pidfs",
    "pipefs",
    "proc",
    "pstore",
    "resctrl",
    "rpc_pipefs",
    "securityfs",
    "selinuxfs",
    "sockfs",
    "sysfs",
    "tracefs",
];

/// ext4, NFS and FUSE call its read function from theirs, and pay for a hook there.
pub fn is_simple(kind: &str) -> bool {
    ["ramfs", "vfat", "msdos", "squashfs", "iso9660"].contains(&kind)
}

/// `None` for a kind that only the general hooks can count.
pub fn of(kind: &str, kernel: &Btf) -> Option<Vec<Function>> {
    let own = |module, read, write| {
        vec![Function { name: read, module, program: OWN_READ }, Function { name: write, module, program: OWN_WRITTEN }]
    };
    let read = |name| Function { name, module: "", program: OWN_READ };
    Some(match kind {
        "ext3" | "ext4" => own("ext4", "ext4_file_read_iter", "ext4_file_write_iter"),
        "xfs" => own("xfs", "xfs_file_read_iter", "xfs_file_write_iter"),
        "btrfs" => own("btrfs", "btrfs_file_read_iter", "btrfs_file_write_iter"),
        "overlay" => own("overlay", "ovl_read_iter", "ovl_write_iter"),
        "nfs" | "nfs4" => own("nfs", "nfs_file_read", "nfs_file_write"),
        "ceph" => own("ceph", "ceph_read_iter", "ceph_write_iter"),
        "9p" => own("9p", "v9fs_file_read_iter", "v9fs_file_write_iter"),
        "fuse" | "fuseblk" | "virtiofs" => {
            let requests = Function { name: "fuse_dev_read", module: "fuse", program: "fuse_asked" };
            [own("fuse", "fuse_file_read_iter", "fuse_file_write_iter"), vec![requests]].concat()
        }
        // Before Linux 6.5. A kernel that merely calls its write function by another name must not come here.
        "tmpfs" | "devtmpfs" if kernel.function_id("shmem_file_splice_read").is_none() => {
            vec![read("shmem_file_read_iter"), GENERIC_WRITE]
        }
        "tmpfs" | "devtmpfs" => own("", "shmem_file_read_iter", "shmem_file_write_iter"),
        "hugetlbfs" => vec![read("hugetlbfs_read_iter")],
        _ if is_simple(kind) => vec![GENERIC_READ, GENERIC_WRITE],
        _ => return None,
    })
}
