//! Puts advice into the words of an HTCondor submit file.

use crate::{
    advice::{self, Finding, Recommendation},
    model::{Advice, Change, JobView, MainPeer, Verdict, printable},
    units::{round_size, time_in_words},
};

pub fn in_words(Recommendation { finding, change, .. }: &Recommendation) -> Advice {
    let submit = change.map(submit_line);
    let line = submit.as_deref().unwrap_or_default();
    let memory = |asked, peak| format!("It asked for {} and used {} at most", round_size(asked), round_size(peak));
    let disk = |asked, peak| format!("It had {} of disk and used {} at most", round_size(asked), round_size(peak));
    let cpus = |asked: u32, used: f64| {
        format!("It asked for {asked} {} and used {used:.1} on average", if asked == 1 { "CPU" } else { "CPUs" })
    };
    let text = match *finding {
        Finding::Thrashed { needed } => format!(
            "It kept reading back what did not fit in its memory, and needs about {}: try {line}.",
            round_size(needed)
        ),
        Finding::RanOutOfMemory { asked, ref victim } => {
            let victim = victim.as_ref().map(|name| format!(", and the kernel killed {}", printable(name)));
            format!("It ran out of its {} of memory{}: try {line}.", round_size(asked), victim.unwrap_or_default())
        }
        Finding::TooLittleMemory { asked, peak } => {
            format!("It asked for {} and used {}: try {line}.", round_size(asked), round_size(peak))
        }
        Finding::TooMuchMemory { asked, peak, possible, reused_files } => {
            let used = match possible {
                Some(most) => format!(
                    "It asked for {} and used from {} to {}",
                    round_size(asked),
                    round_size(peak),
                    round_size(most)
                ),
                None => memory(asked, peak),
            };
            let files =
                reused_files.map(|bytes| format!(", with up to {} of files that it read often", round_size(bytes)));
            format!("{used}{}: {line} would do.", files.unwrap_or_default())
        }
        Finding::RanOutOfDisk { asked } => {
            format!("It was stopped for storing more than its {} of disk: try {line}.", round_size(asked))
        }
        Finding::TooLittleDisk { asked, peak } => {
            format!("It had {} of disk and used {}: try {line}.", round_size(asked), round_size(peak))
        }
        Finding::TooMuchDisk { asked, peak } => format!("{}: {line} would do.", disk(asked, peak)),
        Finding::TooFewCpus { asked, used } => format!("{}: {line} is what it takes.", cpus(asked, used)),
        Finding::TooManyCpus { asked, used } => format!("{}: {line} would do.", cpus(asked, used)),
        Finding::TooManyThreads { cpus } => {
            format!("Its threads queued for its CPUs: start {cpus} of them, or request more CPUs.")
        }
        Finding::IdleGpus { count, utilization } => {
            let subject = if count == 1 { "Its GPU was".into() } else { format!("Its {count} GPUs were") };
            let doubt = if *change == Some(Change::Gpus(0)) { ", unless the program failed to find one" } else { "" };
            format!("{subject} busy for {:.0}% of the time: {line} would do{doubt}.", 100.0 * utilization)
        }
        Finding::WaitedForASlowMount { ref mount, seconds } => format!(
            "It waited {seconds:.0} s for {}, which was slow for most jobs on the node: tell the pool's admins.",
            printable(mount)
        ),
        Finding::WorkedOnAMount { ref mount, wait_seconds, operations, bytes } => format!(
            "It waited {wait_seconds:.0} s for {}, over {operations} file operations and {} of data: work in scratch, \
             with {line} and its inputs in transfer_input_files, small ones packed into one archive.",
            printable(mount),
            round_size(bytes)
        ),
        Finding::WaitedForTheNetwork { peer, seconds } => {
            let whom = match peer {
                Some(MainPeer { socket: Some(socket), .. }) => socket.to_string(),
                Some(_) => "one server".into(),
                None => "the network".into(),
            };
            let remedy = match peer.is_some_and(|peer| peer.slow) {
                true => ", as other jobs on the node did: tell whoever runs it, or the pool's admins",
                false => {
                    ": its CPUs stood idle meanwhile, so fetch or send its data in fewer steps, or beside its computing"
                }
            };
            format!("It waited {} for {whom}{remedy}.", time_in_words(seconds))
        }
        Finding::WaitedForALock { ref file, seconds } => format!(
            "It waited {} for the lock on {}: hold that lock for less time, or give each job a file of its own.",
            time_in_words(seconds),
            printable(file)
        ),
        Finding::RemoteMemory { locality } => {
            format!("Only {:.0}% of its memory was near the CPUs that it ran on: try {line}.", 100.0 * locality)
        }
    };
    Advice { topic: finding.topic(), text, submit }
}

/// All the job's advice in one line, or `None` if there is none.
pub fn in_one_line(job: &JobView) -> Option<String> {
    let texts: Vec<_> = advice::of(job).iter().map(|piece| in_words(piece).text).collect();
    (!texts.is_empty()).then(|| texts.join(" "))
}

/// The verdict's reason. For a job that is evicted for a lack of something, it ends with the line to change.
pub fn reason(job: &JobView, verdict: &Verdict) -> String {
    let remedy = advice::ran_out_of(job)
        .filter(|_| job.eviction.is_some())
        .and_then(|topic| advice::of(job).into_iter().find(|piece| piece.finding.topic() == topic)?.change);
    match remedy {
        Some(change) => format!("{} Try {}.", verdict.reason, submit_line(change)),
        None => verdict.reason.clone(),
    }
}

pub fn submit_line(change: Change) -> String {
    let size = |bytes: u64| match bytes >> 20 {
        mebibytes if mebibytes.is_multiple_of(1024) => format!("{}G", mebibytes >> 10),
        mebibytes => format!("{mebibytes}M"),
    };
    match change {
        Change::Memory(bytes) => format!("request_memory = {}", size(bytes)),
        Change::MemoryOnRetry(bytes) => format!("retry_request_memory = {}", size(bytes)),
        Change::Disk(bytes) => format!("request_disk = {}", size(bytes)),
        Change::Cpus(count) => format!("request_cpus = {count}"),
        Change::Gpus(count) => format!("request_gpus = {count}"),
        Change::WorkInScratch => "should_transfer_files = YES".into(),
        Change::OneNumaNode => "+SlotguardPlacement = \"numa\"".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_written_as_a_person_would_and_a_jobs_text_stays_text() {
        let sizes = [900 << 20, 4100 << 20, 128 << 30].map(|bytes| submit_line(Change::Memory(bytes)));
        assert_eq!(sizes, ["900M", "4100M", "128G"].map(|size| format!("request_memory = {size}")));
        let finding = Finding::RanOutOfMemory { asked: 1 << 30, victim: Some("a\x1b\n".into()) };
        assert_eq!(
            in_words(&finding.calls_for(Change::Memory(2100 << 20), 1.0)).text,
            "It ran out of its 1 GiB of memory, and the kernel killed a??: try request_memory = 2100M."
        );
    }
}
