//! The file from which a starter copies attributes into each update of its job's ad, the last one included.
//!
//! The starter opens the file when its job has exited. A lease on the file makes that call wait until the lease is given up,
//! which the kernel also does when the agent dies. No process is signalled, and HTCondor needs no hook.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    thread::sleep,
    time::{Duration, Instant},
};

use rustix::{
    fs::{AtFlags, CWD, Mode, OFlags, fchmod, fstat, linkat, open, openat, statat, unlinkat},
    io::Errno,
};

const NAME: &str = ".update.ad";
const LARGEST_BYTES: u64 = 1 << 20;
/// A starter can be waiting for dockerd, or for a startd that stalls until one of HTCondor's timeouts of 20 s.
const OPENED_WITHIN: Duration = Duration::from_secs(60);
pub const LOOK_EVERY: Duration = Duration::from_millis(3);
/// Linux's number for the call that chooses the signal by which the holder of a lease hears of a waiting call.
const F_SETSIG: libc::c_int = 10;

/// A copy of the file, in its place and under a lease. Dropping it lets the starter go on.
pub struct HeldAd {
    directory: OwnedFd,
    file: File,
}

impl HeldAd {
    /// `is_nested`: the starter keeps the file beside the job's scratch directory, and not in it.
    pub fn of_starter(pid: i32, is_nested: bool) -> io::Result<Self> {
        let path = format!("/proc/{pid}/cwd/{}", if is_nested { "../htcondor" } else { "." });
        Self::within(open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?)
    }

    fn within(directory: OwnedFd) -> io::Result<Self> {
        Ok(Self { file: replace(&directory, "")?, directory })
    }

    /// Adds the lines, and waits for the starter. Returns false if the starter has not come.
    pub fn deliver(mut self, lines: &str) -> io::Result<bool> {
        self.file.write_all(lines.as_bytes())?;
        let deadline = Instant::now() + OPENED_WITHIN;
        while Instant::now() < deadline && self.stay_in_place(lines)? {
            sleep(LOOK_EVERY);
        }
        Ok(is_awaited(&self.file))
    }

    /// A busy startd writes the file anew every few seconds, so call this every `LOOK_EVERY` with the lines so far.
    /// Returns whether the starter is still to come.
    pub fn stay_in_place(&mut self, lines: &str) -> io::Result<bool> {
        if is_awaited(&self.file) {
            return Ok(false);
        }
        if self.file.metadata()?.nlink() == 0 {
            // Without a file of that name, the starter is removing the directory.
            if statat(&self.directory, NAME, AtFlags::SYMLINK_NOFOLLOW).is_err() {
                return Ok(false);
            }
            self.file = replace(&self.directory, lines)?;
        }
        Ok(true)
    }
}

/// Puts a new file in the place of the present one, with its text and `lines`. The job may own the directory, so nothing that
/// it has left there is written to, and no file ever has another name, under which it could pass for the job's output.
fn replace(directory: &OwnedFd, lines: &str) -> io::Result<File> {
    let mut file = File::from(openat(directory, ".", OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?);
    // The starter reads it as the job's user.
    fchmod(&file, Mode::from_raw_mode(0o644))?;
    let mut text = present_text(directory).unwrap_or_default();
    // A blank line would end the ad.
    text.truncate(text.trim_ascii_end().len());
    text.extend((!text.is_empty()).then_some(b'\n').into_iter().chain(lines.bytes()));
    file.write_all(&text)?;
    // The usual signal would end the agent, and this one is ignored.
    control(&file, F_SETSIG, libc::SIGURG)?;
    control(&file, libc::F_SETLEASE, libc::F_WRLCK)?;
    let put_in_place = || {
        let _ = unlinkat(directory, NAME, AtFlags::empty());
        linkat(CWD, format!("/proc/self/fd/{}", file.as_raw_fd()), directory, NAME, AtFlags::SYMLINK_FOLLOW)
    };
    // The startd can come in between.
    put_in_place().or_else(|error| if error == Errno::EXIST { put_in_place() } else { Err(error) })?;
    Ok(file)
}

/// Only of a plain file that the directory's owner has: a hard link could name a secret.
fn present_text(directory: &OwnedFd) -> Option<Vec<u8>> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(openat(directory, NAME, flags, Mode::empty()).ok()?);
    let (status, mut text) = (file.metadata().ok()?, Vec::new());
    (status.is_file() && status.uid() == fstat(directory).ok()?.st_uid).then_some(())?;
    file.take(LARGEST_BYTES).read_to_end(&mut text).ok().map(|_| text)
}

