//! Reads one cgroup's files. A file that is absent or malformed gives no value.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
    time::Duration,
};

use crate::model::{CgroupId, IdSet, Load, Occupancy};

/// A job can make any number of sub-cgroups; a listing that need not be whole visits no more than this.
const MAX_SUB_CGROUPS: usize = 4096;

/// A held directory. A slot's path passes to its next job, but this handle never does.
#[derive(Debug)]
pub struct Cgroup {
    directory: File,
    pub id: CgroupId,
    pub path: String,
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

impl Cgroup {
    pub(super) fn open(directory: &Path, path: &str) -> io::Result<Self> {
        let directory = File::open(directory)?;
        Ok(Self { id: CgroupId(directory.metadata()?.ino()), directory, path: path.to_owned() })
    }

    /// A path that goes through the handle.
    pub fn held_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.directory.as_raw_fd()).into()
    }

    pub fn read(&self, file: &str) -> Option<String> {
        use rustix::fs::{Mode, OFlags, openat};
        let file = openat(&self.directory, file, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
        let (mut file, mut bytes) = (File::from(file), Vec::with_capacity(4096));
        // The kernel hands over about a page at a time, so much less than that is the whole file.
        if rustix::io::read(&file, rustix::buffer::spare_capacity(&mut bytes)).ok()? > 2048 {
            file.read_to_end(&mut bytes).ok()?;
        }
        String::from_utf8(bytes).ok()
    }

    /// A file with one number. `max` gives no value.
    pub fn number(&self, file: &str) -> Option<u64> {
        self.read(file)?.trim().parse().ok()
    }

    /// A file with `key value` lines.
    pub fn keyed<const N: usize>(&self, file: &str, keys: [&str; N]) -> [Option<u64>; N] {
        let text = self.read(file).unwrap_or_default();
        keys.map(|key| text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok()))
    }

    pub fn occupancy(&self) -> Occupancy {
        occupancy(self.keyed("cgroup.events", ["populated"])[0])
    }

    /// `None` where the kernel keeps no pressure figures.
    pub fn load(&self, at: Duration) -> Option<Load> {
        Some(Load { at, cpu_seconds: self.cpu_seconds()?, stalled_seconds: self.stalled_seconds("cpu.pressure")[0]? })
    }

    pub fn cpu_seconds(&self) -> Option<f64> {
        self.keyed("cpu.stat", ["usage_usec"])[0].map(|microseconds| microseconds as f64 / 1e6)
    }

    /// The seconds in which some task waited, and those in which all did.
    pub fn stalled_seconds(&self, file: &str) -> [Option<f64>; 2] {
        let text = self.read(file).unwrap_or_default();
        ["some ", "full "].map(|kind| {
            let line = text.lines().find(|line| line.starts_with(kind))?;
            Some(line.rsplit_once("total=")?.1.parse::<u64>().ok()? as f64 / 1e6)
        })
    }

    /// The lines of `memory.numa_stat` with these keys, each indexed by node. It has all that `memory.stat` would tell.
    pub fn by_node<const N: usize>(&self, keys: [&str; N]) -> Option<[Vec<u64>; N]> {
        let (text, mut lines) = (self.read("memory.numa_stat")?, [const { Vec::new() }; N]);
        for (key, line) in text.lines().filter_map(|line| line.split_once(' ')) {
            let Some(amounts) = keys.iter().position(|wanted| *wanted == key).map(|index| &mut lines[index]) else {
                continue;
            };
            for (node, amount) in assignments(line) {
                let Some(node) = node.strip_prefix('N').and_then(|node| node.parse::<usize>().ok()) else { continue };
                amounts.resize(amounts.len().max(node + 1), 0);
                amounts[node] = amount;
            }
        }
        Some(lines)
    }

    /// `cpus` or `mems`, from the nearest cgroup that has the cpuset controller.
    pub fn effective(&self, resource: &str) -> Option<IdSet> {
        self.effective_from(0, resource)
    }

    /// The most that a cpuset could give it.
    pub fn allowed(&self, resource: &str) -> Option<IdSet> {
        self.effective_from(1, resource)
    }

    fn effective_from(&self, levels_up: usize, resource: &str) -> Option<IdSet> {
        (levels_up..=self.path.matches('/').count())
            .find_map(|up| self.read(&format!("{}cpuset.{resource}.effective", "../".repeat(up))))?
            .parse()
            .ok()
    }

    /// This cgroup's directory and those below it, parents first. The job decides how long this and what follows take.
    fn directories(&self) -> Vec<PathBuf> {
        let mut directories = vec![self.held_path()];
        let mut visited = 0;
        while let Some(directory) = directories.get(visited) {
            let entries = fs::read_dir(directory).into_iter().flatten().flatten();
            let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
            directories.extend(children.map(|entry| entry.path()).take(MAX_SUB_CGROUPS - directories.len()));
            visited += 1;
        }
        directories
    }

    /// Each sub-cgroup is opened only when the iterator reaches it.
    pub fn sub_cgroups(&self) -> impl Iterator<Item = Self> {
        self.directories().into_iter().skip(1).filter_map(|directory| {
            let below = directory.strip_prefix(self.held_path()).ok()?;
            Self::open(&directory, &format!("{}/{}", self.path, below.display())).ok()
        })
    }

    /// Visits this cgroup and every one below it, each after those below it, and with a path to it through its parent.
    /// It fails rather than leave one out. The job decides how long it takes.
    pub fn visit_all(&self, mut visit: impl FnMut(&Self, Option<&Path>) -> io::Result<()>) -> io::Result<()> {
        // Each is opened through its parent, since a job can nest them deeper than a path reaches.
        let (mut names, mut opened) = (vec![self.children()?], Vec::<(Self, PathBuf)>::new());
        while let Some(siblings) = names.last_mut() {
            match siblings.pop() {
                Some(path) => match Self::open(&path, "") {
                    Err(error) if has_gone(&error) => {}
                    child => {
                        let child = child?;
                        names.push(child.children()?);
                        opened.push((child, path));
                    }
                },
                None => {
                    names.pop();
                    match opened.pop() {
                        Some((child, path)) => visit(&child, Some(&path))?,
                        None => visit(self, None)?,
                    }
                }
            }
        }
        Ok(())
    }

    fn children(&self) -> io::Result<Vec<PathBuf>> {
        let list = || fs::read_dir(self.held_path())?.collect::<io::Result<Vec<_>>>();
        let entries = list().or_else(|error| if has_gone(&error) { Ok(Vec::new()) } else { Err(error) })?;
        Ok(entries
            .into_iter()
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .map(|entry| entry.path())
            .collect())
    }

    /// The same list as [`Self::processes`], but whole or not at all.
    pub fn every_process(&self) -> io::Result<Vec<i32>> {
        let mut processes = Vec::new();
        self.visit_all(|cgroup, _| {
            match fs::read_to_string(cgroup.held_path().join("cgroup.procs")) {
                Err(error) if has_gone(&error) || error.raw_os_error() == Some(libc::EOPNOTSUPP) => {}
                list => processes.extend(list?.lines().filter_map(|id| id.parse::<i32>().ok())),
            }
            Ok(())
        })?;
        Ok(processes)
    }

    /// Sub-cgroups included. A threaded sub-cgroup's processes are listed by its parent.
    pub fn processes(&self) -> Vec<i32> {
        self.members("cgroup.procs")
    }

    pub fn threads(&self) -> Vec<i32> {
        self.members("cgroup.threads")
    }

    /// One of each process. `/proc` shows no files, memory or mounts for a main thread that has exited before the rest.
    pub fn living_threads(&self) -> Vec<i32> {
        let is_alive = |thread: &i32| fs::read_link(format!("/proc/{thread}/cwd")).is_ok();
        let of_process = |pid: i32| {
            let others = || fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
            let other = || others().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).find(is_alive);
            Some(pid).filter(is_alive).or_else(other).unwrap_or(pid)
        };
        self.processes().into_iter().map(of_process).collect()
    }

    /// Whether some thread has pinned itself to a part of the job's CPUs.
    pub fn has_narrowed_its_affinity(&self) -> bool {
        let cpus = self.effective("cpus").unwrap_or_default();
        let affinity = |thread| rustix::thread::sched_getaffinity(Some(rustix::process::Pid::from_raw(thread)?)).ok();
        self.threads().into_iter().filter_map(affinity).any(|mask| (mask.count() as usize) < cpus.len())
    }

    fn members(&self, file: &str) -> Vec<i32> {
        let lists =
            self.directories().into_iter().filter_map(|directory| fs::read_to_string(directory.join(file)).ok());
        lists.flat_map(|list| list.lines().filter_map(|id| id.parse().ok()).collect::<Vec<_>>()).collect()
    }
}

