//! Opens, for root, the paths that an admin names in places where a job may have been.
//!
//! A link is followed only if nobody but root can have put it there, or if it leads to a directory that the link's
//! owner owns. Each step is taken from a held directory, so nothing can be swapped in between.

use std::{
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, Write},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::ffi::OsStringExt,
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use rustix::{
    fs::{self, AtFlags, CWD, FileType, Gid, Mode, OFlags, Stat, Uid},
    io::Errno,
};

const MAX_LINKS: usize = 40;
const PLACE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// A file to write, which replaces whatever a job has planted under its name.
pub struct Output {
    pub file: File,
    directory: OwnedFd,
    name: OsString,
    /// The file is neither a device nor a pipe.
    is_regular: bool,
}

impl Output {
    pub fn create(path: &Path) -> Result<Self> {
        Self::create_from(CWD, path, MAX_LINKS).with_context(|| format!("cannot write {}", path.display()))
    }

    fn create_from(start: impl AsFd, path: &Path, links: usize) -> Result<Self> {
        let name = path.file_name().context("it names no file")?;
        let directory = walk(start, path.parent().unwrap_or(path), links, None)?;
        let flags = OFlags::WRONLY | OFlags::TRUNC | OFlags::CLOEXEC;
        let opened = match Entry::find(&directory, name)? {
            None => create_new(&directory, name)?,
            Some(entry) if entry.is_the_kernels => fs::openat(&directory, name, flags, Mode::empty())?,
            Some(entry) if entry.kind == FileType::Symlink && entry.is_trusted => {
                return Self::create_from(&directory, &entry.target(links)?, links - 1);
            }
            Some(entry) if entry.is_trusted || (entry.kind == FileType::RegularFile && entry.status.st_nlink == 1) => {
                fs::open(held_path(&entry.place), flags, Mode::empty())?
            }
            Some(_) => replace(&directory, name)?,
        };
        let (file, is_in_proc) = (File::from(opened), is_procfs(&directory)?);
        Ok(Self { is_regular: file.metadata()?.is_file() && !is_in_proc, file, directory, name: name.into() })
    }

    /// Puts the file back under its name, if the job has deleted or replaced it meanwhile.
    pub fn restore(self) -> Result<()> {
        let own = fs::fstat(&self.file)?;
        let is_own = |entry: Entry| (entry.status.st_dev, entry.status.st_ino) == (own.st_dev, own.st_ino);
        if self.is_regular && !Entry::find(&self.directory, &self.name)?.is_some_and(is_own) {
            let mut written = File::open(held_path(&self.file))?;
            io::copy(&mut written, &mut File::from(replace(&self.directory, &self.name)?))?;
        }
        Ok(())
    }
}

/// Gives the file this text, for anyone to read, or leaves it as it was. No reader sees a part.
pub fn replace_whole(path: &Path, text: &str) -> Result<()> {
    let is_special = std::fs::metadata(path).is_ok_and(|status| !status.is_file());
    ensure!(!is_special && !path.starts_with("/dev"), "cannot replace {}, which is no regular file", path.display());
    // HTCondor skips names that start with a dot.
    let partial = path.with_file_name(format!(".slotguard-{}.partial", std::process::id()));
    let write = || -> Result<()> {
        let Output { mut file, directory, name, .. } = Output::create_from(CWD, &partial, MAX_LINKS)?;
        file.write_all(text.as_bytes())?;
        fs::fchmod(&file, Mode::from(0o644))?;
        file.sync_all()?;
        Ok(fs::renameat(&directory, &name, &directory, path.file_name().context("it names no file")?)?)
    };
    write()
        .inspect_err(|_| drop(std::fs::remove_file(&partial)))
        .with_context(|| format!("cannot write {}", path.display()))
}

fn create_new(directory: &OwnedFd, name: &OsStr) -> Result<OwnedFd> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(fs::openat(directory, name, flags, Mode::from(0o666))?)
}

fn replace(directory: &OwnedFd, name: &OsStr) -> Result<OwnedFd> {
    match fs::unlinkat(directory, name, AtFlags::empty()) {
        Ok(()) | Err(Errno::NOENT) => create_new(directory, name),
        Err(error) => Err(error.into()),
    }
}

