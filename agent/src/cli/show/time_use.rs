//! The parts of a report that say where a job's time went: by cause, over time, by program and by peer.

use super::{
    document::{Bar, Block, Section},
    prose::hours,
    terminal,
};
use crate::{
    advice::{
        self,
        phases::{self, Kind, Phase},
    },
    model::{Cause, JobView, Peer, PeerHours, Program, TimeSpent, TimeUse, Track},
    units::{round_size, time_in_words},
};

const LEAST_SHARE_SHOWN: f64 = 0.005;
const SMALL_BYTES: u64 = 2 << 20;
const MOST_ROWS: usize = 6;

/// `name` is that of a [`TimeUse`].
pub fn label(name: &str) -> &str {
    match name {
        "cpu_wait" => "waiting for a CPU",
        "memory_wait" => "waiting for memory",
        "disk_wait" => "waiting for a local disk",
        "mount_wait" => "waiting for a mount",
        "sleep" => "sleeping on a timer",
        "network" => "waiting for the network",
        "lock" => "waiting for a lock",
        "pipe" => "waiting for a pipe",
        "unused" => "no work for its other CPUs",
        other => other,
    }
}

/// What `explain` says of a job's time.
pub fn text(job: &JobView) -> String {
    let sections: Vec<_> = [by_cause(job), by_program(job), by_peer(job), by_lock(job)].into_iter().flatten().collect();
    if sections.is_empty() { String::new() } else { format!("\n{}", terminal::text(&sections)) }
}

pub fn by_cause(job: &JobView) -> Option<Section> {
    let bar = |TimeSpent { on, share }| {
        let label = match &on {
            TimeUse::MountWait { mount } => format!("waiting for {mount}"),
            TimeUse::Network { peer: Some(peer) } => format!("waiting for {peer}"),
            TimeUse::Lock { file: Some(file) } => format!("waiting to lock {file}"),
            TimeUse::Unknown if job.idle.is_none() => "waiting or idle".into(),
            other => label(other.name()).into(),
        };
        Bar { kind: on.name().into(), label, share }
    };
    let is_shown = |time: &TimeSpent| time.share >= LEAST_SHARE_SHOWN || time.on == TimeUse::Computing;
    let title = match job.request.cpus {
        Some(cpus @ 2..) => format!("Where the time of its {cpus} CPUs went"),
        _ => "Where its time went".into(),
    };
    Section::titled(title, [Block::Bars(advice::time_spent(job).into_iter().filter(is_shown).map(bar).collect())])
}

pub fn over_time(job: &JobView) -> Option<Section> {
    let timeline = job.timeline.clone().filter(|timeline| timeline.steps() > 1)?;
    let seconds = job.run_seconds.unwrap_or(timeline.step_seconds * timeline.steps() as f64);
    let sentences: Vec<_> = phases::of(job).iter().map(|phase| sentence(job, phase)).collect();
    Section::titled("Over time", [Block::Timeline { timeline, seconds }, Block::Paragraph(sentences.join(" "))])
}

fn sentence(job: &JobView, Phase { kind, seconds, is_first, is_last }: &Phase) -> String {
    let [start, length, end] = [seconds.start, seconds.end - seconds.start, seconds.end].map(time_in_words);
    let when = match (is_first, is_last) {
        (true, true) => "throughout".into(),
        (true, false) => format!("for the first {end}"),
        (false, true) => format!("for the last {length}"),
        (false, false) => format!("for {length}, from {start} on"),
    };
    match kind {
        Kind::Serial => format!("It was serial {when}."),
        Kind::IdleGpus => format!("It left its GPUs idle {when}."),
        Kind::Waiting(Cause::Sleep) => format!("It mostly slept {when}."),
        Kind::Waiting(Cause::Suspended) => format!("It was suspended {when}."),
        Kind::Waiting(Cause::Storage) => format!("It mostly waited for files or memory {when}."),
        Kind::Waiting(cause) => format!("It was mostly {} {when}.", label(cause.name())),
        Kind::NearItsPeak => {
            let peak = job.timeline.as_ref().and_then(|timeline| timeline.highest(Track::MemoryBytes)).unwrap_or(0.0);
            let largest = job.sample.programs.iter().flat_map(|all| all.iter()).max_by_key(|it| it.peak_memory_bytes);
            let cause = largest
                .and_then(|program| Some((&program.name, program.peak_memory_bytes?)))
                .filter(|&(_, bytes)| bytes as f32 > peak / 2.0)
                .map(|(name, bytes)| format!("; {name} needed {}", round_size(bytes)));
            format!("It used more than half of its peak of memory only {when}{}.", cause.unwrap_or_default())
        }
    }
}

