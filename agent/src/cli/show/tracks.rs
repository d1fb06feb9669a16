//! The words for a timeline's tracks and causes.

use bytesize::ByteSize;

use crate::model::{Cause, Timeline, Track};

pub fn label(track: Track) -> &'static str {
    match track {
        Track::Cpus => "CPUs",
        Track::MemoryBytes => "Memory",
        Track::DiskBytes => "Disk",
        Track::IoBytesPerSecond => "File I/O",
        Track::NetworkBytesPerSecond => "Network",
        Track::GpuUtilization => "GPU",
    }
}

pub fn value(track: Track, value: f32) -> String {
    let size = ByteSize(value as u64).display().iec_short();
    match track {
        Track::Cpus => format!("{value:.1}"),
        Track::MemoryBytes | Track::DiskBytes => size.to_string(),
        Track::IoBytesPerSecond | Track::NetworkBytesPerSecond => format!("{size}/s"),
        Track::GpuUtilization => format!("{:.0}%", 100.0 * value),
    }
}

/// Each track that is worth drawing, with its values and the value at the top of its plot.
pub fn drawn(timeline: &Timeline) -> impl Iterator<Item = (Track, &[Option<f32>], f32)> {
    timeline.tracks.iter().filter_map(|(&track, values)| {
        // A job that hardly computes must not look busy.
        let least = if matches!(track, Track::Cpus | Track::GpuUtilization) { 1.0 } else { 0.0 };
        let top = timeline.highest(track)?.max(least);
        (top > 0.0).then_some((track, &values[..], top))
    })
}

/// The causes that the timeline has, each with its words.
pub fn legend(timeline: &Timeline) -> impl Iterator<Item = (Cause, &'static str)> {
    let words = [
        (Cause::Sleep, "asleep"),
        (Cause::Network, "network"),
        (Cause::Lock, "lock"),
        (Cause::Pipe, "pipe"),
        (Cause::Suspended, "suspended"),
        (Cause::Storage, "files or memory"),
        (Cause::Unused, "unused CPUs"),
        (Cause::Unknown, "unknown"),
    ];
    words.into_iter().filter(|(cause, _)| timeline.waiting.contains(&Some(*cause)))
}