/// A file that is not there counts as removed.
pub fn remove_if_present(path: &Path) -> io::Result<()> {
    match std::fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

/// Makes what is missing of a directory, and gives its path without links. If it is new, it is `owner`'s.
pub fn make_directory(path: &Path, owner: Option<(u32, u32)>) -> Result<PathBuf> {
    let owner = owner.map(|(uid, gid)| (Uid::from_raw(uid), Gid::from_raw(gid))).unzip();
    Ok(std::fs::read_link(held_path(&walk(CWD, path, MAX_LINKS, Some(owner))?))?)
}

/// With `make`, missing directories are made, and the last is given to that user and group.
fn walk(start: impl AsFd, path: &Path, links: usize, make: Option<(Option<Uid>, Option<Gid>)>) -> Result<OwnedFd> {
    let mut directory = fs::openat(start, ".", PLACE, Mode::empty())?;
    let mut names = path.iter().peekable();
    while let Some(name) = names.next() {
        let is_new = make.is_some() && Entry::find(&directory, name)?.is_none();
        if is_new {
            fs::mkdirat(&directory, name, Mode::from(0o777))?;
        }
        let entry = Entry::find(&directory, name)?.ok_or(Errno::NOENT)?;
        directory = match entry.kind {
            FileType::Symlink if entry.is_trusted && !entry.is_the_kernels => {
                walk(&directory, &entry.target(links)?, links - 1, None)?
            }
            FileType::Symlink => {
                let reached = fs::openat(&directory, name, PLACE | OFlags::DIRECTORY, Mode::empty())?;
                let owner = entry.status.st_uid;
                ensure!(
                    entry.is_the_kernels || (owner != 0 && fs::fstat(&reached)?.st_uid == owner),
                    "{name:?} is a link that a job could have planted; give the path that it leads to"
                );
                reached
            }
            FileType::Directory => entry.place,
            _ => return Err(Errno::NOTDIR.into()),
        };
        if let Some((uid, gid)) = make.filter(|_| is_new && names.peek().is_none() && is_empty(&directory)) {
            fs::chownat(&directory, "", uid, gid, AtFlags::EMPTY_PATH)?;
        }
    }
    Ok(directory)
}

/// A job may have renamed another directory to the name that was just made.
fn is_empty(directory: &OwnedFd) -> bool {
    std::fs::read_dir(held_path(directory)).is_ok_and(|mut entries| entries.next().is_none())
}

fn held_path(handle: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", handle.as_raw_fd())
}

fn is_procfs(directory: &OwnedFd) -> Result<bool> {
    Ok(fs::fstatfs(directory)?.f_type == fs::PROC_SUPER_MAGIC)
}

/// What is under a name, neither followed nor opened.
struct Entry {
    place: OwnedFd,
    status: Stat,
    kind: FileType,
    /// Only root, or whoever runs this, can have put it there.
    is_trusted: bool,
    /// As `/proc/self/fd/1` is, which only the kernel can follow.
    is_the_kernels: bool,
}

impl Entry {
    fn find(directory: &OwnedFd, name: &OsStr) -> Result<Option<Self>> {
        let place = match fs::openat(directory, name, PLACE | OFlags::NOFOLLOW, Mode::empty()) {
            Err(Errno::NOENT) => return Ok(None),
            other => other?,
        };
        let (status, above) = (fs::fstat(&place)?, fs::fstat(directory)?);
        let kind = FileType::from_raw_mode(status.st_mode);
        let is_ours = |status: &Stat| [0, rustix::process::geteuid().as_raw()].contains(&status.st_uid);
        let mode = Mode::from_raw_mode(above.st_mode);
        // In a sticky directory, others can still add a hard link to something of root's.
        let is_stuck = mode.contains(Mode::SVTX) && is_ours(&status) && status.st_nlink == 1;
        let is_trusted = is_ours(&above) && (is_stuck || !mode.intersects(Mode::WGRP | Mode::WOTH));
        Ok(Some(Self { place, status, kind, is_trusted, is_the_kernels: is_procfs(directory)? }))
    }

    fn target(&self, links: usize) -> Result<PathBuf> {
        ensure!(links > 0, Errno::LOOP);
        Ok(OsString::from_vec(fs::readlinkat(&self.place, "", Vec::new())?.into_bytes()).into())
    }
}

#[cfg(test)]
mod tests {
    use std::{
        fs::{self, Permissions},
        os::unix::fs::{PermissionsExt, symlink},
    };

    use super::*;

    /// `open/` is a directory that anyone may write to, and `safe/victim` a file.
    fn tree() -> (tempfile::TempDir, impl Fn(&str) -> PathBuf) {
        let root = tempfile::tempdir().unwrap();
        let top = root.path().canonicalize().unwrap();
        for (name, mode) in [("open", 0o777), ("safe", 0o755)] {
            fs::create_dir(top.join(name)).unwrap();
            fs::set_permissions(top.join(name), Permissions::from_mode(mode)).unwrap();
        }
        fs::write(top.join("safe/victim"), "kept").unwrap();
        (root, move |name| top.join(name))
    }

    fn write(path: &Path) -> Output {
        let mut output = Output::create(path).unwrap();
        output.file.write_all(b"report").unwrap();
        output
    }

    #[test]
    fn a_planted_link_or_fifo_is_replaced_before_the_run_and_after_it() {
        let (_root, at) = tree();
        let plants: [&dyn Fn(&Path); 4] = [
            &|path| symlink(at("safe/victim"), path).unwrap(),
            &|path| symlink(at("safe/new"), path).unwrap(),
            &|path| fs::hard_link(at("safe/victim"), path).unwrap(),
            &|path| rustix::fs::mkfifoat(CWD, path, Mode::RWXU).unwrap(),
        ];
        for plant in plants {
            let path = at("open/r.json");
            plant(&path);
            let output = write(&path);
            fs::remove_file(&path).unwrap();
            plant(&path);
            output.restore().unwrap();
            assert_eq!([&path, &at("safe/victim")].map(|path| fs::read_to_string(path).unwrap()), ["report", "kept"]);
            assert!(!at("safe/new").exists());
            fs::remove_file(path).unwrap();
        }
    }

    #[test]
    fn a_planted_link_to_a_directory_of_roots_is_refused_also_behind_a_trusted_one() {
        let (_root, at) = tree();
        symlink("/etc", at("open/out")).unwrap();
        symlink("../open/out", at("safe/via")).unwrap();
        for start in ["open/out", "safe/via"] {
            let refusals =
                [Output::create(&at(start).join("ssl/absent/r")).err(), make_directory(&at(start), None).err()];
            assert!(refusals.iter().all(|error| format!("{error:?}").contains("could have planted")), "{refusals:?}");
        }
    }

    #[test]
    fn a_file_is_replaced_whole_or_not_at_all_and_nothing_else_is_left() {
        let (_root, at) = tree();
        symlink(at("safe/victim"), at("open/planted")).unwrap();
        replace_whole(&at("open/planted"), "new").unwrap();
        assert_eq!(["open/planted", "safe/victim"].map(|name| fs::read_to_string(at(name)).unwrap()), ["new", "kept"]);
        for refused in [at("safe"), at("absent/file"), "/dev/stdout".into()] {
            assert!(replace_whole(&refused, "new").is_err());
        }
        assert_eq!(["", "open"].map(|name| fs::read_dir(at(name)).unwrap().count()), [2, 1]);
    }

    #[test]
    fn an_admins_own_links_devices_and_pipes_work() {
        let (_root, at) = tree();
        symlink("victim", at("safe/latest")).unwrap();
        symlink("../open", at("safe/work")).unwrap();
        symlink("circle", at("safe/circle")).unwrap();
        write(&at("safe/latest")).restore().unwrap();
        write(Path::new("/dev/null")).restore().unwrap();
        assert_eq!(fs::read_to_string(at("safe/victim")).unwrap(), "report");
        assert_eq!(make_directory(&at("safe/work/a/b"), None).unwrap(), at("open/a/b"));
        assert!(Output::create(&at("safe/circle")).is_err());

        let (reader, writer) = io::pipe().unwrap();
        write(Path::new(&format!("/dev/fd/{}", writer.as_raw_fd()))).restore().unwrap();
        drop(writer);
        assert_eq!(io::read_to_string(reader).unwrap(), "report");
    }
}
