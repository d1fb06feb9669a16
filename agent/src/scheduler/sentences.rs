//! The sentences of advice, around the words that differ from one scheduler to the next.

use crate::{
    advice::{Finding, Recommendation},
    model::{Change, Extremes, MainPeer, printable},
    units::{round_size, time_in_words},
};

pub struct Words<'a> {
    /// The request that makes the advised change.
    pub line: &'a str,
    /// How to have a job work in scratch. It ends by naming the job's inputs.
    pub in_scratch: &'a str,
    /// What all the nodes together are called.
    pub pool: &'a str,
}

pub fn of(
    Recommendation { finding, change, .. }: &Recommendation,
    &Words { line, in_scratch, pool }: &Words,
) -> String {
    let memory = |asked, peak| format!("It asked for {} and used {} at most", round_size(asked), round_size(peak));
    let disk = |asked, peak| format!("It had {} of disk and used {} at most", round_size(asked), round_size(peak));
    let cpus = |asked: u32, used: f64| {
        format!("It asked for {asked} {} and used {used:.1} on average", if asked == 1 { "CPU" } else { "CPUs" })
    };
    match *finding {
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
        Finding::UnusedNodes { unused, nodes } => {
            format!("It ran no step on {unused} of its {nodes} nodes: start its work on all of them, or try {line}.")
        }
        Finding::Imbalance(Extremes { ref busiest, ref idlest, are_of_ranks }) => format!(
            "Its work is unevenly shared: {} on {} computed for {}, and {} on {} for {}. Spread it evenly, or use fewer nodes.",
            if are_of_ranks { "one task" } else { "each CPU" },
            printable(&busiest.0),
            time_in_words(busiest.1),
            if are_of_ranks { "one" } else { "each" },
            printable(&idlest.0),
            time_in_words(idlest.1)
        ),
        Finding::WaitedForASlowMount { ref mount, seconds } => format!(
            "It waited {seconds:.0} s for {}, which was slow for most jobs on the node: tell the {pool}'s admins.",
            printable(mount)
        ),
        Finding::WorkedOnAMount { ref mount, wait_seconds, operations, bytes } => format!(
            "It waited {wait_seconds:.0} s for {}, over {operations} file operations and {} of data: {in_scratch}, \
             small ones packed into one archive.",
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
                true => &format!(", as other jobs on the node did: tell whoever runs it, or the {pool}'s admins"),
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
    }
}
