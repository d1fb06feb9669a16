//! Programs from Debian as jobs, under every rule at its hardest. Each must end as it does without slotguard.
//!
//! Each leaves its trace in `/share/out`, from where `make traces` takes it.

mod advised;
mod traced;

use std::{fs, thread};

use serde_json::{Value, json};
use slotguard_tests::shell::{attempt, sh};

const FLAGS: &str = "--cpus 2 --memory 2G --disk 200M";
/// A quick program runs again, until the rules' times have passed twice over.
const ROUNDS: &str =
    "until ((SECONDS > 7)); do rm -rf work; mkdir work; (cd work; bash /tmp/program) > out || exit; done; cat out";

fn ends_as_without_slotguard(name: &str, script: &str) {
    sh("rm -rf /tmp/bare /tmp/guarded; install -d -o ada /tmp/bare /tmp/guarded; mkdir -p /share/out/programs");
    fs::write("/tmp/rules.toml", include_str!("rules.toml")).unwrap();
    fs::write("/tmp/program", script).unwrap();
    let guard =
        format!("slotguard run --config /tmp/rules.toml {FLAGS} --report /tmp/report --trace /tmp/trace --user ada");
    let launchers = [("bare", "setpriv --reuid ada --regid ada --init-groups"), ("guarded", &guard)];
    let [bare, guarded] = thread::scope(|scope| {
        let runs = launchers.map(|(place, launcher)| {
            scope.spawn(move || {
                attempt(&format!("cd /tmp/{place}; {launcher} -- env HOME=$PWD USER=ada bash -c '{ROUNDS}'"))
            })
        });
        runs.map(|run| run.join().unwrap())
    });
    assert!(bare.status.success() && !bare.stdout.is_empty(), "it fails by itself: {bare:?}");
    assert!((guarded.status, &guarded.stdout) == (bare.status, &bare.stdout), "{guarded:?}\nand bare: {bare:?}");

    let job: Value = serde_json::from_slice(&fs::read("/tmp/report").unwrap()).unwrap();
    assert!(job["eviction"].is_null() && job["forks"]["refused"] == 0 && job["placed"] == true, "{job}");
    let trace = fs::read_to_string("/tmp/trace").unwrap();
    let header = json!({"flags": FLAGS, "script": format!("tests/programs/{name}.sh")});
    fs::write(format!("/share/out/programs/{name}.jsonl"), format!("{header}\n{trace}")).unwrap();
}

macro_rules! programs {
    ($($name:ident)*) => {
        /// Each one's name and script.
        const PROGRAMS: &[(&str, &str)] = &[$((stringify!($name), include_str!(concat!(stringify!($name), ".sh")))),*];
        $(
            #[test]
            fn $name() {
                ends_as_without_slotguard(stringify!($name), include_str!(concat!(stringify!($name), ".sh")));
            }
        )*
    };
}

programs! {
    bats bc bwa cmake configure find flock gawk git glidein grep hmmer inotifywait joblib jq make makeflow
    multiprocessing netcat numpy open_mpi openssl parallel pigz pytest rsync samtools snakemake sort sqlite
    timeout xz zstd
}
