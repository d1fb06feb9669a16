//! Writes and reads the figures. They are JSON with single quotes, since the ClassAd syntax of HTCondor's relay has no safe
//! escapes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::final_details::{Details, plain, sound_seconds};
use crate::{
    model::{Cause, GivenVerdict, Idle, JobView, Memory, Pressure, Stored, Verdict, Victim, VolumeIo},
    units::to_a_hundredth,
};

const VERSION: u32 = 1;
const MOST_MOUNTS: usize = 6;
const MOST_VERDICTS: usize = 4;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Figures {
    /// A slot's ad can show its last job's figures to the next for a moment.
    job: Option<String>,
    seconds: f64,
    cpu_wait: Option<f64>,
    memory_wait: Option<f64>,
    io_wait: Option<f64>,
    peak: Option<u64>,
    peak_used: Option<u64>,
    peak_reused_cache: Option<u64>,
    needed: Option<u64>,
    oom_kills: Option<u64>,
    oom_victim: Option<Victim>,
    locality: Option<f64>,
    mounts: Vec<Mount>,
    verdict: Option<Verdict>,
    /// The hardest of the run, whether or not they still stand. Left out by release 6552acd.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    given: Vec<GivenVerdict>,
    /// The seconds for which its threads were sampled, and its idle seconds by cause. Left out by release 6552acd.
    #[serde(skip_serializing_if = "Option::is_none")]
    idle: Option<(f64, BTreeMap<Cause, f64>)>,
    /// Only from [`encode_in_full`].
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Details>,
    /// Left out by release 6552acd, and while the job runs.
    #[serde(rename = "final", skip_serializing_if = "Option::is_none")]
    at_the_end: Option<End>,
}

/// The figures that only advice needs, which is given once a job has ended.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct End {
    /// The start of the run. A job's ad keeps these figures when it runs again.
    run: u64,
    peak_possible: Option<u64>,
    peak_huge: Option<u64>,
    /// `None` if the last moments may be missing from it.
    peak_disk: Option<u64>,
    busy_cpus: Option<f64>,
    threads_per_cpu: Option<u32>,
    placed: bool,
}

/// What [`decode`] has found out besides the figures.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Coverage {
    /// The seconds of the run that the figures are of.
    pub seconds: f64,
    pub is_final: bool,
}

#[derive(Serialize, Deserialize)]
struct Mount {
    mount: String,
    read: u64,
    written: u64,
    operations: Option<u64>,
    wait: Option<f64>,
    outside: Option<bool>,
    slow: bool,
}

/// `ended_run` makes the figures final.
pub fn encode(job: &JobView, ended_run: Option<u64>) -> Option<String> {
    encode_with(job, ended_run, None)
}

/// The final figures, with the job's programs, peers and timeline.
pub fn encode_in_full(job: &JobView, ended_run: u64) -> Option<String> {
    encode_with(job, Some(ended_run), Some(Details::of(job)))
}

