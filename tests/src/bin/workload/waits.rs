//! Jobs whose time has a known make-up, and the server that keeps them waiting.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    str::FromStr,
    sync::{Arc, Condvar, Mutex},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, epoll, poll};

const LOCK: &str = "/tmp/awaited.lock";
const FIFO: &str = "/tmp/awaited.fifo";

/// Takes lines such as `network 250`, and ends that wait after so many milliseconds. For an HTTP request it never does.
pub fn serve(port: u16) -> Result<()> {
    let _ = rustix::fs::mkfifoat(rustix::fs::CWD, FIFO, 0o666.into());
    for stream in TcpListener::bind(("::", port))?.incoming() {
        let mut stream = stream?;
        stream.set_nodelay(true)?;
        thread::spawn(move || -> Result<()> {
            for line in BufReader::new(stream.try_clone()?).lines() {
                let line = line?;
                let Some((kind, Ok(pause))) = line.split_once(' ').map(|(kind, time)| (kind, time.parse())) else {
                    continue;
                };
                let held = (kind == "lock").then(|| File::create(LOCK)).transpose()?;
                if let Some(file) = &held {
                    file.lock()?;
                    stream.write_all(b".")?;
                }
                thread::sleep(Duration::from_millis(pause));
                match kind {
                    "network" => stream.write_all(b".")?,
                    "pipe" => File::options().write(true).open(FIFO)?.write_all(b".")?,
                    _ => {}
                }
            }
            Ok(())
        });
    }
    Ok(())
}

/// Such as `sleep=250`, in milliseconds.
#[derive(Clone)]
pub struct Part(String, u64);

impl FromStr for Part {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (kind, time) = text.split_once('=').context("a part is like sleep=250")?;
        Ok(Self(kind.into(), time.parse()?))
    }
}

/// How the job waits for the network.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Manner {
    Read,
    Poll,
    Epoll,
}

fn await_answer(server: &mut TcpStream, manner: Manner) -> io::Result<()> {
    let limit = rustix::time::Timespec { tv_sec: 9999, tv_nsec: 0 };
    match manner {
        Manner::Read => {}
        Manner::Poll => _ = poll(&mut [PollFd::new(server, PollFlags::IN)], Some(&limit))?,
        Manner::Epoll => {
            let set = epoll::create(epoll::CreateFlags::empty())?;
            epoll::add(&set, &*server, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
            epoll::wait(&set, rustix::buffer::spare_capacity(&mut Vec::with_capacity(1)), Some(&limit))?;
        }
    }
    server.read_exact(&mut [0])
}

/// Goes through the parts in turn, in a thread that the first one joins, beside a heartbeat, a pool of idle workers and a
/// listener. Prints the seconds that each kind took, as JSON.
pub fn mix(parts: Vec<Part>, seconds: u64, port: u16, manner: Manner) -> Result<()> {
    let work = Arc::new((Mutex::new(()), Condvar::new()));
    for work in [(); 4].map(|()| work.clone()) {
        thread::spawn(move || drop(work.1.wait_while(work.0.lock().unwrap(), |()| true)));
    }
    thread::spawn(|| TcpListener::bind("127.0.0.1:0")?.accept());
    let run = move || -> Result<BTreeMap<String, f64>> {
        let (mut server, mut spent) = (TcpStream::connect(("127.0.0.1", port))?, BTreeMap::new());
        server.set_nodelay(true)?;
        let start = Instant::now();
        // The heartbeat must be a helper beside this thread, which has therefore to have done some work.
        while start.elapsed() < Duration::from_millis(300) {}
        *spent.entry("computing".into()).or_default() += 0.3;
        thread::spawn(|| {
            loop {
                thread::sleep(Duration::from_secs(2))
            }
        });
        for Part(kind, milliseconds) in parts.iter().cycle().take_while(|_| start.elapsed().as_secs() < seconds) {
            let (began, time) = (Instant::now(), Duration::from_millis(*milliseconds));
            let mut ask = || server.write_all(format!("{kind} {milliseconds}\n").as_bytes());
            match &**kind {
                "computing" => while began.elapsed() < time {},
                "sleep" => thread::sleep(time),
                "network" => ask().and_then(|()| await_answer(&mut server, manner))?,
                "lock" => ask().and_then(|()| server.read_exact(&mut [0])).and_then(|()| File::open(LOCK)?.lock())?,
                "pipe" => ask().and_then(|()| File::open(FIFO)?.read_to_end(&mut Vec::new()).map(drop))?,
                other => anyhow::bail!("there is no kind {other}"),
            }
            *spent.entry(kind.clone()).or_default() += began.elapsed().as_secs_f64();
        }
        Ok(spent)
    };
    println!("{}", serde_json::to_string(&thread::spawn(run).join().unwrap()?)?);
    Ok(())
}
