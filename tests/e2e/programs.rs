//! A job's use, by program.

use serde_json::Value;
use slotguard_tests::agent::run;

fn named<'a>(job: &'a Value, name: &str) -> &'a Value {
    job["programs"]
        .as_array()
        .unwrap()
        .iter()
        .find(|program| program["name"] == name)
        .unwrap_or_else(|| panic!("{name}: {job}"))
}

fn assert_adds_up(job: &Value) {
    let sum: f64 =
        job["programs"].as_array().unwrap().iter().map(|program| program["cpu_seconds"].as_f64().unwrap()).sum();
    let ratio = sum / job["cpu_seconds"].as_f64().unwrap();
    println!("the programs have {ratio:.4} of the cgroup's CPU time");
    assert!((0.98..=1.02).contains(&ratio), "{ratio}: {}", job["programs"]);
}

#[test]
fn short_runs_subshells_threads_and_a_peak_of_memory_go_to_their_programs() {
    let script = "for _ in {1..100}; do /bin/true; (:); done; cp /usr/bin/workload threaded
        timeout 2 ./threaded threads 3; workload peak 120 1500; exec python3 -c 'open(\"/proc/self/comm\", \"w\").write(\"new\"); sum(range(2000000))'";
    let job = run("--cpus 2", script).job;
    assert_adds_up(&job);
    assert_eq!(
        ["true", "job.sh", "threaded", "python3"].map(|name| named(&job, name)["runs"].as_u64()),
        [100, 1, 1, 1].map(Some)
    );
    assert!(
        named(&job, "threaded")["cpu_seconds"].as_f64() > Some(1.0) && !job["programs"].to_string().contains("new"),
        "{job}"
    );
    let largest = named(&job, "workload");
    assert!((118 << 20..125 << 20).contains(&largest["peak_memory_bytes"].as_u64().unwrap()), "{largest}");
    assert!(
        largest["peak_run_seconds"].as_u64() >= Some(1)
            && named(&job, "true")["peak_memory_bytes"].as_u64() < Some(2 << 20)
    );
}

#[test]
fn ever_new_names_stay_bounded_and_leave_room_for_the_program_that_matters() {
    let names = |range| format!("for n in {range}; do ln -s /bin/true p$n; ./p$n; done");
    let job = run("", &format!("{}; workload spin 50 2; {}", names("{1..100}"), names("{101..200}"))).job;
    assert_adds_up(&job);
    let programs = job["programs"].as_array().unwrap();
    assert!(programs.len() <= 16 && named(&job, "workload")["cpu_seconds"].as_f64() > Some(1.0), "{job}");
    assert!(named(&job, "ln")["runs"] == 200 && named(&job, "(others)")["runs"].as_u64() > Some(180), "{job}");
}