fn encode_with(job: &JobView, ended_run: Option<u64>, details: Option<Details>) -> Option<String> {
    let (sample, memory) = (&job.sample, &job.sample.memory);
    let tells = |volume: &&VolumeIo| volume.operations.is_some() || volume.outside_scratch == Some(true);
    let mut volumes: Vec<_> = sample.io.volumes.iter().flatten().filter(tells).collect();
    volumes.sort_by_key(|volume| std::cmp::Reverse((volume.wait_seconds.unwrap_or(0.0) as u64, volume.write_bytes)));
    let mount = |volume: &VolumeIo| Mount {
        mount: plain(&volume.mount),
        read: volume.read_bytes,
        written: volume.write_bytes,
        operations: volume.operations,
        wait: volume.wait_seconds.map(to_a_hundredth),
        outside: volume.outside_scratch,
        slow: job.slow_mounts.contains(&volume.mount),
    };
    let in_plain_text = |verdict: &Verdict| Verdict { reason: plain(&verdict.reason), ..verdict.clone() };
    let mut given: Vec<_> = job.verdicts_given.iter().collect();
    given.sort_by_key(|given| std::cmp::Reverse(given.verdict.action));
    let given = given.into_iter().map(|given| GivenVerdict { verdict: in_plain_text(&given.verdict), ..*given });
    let figures = Figures {
        given: given.take(MOST_VERDICTS).collect(),
        job: job.identity.id.as_deref().map(plain),
        seconds: to_a_hundredth(job.run_seconds?),
        cpu_wait: sample.pressure.cpu_seconds.map(to_a_hundredth),
        memory_wait: sample.pressure.memory_seconds.map(to_a_hundredth),
        io_wait: sample.pressure.io_seconds.map(to_a_hundredth),
        peak: memory.peak_bytes,
        peak_used: memory.peak_used_bytes,
        peak_reused_cache: memory.peak_reused_cache_bytes,
        needed: memory.needed_bytes,
        oom_kills: memory.oom_kills,
        oom_victim: memory.oom_victim.as_ref().map(|victim| Victim { name: plain(&victim.name), ..*victim }),
        locality: sample.numa.locality.map(to_a_hundredth),
        mounts: volumes.into_iter().take(MOST_MOUNTS).map(mount).collect(),
        verdict: job.verdict.as_ref().map(in_plain_text),
        idle: job.idle.as_ref().map(|idle| (idle.sampled_seconds, idle.seconds.clone())),
        details,
        at_the_end: ended_run.map(|run| End {
            run,
            peak_possible: memory.peak_possible_bytes,
            peak_huge: memory.peak_huge_bytes,
            peak_disk: sample.disk.peak_bytes.filter(|_| !sample.disk.lower_bound),
            busy_cpus: job.busy_cpus.map(to_a_hundredth),
            threads_per_cpu: job.threads_per_cpu,
            placed: job.placed,
        }),
    };
    Some(serde_json::to_string(&Stored { version: VERSION, content: figures }).ok()?.replace('"', "'"))
}

