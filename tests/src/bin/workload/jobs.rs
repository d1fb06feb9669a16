//! Many small jobs, far quicker than a shell could start them.

use std::{fs, ops::Range, os::unix::fs::FileExt, path::Path, time::Duration};

use anyhow::Result;
use rustix::process::{WaitOptions, wait};

pub fn start(parent: &Path, numbers: Range<u32>, stay: bool) -> Result<()> {
    slotguard_tests::require_guest();
    let file = tempfile::tempfile()?;
    for cgroup in numbers.map(|number| parent.join(format!("job-{number}"))) {
        fs::create_dir_all(&cgroup)?;
        if super::tasks::fork()? {
            fs::write(cgroup.join("cgroup.procs"), "0")?;
            file.write_all_at(b"x", 0)?;
            std::thread::sleep(if stay { Duration::MAX } else { Duration::ZERO });
            std::process::exit(0);
        }
        if !stay {
            wait(WaitOptions::empty())?;
            fs::remove_dir(cgroup)?;
        }
    }
    Ok(())
}
