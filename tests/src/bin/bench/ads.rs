//! `--ads` on a million ads, in each form. It does no harm, and runs on any machine.

use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    process::{Command, Stdio},
    time::Instant,
};

use serde_json::Value;

const ADS: u64 = 1_000_000;
const HISTORY: &str = include_str!("../../../job_ads/25/history");
/// These differ from ad to ad.
const OWN: [&str; 5] = ["ClusterId", "ProcId", "GlobalJobId", "Cmd", "SlotguardFinalUsage"];

#[derive(Clone, Copy, Debug)]
enum Form {
    Json,
    Jsonl,
    Long,
    History,
}

impl Form {
    /// `value` is as a history file has it.
    fn attribute(self, name: &str, value: &str) -> String {
        let in_json = || match serde_json::from_str::<Value>(value) {
            Ok(_) => value.to_owned(),
            Err(_) => Value::from(format!("/Expr({value})/")).to_string(),
        };
        match self {
            Self::Json => format!("  \"{name}\": {},\n", in_json()),
            Self::Jsonl => format!("\"{name}\": {},", in_json()),
            Self::Long | Self::History => format!("{name} = {value}\n"),
        }
    }

    /// What comes before and after an ad's attributes.
    fn frame(self, number: u64) -> [&'static str; 2] {
        match self {
            Self::Json => [
                if number == 0 { "[\n{\n" } else { ",\n{\n" },
                if number + 1 == ADS { "  \"Z\": 0\n}\n]\n" } else { "  \"Z\": 0\n}\n" },
            ],
            Self::Jsonl => ["{", "\"Z\": 0}\n"],
            Self::Long => ["", "\n"],
            Self::History => ["", "*** Offset = 0 ClusterId = 1 ProcId = 0\n"],
        }
    }
}

pub fn a_million() {
    let (usage, digest) = ("usage --by program", "usage --by program --digest");
    println!("\n{:28}{:>9}{:>10}{:>6}{:>9}{:>9}", "", "form", "clusters", "GB", "seconds", "peak MB");
    for (command, form, clusters) in [
        (usage, Form::Json, 300),
        (usage, Form::Jsonl, 300),
        (usage, Form::Long, 300),
        (usage, Form::History, 300),
        (digest, Form::Json, ADS),
        ("report 0", Form::Json, 1),
    ] {
        let (start, output) = (Instant::now(), tempfile::NamedTempFile::new().unwrap());
        #[expect(clippy::zombie_processes, reason = "`peak_bytes_at_its_end` waits for it")]
        let mut child = Command::new("slotguard")
            .args(command.split(' '))
            .args(["--json", "--ads", "-"])
            .stdin(Stdio::piped())
            .stdout(File::create(&output).unwrap())
            .spawn()
            .unwrap();
        let bytes = write_ads(BufWriter::with_capacity(1 << 16, child.stdin.take().unwrap()), form, clusters);
        let (peak_bytes, seconds) = (peak_bytes_at_its_end(child.id()), start.elapsed().as_secs_f64());
        let answer: Value = serde_json::from_slice(&fs::read(&output).unwrap()).unwrap();
        let rows = answer["rows"].as_array().map_or(std::slice::from_ref(&answer), |rows| rows);
        assert_eq!(rows.iter().map(|row| row["final_jobs"].as_u64().unwrap()).sum::<u64>(), ADS);
        println!(
            "{command:28}{:>9}{clusters:10}{:6.1}{seconds:9.1}{:9.1}",
            format!("{form:?}"),
            bytes as f64 / 1e9,
            peak_bytes as f64 / 1e6
        );
    }
}

/// Copies of a real ad, with a program for each cluster. Returns their bytes.
fn write_ads(mut input: impl Write, form: Form, clusters: u64) -> usize {
    let real = HISTORY.split("\n*** ").find(|ad| ad.contains("/late\"")).unwrap();
    let attributes =
        || real.lines().filter(|line| !line.starts_with("Offset")).filter_map(|line| line.split_once(" = "));
    let others: String =
        attributes().filter(|(name, _)| !OWN.contains(name)).map(|(name, value)| form.attribute(name, value)).collect();
    let figures = attributes().find(|(name, _)| *name == OWN[4]).unwrap().1;
    let (before_id, rest) = figures.split_once("'job':'").unwrap();
    let after_id = rest.split_once('\'').unwrap().1;
    let mut bytes = 0;
    for number in 0..ADS {
        let (cluster, process) = (number % clusters, number / clusters);
        let values = [
            cluster.to_string(),
            process.to_string(),
            format!("\"ap#{cluster}.{process}#1\""),
            format!("\"/home/ada/program{cluster}\""),
            format!("{before_id}'job':'{cluster}.{process}'{after_id}"),
        ];
        let own: String = OWN.iter().zip(values).map(|(name, value)| form.attribute(name, &value)).collect();
        let [before, after] = form.frame(number);
        for part in [before, &others, &own, after] {
            bytes += part.len();
            input.write_all(part.as_bytes()).unwrap();
        }
    }
    bytes
}

fn peak_bytes_at_its_end(pid: u32) -> i64 {
    // SAFETY: all zeros is a valid `rusage`, and the call only fills it in.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::wait4(pid as i32, std::ptr::null_mut(), 0, &raw mut usage);
        usage.ru_maxrss * 1024
    }
}