/// Adds the figures to `job`, unless they are of another job or run. A job can forge or garble its own.
pub fn decode(text: &str, job: &mut JobView) -> Option<Coverage> {
    let Stored::<Figures> { version, content: figures } = serde_json::from_str(&text.replace('\'', "\"")).ok()?;
    let is_of_another_run = figures.at_the_end.as_ref().is_some_and(|end| Some(end.run) != job.identity.started_at);
    if version > VERSION || figures.job != job.identity.id || is_of_another_run {
        return None;
    }
    let time = |seconds: Option<f64>| seconds.filter(|&seconds| seconds >= 0.0);
    job.sample.pressure = Pressure {
        cpu_seconds: time(figures.cpu_wait),
        memory_seconds: time(figures.memory_wait),
        io_seconds: time(figures.io_wait),
    };
    job.sample.memory = Memory {
        peak_bytes: figures.peak,
        peak_used_bytes: figures.peak_used,
        peak_reused_cache_bytes: figures.peak_reused_cache,
        needed_bytes: figures.needed,
        oom_kills: figures.oom_kills.map(|kills| kills.min(u32::MAX.into())),
        oom_victim: figures.oom_victim,
        ..Memory::default()
    };
    job.sample.numa.locality = figures.locality;
    let mounts = &figures.mounts[..figures.mounts.len().min(MOST_MOUNTS)];
    job.slow_mounts = mounts.iter().filter(|mount| mount.slow).map(|mount| mount.mount.clone()).collect();
    let volume = |mount: &Mount| VolumeIo {
        mount: mount.mount.clone(),
        read_bytes: mount.read,
        write_bytes: mount.written,
        // So that no sum of them overflows.
        operations: mount.operations.map(|operations| operations.min(1 << 36)),
        wait_seconds: time(mount.wait),
        outside_scratch: mount.outside,
        host_device: None,
    };
    job.sample.io.volumes = Some(mounts.iter().map(volume).collect());
    job.verdicts = figures.verdict.iter().cloned().collect();
    job.verdict = figures.verdict;
    job.verdicts_given = figures.given.into_iter().take(MOST_VERDICTS).collect();
    job.idle = figures.idle.map(|(sampled, seconds)| Idle {
        sampled_seconds: sound_seconds(sampled),
        seconds: seconds.into_iter().map(|(cause, seconds)| (cause, sound_seconds(seconds))).collect(),
        ..Idle::default()
    });
    if let Some(details) = figures.details {
        details.add_to(job);
    }
    if let Some(end) = &figures.at_the_end {
        job.sample.memory.peak_possible_bytes = end.peak_possible;
        job.sample.memory.peak_huge_bytes = end.peak_huge;
        job.sample.disk.peak_bytes = end.peak_disk;
        job.busy_cpus = time(end.busy_cpus);
        job.threads_per_cpu = end.threads_per_cpu;
        job.placed = end.placed;
    }
    Some(Coverage { seconds: time(Some(figures.seconds))?, is_final: figures.at_the_end.is_some() })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::{model::Program, scheduler::htcondor::wording::in_one_line};

    const VERSION_1: &str = "{'version':1,'job':'8.0','seconds':90.5,'cpu_wait':1.5,'memory_wait':0.0,'io_wait':null,\
        'peak':209719296,'peak_used':209715200,'peak_reused_cache':4096,'needed':null,'oom_kills':1,'oom_victim':{'pid':7,'name':'sim'},\
        'locality':0.9,'mounts':[{'mount':'/home','read':1,'written':2,'operations':9000,'wait':12.25,'outside':true,\
        'slow':true}],'verdict':{'rule':'io_storm','action':'report','reason':'why'}}";

    fn job(id: &str) -> JobView {
        let mut job = JobView::default();
        job.identity.id = Some(id.into());
        job
    }

    #[test]
    fn version_1_is_read_whole_and_only_for_its_own_job() {
        let mut own = job("8.0");
        let coverage = decode(VERSION_1, &mut own).unwrap();
        own.run_seconds = Some(coverage.seconds);
        assert!(!coverage.is_final);
        assert_eq!((own.sample.memory.peak_used_bytes, own.sample.operations()), (Some(200 << 20), Some(9000)));
        assert_eq!(encode(&own, None).unwrap(), VERSION_1);
        assert_eq!(decode(VERSION_1, &mut job("8.1")), None);
        assert_eq!(decode(&VERSION_1.replace("'version':1", "'version':2"), &mut job("8.0")), None);
    }

    #[test]
    fn final_figures_are_read_only_for_their_own_run() {
        let mut ended = JobView { run_seconds: Some(50.0), busy_cpus: Some(3.5), placed: true, ..job("8.0") };
        ended.sample.memory.peak_possible_bytes = Some(9);
        ended.sample.disk.peak_bytes = Some(7);
        let text = encode(&ended, Some(1000)).unwrap();
        let read = |start| {
            let mut own = job("8.0");
            own.identity.started_at = Some(start);
            decode(&text, &mut own).map(|coverage| (coverage.is_final, own))
        };
        let (is_final, own) = read(1000).unwrap();
        assert!(is_final && own.placed && own.busy_cpus == Some(3.5));
        assert_eq!((own.sample.memory.peak_possible_bytes, own.sample.disk.peak_bytes), (Some(9), Some(7)));
        assert_eq!(read(2000), None);
    }

    fn busy_job(name: &str) -> JobView {
        let (peer, program) = (
            |port| {
                json!({"address": "fd00:1111:2222:3333:4444:5555:6666:7777", "port": port, "wait_seconds": 12_345.67,
            "received_bytes": 1_u64 << 50, "sent_bytes": 1_u64 << 50})
            },
            |number| json!({"name": format!("{number:015}"), "runs": 1_000_000, "cpu_seconds": 1_234_567.89, "peak_memory_bytes": 1_u64 << 40, "peak_run_seconds": 604_800}),
        );
        let (lock, track) = (json!({"file": name, "wait_seconds": 5.0}), vec![123_456_789_012.0; 60]);
        let job = json!({
            "source": "htcondor", "id": "8.0", "started_at": 1000, "run_seconds": 604_800,
            "idle": {"sampled_seconds": 604_800, "seconds": {"network": 49_382.68, "lock": 20, "unused": 7}, "locks": [lock, lock, lock]},
            "network": {"received_bytes": 1_u64 << 53, "sent_bytes": 9, "peers": (60_000..60_008).map(peer).collect::<Vec<_>>()},
            "programs": (0..16).map(program).collect::<Vec<_>>(),
            "gpu": {"count": 2, "utilization": 0.5, "peak_memory_bytes": 1_u64 << 36, "energy_joules": 1e9},
            "timeline": {"step_seconds": 16_384, "waiting": vec!["network"; 60], "tracks": {"cpus": track, "memory_bytes": track,
                "disk_bytes": track, "io_bytes_per_second": track, "network_bytes_per_second": track, "gpu_utilization": track}},
        });
        serde_json::from_value(job).unwrap()
    }

    #[test]
    fn only_the_final_attribute_names_peers_files_and_programs_within_the_size_in_the_manual() {
        let whole = busy_job(&"/".repeat(256));
        let [running, brief, full] =
            [encode(&whole, None), encode(&whole, Some(1000)), encode_in_full(&whole, 1000)].map(Option::unwrap);
        assert!(
            [&running, &brief]
                .iter()
                .all(|text| !text.contains("fd00") && !text.contains("//") && text.contains("49382.68"))
        );
        assert!(full.len() - brief.len() <= 3000, "{}", full.len() - brief.len());

        let mut read = JobView { identity: whole.identity.clone(), ..JobView::default() };
        decode(&full, &mut read).unwrap();
        let cpu_seconds =
            |job: &JobView| job.sample.programs.as_ref().unwrap().iter().map(|it| it.cpu_seconds).sum::<f64>().round();
        assert_eq!((cpu_seconds(&read), read.sample.gpu), (cpu_seconds(&whole), whole.sample.gpu));
        assert_eq!(read.sample.network.peers[..], whole.sample.network.peers[..4]);
        let [idle, all] = [read.idle, whole.idle].map(Option::unwrap);
        assert_eq!((idle.seconds, &idle.locks[..], read.timeline.unwrap().steps()), (all.seconds, &all.locks[..2], 30));
    }

    #[test]
    fn an_ad_without_addresses_still_tells_that_one_server_held_the_job_up() {
        let told = |network_seconds: f64| {
            let mut whole = JobView { run_seconds: Some(network_seconds), ..busy_job("sort") };
            whole.idle.as_mut().unwrap().seconds = [(Cause::Network, network_seconds)].into();
            whole.sample.network.forget_addresses();
            let text = encode_in_full(&whole, 1000).unwrap();
            assert!(!text.contains("fd00") && !text.contains("60000"), "{text}");
            let mut read = JobView { sample: Default::default(), idle: None, ..whole };
            read.sample.cpu_seconds = Some(0.0);
            decode(&text, &mut read).unwrap();
            in_one_line(&read).unwrap()
        };
        let wait = busy_job("sort").sample.network.peers[0].wait_seconds.unwrap();
        assert!(told(wait).contains(" for one server"), "{}", told(wait));
        assert!(told(2.0 * wait).contains(" for the network"), "{}", told(2.0 * wait));
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn any_name_stays_one_string(name in r#"[a\\"'\n\x00é{},:]*"#) {
            let mut named = JobView { run_seconds: Some(1.0), ..busy_job(&name) };
            named.sample.programs = Some([Program { name: name.clone(), runs: 1, ..Program::default() }].into());
            named.sample.memory.oom_victim = Some(Victim { pid: 1, name });
            let text = encode_in_full(&named, 1000).unwrap();
            prop_assert!(!text.contains(['"', '\\', '\n', '\0']));
            prop_assert_eq!(decode(&text, &mut named).map(|coverage| coverage.seconds), Some(1.0));
        }
    }
}