/// Whether the error says that the cgroup was removed while it was read.
fn has_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV))
}

/// `populated` is the key of that name in `cgroup.events`.
pub(super) fn occupancy(populated: Option<u64>) -> Occupancy {
    populated
        .map_or(Occupancy::Removed, |populated| if populated == 1 { Occupancy::Populated } else { Occupancy::Empty })
}

/// The `key=number` words of a text.
fn assignments(text: &str) -> impl Iterator<Item = (&str, u64)> {
    text.split_whitespace().filter_map(|word| {
        let (key, value) = word.split_once('=')?;
        Some((key, value.parse().ok()?))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::sensors::CgroupTree;

    fn cgroup_with(files: &[(&str, &str)]) -> (tempfile::TempDir, Cgroup) {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("job/sub")).unwrap();
        for (name, text) in files {
            fs::write(root.path().join("job").join(name), text).unwrap();
        }
        let cgroup = CgroupTree::at(root.path()).open("/job").unwrap();
        (root, cgroup)
    }

    #[test]
    fn reads_the_kernels_formats() {
        let (_root, cgroup) = cgroup_with(&[
            ("cpu.stat", "usage_usec 2500000\nuser_usec 1\n"),
            ("io.pressure", "some avg10=0.10 total=500000\nfull avg10=0.00 total=7\n"),
            ("memory.numa_stat", "anon N0=1 N2=2\nfile N0=99 N2=99\nfile_mapped N0=10 N2=20\nanon_thp N0=7 N2=7\n"),
            ("../cpuset.cpus.effective", "0-3\n"),
            ("cgroup.procs", "7\n"),
            ("sub/cgroup.procs", "8\n9\n"),
        ]);
        assert_eq!(cgroup.cpu_seconds(), Some(2.5));
        assert_eq!(cgroup.stalled_seconds("io.pressure"), [Some(0.5), Some(7e-6)]);
        assert_eq!(cgroup.by_node(["anon", "file_mapped"]), Some([vec![1, 0, 2], vec![10, 0, 20]]));
        assert_eq!(cgroup.effective("cpus").unwrap().to_string(), "0-3");
        assert_eq!(cgroup.processes(), [7, 8, 9]);
    }

    #[test]
    fn absent_and_malformed_files_are_unknown() {
        let (_root, cgroup) = cgroup_with(&[("pids.max", "max\n"), ("cpu.stat", "usage_usec many\n")]);
        assert_eq!(cgroup.number("pids.max"), None);
        assert_eq!(cgroup.cpu_seconds(), None);
        assert_eq!(cgroup.occupancy(), Occupancy::Removed);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn keys_that_a_later_kernel_adds_change_no_reading(more in "[a-z_]{1,8}", wanted: u32, other: u32) {
            let (_root, cgroup) = cgroup_with(&[
                ("cpu.stat", &format!("usage_usec{more} {other}\n{more}usage_usec {other}\nusage_usec {wanted}\n")),
                ("memory.numa_stat", &format!("anon{more} N0={other}\nanon N1={wanted}\n")),
            ]);
            prop_assert_eq!(cgroup.keyed("cpu.stat", ["usage_usec"]), [Some(wanted.into())]);
            prop_assert_eq!(cgroup.by_node(["anon", "file_mapped"]), Some([vec![0, wanted.into()], vec![]]));
        }
    }

    #[test]
    fn a_handle_does_not_follow_its_path_to_the_next_job() {
        let (root, cgroup) = cgroup_with(&[("pids.current", "1\n")]);
        fs::remove_dir_all(root.path().join("job")).unwrap();
        fs::create_dir(root.path().join("job")).unwrap();
        fs::write(root.path().join("job/pids.current"), "2\n").unwrap();
        assert_eq!(cgroup.number("pids.current"), None);
    }

    #[test]
    fn every_process_is_found_below_more_and_deeper_sub_cgroups_than_a_listing_visits() {
        let root = tempfile::tempdir().unwrap();
        let job = Cgroup::open(root.path(), "/job").unwrap();
        let add = |parent: &Cgroup, pid: usize| {
            let directory = parent.held_path().join(format!("{pid:0200}"));
            fs::create_dir(&directory).unwrap();
            fs::write(directory.join("cgroup.procs"), pid.to_string()).unwrap();
            Cgroup::open(&directory, "").unwrap()
        };
        (0..MAX_SUB_CGROUPS).for_each(|pid| drop(add(&job, pid)));
        (1..30).fold(add(&job, MAX_SUB_CGROUPS), |parent, depth| add(&parent, MAX_SUB_CGROUPS + depth));
        let mut found = job.every_process().unwrap();
        found.sort_unstable();
        assert!(found.into_iter().eq(0..MAX_SUB_CGROUPS as i32 + 30));
    }
}
