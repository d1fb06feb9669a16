//! A real collector gets five minutes of the updates of 1,000 imitated nodes, as `agent/benches/fleet` has paced them.

use std::{
    fs,
    io::{BufWriter, Write},
    net::TcpStream,
    process::Command,
    thread::sleep,
    time::{Duration, Instant},
};

use slotguard_tests::{
    agent::Agent,
    pool::Pool,
    shell::{sh, succeeds, wait_until},
};

const SCHEDULE: &str = "/share/updates";
const SECONDS: f64 = 300.0;
const CONFIG: &str = "/tmp/collector.conf";
/// With no negotiator to ask it, and no encryption.
const KNOBS: &str = "COLLECTOR_HOST = 127.0.0.1:9700\nUSE_SHARED_PORT = false\nLOG = /var/log/condor\nCLASSAD_LIFETIME = 86400\n\
    SEC_DEFAULT_AUTHENTICATION = OPTIONAL\nSEC_DEFAULT_ENCRYPTION = OPTIONAL\nSEC_DEFAULT_INTEGRITY = OPTIONAL\n\
    ALLOW_READ = *\nALLOW_DAEMON = *\nALLOW_ADVERTISE_STARTD = *\n";
const UPDATE_STARTD_AD: u64 = 0;

/// Speaks the collector's protocol itself, since `condor_advertise` would cost the emulator more than the collector does.
struct Sender {
    stream: BufWriter<TcpStream>,
    /// The lines of a real partitionable slot's ad, and of a real busy slot's.
    ads: [Vec<String>; 2],
    random: fastrand::Rng,
    sent: usize,
}

impl Sender {
    /// Each larger number differs from ad to ad, so that the collector cannot share it.
    fn send(&mut self, node: usize, slot: usize) {
        let machine = format!("node{node}.example.org");
        let name = if slot == 0 { format!("slot1@{machine}") } else { format!("slot1_{slot}@{machine}") };
        let own = [
            format!("Name = \"{name}\""),
            format!("Machine = \"{machine}\""),
            format!("MyAddress = \"<10.0.{}.{}:9618>\"", node / 250, node % 250),
        ];
        let varied = |line: &String| match line.split_once(" = ").map(|(name, value)| (name, value.parse::<f64>())) {
            Some((name, Ok(number))) if number > 1000.0 || number.fract() != 0.0 => {
                format!("{name} = {}", number as u64 + self.random.u64(..1_000_000))
            }
            _ => line.clone(),
        };
        let public: Vec<_> = self.ads[slot.min(1)].iter().map(varied).chain(own.clone()).collect();
        let private = [&own[..], &[format!("Capability = \"{name}#{}\"", self.random.u128(..))]].concat();
        let mut message = UPDATE_STARTD_AD.to_be_bytes().to_vec();
        for lines in [public, private] {
            message.extend((lines.len() as u64).to_be_bytes());
            for text in lines.iter().map(String::as_str).chain(["Machine", ""]) {
                message.extend_from_slice(text.as_bytes());
                message.push(0);
            }
        }
        // One packet, which ends the message.
        self.stream.write_all(&[&[1][..], &(message.len() as u32).to_be_bytes(), &message].concat()).unwrap();
        self.sent += 1;
    }

    /// Returns the number of ads, and the CPU time that they have cost the collector.
    fn send_all(&mut self, collector: u32, ads: impl Iterator<Item = (usize, usize)>) -> (usize, f64) {
        let (sent, before) = (self.sent, super::cpu_time(collector));
        ads.for_each(|(node, slot)| self.send(node, slot));
        self.stream.flush().unwrap();
        loop {
            let so_far = super::cpu_time(collector);
            sleep(Duration::from_millis(200));
            if super::cpu_time(collector) - so_far < Duration::from_millis(2) {
                return (self.sent - sent, (so_far - before).as_secs_f64());
            }
        }
    }
}

fn real_ads() -> [Vec<String>; 2] {
    let (_agent, pool) = (Agent::start(""), Pool::start(""));
    pool.submit("sleeper", "", "sleep 999");
    wait_until("the job's figures", || succeeds("condor_status -af SlotguardJobUsage | grep version"));
    let is_kept = |line: &&str| {
        ["Name ", "Machine ", "MyAddress ", "LastHeardFrom ", "Update"].iter().all(|name| !line.starts_with(name))
    };
    ["PartitionableSlot", "DynamicSlot"].map(|kind| {
        sh(&format!("condor_status -long -constraint {kind}")).lines().filter(is_kept).map(String::from).collect()
    })
}

pub fn feed() {
    let ads = real_ads();
    Pool::stop();
    println!("a busy slot's ad: {} attributes in {} bytes", ads[1].len(), ads[1].concat().len());
    fs::write(CONFIG, KNOBS).unwrap();
    let mut collector =
        Command::new("condor_collector").args(["-f", "-p", "9700"]).env("CONDOR_CONFIG", CONFIG).spawn().unwrap();
    let stream = slotguard_tests::shell::wait_for("the collector", || TcpStream::connect("127.0.0.1:9700").ok());
    let mut sender = Sender { stream: BufWriter::new(stream), ads, random: fastrand::Rng::with_seed(1), sent: 0 };

    let schedule = fs::read_to_string(SCHEDULE).unwrap();
    let mut updates: Vec<Vec<&str>> = schedule.lines().map(|line| line.split(' ').collect()).collect();
    updates.sort_by_key(|words| words[0].parse::<u64>().unwrap());
    // The startd's own come first, and fill the collector.
    for cause in ["startd", "relay"] {
        let of_cause = updates.iter().filter(|words| words[2] == cause);
        let ads =
            of_cause.flat_map(|words| words[3..].iter().map(|slot| (words[1].parse().unwrap(), slot.parse().unwrap())));
        let (ads, seconds) = sender.send_all(collector.id(), ads);
        let resident = sh(&format!("ps -o rss= -p {}", collector.id())).trim().parse::<f64>().unwrap() * 1024.0 / 1e6;
        println!(
            "caused by the {cause}: {:.0} ads a second, {:.2} CPUs, then {resident:.0} MB",
            ads as f64 / SECONDS,
            seconds / SECONDS
        );
    }

    let timed = |command: &str| {
        let began = Instant::now();
        let output = sh(&format!("CONDOR_CONFIG={CONFIG} {command}"));
        (output, began.elapsed().as_secs_f64())
    };
    let status = || {
        let (text, seconds) = timed("slotguard pool status");
        println!("pool status: {seconds:.2} s for {}", text.lines().last().unwrap());
    };
    status();
    let (_, seconds) = timed("condor_status -af Name -constraint 'DynamicSlot =!= true && SlotID == 0'");
    println!("a query that passes over every ad and finds none: {seconds:.2} s");
    sender.send_all(collector.id(), (1000..5000).map(|node| (node, 0)));
    status();
    collector.kill().and_then(|()| collector.wait()).unwrap();
}
