//! Ways of using memory.

use std::{fs::File, hint::black_box, path::Path, thread::sleep, time::Duration};

use anyhow::Result;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap};

/// Holds that much for a moment, gives it back, and says so.
pub fn peak(mebibytes: usize, time: Duration) -> Result<()> {
    let memory = black_box(vec![1_u8; mebibytes << 20]);
    sleep(time);
    drop(memory);
    println!("freed");
    Ok(())
}

/// Reads that many pages of a mapped file, at random.
pub fn read_mapped(path: &Path, pages: u64) -> Result<()> {
    let file = File::open(path)?;
    let (len, mut random) = (file.metadata()?.len() as usize, fastrand::Rng::with_seed(1));
    // SAFETY: the mapping is new, nobody shortens the file, and each read is within it.
    unsafe {
        let start = mmap(std::ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, &file, 0)?;
        madvise(start, len, Advice::Random)?;
        (0..pages).for_each(|_| _ = start.cast::<u8>().add(random.usize(..len)).read_volatile());
    }
    Ok(())
}