/// Whether some process waits to open the file.
fn is_awaited(file: &File) -> bool {
    control(file, libc::F_GETLEASE, 0).ok() != Some(libc::F_WRLCK)
}

fn control(file: &File, command: libc::c_int, argument: libc::c_int) -> io::Result<libc::c_int> {
    // SAFETY: the descriptor is open, and each command that is used here takes an integer.
    let result = unsafe { libc::fcntl(file.as_raw_fd(), command, argument) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path, thread};

    use super::*;

    fn hold(directory: &Path) -> HeldAd {
        HeldAd::within(File::open(directory).unwrap().into()).unwrap()
    }

    #[test]
    fn a_reader_waits_for_the_lines_or_for_the_holder_to_give_up() {
        for (lines, expected) in [(Some("B = 2\n"), "A = 1\nB = 2\n"), (None, "A = 1\n")] {
            let scratch = tempfile::tempdir().unwrap();
            let path = scratch.path().join(NAME);
            fs::write(&path, "A = 1\n\n").unwrap();
            let held = hold(scratch.path());
            let reader = thread::spawn(|| fs::read_to_string(path).unwrap());
            while !is_awaited(&held.file) {
                sleep(LOOK_EVERY);
            }
            lines.into_iter().zip([held]).for_each(|(lines, held)| assert!(held.deliver(lines).unwrap()));
            assert_eq!((&*reader.join().unwrap(), fs::read_dir(&scratch).unwrap().count()), (expected, 1));
        }
    }

    #[test]
    fn the_lines_outlast_a_new_file_from_the_startd_but_not_the_removal_of_scratch() {
        let scratch = tempfile::tempdir().unwrap();
        let (path, new) = (scratch.path().join(NAME), scratch.path().join("new"));
        let held = hold(scratch.path());
        fs::write(&new, "A = 3\n").unwrap();
        fs::rename(new, &path).unwrap();
        let holder = thread::spawn(|| held.deliver("B = 2\n").unwrap());
        while fs::metadata(&path).map_or(0, |status| status.len()) <= 6 {
            sleep(LOOK_EVERY);
        }
        assert_eq!(fs::read_to_string(&path).unwrap(), "A = 3\nB = 2\n");
        assert!(holder.join().unwrap());

        let held = hold(scratch.path());
        fs::remove_file(&path).unwrap();
        assert!(!held.deliver("B = 2\n").unwrap() && !path.exists());
    }

    #[test]
    fn a_new_file_from_the_startd_is_held_too_while_the_lines_are_not_ready() {
        let scratch = tempfile::tempdir().unwrap();
        let (path, new) = (scratch.path().join(NAME), scratch.path().join("new"));
        let mut held = hold(scratch.path());
        fs::write(&new, "A = 3\n").unwrap();
        fs::rename(new, &path).unwrap();
        assert!(held.stay_in_place("").unwrap());
        let reader = thread::spawn(|| fs::read_to_string(path).unwrap());
        while held.stay_in_place("").unwrap() {
            sleep(LOOK_EVERY);
        }
        held.deliver("B = 2\n").unwrap();
        assert_eq!(reader.join().unwrap(), "A = 3\nB = 2\n");
    }

    #[test]
    fn a_link_that_the_job_has_left_is_neither_read_nor_written() {
        let scratch = tempfile::tempdir().unwrap();
        let (path, secret) = (scratch.path().join(NAME), scratch.path().join("secret"));
        fs::write(&secret, "secret").unwrap();
        std::os::unix::fs::symlink(&secret, &path).unwrap();
        drop(hold(scratch.path()));
        assert_eq!([&path, &secret].map(|file| fs::read_to_string(file).unwrap()), ["", "secret"]);
    }
}
