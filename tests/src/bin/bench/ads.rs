//! `slotguard usage --ads -` on a million ads. It does no harm, and runs on any machine.

use std::{
    io::{BufWriter, Write},
    process::{Command, Stdio},
    time::Instant,
};

use serde_json::Value;
use slotguard_tests::shell::children_usage;

const ADS: u64 = 1_000_000;
/// What a real ad has besides those that slotguard reads.
const OTHER_ATTRIBUTES: usize = 110;

pub fn a_million() {
    let others: String = (0..OTHER_ATTRIBUTES)
        .map(|number| match number % 4 {
            0 => format!("  \"SomeTextAttribute{number}\": \"/home/ada/analysis/run/output.txt\",\n"),
            _ => format!("  \"SomeNumberAttribute{number}\": 1798546139,\n"),
        })
        .collect();
    println!("\n{:>10}{:>8}{:>10}{:>10}{:>10}", "keys", "GB", "seconds", "rows", "peak MB");
    for keys in [300, ADS] {
        let start = Instant::now();
        let mut usage = Command::new("slotguard")
            .args(["usage", "--by", "program", "--json", "--ads", "-"])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (mut input, mut bytes) = (BufWriter::with_capacity(1 << 16, usage.stdin.take().unwrap()), 0);
        for number in 0..ADS {
            let text =
                format!("{}\n{{\n{others}{}}}\n", if number == 0 { '[' } else { ',' }, own_attributes(number, keys));
            bytes += text.len();
            input.write_all(text.as_bytes()).unwrap();
        }
        input.write_all(b"]\n").unwrap();
        drop(input);
        let output: Value = serde_json::from_slice(&usage.wait_with_output().unwrap().stdout).unwrap();
        let (seconds, rows) = (start.elapsed().as_secs_f64(), output["rows"].as_array().unwrap());
        assert_eq!(rows.iter().map(|row| row["measured_jobs"].as_u64().unwrap()).sum::<u64>(), ADS);
        println!(
            "{keys:10}{:8.1}{seconds:10.1}{:10}{:10.1}",
            bytes as f64 / 1e9,
            rows.len(),
            children_usage().ru_maxrss as f64 * 1024.0 / 1e6
        );
    }
}

fn own_attributes(number: u64, keys: u64) -> String {
    let (key, seconds) = (number % keys, 60 + number % 9000);
    format!(
        r#"  "ClusterId": {number}, "ProcId": 0, "GlobalJobId": "ap.example.org#{number}.0#1798546139", "Owner": "user{key}",
  "Cmd": "/home/ada/program{key}", "JobStatus": 4, "ExitCode": 0, "CompletionDate": 1798546139, "RequestCpus": 4,
  "RequestMemory": 4096, "RequestDisk": 4194304, "DiskUsage": 1500, "ResidentSetSize": 300000,
  "RemoteWallClockTime": {seconds}.0, "RemoteUserCpu": 50.0, "RemoteSysCpu": 5.0,
  "SlotguardJobUsage": "{{'version':1,'job':'{number}.0','seconds':{seconds},'cpu_wait':1.5,'peak_used':209715200,'mounts':[{{'mount':'/home','read':1,'written':2,'operations':9000,'wait':40.25,'outside':true,'slow':false}}]}}"
"#
    )
}
