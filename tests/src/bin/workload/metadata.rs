//! Many small operations on a file system.

use std::{
    fs::{self, File},
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

/// Each round makes eight operations, one of which fails and two of which list the folder.
pub fn rounds(directory: &Path, count: u32) -> Result<()> {
    let [first, second, absent] = ["first", "second", "absent"].map(|name| directory.join(name));
    for _ in 0..count {
        File::create(&first)?;
        fs::metadata(&first)?;
        ensure!(fs::metadata(&absent).is_err());
        fs::rename(&first, &second)?;
        fs::remove_file(&second)?;
        ensure!(fs::read_dir(directory)?.count() == 0);
    }
    Ok(())
}

/// Each thread creates and removes a file in a folder of its own. Ends at the first call that fails.
pub fn storm(directory: &Path, threads: u32, pause: Duration) -> Result<()> {
    let work = |thread: u32| -> Result<()> {
        let own = directory.join(format!("{}-{thread}", std::process::id()));
        fs::create_dir(&own)?;
        loop {
            File::create(own.join("file"))?;
            fs::remove_file(own.join("file"))?;
            std::thread::sleep(pause);
        }
    };
    std::thread::scope(|scope| {
        for thread in 0..threads {
            scope.spawn(move || {
                eprintln!("{:?}", work(thread));
                std::process::exit(1);
            });
        }
    });
    Ok(())
}

/// Prints how many operations one thread makes in a second.
pub fn rate(directory: &Path, time: Duration) -> Result<()> {
    let (start, mut operations) = (Instant::now(), 0);
    while start.elapsed() < time {
        File::create(directory.join("own"))?;
        fs::remove_file(directory.join("own"))?;
        operations += 2;
    }
    println!("{:.0}", f64::from(operations) / start.elapsed().as_secs_f64());
    Ok(())
}
