//! Many small jobs, far quicker than a shell could start them.

use std::{fs, ops::Range, os::unix::fs::FileExt, path::Path, time::Duration};

use anyhow::Result;
use rustix::process::{WaitOptions, wait};

/// With a `pause`, each stays, and writes its byte again after every such pause.
pub fn start(parent: &Path, numbers: Range<u32>, pause: Option<Duration>) -> Result<()> {
    slotguard_tests::require_guest();
    let file = tempfile::tempfile()?;
    for cgroup in numbers.map(|number| parent.join(format!("job-{number}"))) {
        fs::create_dir_all(&cgroup)?;
        if super::tasks::fork()? {
            fs::write(cgroup.join("cgroup.procs"), "0")?;
            file.write_all_at(b"x", 0)?;
            let Some(pause) = pause else { std::process::exit(0) };
            loop {
                std::thread::sleep(pause);
                file.write_all_at(b"x", 0)?;
            }
        }
        if pause.is_none() {
            wait(WaitOptions::empty())?;
            fs::remove_dir(cgroup)?;
        }
    }
    Ok(())
}
