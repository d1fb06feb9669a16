//! Runs the same submit files on stock HTCondor and under slotguard in enforce mode, and compares what their owner sees.
//! `make outcomes-test` runs it in the guest.

mod cases;

use std::fs::{self, File};

use slotguard_tests::{
    agent::Agent,
    pool::Pool,
    shell::{sh, wait_until},
};

use crate::cases::{BUSY_PROGRAM, Case, ENVIRONMENT, MISSING_INPUT, MISSING_OUTPUT, SOFTLY_KILLED};

const FOLDER: &str = "/home/ada/outcomes";
const SITE: &str = "STARTER_JOB_ENVIRONMENT = \"SITE='two words'\"";
/// The default rules, and the memory limit too.
const CONFIG: &str = "mode = 'enforce'\nmemory.limit = true\nrules.memory_limit.after = '4s'";
const ATTRIBUTES: &str =
    "JobStatus ExitBySignal ExitCode ExitSignal NumJobStarts HoldReasonCode HoldReasonSubCode HoldReason";
/// The one difference that docs/reference/htcondor.md allows and that these jobs can see.
const ADDED_VARIABLES: [&str; 5] = [
    "OMPI_MCA_hwloc_base_use_hwthreads_as_cpus=1",
    "OMPI_MCA_rmaps_base_oversubscribe=1",
    "PRTE_MCA_mapby=:hwtcpus:oversubscribe",
    "PRTE_MCA_prte_set_default_slots=hwthreads",
    "PRTE_MCA_rmaps_default_mapping_policy=:hwtcpus:oversubscribe",
];
/// Takes out what differs from run to run anyway: slots, process ids, and a sampled peak.
const STEADY: &str = r"sed -E 's/slot1_[0-9]+/SLOT/g; s/dir_[0-9]+/DIR/g; s/^ //; /^(_CONDOR_(ANCESTOR|INHERIT)|CONDOR_STARTER_PID)/d; s/([uU]sage:?) [0-9]+/\1 N/'";

fn submit(case: &Case) -> String {
    let (folder, Case { set_up, commands, .. }) = (format!("{FOLDER}/{}", case.name), case);
    let description = format!(
        "Folder = {folder}\noutput = out\nerror = err\nlog = log\nshould_transfer_files = yes\nrequest_memory = 128\n\
         {commands}\nqueue\n"
    );
    fs::create_dir_all(&folder).unwrap();
    fs::write(format!("{folder}/submit"), description).unwrap();
    let range = sh(&format!(
        "cd {folder}\n{set_up}\nchown -hR ada .\n\
         setpriv --reuid ada --regid ada --init-groups condor_submit -disable -terse submit"
    ));
    range.split(' ').next().unwrap().into()
}

/// Its attributes, the events in its log but for those on its size, and its files. The events are sorted, since even stock
/// HTCondor logs the end of a transfer and the job's start in either order. How many steps of a failed transfer it logs
/// varies too, while no process of the job's exists.
fn outcome(case: &Case, id: &str) -> String {
    let in_order = if case.name == ENVIRONMENT { "sort" } else { "cat" };
    let repeats = if [MISSING_INPUT, MISSING_OUTPUT].contains(&case.name) { "--unique" } else { "" };
    let files = sh(&format!(
        "cd {FOLDER}/{}; echo events: $(grep -oP '^[0-9]{{3}}(?= \\()' log | grep -v 006 | sort {repeats})
         for file in out err caught; do echo $file:; [ ! -e $file ] || {in_order} $file; done",
        case.name
    ));
    let attributes =
        sh(&format!("condor_q {id} -af:ln {ATTRIBUTES} | grep . || condor_history {id} -limit 1 -af:ln {ATTRIBUTES}"));
    fs::write("/tmp/outcome", format!("{attributes}\n{files}\n")).unwrap();
    sh(&format!("{STEADY} /tmp/outcome")) + "\n"
}

/// The pool must be running.
fn run_all(cases: &[Case]) -> Vec<String> {
    sh(&format!("rm -rf {FOLDER}"));
    let ids: Vec<String> = cases.iter().map(submit).collect();
    for (case, id) in cases.iter().zip(&ids) {
        let has = |file: &str, text: &str| {
            fs::read_to_string(format!("{FOLDER}/{}/{file}", case.name)).is_ok_and(|own| own.contains(text))
        };
        if case.name == SOFTLY_KILLED {
            wait_until("the job to listen", || has("ready", ""));
            sh(&format!("condor_hold -reason test {id}"));
        }
        wait_until(&format!("the end of {}", case.name), || has("log", "\n005 (") || has("log", "\n012 ("));
    }
    wait_until("the last shadow", || sh("pgrep -cx condor_shadow || true") == "0");
    cases.iter().zip(&ids).map(|(case, id)| outcome(case, id)).collect()
}

#[test]
fn each_job_ends_as_it_does_on_stock_htcondor() {
    let cases = cases::all();
    fs::copy("/bin/true", BUSY_PROGRAM).unwrap();
    let _writer = File::options().append(true).open(BUSY_PROGRAM).unwrap();
    let stock = {
        let _pool = Pool::without_slotguard_on(SITE);
        run_all(&cases)
    };

    let agent = Agent::start(CONFIG);
    let _pool = Pool::start(SITE);
    agent.wait_until_healthy();
    let guarded = run_all(&cases);

    let mut faults = Vec::new();
    for ((case, stock), mut guarded) in cases.iter().zip(stock).zip(guarded) {
        for variable in ADDED_VARIABLES.iter().filter(|_| case.name == ENVIRONMENT) {
            assert!(guarded.contains(variable), "{guarded}");
            guarded = guarded.replace(&format!("{variable}\n"), "");
        }
        if !stock.contains(&case.shows) {
            faults.push(format!("--- {} does not show {:?}:\n{stock}", case.name, case.shows));
        }
        if guarded != stock {
            faults.push(format!("--- {} on stock HTCondor:\n{stock}--- and under slotguard:\n{guarded}", case.name));
        }
    }
    assert!(faults.is_empty(), "{}", faults.concat());
    assert!(!sh("slotguard history").contains("verdict"));
    assert!(include_str!("../../docs/reference/htcondor.md").contains(&format!("{} submit files", cases.len())));
}
