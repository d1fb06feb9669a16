//! The part of a job's final figures that says which programs ran and whom they waited for. No slot's ad has it.

use serde::{Deserialize, Serialize};

use super::coarse_timeline::CoarseTimeline;
use crate::{
    model::{GpuUse, JobView, LockWait, Network, Program, main_programs, printable},
    units::to_a_hundredth,
};

const MOST_PROGRAMS: usize = 6;
const MOST_PEERS: usize = 4;
const MOST_LOCKS: usize = 2;
const LONGEST_TEXT: usize = 400;
/// More than any job has run, so that no sum of forged times overflows.
const MOST_SECONDS: f64 = 1e12;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Details {
    programs: Option<Vec<Program>>,
    network: Network,
    locks: Vec<LockWait>,
    gpu: Option<GpuUse>,
    timeline: Option<CoarseTimeline>,
}

/// The text with no character that would end or escape a string in an ad.
pub fn plain(text: &str) -> String {
    printable(text).replace(['"', '\''], "`").replace('\\', "/").chars().take(LONGEST_TEXT).collect()
}

pub fn sound_seconds(seconds: f64) -> f64 {
    seconds.clamp(0.0, MOST_SECONDS)
}

impl Details {
    pub fn of(job: &JobView) -> Self {
        let (sample, locks) = (&job.sample, job.idle.iter().flat_map(|idle| &idle.locks));
        let program =
            |it: &Program| Program { name: plain(&it.name), cpu_seconds: to_a_hundredth(it.cpu_seconds), ..*it };
        let programs = sample.programs.as_ref().map(|all| main_programs(all.to_vec(), MOST_PROGRAMS));
        Self {
            programs: programs.map(|main| main.iter().map(program).collect()),
            network: Network {
                peers: sample.network.peers.iter().take(MOST_PEERS).copied().collect(),
                ..sample.network
            },
            locks: locks.take(MOST_LOCKS).map(|lock| LockWait { file: plain(&lock.file), ..*lock }).collect(),
            gpu: sample.gpu.map(|gpu| GpuUse { utilization: gpu.utilization.map(to_a_hundredth), ..gpu }),
            timeline: job.timeline.as_deref().map(CoarseTimeline::of),
        }
    }

    /// A job can forge its own, so each list is bounded and each time is made sound.
    pub fn add_to(self, job: &mut JobView) {
        let program = |it: Program| Program { cpu_seconds: sound_seconds(it.cpu_seconds), ..it };
        job.sample.programs = self.programs.map(|all| all.into_iter().take(MOST_PROGRAMS).map(program).collect());
        let mut peers: Vec<_> = self.network.peers.iter().take(MOST_PEERS).copied().collect();
        peers.iter_mut().for_each(|peer| peer.wait_seconds = peer.wait_seconds.map(sound_seconds));
        job.sample.network = Network { peers: peers.into(), ..self.network };
        if let Some(idle) = &mut job.idle {
            let lock = |it: LockWait| LockWait { wait_seconds: sound_seconds(it.wait_seconds), ..it };
            idle.locks = self.locks.into_iter().take(MOST_LOCKS).map(lock).collect();
        }
        job.sample.gpu =
            self.gpu.map(|gpu| GpuUse { utilization: gpu.utilization.map(|share| share.clamp(0.0, 1.0)), ..gpu });
        job.timeline = self.timeline.and_then(|coarse| coarse.timeline()).map(Box::new);
    }
}
