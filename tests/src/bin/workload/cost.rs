//! Workloads that measure their own CPU time.

use std::{
    fs::File,
    io::{Read, Write},
    net::{TcpListener, TcpStream, UdpSocket},
    os::unix::{fs::FileExt, net::UnixStream},
    path::Path,
    process::Command,
    time::Duration,
};

use anyhow::{Result, ensure};
use rustix::{
    process::{WaitOptions, wait},
    time::{ClockId, clock_gettime},
};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Call {
    Write,
    Read,
    /// A write and the read that drains it.
    Pipe,
    /// The same on a pair of Unix sockets.
    Socket,
    /// The same over loopback, which is one packet out and one in.
    Udp,
    /// That, and now and then an acknowledgement.
    Tcp,
    /// With the child's exit.
    Fork,
    /// Of a file in the current directory, by its name alone and by its whole path.
    Stat,
    LongStat,
    /// With its close.
    Open,
    /// A byte to another thread and back: two sleeps and two wake-ups.
    Switch,
}

/// Of this process and the children that it has waited for.
fn cpu_time() -> Duration {
    let children = slotguard_tests::shell::children_usage();
    let own = clock_gettime(ClockId::ProcessCPUTime);
    let parts = [children.ru_utime, children.ru_stime]
        .map(|time| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000));
    Duration::new(own.tv_sec as u64, own.tv_nsec as u32) + parts[0] + parts[1]
}

/// The median of several rounds, in the current directory.
pub fn of_call(call: Call, bytes: usize) -> Result<()> {
    let (file, (mut reader, mut writer), mut block) =
        (tempfile::NamedTempFile::new_in(".")?, std::io::pipe()?, vec![7; bytes]);
    // As files, so that the calls are `read` and `write`.
    let (near, far) = UnixStream::pair()?;
    let [mut near, mut far] = [near, far].map(|socket| File::from(std::os::fd::OwnedFd::from(socket)));
    let (datagrams, listener) = (UdpSocket::bind("127.0.0.1:0")?, TcpListener::bind("127.0.0.1:0")?);
    datagrams.connect(datagrams.local_addr()?)?;
    let (mut client, (mut server, _)) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?);
    client.set_nodelay(true)?;
    file.as_file().write_all_at(&block, 0)?;
    let name = Path::new(file.path().file_name().unwrap_or_default());
    let (mut echo_reader, mut echo_writer) = std::io::pipe()?;
    if let Call::Switch = call {
        let mut reader = reader.try_clone()?;
        std::thread::spawn(
            move || while reader.read_exact(&mut [0]).and_then(|()| echo_writer.write_all(&[0])).is_ok() {},
        );
    }
    let calls = if matches!(call, Call::Fork) { 40 } else { 4000 };
    let mut round = || -> Result<u128> {
        let start = cpu_time();
        for _ in 0..calls {
            match call {
                Call::Write => file.as_file().write_all_at(&block, 0)?,
                Call::Read => file.as_file().read_exact_at(&mut block, 0)?,
                Call::Pipe => writer.write_all(&block).and_then(|()| reader.read_exact(&mut block))?,
                Call::Socket => near.write_all(&block).and_then(|()| far.read_exact(&mut block))?,
                Call::Udp => _ = datagrams.send(&block).and_then(|_| datagrams.recv(&mut block))?,
                Call::Tcp => client.write_all(&block).and_then(|()| server.read_exact(&mut block))?,
                Call::Stat => _ = rustix::fs::stat(name)?,
                Call::LongStat => _ = rustix::fs::stat(file.path())?,
                Call::Open => drop(File::open(name)?),
                Call::Switch => writer.write_all(&[0]).and_then(|()| echo_reader.read_exact(&mut [0]))?,
                Call::Fork if super::tasks::fork()? => std::process::exit(0),
                Call::Fork => drop(wait(WaitOptions::empty())?),
            }
        }
        Ok((cpu_time() - start).as_nanos() / calls)
    };
    let mut rounds = (0..9).map(|_| round()).collect::<Result<Vec<_>>>()?;
    rounds.sort_unstable();
    println!("{}", rounds[4]);
    Ok(())
}

pub fn of_script(script: &str) -> Result<()> {
    let start = cpu_time();
    ensure!(Command::new("bash").args(["-ec", script]).status()?.success(), "the script failed");
    println!("{}", (cpu_time() - start).as_nanos());
    Ok(())
}
