//! A picture of a node's CPUs and the jobs on them.

use bytesize::ByteSize;

use crate::model::{Core, IdSet, Topology};

const MARKS: &[u8] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789";

pub struct Placed {
    pub job: usize,
    pub is_bound: bool,
    pub cpus: IdSet,
    pub mems: IdSet,
}

pub fn mark(job: usize) -> char {
    MARKS[job % MARKS.len()].into()
}

/// A line for each chiplet, a word for each core, and a character for each CPU.
pub fn text(topology: &Topology, reserved: &IdSet, jobs: &[Placed], moves: usize) -> String {
    let of_cpu = |cpu: &u32| match jobs.iter().find(|job| job.is_bound && job.cpus.contains(cpu)) {
        Some(job) => mark(job.job),
        None if reserved.contains(cpu) => '#',
        None => '.',
    };
    let of_core = |core: &Core| core.cpus.iter().map(of_cpu).collect::<String>();
    let mut text = String::new();
    for cores in topology.cores.chunk_by(|a, b| a.domain == b.domain) {
        let mems = &topology.domains[cores[0].domain].mems;
        let bytes = ByteSize(mems.iter().map(|node| topology.memory[node]).sum());
        let name = if mems.is_empty() { "no memory".into() } else { format!("node {mems}, {bytes}") };
        text += &format!("{name}, socket {}\n", cores[0].socket);
        for chiplet in cores.chunk_by(|a, b| a.chiplet == b.chiplet) {
            let cpus: IdSet = chiplet.iter().map(|core| &core.cpus).collect();
            text += &format!("  {}   CPUs {cpus}\n", chiplet.iter().map(of_core).collect::<Vec<_>>().join(" "));
        }
    }
    text.push('\n');
    for job in jobs {
        let (mark, note) = if job.is_bound { (mark(job.job), "") } else { (' ', "unbound, ") };
        text += &format!("{mark} job {}: {note}CPUs {}, memory {}\n", job.job, job.cpus, job.mems);
    }
    text + &format!(". free   # reserved   moves: {moves}\n")
}