fn brief_time(seconds: f64) -> String {
    if seconds < 10.0 { format!("{seconds:.1}s") } else { time_in_words(seconds) }
}

/// Those that have a hundredth of the job's CPU time, and the largest.
pub fn by_program(job: &JobView) -> Option<Section> {
    let programs = job.sample.programs.as_deref()?;
    let all_seconds: f64 = programs.iter().map(|program| program.cpu_seconds).sum();
    let most_bytes = programs.iter().filter_map(|program| program.peak_memory_bytes).max();
    let is_large = |program: &Program| {
        program.peak_memory_bytes.is_some_and(|bytes| Some(bytes) >= most_bytes.map(|most| most / 2))
    };
    let is_busy = |program: &Program, rank| rank < MOST_ROWS && program.cpu_seconds >= all_seconds / 100.0;
    let row = |program: &Program| {
        let run = program.peak_run_seconds.filter(|&seconds| seconds > 0 && is_large(program));
        let run = run.map(|seconds| format!(" in a run of {}", time_in_words(seconds as f64))).unwrap_or_default();
        let memory = program.peak_memory_bytes.map_or("unknown".into(), |bytes| match bytes {
            // The probes follow only larger processes closely.
            ..SMALL_BYTES => format!("under {}", round_size(SMALL_BYTES)),
            _ => round_size(bytes) + &run,
        });
        [program.name.clone(), program.runs.to_string(), brief_time(program.cpu_seconds), memory]
    };
    let is_the_largest = |program: &Program| most_bytes.is_some() && program.peak_memory_bytes == most_bytes;
    let shown = programs.iter().zip(0..).filter(|&(program, rank)| is_busy(program, rank) || is_the_largest(program));
    Section::of([Block::table(["Program", "Runs", "CPU time", "Peak memory"], shown.map(|(program, _)| row(program)))])
}

pub fn by_peer(job: &JobView) -> Option<Section> {
    let network = &job.sample.network;
    let row = |peer: &Peer| {
        let wait =
            peer.wait_seconds.map_or("unknown".into(), brief_time) + if peer.slow { ", as did other jobs" } else { "" };
        [peer.socket().to_string(), round_size(peer.received_bytes), round_size(peer.sent_bytes), wait]
    };
    let totals =
        network.received_bytes.zip(network.sent_bytes).filter(|_| network.bytes() > Some(0)).map(|(received, sent)| {
            let at_least = if network.lower_bound { "at least " } else { "" };
            format!(
                "It received {at_least}{} over the network, and sent {at_least}{}.",
                round_size(received),
                round_size(sent)
            )
        });
    let peers = Block::table(["Peer", "Received", "Sent", "Waited"], network.peers.iter().take(MOST_ROWS).map(row));
    Section::of([peers].into_iter().chain(totals.map(Block::Paragraph)))
}

pub fn by_lock(job: &JobView) -> Option<Section> {
    let locks = job.idle.as_ref()?.locks.iter().filter(|lock| lock.wait_seconds >= 1.0);
    Section::of([Block::table(
        ["Locked file", "Waited"],
        locks.map(|lock| [lock.file.clone(), brief_time(lock.wait_seconds)]),
    )])
}

/// The peers that many jobs have waited for.
pub fn main_peers(peers: &[PeerHours]) -> Option<Section> {
    let row = |it: &PeerHours| [it.peer.to_string(), it.jobs.to_string(), hours(it.wait_core_hours)];
    Section::of([Block::table(["Peer", "Jobs that waited", "Core-hours"], peers.iter().take(MOST_ROWS).map(row))])
}
